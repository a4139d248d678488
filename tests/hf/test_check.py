"""`ropewalk check` and the loading behind it."""

import functools
import json

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import ropewalk as rw
from ropewalk import _timing
from ropewalk.cli import main
from ropewalk.hf import comparing
from tests.families import build


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr(comparing, "compare", functools.partial(_timing.compare, block=0))


@pytest.fixture
def folder(tmp_path):
    build("llama").model.save_pretrained(tmp_path)
    return tmp_path


def rows(capsys, folder, *options):
    assert main(["check", str(folder), "--json", "--device", "cpu", *options]) == 0
    return {row["measure"]: row for row in json.loads(capsys.readouterr().out)["rows"]}


def test_it_writes_before_and_after_and_prints_the_table(folder, capsys):
    words = tokenizers.models.WordLevel({"?": 0, "the": 1} | {f"w{n}": n for n in range(2, 256)}, "?")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    assert main(["check", str(folder)]) == 0
    lines = capsys.readouterr().out.splitlines()
    stock, patched = (
        next(line[9:] for line in lines if line.startswith(f"{name:9}'")) for name in ("stock", "patched")
    )
    assert stock == patched != "''"
    assert lines[-1].startswith("whole model, next token")


@pytest.mark.parametrize("family", ["llama", "qwen3_vl", "deepseek_v3", "gemma3", "modernbert", "pixtral"])
def test_far_positions_are_exact_only_after(family, tmp_path, capsys):
    build(family).model.save_pretrained(tmp_path)
    far = rows(capsys, tmp_path)["rotation error from position 1,000,000"]
    assert far["patched"] < 2e-6 < 1e-3 < far["stock"]


def test_a_stock_table_that_ends_has_no_far_figure(tmp_path, capsys):
    build("gptj").model.save_pretrained(tmp_path)
    assert rows(capsys, tmp_path)["rotation error from position 1,000,000"]["stock"] is None


def test_an_alibi_model_has_only_the_whole_models_rows(tmp_path, capsys):
    config = transformers.BloomConfig(n_layer=1, hidden_size=16, n_head=2, vocab_size=50)
    transformers.BloomForCausalLM(config).save_pretrained(tmp_path)
    assert [name.split()[0] for name in rows(capsys, tmp_path)] == ["largest", "whole", "whole"]


@pytest.mark.parametrize("native", [True, False])
def test_half_precision_is_kept_only_where_it_is_native(tmp_path, monkeypatch, native):
    build("llama").model.bfloat16().save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native}, raising=False)
    model, tokenizer = rw.hf.load(tmp_path, device="cpu")
    assert (model.dtype, tokenizer) == (torch.bfloat16 if native else torch.float32, None)
    assert rw.hf.load(tmp_path, device="cpu", dtype="float16")[0].dtype is torch.float16


def pickled(folder):
    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def incomplete(folder):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def setting(**changes):
    def change(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return change


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "cannot be loaded"),
        (pickled, "model.safetensors"),
        (incomplete, "model.norm.weight"),
        (setting(model_type="homemade", auto_map={"AutoModel": "code.Model"}), "no remote code"),
        (setting(rope_parameters={"rope_type": "novel", "rope_theta": 1e4}), "novel"),
        (setting(hidden_size="wide"), "hidden_size"),
        (setting(vocab_size=7), "cannot be loaded"),
        (setting(num_hidden_layers=10**9), "over the limit"),
        (setting(num_key_value_heads=0), "cannot build"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "tokenizer"),
    ],
)
def test_a_mistake_ends_in_one_line(folder, capsys, damage, cause):
    damage(folder)
    assert main(["check", str(folder)]) == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("ropewalk check: ")
    assert cause in last


def test_a_scaling_added_by_an_editor_keeps_the_base(folder):
    setting(rope_parameters={"rope_type": "default", "rope_theta": 5e5})(folder)
    setting(rope_scaling={"type": "linear", "factor": 2.0})(folder)
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig")
    frequencies = rw.hf.load(folder, device="cpu")[0].model.rotary_emb.inv_freq
    torch.testing.assert_close(frequencies, rw.from_config(folder).frequencies[:, 0].float())
    assert frequencies[1].item() == pytest.approx(5e5 ** (-1 / len(frequencies)) / 2)


@pytest.mark.parametrize("device", ["toaster", "cuda:99"])
def test_a_device_that_is_not_there(folder, device):
    with pytest.raises(ValueError, match=f"device='{device}'"):
        rw.hf.load(folder, device=device)
