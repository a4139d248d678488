"""`read` and `score`."""

import json
import shutil
import subprocess
import sys
from random import Random

import lxml.html
import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps

from ropewalk.apps import lines
from ropewalk.apps.lines import Line, Reading, Score, checkpoint, reader
from ropewalk.apps.lines.images import may_be_negative, scaled
from ropewalk.apps.lines.report import html
from ropewalk.cli.lines._shared import as_json
from tests.lines.makers import EXAMPLE, EXAMPLE_TEXT, rows


def test_read_keeps_the_order_given_and_goes_on_past_bad_images(command, collection, model_folder, tmp_path):
    files = [str(collection / name) for name in ("07.png", "01.png", "12.png", "01.png")]
    (tmp_path / "text.png").write_text("not an image")
    (tmp_path / "cut.png").write_bytes((collection / "01.png").read_bytes()[:300])
    Image.new("L", (400, 40)).save(tmp_path / "lying.png")
    Image.new("L", (2, 900)).save(tmp_path / "thin.png")
    bad = [tmp_path / name for name in ("text.png", "cut.png", "gone.png", "lying.png", "thin.png")]
    status, output, errors = command("read", files[0], *bad, "--json", *files[1:], "--model", model_folder)
    assert (status, "\\u" in output) == (1, False)
    assert [line.split(": ")[1] for line in errors.splitlines()] == list(map(str, bad))
    alone = [lines.load(model_folder).read([file])[0] for file in files]
    assert json.loads(output) == [
        {"file": file, "text": each.text, "confidence": pytest.approx(each.confidence, abs=2e-4)}
        for file, each in zip(files, alone, strict=True)
    ]
    assert command("read", files[0], "--model", model_folder) == (0, alone[0].text + "\n", "")
    assert command("read", collection, "--model", model_folder)[1].startswith(f"{files[1]}\t{alone[1].text}\n")
    assert json.loads(command("read", bad[0], "--model", model_folder, "--json")[1]) == []
    assert "No such file" in command("read", "~$line.png", "--model", model_folder)[2]
    assert "for PAGE XML" in command("read", files[0], "-o", tmp_path)[2]


def test_json_is_utf_8_whatever_a_file_is_called():
    assert json.loads(as_json(["天\udcb5.png"]).encode()) == ["天\udcb5.png"]


def test_reading_does_not_import_the_compiler():
    program = (
        "import sys; from ropewalk.apps import lines; lines.load().read(sys.argv[1:]); exit('sympy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program, EXAMPLE]).returncode == 0


def test_windows_and_batches_do_not_change_a_reading(collection, model_folder, monkeypatch):
    files, model = sorted(collection.glob("*.png")), lines.load(model_folder)
    together = [each.text for each in model.read(files)]
    monkeypatch.setattr(reader, "_WINDOW", 5)
    monkeypatch.setattr(reader, "_CPU_CACHE", 150_000)
    assert [each.text for each in model.read(map(Image.open, files))] == together
    with pytest.raises(TypeError, match="must be a list"):
        model.read(files[0])


def test_running_out_of_memory_is_one_line(command, monkeypatch):
    monkeypatch.setattr(checkpoint, "load", lambda _: torch.empty(2**60, dtype=torch.uint8))
    assert command("read", EXAMPLE) == (
        1,
        "",
        "ropewalk lines read: out of memory; use a smaller model, input or batch\n",
    )


def distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (x != y)))
    return row[-1]


def scored(*cases, file="a.png"):
    blank = Image.new("L", (40, 200), 255)
    return Score((Line(file, blank.copy, true, double), Reading(read, 1.0)) for true, read, double in cases)


def test_errors_are_the_edit_distance():
    random = Random(0)
    for _ in range(300):
        true, read = ("".join(random.choices("天地𥼶", k=random.randint(least, 9))) for least in (1, 0))
        score = scored((true, read, None))
        assert score.error_rate == distance(true, read) / len(true)
        assert sum(each["count"] for each in score.confusions()) == distance(true, read)
        assert ["".join(side) for side in zip(*score.comparisons[0].pairs(), strict=True)] == [true, read]


def test_rates_are_split_by_columns_and_weighted_by_length():
    score = scored(("天地玄黃", "天池玄黃", False), ("地", "池", False), ("宇宙", "宇", True), ("洪", "洪", None))
    rates = {name: each["error_rate"] for name, each in score.rates().items()}
    assert rates == {"all": 3 / 8, "single column": 2 / 5, "double column": 1 / 2, "unmarked": 0}
    assert score.confusions() == [{"true": "地", "read": "池", "count": 2}, {"true": "宙", "read": "", "count": 1}]


def test_the_page_shows_differences_and_keeps_text_as_text():
    page = lxml.html.fromstring(html(scored(("天", "天", None), ("<b>地", "<b>&", None), file='"><script>.png')))
    assert not page.xpath("//script | //b")
    worst = page.xpath("//figure")[0]
    assert [each.text_content() for each in worst.xpath(".//p")] == ["<b>地", "<b>&"]
    assert worst.xpath(".//ins/text() | .//del/text()") == ["地", "&"]
    assert worst.xpath("figcaption/text()")[0] == '"><script>.png'


def test_score_agrees_with_read(command, collection, model_folder, tmp_path):
    status, output, _ = command("score", collection, "--model", model_folder, "--json", "--html", tmp_path / "a.html")
    texts = [row["text"] for row in rows(collection)]
    readings = json.loads(command("read", collection, "--model", model_folder, "--json")[1])
    expected = sum(map(distance, texts, [each["text"] for each in readings])) / len("".join(texts))
    assert (status, json.loads(output)["error_rate"]) == (0, expected)
    assert (
        len(lxml.html.parse(tmp_path / "a.html").xpath("//img[starts-with(@src, 'data:image/jpeg;base64,/9j')]")) == 12
    )
    folder = shutil.copytree(collection, tmp_path / "lines")
    (folder / "03.png").unlink()
    status, output, errors = command("score", folder, "--model", model_folder)
    assert (status, output.splitlines()[1].split()[:2]) == (1, ["all", "11"])
    assert "03.png" in errors
    assert "must end in .html" in command("score", folder, "--html", folder / "metadata.jsonl")[2]


def test_the_shipped_model_is_small_and_in_the_first_format():
    assert sum(path.stat().st_size for path in checkpoint.SHIPPED.iterdir()) < 25e6
    assert json.loads((checkpoint.SHIPPED / "config.json").read_bytes())["version"] == 1


def test_the_shipped_model_reads_real_lines(data):
    assert Score(lines.load().read_lines(lines.transcribed([data / "lines/test"]))).error_rate < 0.36


def test_real_lines_and_their_negatives_come_out_alike(data):
    for line in lines.transcribed([data / "lines/test"]):
        plain = line.load().convert("L")
        first, second = (np.asarray(scaled(each, 40), float) for each in (plain, ImageOps.invert(plain)))
        assert np.median(first) > first.mean()
        assert abs(first - second).max() <= 2


@pytest.mark.parametrize("negative", [False, True])
def test_heavy_type_in_a_close_crop_is_read_either_way_round(negative):
    heavy = Image.open(EXAMPLE).convert("L").filter(ImageFilter.MinFilter(3)).point(lambda level: 255 * (level > 128))
    heavy = heavy.crop(ImageOps.invert(heavy).getbbox())
    given = ImageOps.invert(heavy) if negative else heavy
    assert may_be_negative(scaled(given, 40))
    (reading,) = lines.load().read([given])
    assert sum(character in reading.text for character in EXAMPLE_TEXT) >= 5  # the thickening blots out some


def as_ink_on_nothing(line):
    return Image.merge("LA", (Image.new("L", line.size), line.point(lambda level: 255 - level)))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("rgb.png", lambda line: line.convert("RGB")),
        ("palette.gif", lambda line: line.convert("P")),
        ("cmyk.tif", lambda line: line.convert("CMYK")),
        ("deep.png", lambda line: Image.fromarray(np.asarray(line).astype(np.uint16) * 257)),
        ("clear.png", as_ink_on_nothing),
        ("faint.png", lambda line: line.point(lambda level: 120 + level // 2)),
        (
            "sepia.png",
            lambda line: Image.merge("RGB", [line.point(lambda level, k=k: level * k) for k in (1, 0.8, 0.5)]),
        ),
        ("margins.png", lambda line: ImageOps.expand(line, (50, 0, 20, 0), int(np.percentile(line, 70)))),
        ("negative.png", ImageOps.invert),
        ("rubbing.png", lambda line: ImageOps.expand(line.point(lambda level: 190 - level * 2 // 3), 30, "white")),
        ("padded.png", lambda line: ImageOps.expand(line, 30, "black")),
        ("large.jpg", lambda line: line.resize((line.width * 7, line.height * 7), Image.Resampling.LANCZOS)),
    ],
)
def test_size_and_colour_mode_hardly_change_a_reading(tmp_path, name, change):
    original = Image.open(EXAMPLE)
    change(original).save(tmp_path / name)
    assert [each.text for each in lines.load().read([original, tmp_path / name])] == [EXAMPLE_TEXT] * 2
