import resource
from itertools import cycle
from random import Random

import numpy as np
import pytest
from PIL import Image

from ropewalk.apps.lines import Synthesiser
from ropewalk.apps.lines.glyphs import Font, Typecase
from ropewalk.apps.lines.images import to_ink
from ropewalk.apps.lines.typesetting import Typesetter
from tests.lines.makers import ABSENT, BLANK, BOXED, CHARACTERS, make_font, make_text, rows


def test_a_glyph_that_a_font_lacks_is_never_drawn(font):
    synthesiser = Synthesiser(f"天{BOXED}地 {BLANK}\n玄{ABSENT}", [font])
    assert set(synthesiser.missing) == {BOXED, BLANK, ABSENT}
    assert set("".join(synthesiser.any_line(40, Random(seed)).text for seed in range(20))) == set("天地玄")


def test_another_font_stands_in(font, tmp_path):
    other = make_font(tmp_path / "other.ttf", ABSENT)
    assert Typecase([font, other]).find(ABSENT, 0)[0] == Font(other).glyph(ABSENT)
    assert Typecase([font, other]).find("地", 1)[0] == Font(font).glyph("地")


def test_text_runs_down_and_notes_read_right_then_left(font):
    typecase, returns = Typecase([font]), 0
    for seed in range(150):
        column = Typesetter(typecase, cycle(CHARACTERS), 9, Random(seed)).set()
        assert column.text == (CHARACTERS * 9)[: len(column.text)]
        ink = np.asarray(column.ink)
        for y, x, _ in column.places:  # each glyph has a cross at its centre
            row, across = round(y * 64), round(x * 64)
            assert ink[max(0, row - 2) : row + 3, max(0, across - 2) : across + 3].max() > 100
        for (y, x, size), (next_y, next_x, _) in zip(column.places, column.places[1:], strict=False):
            if next_y < y + 0.05:
                returns += 1
                assert next_x < x - 0.6 * size
                assert column.double_column
    assert returns > 50


def test_wear_leaves_the_ink_where_the_characters_are(font):
    synthesiser = Synthesiser(make_text(), [font])
    lines = [synthesiser.line(40, 300, Random(seed)) for seed in range(20)]
    at_centres = [to_ink(line.image)[int(y * 40), int(x * 40)] for line in lines for y, x, _ in line.places]
    assert np.mean(at_centres) > 0.6 > 0.35 > np.mean([to_ink(line.image).mean() for line in lines])


def test_synth_writes_the_same_folder_for_the_same_seed(command, font, tmp_path):
    (text := tmp_path / "text.txt").write_text(make_text() + ABSENT, encoding="utf-16")
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        status, _, errors = command(
            "synth", "--text", text, "--font", font, "-o", tmp_path / name, "--count", 8, "--seed", seed, "--width", 64
        )
        assert (status, errors.strip()[-1]) == (0, ABSENT)
    assert rows(tmp_path / "a") == rows(tmp_path / "b") != rows(tmp_path / "c")
    assert (tmp_path / "a/8.png").read_bytes() == (tmp_path / "b/8.png").read_bytes()
    assert [Image.open(tmp_path / "a" / row["file_name"]).width for row in rows(tmp_path / "a")] == [64] * 8
    assert "is not empty" in command("synth", "--text", text, "--font", font, "-o", tmp_path / "a")[2]


@pytest.mark.parametrize("room", [100, 3000])
def test_a_full_disk_leaves_only_whole_lines(font, tmp_path, room):
    """A small limit stops the first image, and a larger one cuts a row of the listing."""
    synthesiser, limits = Synthesiser(make_text(), [font]), resource.getrlimit(resource.RLIMIT_FSIZE)
    short = synthesiser.line(16, 32, Random(0))
    synthesiser.any_line = lambda *_: short
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match=("001.png" if room == 100 else "jsonl") + " cannot be written"):
            synthesiser.save(tmp_path, 200)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    listed = [*(row["file_name"] for row in rows(tmp_path)), "metadata.jsonl"] if room > 100 else []
    assert sorted(path.name for path in tmp_path.iterdir()) == listed


@pytest.mark.parametrize(
    ("content", "font_name", "options", "message"),
    [
        (" \n", None, [], "text.txt is empty"),
        ("abc", None, [], "none of the text's characters"),
        ("天", "text.txt", [], "text.txt: not a TrueType or OpenType font"),
        ("天", "gone.ttf", [], "gone.ttf: No such file"),
        ("天", None, ["--count", 0], "count=0"),
        ("天", None, ["--width", 5000], "width=5000"),
    ],
)
def test_synth_names_the_cause_and_writes_nothing(command, font, tmp_path, content, font_name, options, message):
    (text := tmp_path / "text.txt").write_text(content, encoding="utf-8")
    font = tmp_path / font_name if font_name else font
    status, _, errors = command("synth", "--text", text, "--font", font, "-o", tmp_path / "out", *options)
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors
    assert not (tmp_path / "out").exists()
