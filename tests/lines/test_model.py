"""The model against transformers' Qwen3, a plain float64 encoder, and decoding without a cache."""

import json
import shutil
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image

from ropewalk.apps.lines import PRESETS, Config, checkpoint, decoding
from ropewalk.apps.lines.config import END
from ropewalk.apps.lines.decoding import transcribe
from ropewalk.apps.lines.images import scaled, to_ink
from ropewalk.apps.lines.model import Model
from tests.lines.makers import CHARACTERS, EXAMPLE, EXAMPLE_TEXT, TINY, make_model
from tests.lines.qwen3 import as_qwen3


def unwatched(*_):
    pass


@pytest.mark.parametrize("positions", ["mrope", "1d"])
@torch.no_grad()
def test_the_decoder_is_qwen3_at_anandasky_positions(positions):
    model = make_model(replace(TINY, positions=positions))
    prefix, tokens = torch.randn(2, 5 * 2, 32), torch.randint(len(CHARACTERS), (2, 4))
    places = [(0, row, column) for row in range(5) for column in range(2)] + [(n, n, n) for n in range(5, 9)]
    if positions == "1d":
        places = [(n, n, n) for n in range(14)]
    inputs = torch.cat((prefix, model.embed(tokens)), 1).double()
    expected = as_qwen3(model).double()(
        inputs_embeds=inputs,
        position_ids=torch.tensor(places).T[:, None].expand(3, 2, 14),
        attention_mask=torch.ones(2, 14),
    )
    assert (model.write(prefix, tokens, unwatched) - expected.last_hidden_state[:, 10:]).abs().max() < 1e-4


@torch.no_grad()
def test_the_encoder_is_a_vit_over_ten_pixel_patches_with_axial_rope():
    model, ink = make_model(replace(TINY, stem=(), merge=1)), torch.randn(1, 30, 40)
    got, block = model.see(ink)[0], model.double().encoder[0]
    patches = ink.double().view(3, 10, 4, 10).transpose(1, 2).reshape(12, 100)
    x = torch.cat((model.extra_tokens[0], patches @ model.stem.project.weight.flatten(1).T + model.stem.project.bias))
    places = torch.tensor([(0, 0), (0, 1), *((row, column) for row in (1, 2, 3) for column in (1, 2, 3, 4))])
    angles = (places[..., None] * 100 ** -(torch.arange(4).double() / 4)).flatten(1)

    def turned(heads):
        z = torch.complex(*heads.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat((z.real, z.imag), -1)

    q, k, v = block.qkv(block.attention_norm(x)).view(14, 3, 2, 16).permute(1, 2, 0, 3)
    mixed = (turned(block.q_norm(q)) @ turned(block.k_norm(k)).mT / 4).softmax(-1) @ v
    x = x + block.out(mixed.transpose(0, 1).flatten(1))
    gate, up = block.gate_up(block.mlp_norm(x)).chunk(2, -1)
    x = x + block.down(F.silu(gate) * up)
    assert (got[0] - model.connector(model.encoder_norm(x[2:]))).abs().max() < 1e-4


@pytest.mark.parametrize("positions", ["mrope", "1d"])
@pytest.mark.parametrize(("tokens_in_a_pass", "pixels"), [(1, 10**6), (20, 20_000), (100, 1)])
@torch.no_grad()
def test_a_cached_batch_of_mixed_heights_reads_as_each_line_alone_without_a_cache(
    positions, tokens_in_a_pass, pixels, monkeypatch
):
    monkeypatch.setattr(decoding, "_TOKENS_IN_A_PASS", tokens_in_a_pass)
    monkeypatch.setattr(decoding, "_PIXELS_AT_ONCE", pixels)
    model = make_model(replace(TINY, positions=positions))
    inks = [torch.randn(height, 40) * 9 for height in (10, 90, 90, 40, 200, 20, 130, 40)]
    readings = transcribe(model, inks)
    for ink, reading in zip(inks, readings, strict=True):
        tokens = [CHARACTERS.index(each) + 1 for each in reading.text]
        states = model.write(*model.see(ink[None]), torch.tensor([[END, *tokens]]), unwatched)
        choices = model.logits(states)[0].log_softmax(-1)
        assert choices.argmax(-1).tolist()[:-1] == tokens
        assert choices[-1].argmax() == END or len(tokens) == 2 + 7 * len(ink) // 40
        assert reading.confidence == pytest.approx(
            choices[range(len(choices)), [*tokens, END]].mean().exp().item(), rel=1e-3
        )
    assert len({len(each.text) for each in readings}) > 3


def test_right_guesses_save_passes():
    model, passes = checkpoint.load(), []
    model.decoder[0].register_forward_hook(lambda *_: passes.append(1))
    assert transcribe(model, [to_ink(scaled(Image.open(EXAMPLE), 40))])[0].text == EXAMPLE_TEXT
    assert len(passes) < len(EXAMPLE_TEXT)


def test_the_large_preset_has_about_626_million_parameters():
    with torch.device("meta"):
        model = Model(PRESETS["large"], "".join(map(chr, range(0x4E00, 0x4E00 + 10_000))))
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(626e6, rel=0.005)
    assert (model.config.decoder.head_dim, model.config.decoder.theta) == (128, 1e6)


def test_growing_keeps_the_known_characters():
    model = make_model()
    before = model.embedding.detach().clone()
    model.grow("天張寒張")
    assert model.characters == CHARACTERS + "寒張"
    assert torch.equal(model.embedding[:-2], before)


def test_a_saved_model_reads_as_it_did(model_folder):
    inks = [torch.randn(70, 40)]
    assert len({path.stat().st_mode for path in model_folder.iterdir()}) == 1  # so that others can read the weights too
    assert transcribe(checkpoint.load(model_folder), inks) == transcribe(make_model(), inks)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.update(version=2), "format version 2"),
        (lambda config: config.pop("format"), "not a model of `ropewalk lines`"),
        (lambda config: config.update(characters="天"), "differ in embedding"),
        (lambda config: config.update(characters="天天"), "without repeats"),
        (lambda config: config.update(characters=""), "not empty"),
        (lambda config: config.update(characters="\ud800" + CHARACTERS[1:]), "must be text"),
        (lambda config: config["sizes"].update(columns=10**6), "columns=1000000 must be at most"),
        (lambda config: config["sizes"].update(stem=[10**30] * 3), "must be at most"),
        (lambda config: config.pop("sizes"), "must be a JSON object"),
        (lambda config: config["sizes"].update(colums=4), "'colums' in the sizes is unknown"),
        (lambda config: config["sizes"]["decoder"].update(layers=10**9), "at most 200"),
        (lambda config: config["sizes"]["decoder"].update(width=65_536), "they differ in"),
        (lambda config: config["sizes"]["decoder"].update(key_heads=3), "multiple of key_heads"),
        (lambda config: config["sizes"]["encoder"].pop("theta"), "'theta' is missing from encoder"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(model_folder, tmp_path, change, message):
    path = shutil.copytree(model_folder, tmp_path / "model") / "config.json"
    change(config := json.loads(path.read_bytes()))
    path.write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        checkpoint.load(path.parent)


def test_damaged_weights_are_refused(model_folder, tmp_path):
    path = shutil.copytree(model_folder, tmp_path / "model") / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is damaged"):
        checkpoint.load(path.parent)
    checkpoint.write_tensors(path, weights | {"embedding": weights["embedding"] / 0})
    with pytest.raises(ValueError, match="embedding holds values that are not finite"):
        checkpoint.load(path.parent)


def test_sizes_come_from_a_preset_or_a_file(model_folder):
    assert Config.named(str(model_folder / "config.json")) == TINY
    assert Config.named("small") is PRESETS["small"]
    with pytest.raises(ValueError, match="small and large"):
        Config.named("medium")
