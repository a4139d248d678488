import errno
import json
import math
import os
import random
import signal

import pytest
import tokenizers
import torch
import transformers

import ropewalk as rw
from ropewalk.cli import main
from ropewalk.hf.long import measuring, memory
from ropewalk.hf.long.findings import Findings, Point, Run
from ropewalk.hf.long.passkeys import PassKey
from ropewalk.hf.long.plot import draw

from .census import assert_same, logits
from .test_extend import small

WORDS = ["?", *"0123456789.", "The", "the", "pass", "key", "is", "Remember", "it", "What", *"abcdefghijklmnopqrst"]
TEXT = " ".join(random.Random(0).choices(WORDS[20:], k=320))


def make_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    splitters = [tokenizers.pre_tokenizers.Whitespace(), tokenizers.pre_tokenizers.Digits(individual_digits=True)]
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(splitters)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def reader(kind="llama", **changes):
    return small(kind, **{"max_position_embeddings": 96, "num_hidden_layers": 1} | changes)


def measurement(model, **options):
    return measuring.Measurement(model, make_tokenizer(), TEXT, **{"length": 192, "keys": 2} | options)


@pytest.fixture(autouse=True)
def _few_stretches(monkeypatch):
    monkeypatch.setattr(measuring, "_STRETCHES", 4)


@pytest.fixture
def command(tmp_path, capsys):
    reader().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)

    def run(*options):
        capsys.readouterr()
        fixed = ["measure", tmp_path, "--length", 192, "--keys", 2, "--text", tmp_path / "text.txt"]
        return main([str(each) for each in (*fixed, *options)]), *capsys.readouterr()

    return run


def tail_perplexity(model, ids, count):
    losses = torch.nn.functional.cross_entropy(logits(model, ids)[0, :-1], ids[0, 1:], reduction="none")
    return pytest.approx(math.exp(losses[-count:].mean()), rel=1e-4)


def test_perplexities_are_those_of_one_pass_though_no_call_exceeds_a_chunk(monkeypatch):
    monkeypatch.setattr(measuring, "CHUNK", 16)
    model, sizes = reader(num_hidden_layers=2), []
    hook = model.lm_head.register_forward_hook(lambda _, given, __: sizes.append(given[0].shape[1]))
    measured = measurement(model, methods=["grouped", "yarn"])
    runs, ids = measured.run().runs, measured.ids
    hook.remove()
    assert max(sizes) == 16
    window = tail_perplexity(model, ids[:, 96:], 24)
    for method in ("none", "grouped", "yarn"):
        if method != "none":
            rw.extend(model, length=192, method=method)
        short, long = runs[method].points
        assert (short.length, short.perplexity) == (96, tail_perplexity(model, ids[:, :96], 24))
        assert (long.perplexity, long.window_perplexity) == (tail_perplexity(model, ids, 24), window)
        assert runs[method].by_position == [(n, tail_perplexity(model, ids[:, :n], 48)) for n in (48, 96, 144, 192)]


@pytest.mark.parametrize(
    ("settings", "reread"),
    [
        ({}, False),  # in one layer, a token's key and value do not depend on the others
        ({"num_hidden_layers": 2}, True),
        ({"kind": "mistral", "num_hidden_layers": 2, "sliding_window": 40}, False),  # rereads unasked
        ({"kind": "gemma2", "head_dim": 16, "layer_types": ["full_attention"]}, False),
    ],
)
def test_each_question_sees_the_text_with_its_own_key_alone(settings, reread, monkeypatch):
    model, seen = reader(**settings), {}
    monkeypatch.setattr(PassKey, "is_recalled", lambda key, found: seen.__setitem__(id(key), found) or True)
    measured = measurement(model, methods=["grouped"], reread=reread)
    assert measured.run().runs["grouped"].points[1].recalled == [True, True]
    rw.extend(model, length=192)
    assert [trial.start for trial in measured.trials] == [15, 43, 39, 115]
    for trial in measured.trials:
        ids = measured.ids[:, : trial.length].clone()
        ids[:, trial.start : trial.stop], ids[:, -measured.asking :] = trial.key.statement, trial.key.question
        assert_same(seen[id(trial.key)], logits(model, ids)[:, -measured.asking : -1])


def test_a_key_is_recalled_only_if_every_digit_is():
    key = PassKey.of(48213, make_tokenizer())
    written = key.question[:, 1:].clone()
    assert [WORDS[n] for n in written[0, -key.answer :]] == list("48213")
    for wrong, recalled in ((-6, True), (-5, False), (-1, False)):
        changed = written.index_fill(1, torch.tensor(wrong), 0)
        assert key.is_recalled(torch.nn.functional.one_hot(changed).float()) == recalled


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        ({"kind": "gpt2"}, {"methods": ["yarn"]}, {"none": [96], "yarn": []}),
        ({"kind": "bloom"}, {"trained_length": 96}, {"alibi": [96, 192]}),
        ({"kind": "mpt", "max_seq_len": 96}, {}, {"alibi": [96, 192]}),
        (
            {"kind": "lfm2", "num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
            {"methods": ["grouped"]},
            {"none": [96, 192], "grouped": [96, 192]},
        ),
        (
            {"kind": "gemma2", "head_dim": 16, "num_hidden_layers": 2, "sliding_window": 50},
            {"methods": ["grouped"]},
            {"none": [96, 192], "grouped": [96, 192]},
        ),
        ({"max_position_embeddings": 4096}, {"length": 320}, {"none": [80, 160, 320]}),
    ],
)
def test_other_kinds_of_model(settings, options, expected):
    findings = measurement(reader(**settings), **options).run()
    assert {name: [point.length for point in run.points] for name, run in findings.runs.items()} == expected
    assert findings.finished
    assert all(run.note for run in findings.runs.values() if len(run.points) < 2)


def test_a_method_that_has_collapsed_is_not_read_further():
    measured = measurement(reader(), methods=["none"])
    measured.findings.window_perplexities[96] = 1.0
    run = measured.run().runs["none"]
    assert (len(run.points), run.note) == (1, "stopped, having collapsed at 96")


def test_the_verdict_needs_both_recall_and_perplexity():
    def verdict(**results):
        runs = {
            name: Run(
                [Point(1000 << n, ratio, 1, [], [True] * hits + [False] * (10 - hits)) for n, (ratio, hits) in each],
                finished=True,
            )
            for name, each in ((name, enumerate(points)) for name, points in results.items())
        }
        return Findings({"model": "M", "lengths": [1000]}, runs).verdict()

    good = (1.05, 9)
    assert verdict(none=[good, (3, 9)], yarn=[good, good], grouped=[good, (1, 9)]).endswith(
        "2,000 tokens, with method grouped."
    )
    assert verdict(none=[good], yarn=[(1, 10), (1, 8)]) == "M can really use 1,000 tokens, with no extension."
    assert verdict(yarn=[(1, 8), good]).endswith("2,000 tokens, with method yarn, though it falls short at 1,000.")
    assert "none of the lengths" in verdict(none=[(1.2, 10)])


def test_the_command_prints_a_table_a_last_line_progress_and_a_plot(command, tmp_path):
    status, out, err = command("--plot", tmp_path / "plot.png")
    lines = out.splitlines()
    assert status == 0
    assert {line.split()[0] for line in lines[1:-2]} == {"none", "grouped", "yarn", "ntk", "linear"}
    assert lines[-1] == f"{tmp_path} can use none of the lengths tried; measure a shorter one."
    assert "100%" in err
    assert " left" in err
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_its_results_and_resumes(command, tmp_path, monkeypatch, interruption):
    options, advance, calls = ("--method", "yarn", "--json", "--save", tmp_path / "a"), measuring._Reading.advance, []

    def interrupted(reading, length):
        calls.append(length)
        if len(calls) == 4:
            os.kill(os.getpid(), interruption)
        return advance(reading, length)

    monkeypatch.setattr(measuring._Reading, "advance", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    try:
        status, out, _ = command(*options)
    finally:
        signal.signal(signal.SIGINT, before)
    kept = json.loads(out)
    assert (status, kept["finished"], kept["verdict"][:10]) == (130, False, "Unfinished")
    assert [len(run["points"]) for run in kept["runs"].values()] == [2, 1]
    assert json.loads((tmp_path / "a").read_text()) == kept
    resumed = json.loads(command(*options)[1])
    assert calls[4:] == [96, 192]
    assert resumed == json.loads(command(*options[:3])[1])
    assert "another keys" in command(*options, "--keys", 3)[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--length", 321), "the text has 320 tokens"),
        (("--length", 10**12), "GiB free"),
        (("--length", 40), "no room for a pass key"),
        (("--length", 0), "length=0"),
        (("--keys", 0), "keys=0"),
        (("--keys", 10**9), "over the limit"),
        (("--length", 90, "--method", "yarn"), "does not apply"),
        (("--text", "missing.txt"), "missing.txt"),
        (("--text", "model.safetensors"), "not UTF-8"),
        (("--plot", "plot.txt"), "must end in"),
        (("--plot", "missing/plot.png"), "cannot be written"),
        (("--save", "config.json"), "holds no measurement"),
    ],
)
def test_mistakes_are_refused_in_one_line_before_the_work(command, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measuring.Measurement, "run", lambda *_, **__: pytest.fail("it started"))
    status, out, err = command(*options)
    assert (status, out) == (1, "")
    assert message in err.splitlines()[-1]


def test_a_second_interruption_keeps_what_the_first_had_saved(command, tmp_path, monkeypatch):
    advance, calls, saved = measuring._Reading.advance, [], []

    def interrupted(reading, length):
        calls.append(advance(reading, length))
        if len(calls) in (2, 3):
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(measuring._Reading, "advance", interrupted)
    for _ in range(2):
        assert command("--method", "none", "--save", tmp_path / "a")[0] == 130
        saved.append(json.loads((tmp_path / "a").read_text()))
    assert saved[0] == saved[1]
    assert len(saved[1]["runs"]["none"]["points"]) == 1


@pytest.mark.parametrize("changes", [{"rms_norm_eps": 0.1}, {}], ids=["config", "weights"])
def test_saved_results_are_not_taken_for_a_checkpoint_that_has_changed(command, tmp_path, changes):
    command("--method", "none", "--save", tmp_path / "a")
    model = reader(**changes)
    model.lm_head.weight.data *= 1 if changes else 1.01
    model.save_pretrained(tmp_path)
    assert "another checkpoint" in command("--method", "none", "--save", tmp_path / "a")[2]


def test_a_file_that_names_no_checkpoint_resumes(command, tmp_path):
    command("--method", "none", "--save", tmp_path / "a")
    saved = json.loads((tmp_path / "a").read_text())
    del saved["setting"]["checkpoint"]
    saved["runs"]["none"]["note"] = "stored"
    (tmp_path / "a").write_text(json.dumps(saved))
    assert command("--method", "yarn", "--save", tmp_path / "a")[0] == 0
    assert json.loads((tmp_path / "a").read_text())["runs"]["none"] == saved["runs"]["none"]


def test_a_read_only_file_is_not_replaced(command, tmp_path, monkeypatch):
    (kept := tmp_path / "a.svg").write_text("kept")
    monkeypatch.setattr(os, "access", lambda path, mode: path != kept)  # root could write to any file
    assert "cannot be written" in command("--plot", kept)[2]
    assert kept.read_text() == "kept"


def test_a_full_disk_leaves_the_earlier_files_and_the_printed_results(command, tmp_path, monkeypatch):
    options = ("--save", tmp_path / "a", "--plot", tmp_path / "a.svg")
    command("--method", "none", *options)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    status, out, err = command("--method", "yarn", *options)
    assert (status, "Unfinished" in out, err.endswith("No space left on device\n")) == (1, True, True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_models_name_is_not_read_as_mathematics():
    findings = Findings({"model": r"$\x$", "lengths": [9], "trained_length": 9}, {"a": Run([Point(9, 1, 1, [], [])])})
    draw(findings).draw_without_rendering()
    assert r"$\x$" in findings.verdict()


def test_input_that_would_index_past_a_table_is_refused():
    with pytest.raises(ValueError, match="table of 96 positions"):
        measurement(reader("gpt2"), trained_length=128)
    with pytest.raises(ValueError, match="the model has 30 tokens"):
        measurement(reader(vocab_size=30))


def test_the_memory_estimate_is_near_the_caches_size(monkeypatch):
    model, length = reader(num_hidden_layers=40, num_key_value_heads=4), 10**6
    cache, size = rw.hf.prefill(model, torch.tensor([[1, 2]])).cache, 40 * 2 * 64 * 4 * length
    monkeypatch.setattr(memory, "free_memory", lambda _: 1.5 * size)
    memory.check_fits(model, cache, length, 96, 512)
    monkeypatch.setattr(memory, "free_memory", lambda _: size)
    with pytest.raises(MemoryError, match="length=1000000"):
        memory.check_fits(model, cache, length, 96, 512)
