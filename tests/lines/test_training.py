import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from random import Random

import pytest
import safetensors.torch
import torch
from PIL import Image

from ropewalk.apps import lines
from ropewalk.apps.lines import Recipe, checkpoint, runs, shapes, training
from ropewalk.apps.lines.batches import Batches
from ropewalk.apps.lines.glyphs import Typecase
from ropewalk.apps.lines.line import loaded
from ropewalk.apps.lines.losses import _patch_weights
from ropewalk.apps.lines.optimizer import _orthogonal
from ropewalk.apps.lines.validation import split
from tests.lines.makers import CHARACTERS, TINY, make_font, make_model, make_text


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(make_text(), encoding="utf-8")
    return tmp_path / "text.txt"


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_a_new_model_learns_real_lines_by_heart(font, tmp_path):
    drawn = [lines.Synthesiser(make_text(), [font]).line(40, 80, Random(seed)) for seed in range(4)]
    short = [lines.Line("", each.image.copy, each.text) for each in drawn]
    recipe = Recipe(steps=250, batch_size=3, learning_rate=0.01)
    progress = lines.train(tmp_path, lines=short, validation=short, start=TINY, recipe=recipe)
    assert lines.Score(lines.load(tmp_path).read_lines(short)).error_rate == progress.error_rate < 0.2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("real", [False, True])
def test_a_stopped_run_resumes_to_the_same_weights(collection, font, tmp_path, monkeypatch, real):
    known = lines.transcribed([collection])
    options = {"lines": known * real, "text": make_text(), "fonts": [font], "start": TINY, "validation": known[:1]}
    recipe, states = Recipe(steps=8, batch_size=2, save_every=1e-9), []
    save = runs.save_state

    def record(folder, settings, progress, *rest):
        save(folder, settings, progress, *rest)
        states.append((folder / runs.STATE).read_bytes())
        if folder.name == "stopped" and progress.steps in (2, 5):  # with the stem alone, and after
            raise KeyboardInterrupt

    monkeypatch.setattr(runs, "save_state", record)
    lines.train(tmp_path / "whole", recipe=recipe, **options)
    whole = safetensors.torch.load(states[-1])
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            lines.train(tmp_path / "stopped", recipe=recipe, **options)
    with pytest.raises(ValueError, match="differs in its steps, seed"):
        lines.train(tmp_path / "stopped", recipe=replace(recipe, steps=9, seed=1), **options)
    assert lines.train(tmp_path / "stopped", recipe=recipe, **options).steps == 8
    resumed = safetensors.torch.load(states[-1])
    assert len(states) == 18
    assert [name for name in whole if not torch.equal(whole[name], resumed[name])] == ["notes"]  # which hold the time
    assert weights(tmp_path / "whole") == weights(tmp_path / "stopped")


@pytest.mark.parametrize(
    "named", [lambda page, row: (f"{page}.xml", f"l{row}"), lambda page, row: (f"v1/p{page}_{row}.jp2", None)]
)
def test_validation_shares_no_page_with_training(named):
    names = [named(page, row) for row in range(23) for page in range(30)]
    known = [(lines.Line(file, None, str(number % 30), id=name), None) for number, (file, name) in enumerate(names)]
    trained, held_out = ([line.text for line, _ in part] for part in split(known))
    assert (len(trained), len(held_out), set(trained) & set(held_out)) == (28 * 23, 2 * 23, set())
    assert list(map(len, split(known[::30]))) == [21, 2]  # one page has to be parted


def test_a_run_that_held_out_single_lines_resumes_with_them(collection, model_folder, tmp_path, monkeypatch):
    known, save = lines.transcribed([collection]), runs.save_state
    Random(0).shuffle(order := known.copy())
    options = {"start": model_folder, "recipe": Recipe(steps=1, batch_size=1)}

    def stop(folder, settings, *rest):
        save(folder, {name: value for name, value in settings.items() if name != "split"}, *rest)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(runs, "save_state", stop)
        lines.train(tmp_path, lines=order[1:], validation=order[:1], **options)
    state = (tmp_path / runs.STATE).read_bytes()
    (tmp_path / runs.STATE).write_bytes(state[:-9])
    with pytest.raises(ValueError, match="is damaged"):
        lines.train(tmp_path, lines=known, **options)
    (tmp_path / runs.STATE).write_bytes(state)
    assert lines.train(tmp_path, lines=known, **options).steps == 1


def test_a_killed_run_leaves_a_whole_model_and_resumes_on_two_processes(collection, model_folder, tmp_path):
    arguments = ["lines", "train", collection, "-o", tmp_path, "--from", model_folder, "--minutes", "0.04", "--json"]
    program = [sys.executable, "-m", "ropewalk", *arguments, "--batch-size", "2", "--save-every", "0.01"]
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True) as first:
        assert any("(saved)" in line for line in first.stderr)
        time.sleep(0.05)
        first.kill()
    assert first.returncode == -signal.SIGKILL
    assert lines.load(tmp_path).model.characters == CHARACTERS
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    second = subprocess.run([*torchrun, *program[1:]], capture_output=True, text=True)
    assert second.stderr.count("resuming at step") == 1, second.stderr
    outcome = json.loads(second.stdout)
    assert outcome["steps"] < outcome["batches"] < 2 * outcome["steps"]


def test_a_full_disk_leaves_the_last_checkpoint(collection, model_folder, tmp_path, monkeypatch):
    known, sync, kept = lines.transcribed([collection]), os.fsync, {}

    def fail_once_saved(descriptor):
        if (tmp_path / "model.safetensors").exists():
            kept.update({name: (tmp_path / name).read_bytes() for name in ("model.safetensors", runs.STATE)})
            raise OSError(28, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr("os.fsync", fail_once_saved)
    with pytest.raises(OSError, match="cannot be written: No space"):
        lines.train(tmp_path, lines=known, start=model_folder, recipe=Recipe(steps=3, save_every=1e-9))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.name != "config.json"} == kept


def test_a_worse_model_does_not_replace_a_better_one(collection, model_folder, tmp_path, monkeypatch):
    rates, saved = iter([0.5, 0.2, 0.4]), []
    monkeypatch.setattr(lines.Score, "error_rate", property(lambda _: saved.append(0) or next(rates)))
    monkeypatch.setattr(checkpoint, "save", lambda *_: saved.append(1))
    recipe = Recipe(steps=3, batch_size=1, save_every=1e-9)
    assert (
        lines.train(tmp_path, lines=lines.transcribed([collection]), start=model_folder, recipe=recipe).error_rate
        == 0.2
    )
    assert saved == [0, 1, 0, 1, 0]


def test_train_grows_the_vocabulary_and_passes_over_bad_rows(command, collection, model_folder, tmp_path):
    folder = shutil.copytree(collection, tmp_path / "lines")
    with open(folder / "metadata.jsonl", "a", encoding="utf-8") as listing:
        listing.write('{"file_name": "01.png", "text": "寒"}\n{oops\n{"file_name": "gone.png", "text": "暑"}\n')
    options = ["-o", tmp_path / "model", "--from", model_folder, "--steps", 2, "--validation", collection]
    status, output, errors = command("train", folder, *options)
    assert status == 0
    assert "% error on the validation lines" in output
    assert "row 14" in errors
    assert "gone.png: No such file" in errors
    assert lines.load(tmp_path / "model").model.characters == CHARACTERS + "寒"
    before = weights(tmp_path / "model")
    assert "holds a finished model" in command("train", folder, *options)[2]
    assert weights(tmp_path / "model") == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "nothing to train on"),
        (["gone"], "gone does not exist"),
        (["--text", "text.txt"], "no font"),
        (["--minutes", "nan"], "minutes=nan"),
        (["--batch-size", 0], "batch_size=0"),
        (["--new", "tiny"], "neither a file nor one of the presets"),
        (["-o", "."], "is not empty"),
    ],
)
def test_train_names_a_mistake_in_one_line(command, model_folder, text, monkeypatch, options, message):
    monkeypatch.chdir(text.parent)
    status, _, errors = command("train", "-o", "model", *options, *["--from", model_folder] * ("--new" not in options))
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors


def test_two_runs_cannot_share_a_folder(collection, tmp_path):
    with runs.claimed(tmp_path), pytest.raises(ValueError, match="another run"):
        lines.train(tmp_path, lines=lines.transcribed([collection]), start=TINY)


def test_a_run_that_diverges_saves_no_model(collection, tmp_path):
    with pytest.raises(ValueError, match="lower the learning rate"):
        lines.train(
            tmp_path, lines=lines.transcribed([collection]), start=TINY, recipe=Recipe(steps=9, learning_rate=1e29)
        )
    assert not (tmp_path / "model.safetensors").exists()


def test_bfloat16_is_used_only_where_it_is_native(collection, font, tmp_path, monkeypatch):
    options = {"lines": lines.transcribed([collection])[:3], "fonts": [font], "start": TINY}
    for native in (False, True):
        monkeypatch.setattr(training, "is_native", lambda *_, native=native: native)
        lines.train(tmp_path / str(native), recipe=Recipe(steps=2, batch_size=1), **options)
    plain, mixed = (lines.load(tmp_path / name).model.connector.weight for name in ("False", "True"))
    assert 0 < (plain - mixed).abs().max() < 0.01


def test_an_epoch_holds_each_line_once(collection):
    examples = [(image, line.text) for line, image in loaded(lines.transcribed([collection]), 40, pytest.fail)]
    model = make_model()
    batches = Batches(model, examples, None, 3, seed=0)
    count = len(batches.edges) - 1
    epochs = [
        [model.spell(row[row > 0].tolist()) for number in numbers for row in batches.get(number).tokens]
        for numbers in (range(count), range(count, 2 * count))
    ]
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(text for _, text in examples)


def test_a_short_line_is_not_padded_to_a_long_one():
    batches = Batches(make_model(), [(Image.new("L", (40, height)), "天") for height in (60, 70, 400)], None, 12, 0)
    assert sorted((len(ink), ink.shape[1] > 100) for ink, _, _ in map(batches.get, (0, 1))) == [(1, True), (2, False)]


def test_a_character_is_looked_for_in_the_patches_that_hold_it():
    places = torch.tensor([[[0.625, 0.7, 0.35], [1.0, 0.5, 0.8], [0, 0, 0]]])
    note, main, unknown = _patch_weights(places, 8, 2, 2.0)[0].view(3, 8, 2)
    assert note[2, 1] > 0.95
    assert main[3:5].flatten().tolist() == pytest.approx([0.25] * 4, abs=0.01)
    assert not unknown.any()


def test_a_new_character_starts_beside_the_one_that_looks_like_it(font, tmp_path):
    twins = "寒來暑往秋收冬藏閏餘成歲"
    typecase, model = Typecase([font, make_font(tmp_path / "twins.ttf", twins)]), make_model()
    shapes.start_embeddings(model, 0, typecase)
    before = model.embedding.detach().clone()
    model.grow(twins)
    shapes.start_embeddings(model, len(CHARACTERS), typecase)
    new = model.embedding[[model.characters.index(each) + 1 for each in twins]]
    assert torch.cdist(new, before[1:]).argmin(1).tolist() == list(range(12))
    assert torch.equal(model.embedding[: len(before)], before)


@pytest.mark.parametrize("shape", [(20, 90), (90, 20)])
def test_muon_keeps_a_gradients_directions_and_evens_their_sizes(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    sizes = left.T @ _orthogonal(matrix).double() @ right.T
    assert (sizes - sizes.diagonal().diag()).abs().max() < 1e-4
    assert 0.6 < sizes.diagonal().min() < sizes.diagonal().max() < 1.25
