"""MLX is held to the same reference, bound and errors as PyTorch."""

import re

import numpy as np
import pytest
import torch

import ropewalk as rw
from tests.rotary import oracle
from tests.rotary.oracle import BOUND, DIM, HEADS, SCHEMES, error, noise

mx = pytest.importorskip("mlx.core")
from ropewalk.mlx import convert  # noqa: E402

every_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)


def array(tensor):
    return mx.array(tensor.numpy())  # float64 becomes float32


@every_scheme
@pytest.mark.parametrize("on_host", [False, True])
def test_every_scheme_is_within_the_bound_up_to_ten_million(scheme, on_host):
    q, k = noise(2, 2 * HEADS, 96, DIM), noise(2, HEADS, 96, DIM, seed=1)
    positions = scheme.positions() if on_host else array(scheme.positions())
    for got, x in zip(convert(scheme.build())(array(q), array(k), positions), (q, k), strict=True):
        assert got.dtype == mx.float32
        assert error(got, scheme.expected(x, positions)) < BOUND


def test_inside_mx_compile():
    scheme, q = SCHEMES["yarn"], noise(2, HEADS, 960, DIM)
    positions = array(scheme.positions(tokens=960))
    assert error(mx.compile(convert(scheme.build()))(array(q), positions), scheme.expected(q, positions)) < BOUND


@pytest.mark.parametrize("name", ["partial", "falcon"])
def test_tokens_first_and_packed(name):
    scheme, q = SCHEMES[name], noise(2, 2 * HEADS, 5, DIM)
    positions = scheme.positions(tokens=5)[0]
    phases, expected = convert(scheme.build()).phases(positions), scheme.expected(q, positions)
    assert error(phases.rotate(array(q).swapaxes(1, 2), token_dim=1).swapaxes(1, 2), expected) < BOUND
    assert error(phases.rotate(array(q)[0].swapaxes(0, 1), token_dim=0).swapaxes(0, 1), expected[0]) < BOUND
    assert error(phases.rotate(array(q)[0], token_dim=1), expected[0]) < BOUND


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_half_precision_is_rounded_once(name):
    scheme, q = SCHEMES["rope"], noise(2, HEADS, 96, DIM).to(getattr(torch, name))
    got = convert(scheme.build())(array(q.float()).astype(getattr(mx, name)), scheme.positions())
    assert got.dtype == getattr(mx, name)
    expected, half_step = scheme.expected(q, scheme.positions()), torch.finfo(q.dtype).eps / 2
    np.testing.assert_allclose(np.array(got.astype(mx.float32)), expected, rtol=half_step, atol=BOUND)


@pytest.mark.parametrize("pairing", ["half", "adjacent"])
def test_near_positions_equal_mx_fast_rope(pairing):
    q = array(noise(1, 2, 9, 48))
    expected = mx.fast.rope(q, 32, traditional=pairing == "adjacent", base=1e4, scale=1.0, offset=3)
    assert error(convert(rw.rope(48, rotary_dim=32, pairing=pairing))(q, mx.arange(3, 12)), expected) < 1e-5


def test_the_gradient_turns_back():
    rotate, weights, positions = convert(rw.rope(8)), noise(1, 1, 3, 8), np.array([0, 5, 9_999_999])
    gradient = mx.grad(lambda q: (rotate(q, positions) * array(weights)).sum())(mx.ones((1, 1, 3, 8)))
    assert error(gradient, oracle.rotate(weights, -positions, oracle.plain(8))) < BOUND


def test_a_bad_position_spoils_only_its_token():
    out = convert(rw.rope(8))(mx.ones((1, 1, 4, 8)), mx.array([1.0, np.nan, np.inf, 2.0]))
    assert mx.isnan(out).sum(-1).flatten().tolist() == [0, 8, 8, 0]


def test_no_tokens():
    assert convert(rw.rope(8))(mx.ones((1, 2, 0, 8)), mx.arange(0)).shape == (1, 2, 0, 8)


@pytest.mark.parametrize(
    ("rope", "shape", "positions"),
    [
        (rw.rope(8), (1, 2, 3, 6), [0, 1, 2]),
        (rw.rope(8), (1, 2, 3, 8), [0, 1]),
        (rw.rope(8), (3, 8), [0, 1, 2]),
        (rw.rope(8), (1, 2, 1, 8), [[0], [1]]),
        (rw.rope(8), (1, 2, 1, 8), [np.nan]),
        (rw.rope(8), (1, 2, 1, 8), [True]),
        (rw.mrope(8), (1, 2, 1, 8), [[0, 1]]),
        (rw.golden_gate(8, heads=2), (1, 2, 1, 8), [[0, 1]]),
        (rw.golden_gate(8, heads=4), (1, 2, 1, 8), [[0.0, 1.0]]),
        (rw.rope(8, scaling=rw.DynamicNTK(2, 8)), (1, 2, 1, 8), [0]),
    ],
)
def test_errors_are_those_of_pytorch(rope, shape, positions):
    with pytest.raises((ValueError, TypeError)) as expected:
        rope(torch.zeros(shape), positions)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        convert(rope)(mx.zeros(shape), positions)


def test_wrong_types():
    rotate = convert(rw.rope(8))
    for message, call in {
        "rope is a int": lambda: convert(8),
        "q is a Tensor": lambda: rotate(torch.zeros(1, 1, 1, 8), [0]),
        "k has dtype mlx.core.int32": lambda: rotate(mx.zeros((1, 1, 1, 8)), mx.zeros((1, 1, 1, 8), mx.int32), [0]),
        "positions has dtype mlx.core.bool": lambda: rotate.phases(mx.array([True])),
    }.items():
        with pytest.raises(TypeError, match=message):
            call()
