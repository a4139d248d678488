"""Angles stay exact at far positions, whatever cast or mode is in force."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ropewalk as rw

from . import oracle
from .oracle import BOUND, DIM, HEADS, SCHEMES, error, noise

every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)


def cosines(rope, positions):
    return rope.phases(positions).cos_sin()[0].flatten(0, 2)


@every_scheme
def test_every_scheme_is_within_the_bound_up_to_ten_million(scheme, either_device):
    positions, q, k = scheme.positions(), noise(2, 2 * HEADS, 96, DIM), noise(2, HEADS, 96, DIM, seed=1)
    for got, x in zip(scheme.build()(q, k, positions), (q, k), strict=True):
        assert got.dtype is torch.float32
        assert error(got, scheme.expected(x, positions)) < BOUND


@every_scheme
def test_float64_input_keeps_its_digits(scheme):
    positions, q = scheme.positions(), noise(2, HEADS, 96, DIM).double()
    # The angles' own rounding, at 1e7 radians, is 1e-9.
    assert error(scheme.build().phases(positions).rotate(q), scheme.expected(q, positions)) < 1e-7


def test_every_position_up_to_ten_million():
    rope = rw.rope(4, theta=3.0)
    for start in range(0, 10_000_001, 1 << 20):
        positions = torch.arange(start, start + (1 << 20))
        angles = positions[:, None] * torch.from_numpy(oracle.plain(4, 3.0))[:, 0]
        cos, sin = (each[0, :, 0] for each in rope.phases(positions).cos_sin())
        assert torch.hypot(cos - angles.cos(), sin - angles.sin()).max() < 6e-8


def test_a_million_values_at_the_far_end(either_device):
    positions, q = torch.arange(10_000_001 - 2048, 10_000_001), noise(1, 4, 2048, 128)
    assert error(rw.rope(128, theta=5e5)(q, positions), oracle.rotate(q, positions, oracle.plain(128, 5e5))) < BOUND


@every_scheme
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casts_and_autocast_change_nothing(scheme, dtype):
    positions, q = scheme.positions(tokens=8), noise(2, HEADS, 8, DIM)
    model = torch.nn.Sequential(scheme.build())
    expected = model[0](q, positions)
    with torch.autocast("cpu", dtype):
        assert torch.equal(model[0](q, positions), expected)
    assert torch.equal(model.to(dtype)[0](q, positions), expected)
    assert torch.equal(copy.deepcopy(model).float()[0](q, positions), expected)


@pytest.mark.parametrize("backend", ["numba", "reference"])
def test_known_cosines_under_low_precision_settings(backend, either_device):
    rope, before = rw.rope(128).to(torch.bfloat16), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with rw.backend(backend), torch.autocast("cpu", torch.bfloat16):
            cos = cosines(rope, torch.arange(4096).expand(2, -1))[4096:]
    finally:
        torch.set_float32_matmul_precision(before)
    expected = [-0.039791, 0.819306, 0.562379, -0.391940, 0.776572]
    assert cos[[256, 257, 1000, 1001, 2049], 0].tolist() == pytest.approx(expected, abs=1e-6)
    assert cos[4095, 1].item() == pytest.approx(-0.7424, abs=1e-4)


@pytest.mark.parametrize("name", ["rope", "ntk", "dynamic", "llama3", "yarn", "longrope"])
def test_the_fastest_pair_does_not_drift(name):
    rope = SCHEMES[name].build()
    cos = cosines(rope, [40, 2000, 131_071])[:, 0] / rope.amplitude
    assert cos.tolist() == pytest.approx([math.cos(40), math.cos(2000), -0.817983], abs=1e-6)


def test_python_floats_are_not_rounded_to_float32():
    assert cosines(rw.rope(2), [5_000_000.3]).item() == pytest.approx(math.cos(5_000_000.3), abs=1e-7)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.float16, torch.float32])
def test_any_dtype_of_positions(dtype, either_device):
    positions, q = torch.tensor([0, 3, 255]), noise(1, 1, 3, 8)
    assert error(rw.rope(8)(q, positions.to(dtype)), oracle.rotate(q, positions, oracle.plain(8))) < BOUND


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 3)),
    spare=st.tuples(st.integers(0, 5), st.integers(0, 5)),
    pairing=st.sampled_from(["half", "adjacent"]),
    reach=st.sampled_from([1, 1e3, 1e7]),
    seed=st.integers(0, 2**16),
)
def test_any_frequencies_match_the_definition_and_scores_are_relative(sizes, spare, pairing, reach, seed):
    (heads, pairs, axes), options = sizes, {"pairing": pairing, "rotary_offset": spare[0]}
    frequencies, width = noise(*sizes, seed=seed), 2 * pairs + sum(spare)
    rope = rw.Rotary(frequencies, head_dim=width, **options)
    q, k = noise(2, 2, 2 * heads, 5, width, seed=seed)
    positions = (noise(2, 5, axes, seed=seed + 1).double() * reach).squeeze(-1)
    near, far = rope(q, k, positions), rope(q, k, positions + 1_234_567)
    assert error(near[0], oracle.rotate(q, positions, frequencies, **options)) < BOUND
    np.testing.assert_allclose(near[0] @ near[1].mT, far[0] @ far[1].mT, atol=2e-5)
