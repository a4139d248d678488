"""Which channels turn, by which axis, in each published scheme."""

from pathlib import Path

import numpy as np
import pytest
import torch
from rotary_embedding_torch import RotaryEmbedding, apply_rotary_emb
from safetensors.torch import load_file
from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3

import ropewalk as rw

from . import oracle
from .oracle import BOUND, DIM, HEADS, SCHEMES, error, noise

HALF = [-1.9841, 1.9599, 2.4624, 4.0198]
FALCON = load_file(Path(__file__).with_name("rope3d.safetensors"))  # from tiiuae/Falcon-Perception's own function


def turned(rope):
    return rope(torch.arange(1.0, rope.head_dim + 1).view(1, 1, 1, -1), [1]).flatten().tolist()


def test_the_two_pairings():
    assert turned(rw.rope(4)) == pytest.approx(HALF, abs=1e-4)
    assert turned(rw.rope(4, pairing="adjacent")) == pytest.approx([-1.1426, 1.9221, 2.9599, 4.0298], abs=1e-4)


def test_partial_rotation_takes_its_frequencies_from_the_rotary_width():
    assert turned(rw.rope(8, rotary_dim=4)) == pytest.approx([*HALF, 5, 6, 7, 8], abs=1e-4)


@pytest.mark.parametrize("pairing", ["half", "adjacent"])
@pytest.mark.parametrize(("allocation", "seen"), [("chunked", [1, 1, 2, 2, 3, 3]), ("interleaved", [1, 2, 3, 1, 2, 3])])
def test_each_pair_follows_its_axis(pairing, allocation, seen):
    cos, sin = rw.mrope(12, sections=[2, 2, 2], allocation=allocation, pairing=pairing).phases([[1, 2, 3]]).cos_sin()
    assert (torch.atan2(sin, cos).flatten().numpy() / oracle.plain(12)[:, 0]).tolist() == pytest.approx(seen)


@pytest.mark.parametrize("allocation", ["chunked", "interleaved"])
def test_mrope_is_exactly_rope_on_text(allocation):
    q, positions, scaling = noise(1, 2, 50, 128), torch.arange(50) * 200_003, rw.YaRN(4, 4096)
    three = rw.mrope(128, sections=(24, 20, 20), allocation=allocation, scaling=scaling)
    assert torch.equal(three(q, positions[:, None].expand(-1, 3)), rw.rope(128, scaling=scaling)(q, positions))


@pytest.mark.parametrize(
    ("module", "config", "sections", "allocation"),
    [
        (qwen2.Qwen2VLRotaryEmbedding, qwen2.Qwen2VLTextConfig, [16, 24, 24], "chunked"),
        (qwen3.Qwen3VLTextRotaryEmbedding, qwen3.Qwen3VLTextConfig, [24, 20, 20], "interleaved"),
    ],
)
def test_mrope_equals_transformers(module, config, sections, allocation):
    stock = module(config(rope_parameters={"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}))
    positions, (q, k) = (noise(2, 9, 3).abs() * 20).long(), noise(2, 2, 3, 9, 128)
    expected = qwen3.apply_rotary_pos_emb(q, k, *stock(q, positions.permute(2, 0, 1)))
    got = rw.mrope(128, sections=sections, allocation=allocation)(q, k, positions)
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=0)


def test_axial_equals_the_vision_tower_of_qwen3_vl():
    stock, positions = qwen3.Qwen3VLVisionRotaryEmbedding(qwen3.Qwen3VLVisionConfig()), rw.grid(3, 7)
    q, k = noise(2, 21, 4, 72)
    expected = qwen3.apply_rotary_pos_emb_vision(q, k, *stock(q, positions))
    torch.testing.assert_close(rw.axial(72)(q, k, positions, token_dim=0), expected)


@pytest.mark.parametrize(
    ("theirs", "scaling"),
    [({}, None), ({"interpolate_factor": 2.5}, rw.Linear(2.5)), ({"theta_rescale_factor": 3.0}, rw.NTK(3))],
)
def test_rope_equals_rotary_embedding_torch(theirs, scaling):
    q = noise(2, 3, 11, 48)
    expected = RotaryEmbedding(32, **theirs).rotate_queries_or_keys(q, offset=4)
    got = rw.rope(48, rotary_dim=32, pairing="adjacent", scaling=scaling)(q, torch.arange(4, 15))
    torch.testing.assert_close(got, expected)


def test_three_axes_equal_rotary_embedding_torch():
    q, positions = noise(1, 2, 24, 36), torch.cartesian_prod(*map(torch.arange, (2, 3, 4)))
    expected = apply_rotary_emb(RotaryEmbedding(12).get_axial_freqs(2, 3, 4).flatten(0, 2), q)
    torch.testing.assert_close(rw.axial(36, axes=3, pairing="adjacent")(q, positions), expected)


def test_anandasky_decoder_through_decoding():
    rope, lay = rw.mrope(128, theta=1e6), rw.layout([rw.Image(4, 2), rw.Image(1, 2), rw.Text(2)], scheme="anandasky")
    patches = [(0, row, col) for rows in (4, 1) for row in range(rows) for col in range(2)]
    positions, q = [*patches, *[(p, p, p) for p in range(4, 9)]], noise(1, 2, 15, 128)
    expected = oracle.rotate(q, positions, oracle.on_axes(oracle.plain(128, 1e6), [k % 3 for k in range(64)]))
    steps = [rope(q[:, :, 12 + n : 13 + n], lay.next(1, after=n)) for n in range(3)]
    assert (rope.frequencies != 0).sum(0).tolist() == [22, 21, 21]
    assert error(torch.cat([rope(q[:, :, :12], lay.positions), *steps], 2), expected) < BOUND


def test_anandasky_encoder_with_cls_and_registers():
    positions = [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 1), (2, 2), (3, 1), (3, 2)]
    q = noise(1, 2, 9, DIM)
    got = rw.axial(DIM)(q, rw.grid(3, 2, cls=True, registers=2))
    assert error(got, SCHEMES["axial"].expected(q, positions)) < BOUND
    assert torch.equal(got[:, :, 0], q[:, :, 0])


def test_falcon_equals_upstream(either_device):
    rope = rw.concat(rw.rope(16, pairing="adjacent"), rw.Rotary(FALCON["freqs_golden"], pairing="adjacent"))
    positions = rw.layout([rw.Text(3), rw.Image(3, 5), rw.Text(4)], scheme="falcon").positions
    assert torch.equal(positions[:, 0], FALCON["pos_t"][0].double())
    torch.testing.assert_close(positions[:, 1:].float(), FALCON["pos_hw"][0], atol=2e-7, rtol=0)
    q, k = rope(FALCON["q"], FALCON["k"], positions, token_dim=1)
    torch.testing.assert_close((q, k), (FALCON["q_out"], FALCON["k_out"]), atol=1e-5, rtol=0)
    text = ~FALCON["is_patch"].bool()
    assert torch.equal(q[text][..., 16:], FALCON["q"][text][..., 16:])


def test_golden_gate_in_three_dimensions_with_still_pairs():
    frequencies = rw.golden_gate(16, heads=2, axes=3, min_freq=1, max_freq=32, zero_fraction=0.25).frequencies
    assert error(frequencies.norm(dim=-1), [[0, 0, 1, 2, 4, 8, 16, 32]] * 2) < 1e-12
    ratio = 1.2207440846057595  # the real root of g**4 = g + 1
    direction = torch.special.ndtri(torch.tensor([11 * ratio**-power % 1 for power in (1, 2, 3)]))
    assert error(frequencies[1, 2], direction / direction.norm()) < 1e-5


def test_sinusoidal_in_both_orders():
    positions = np.array([[0, 7, 9_999_999], [-3, 1, 2]])
    angles = positions[..., None] * oracle.plain(10, 500.0)[:, 0]
    waves = np.stack((np.sin(angles), np.cos(angles)), -1)
    assert error(rw.sinusoidal(positions, 10, theta=500), waves.reshape(2, 3, 10)) < 1e-7
    assert error(rw.sinusoidal(positions, 10, theta=500, pairing="half"), waves.swapaxes(2, 3).reshape(2, 3, 10)) < 1e-7
    assert rw.sinusoidal([1], 4, dtype=torch.bfloat16).dtype is torch.bfloat16


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_shifted_keys_equal_keys_encoded_there(scheme, either_device):
    rope, k = scheme.build(), noise(2, HEADS, 6, DIM)
    start, delta = scheme.positions(tokens=6), scheme.positions(tokens=6, seed=1)
    for each in (delta, delta[0], delta[1, 3], delta.flatten()[-1].item()):  # per token and row, token, axis, and one
        assert error(rope.shift(rope(k, start), each), scheme.expected(k, start + each)) < BOUND


def test_shift_keeps_the_norm_under_yarn_in_any_layout():
    rope, k = rw.rope(8, scaling=rw.YaRN(4, 64)), noise(3, 2, 8)
    moved = rope.shift(rope(k, [10] * 3, token_dim=0), -4, token_dim=0)
    torch.testing.assert_close(moved, rope(k, [6] * 3, token_dim=0))
    assert (moved.norm() / k.norm()).item() == pytest.approx(1.138629)


def test_a_sinusoidal_table_has_gradients_after_one_made_in_inference_mode():
    with torch.inference_mode():
        rw.sinusoidal([1.0], 2, theta=7)
    positions = torch.tensor([0.5], requires_grad=True)
    rw.sinusoidal(positions, 2, theta=7)[0, 0].backward()
    torch.testing.assert_close(positions.grad, positions.detach().cos())
