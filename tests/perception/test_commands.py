import errno
import json
import random
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from PIL import Image
from safetensors.torch import load_file, save_file

from ropewalk.apps import perception
from ropewalk.apps.perception.config import Config
from ropewalk.cli import main
from tests.perception.checkpoints import picture
from tests.perception.test_images import enormous, truncated
from tests.perception.test_masks import decode_rle

pytestmark = pytest.mark.filterwarnings("ignore::ropewalk.apps.perception.TokenLimitWarning")
OPTIONS = {"min_size": 32, "max_size": 96, "max_tokens": 7}
FLAGS = ["--min-size=32", "--max-size=96", "--max-tokens=7", "--device=cpu"]


@pytest.fixture
def ropewalk(folders, tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds a.png and b.jpg, and gives its status, output and lines of errors."""
    monkeypatch.chdir(tmp_path)
    picture(150, 100, 1).save("a.png")
    picture(60, 90, 2).save("b.jpg")

    def run(command, model, *arguments):
        with pytest.raises(SystemExit) as ended:
            sys.exit(main([command, str(folders.get(model, model)), *FLAGS, *arguments]))
        out, err = capsys.readouterr()
        return ended.value.code, out, err.splitlines()

    return run


def test_segment_prints_coco_and_draws(ropewalk, models):
    files, queries = ["a.png", "b.jpg"], ["red car", "猫"]
    status, out, _ = ropewalk("segment", "perception", *files, "-q", "red car", "-q", "猫", "--json", "--draw", "out")
    answers = models["perception"].segment(files, queries, **OPTIONS)
    expected = [(answer, each) for answer in answers for each in answer.objects]
    assert status == 0
    assert len(expected) >= 4
    for record, (answer, each) in zip(json.loads(out), expected, strict=True):
        size, (x, y, width, height) = np.array(Image.open(answer.file).size), each.box
        corners = (np.array([x, y]) + np.outer([-0.5, 0.5], [width, height])).clip(0, 1) * size
        assert (record["file"], record["query"]) == (answer.file, answer.query)
        assert record["bbox"] == pytest.approx([*corners[0], *(corners[1] - corners[0])])
        assert record["segmentation"]["size"] == size[::-1].tolist()
        assert np.array_equal(decode_rle(record["segmentation"]), each.mask)
    assert np.array_equal(Image.open("out/b.png"), perception.draw("b.jpg", answers[2:]))


def test_detect_prints_a_line_for_each_object(ropewalk, models):
    status, out, _ = ropewalk("detect", "300m", "a.png", "-q", "car", "--dedup", "0.2", "--draw", "drawn.jpg")
    objects = models["300m"].detect("a.png", "car", dedup=0.2, **OPTIONS).objects
    assert (
        out.splitlines() == ["a.png\tcar\t{:.1f}\t{:.1f}\t{:.1f}\t{:.1f}".format(*each.bbox) for each in objects] != []
    )
    assert (status, Image.open("drawn.jpg").size) == (0, (150, 100))


def test_ocr_prints_the_text_and_reports_the_limit(ropewalk, models):
    a, b = (answer.text for answer in models["ocr"].ocr(["a.png", "b.jpg"], kind="table", **OPTIONS))
    note = "ropewalk ocr: a.png: the answer was cut off at the limit of 7 tokens"
    assert ropewalk("ocr", "ocr", "a.png", "--kind=table") == (0, f"{a}\n", [note])
    assert (
        ropewalk("ocr", "ocr", "a.png", "b.jpg", "--kind=table")[1] == f"==> a.png <==\n{a}\n\n==> b.jpg <==\n{b}\n\n"
    )
    records = json.loads(ropewalk("ocr", "ocr", "b.jpg", "--kind=table", "--json")[1])
    assert records == [{"file": "b.jpg", "query": "table", "truncated": True, "text": b}]


@pytest.mark.parametrize("batch_size", ["1", "4"])
def test_each_bad_image_gets_a_line_and_the_others_their_results(ropewalk, tmp_path, batch_size):
    (tmp_path / "notes.png").write_text("words")
    truncated(tmp_path / "half.png")
    enormous(tmp_path / "huge.png")
    picture(15, 60).save("thin.png")
    causes = {"notes.png": "not an image", "half.png": "truncated", "huge.png": "pixels", "thin.png": "under 16 pixels"}
    arguments = ("-q", "car", "--json", "--batch-size", batch_size)
    status, out, err = ropewalk("detect", "300m", "a.png", *causes, "b.jpg", *arguments)
    assert (status, out) == (1, ropewalk("detect", "300m", "a.png", "b.jpg", *arguments)[1])
    for line, (file, cause) in zip([line for line in err if "'car'" not in line], causes.items(), strict=True):
        assert line.startswith(f"ropewalk detect: {file}: ")
        assert cause in line


def test_an_interruption_keeps_what_is_done(ropewalk, monkeypatch):
    def read(file):
        if file == "b.jpg":
            raise KeyboardInterrupt
        return perception.read_image(file)

    monkeypatch.setattr("ropewalk.apps.perception.model.read_image", read)
    status, out, _ = ropewalk("ocr", "ocr", "a.png", "b.jpg", "--json")
    assert (status, [record["file"] for record in json.loads(out)]) == (130, ["a.png"])


def test_a_full_disk_keeps_the_earlier_drawing_and_the_results(ropewalk, tmp_path, monkeypatch):
    def save(image, path, **options):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "out.png").write_bytes(b"earlier")
    monkeypatch.setattr(Image.Image, "save", save)
    status, out, err = ropewalk("detect", "300m", "a.png", "-q", "car", "--json", "--draw", "out.png")
    assert (status, err[-1]) == (1, "ropewalk detect: out.png cannot be written: No space left on device")
    assert json.loads(out)
    assert (tmp_path / "out.png").read_bytes() == b"earlier"


def test_drawings_of_images_with_one_name_stay_apart(ropewalk, tmp_path):
    shutil.copy("b.jpg", "a.jpg")
    ropewalk("detect", "300m", "a.png", "a.jpg", "-q", "car", "--draw", "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["1-a.png", "2-a.png"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("segment 300m a.png -q car", "has no masks"),
        ("detect ocr a.png -q car", "finds no objects"),
        ("ocr perception a.png", "reads no text"),
        ("ocr a.png b.jpg", "a.png is a file"),
        ("ocr ./no/such/folder a.png", "does not exist"),
        ("ocr ocr a.png --kind poem", "kind='poem' is unknown"),
        ("ocr ocr a.png --device toaster", "device='toaster' is unknown"),
        ("ocr ocr a.png b.jpg --batch-size 0 --json", "batch_size=0 must be at least 1"),
        ("detect 300m a.png -q car --draw .", "would overwrite the image a.png"),
        ("detect 300m a.png b.jpg -q car --draw one.png", "name a folder"),
        ("detect 300m a.png -q car --draw out.txt", "must be a folder, or end in"),
        ("detect 300m a.png -q car --draw b.jpg/out.png", "cannot write"),
    ],
)
def test_a_mistake_gets_one_line(ropewalk, arguments, message):
    status, out, (line,) = ropewalk(*arguments.split())
    assert (status, out) == (1, "")
    assert message in line


def tensors(**changes):
    def change(folder):
        weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        weights |= {f"{name}.weight": each for name, each in changes.items()}
        save_file({name: each for name, each in weights.items() if each is not None}, folder / "model.safetensors")

    return change


def config(**changes):
    def change(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (tensors(norm=None), "lacks the tensor norm.weight"),
        (tensors(norm=torch.ones(41)), "norm.weight has shape [41]"),
        (tensors(norm=torch.ones(40, dtype=torch.int8)), "norm.weight is torch.int8"),
        (tensors(norm=torch.full([40], torch.nan)), "not finite"),
        (tensors(spare=torch.ones(1)), "holds spare.weight"),
        (config(dim="wide"), "dim='wide' must be a whole number"),
        (config(n_kv_heads=4), "n_heads=6 must be a multiple of 4"),
        (config(n_layers=10**9), "too few for n_layers"),
        (config(spatial_patch_size=14), "spatial_patch_size=14 must be 16"),
        (config(vocab_size=100), "has vocab_size=100"),
        (config(architectures=["LlamaForCausalLM"], model_type="llama"), "is a llama model"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"half"), "damaged or incomplete"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "tokenizer.json is not valid JSON"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "tokenizer.json cannot be loaded"),
        (lambda folder: (folder / "special_tokens_map.json").unlink(), "names the image_cls_token"),
    ],
)
def test_a_bad_checkpoint_gets_one_line(ropewalk, folders, tmp_path, damage, message):
    damage(shutil.copytree(folders["ocr"], tmp_path / "model"))
    status, out, (line,) = ropewalk("ocr", "model", "a.png")
    assert (status, out) == (1, "")
    assert message in line


def test_any_value_in_the_config_loads_or_is_refused(folders, tmp_path):
    folder, chance = shutil.copytree(folders["perception"], tmp_path / "model"), random.Random(0)
    sound, loaded = (folder / "config.json").read_text(), 0
    values = [None, 0, -1, 2, 1.5, 1e308, float("nan"), True, "x", [1], {"a": 1}]
    for key in [*vars(Config(())), "architectures", "model_type", "do_segmentation"]:
        for value in [10**30, *chance.sample(values, 3)]:
            (folder / "config.json").write_text(json.dumps(json.loads(sound) | {key: value}))
            with suppress(ValueError):
                loaded += perception.load(folder, device="cpu").config.dim == 40
    assert 0 < loaded < 30


def test_a_hub_id_fetches_only_the_files_that_are_needed(ropewalk, folders, monkeypatch):
    fetched = []

    def download(name, filename):
        if not (folders["300m"] / filename).exists():
            raise EntryNotFoundError(filename)
        fetched.append(filename)
        return folders["300m"] / filename

    monkeypatch.setattr("ropewalk._hub.hf_hub_download", download)
    assert ropewalk("segment", "some/falcon", "a.png", "-q", "car")[0] == 1
    assert fetched == ["config.json"]
    assert ropewalk("detect", "some/falcon", "a.png", "-q", "car") == ropewalk("detect", "300m", "a.png", "-q", "car")
    assert fetched[2:] == ["special_tokens_map.json", "tokenizer.json", "model.safetensors"]


def without(packages, *arguments):
    program = f"import sys; sys.modules.update(dict.fromkeys({packages})); from ropewalk.cli import main; exit(main())"
    return subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)


def test_the_vision_extra_is_all_that_is_needed(ropewalk, folders):
    result = without(["transformers", "torchvision"], "detect", folders["300m"], "a.png", "-q", "car", *FLAGS)
    assert result.stdout == ropewalk("detect", "300m", "a.png", "-q", "car")[1] != ""
    result = without(["PIL"], "ocr", "model", "a.png")
    assert result.stderr == "ropewalk ocr: this needs PIL: pip install 'ropewalk[vision]'\n"
    assert "--draw" in without(["torch", "PIL"], "segment", "--help").stdout
