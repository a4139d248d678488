"""The long-context scalings: published values, and no state."""

import math

import pytest
import torch

import ropewalk as rw

from . import oracle
from .oracle import error, noise


def test_yarn_amplitude_is_derived_or_given_and_applied_once():
    q = noise(1, 1, 3, 64)
    for scaling, amplitude in (
        (rw.YaRN(4, 32_768), 1.138629),
        (rw.YaRN(64, 4096), 1.415888),
        (rw.YaRN(64, 4096, amplitude=1.0), 1.0),
    ):
        assert (rw.rope(64, scaling=scaling)(q, [0, 5, 9000]).norm() / q.norm()).item() == pytest.approx(amplitude)


def test_yarn_truncate():
    for options, expected in (({"truncate": False}, 1.29319e-4), ({}, 2.27948e-4)):
        rope = rw.rope(64, theta=150_000, scaling=rw.YaRN(32, 4096, **options))
        assert rope.frequencies[17, 0].item() == pytest.approx(expected, rel=1e-5)


def test_deepseeks_yarn_moves_the_amplitude_into_the_softmax_scale():
    rope = rw.rope(64, scaling=rw.YaRN(40, 4096, mscale=0.707, mscale_all_dim=0.707))
    assert (rope.amplitude, rope.score_scale) == pytest.approx((1, (1 + 0.0707 * math.log(40)) ** 2))


def test_llama3_with_no_band_between_its_limits():
    ratios = rw.rope(128, scaling=rw.Llama3(16, high_freq_factor=1)).frequencies / rw.rope(128).frequencies
    assert ratios.flatten().tolist() == [1.0] * 50 + [1 / 16] * 14


def test_dynamic_ntk_depends_only_on_the_length_asked_for():
    rope = rw.rope(8, scaling=rw.DynamicNTK(2, 8))
    bases = [rope.at_length(length).frequencies[1, 0].item() ** -4 for length in (8, 9, 16, 4, 16)]
    assert bases == pytest.approx([10_000, 13_465.2, 43_267.5, 10_000, 43_267.5], abs=0.1)


def test_longrope_switches_just_past_the_original_length():
    rope = rw.rope(8, scaling=rw.LongRoPE([1] * 4, [4] * 4, 8, factor=4))
    assert [rope.at_length(length).frequencies[0, 0].item() for length in (8, 9, 8)] == [1, 0.25, 1]
    assert rope.at_length(8).amplitude == rope.at_length(9).amplitude == pytest.approx(math.sqrt(5 / 3))


@pytest.mark.parametrize(
    ("scaling", "frequencies"),
    [
        (rw.LongRoPE([1] * 4, [4] * 4, 8), oracle.plain(8) / 4),
        (rw.DynamicNTK(2, 8), oracle.plain(8, 1e4 * 2 ** (4 / 3))),
    ],
)
def test_chunks_of_one_request_share_one_regime(scaling, frequencies):
    rope, k = rw.rope(8, scaling=scaling).at_length(12), noise(1, 2, 12, 8)
    chunks = [rope(k[:, :, positions], positions) for positions in torch.arange(12).split(4)]
    assert error(torch.cat(chunks, 2), oracle.rotate(k, range(12), frequencies)) < oracle.BOUND
    assert rope.at_length(4) is rope


def test_an_open_length_refuses_every_use(either_device):
    rope, k = rw.rope(8, scaling=rw.DynamicNTK(2, 8)).to("cpu"), noise(1, 1, 1, 8)
    for use in (lambda: rope(k, [0]), lambda: rope.shift(k, 1), lambda: rope.frequencies):
        with pytest.raises(ValueError, match=r"DynamicNTK.*at_length"):
            use()
