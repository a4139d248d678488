"""Bad arguments are named, with their value."""

import re

import pytest
import torch

import ropewalk as rw

Q = torch.zeros(2, 4, 3, 8)
ADJACENT = rw.rope(8, pairing="adjacent")


def adjacent(heads=1, **options):
    return rw.Rotary(torch.ones(heads, 2, 1), pairing="adjacent", **options)


def rounded():
    rope = rw.Rotary(torch.ones(4, 1))
    rope.frequencies = rope.frequencies.bfloat16()
    return rope


VALUES = {
    "head_dim=7 is odd": lambda: rw.rope(7),
    "rotary_dim=3 is odd": lambda: rw.rope(8, rotary_dim=3),
    "head_dim=8 cannot hold rotary_dim=4 at rotary_offset=5": lambda: rw.rope(8, rotary_dim=4, rotary_offset=5),
    "rotary_offset=-1": lambda: rw.rope(8, rotary_dim=4, rotary_offset=-1),
    "theta=0": lambda: rw.rope(8, theta=0),
    "theta=nan": lambda: rw.axial(8, theta=torch.nan),
    "pairing='interleaved' is unknown; use one of 'half', 'adjacent'": lambda: rw.rope(8, pairing="interleaved"),
    "sections=(2, 1, 1) needs allocation": lambda: rw.mrope(8, sections=(2, 1, 1)),
    "sections=(2, 2, 2) must be three counts": lambda: rw.mrope(8, sections=(2, 2, 2), allocation="chunked"),
    "sections=(16, 24, 24) cannot be": lambda: rw.mrope(128, sections=(16, 24, 24), allocation="interleaved"),
    "allocation='chunked' needs sections": lambda: rw.mrope(8, allocation="chunked"),
    "allocation='half'": lambda: rw.mrope(8, allocation="half"),
    "head_dim=8 cannot be shared among axes=3": lambda: rw.axial(8, axes=3),
    "min_freq=30": lambda: rw.golden_gate(8, heads=1, min_freq=30),
    "zero_fraction=2": lambda: rw.golden_gate(8, heads=1, zero_fraction=2),
    "heads=0": lambda: rw.golden_gate(8, heads=0),
    "frequencies has shape [4]": lambda: rw.Rotary(torch.ones(4)),
    "frequencies holds inf": lambda: rw.Rotary([[torch.inf]]),
    "frequencies has dtype torch.bfloat16": lambda: rounded()(Q, [0, 1, 2]),
    "amplitude=-1": lambda: rw.Rotary([[1]], amplitude=-1),
    "b has pairing='half'": lambda: rw.concat(ADJACENT, rw.rope(8)),
    "a rotates 4 of 8 channels": lambda: rw.concat(adjacent(head_dim=8), ADJACENT),
    "a has amplitude 2.0": lambda: rw.concat(adjacent(amplitude=2), ADJACENT),
    "a has frequencies for 2 heads and b for 3": lambda: rw.concat(adjacent(2), adjacent(3)),
    "a.at_length(n)": lambda: rw.concat(rw.rope(8, pairing="adjacent", scaling=rw.DynamicNTK(2, 8)), ADJACENT),
    "factor=0": lambda: rw.Linear(0),
    "original_length=1": lambda: rw.YaRN(2, 1),
    "beta_fast=0.5": lambda: rw.YaRN(2, 8, beta_fast=0.5),
    "mscale=nan": lambda: rw.YaRN(2, 8, mscale=torch.nan),
    "high_freq_factor=0.5": lambda: rw.Llama3(high_freq_factor=0.5),
    "long_factor=0": lambda: rw.LongRoPE([1], [0], 8),
    "short_factor has 1 numbers": lambda: rw.rope(8, scaling=rw.LongRoPE([1], [2], 8)),
    "length=0": lambda: rw.rope(8, scaling=rw.DynamicNTK(2, 8)).at_length(0),
    "positions has shape [3, 2, 3, 1]": lambda: ADJACENT(Q, torch.zeros(3, 2, 3, 1)),
    "positions has shape [3, 2, 5]; pass [tokens, 3] or": lambda: rw.mrope(8).phases(torch.zeros(3, 2, 5)),
    "positions holds nan": lambda: ADJACENT(Q, [0, torch.nan, 1]),
    "positions is on meta": lambda: adjacent().phases(torch.zeros(3, device="meta")),
    "but positions has 2": lambda: ADJACENT(Q, [0, 1]),
    "expand k first": lambda: rw.golden_gate(8, heads=4)(Q, Q[:, :2], rw.grid(1, 3, normalized=True)),
    "delta has shape [1, 2]": lambda: rw.mrope(8).shift(Q, [1, 2]),
    "dim=5 is odd": lambda: rw.sinusoidal([1], 5),
}
TYPES = {
    "head_dim=8.0": lambda: rw.rope(8.0),
    "theta='1e4'": lambda: rw.rope(8, theta="1e4"),
    "scaling={'type': 'yarn'}": lambda: rw.rope(8, scaling={"type": "yarn"}),
    "sections=4": lambda: rw.mrope(8, sections=4, allocation="chunked"),
    "short_factor=1": lambda: rw.LongRoPE(1, 2, 8),
    "truncate='false'": lambda: rw.YaRN(2, 8, truncate="false"),
    "frequencies is a str": lambda: rw.Rotary("fast"),
    "frequencies has dtype torch.complex64": lambda: rw.Rotary(torch.ones(2, 1, dtype=torch.complex64)),
    "b is a Tensor": lambda: rw.concat(ADJACENT, Q),
    "positions has dtype torch.bool": lambda: ADJACENT(Q, torch.ones(3, dtype=torch.bool)),
    "positions is a NoneType": lambda: ADJACENT(Q),
    "rw.grid(rows, cols, normalized=True)": lambda: rw.golden_gate(8, heads=4)(Q, rw.grid(1, 3)),
    "dtype=torch.int64": lambda: ADJACENT.phases([0], dtype=torch.int64),
}


@pytest.mark.parametrize("message", VALUES | TYPES)
def test_the_error_names_the_argument(message):
    with pytest.raises(ValueError if message in VALUES else TypeError, match=re.escape(message)):
        (VALUES | TYPES)[message]()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rw.grid(2, 2, normalized="false"), TypeError, "normalized='false'"),
        (lambda: rw.golden_gate(8, heads=2, learnable="no"), TypeError, "learnable='no'"),
        (lambda: rw.rope(2**40), ValueError, "at most 65,536"),
        (lambda: rw.alibi_slopes(2**40), ValueError, "at most 65,536"),
        (lambda: rw.Linear(1e-320), ValueError, "factor=1e-320 must be between"),
        (lambda: rw.rope(8, theta=2**2000), ValueError, "between 1e-30 and 1e30"),
    ],
)
def test_what_would_be_misread_overflow_or_exhaust_memory_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
