"""Every scheme from its definition, in float64 and complex numbers, sharing no code with the package."""

import math
from typing import NamedTuple

import numpy as np
import torch

import ropewalk as rw

BOUND = 2e-6


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def error(got, expected):
    got = got.detach().double().numpy() if torch.is_tensor(got) else np.asarray(got, np.float64)
    assert got.shape == np.shape(expected)
    return np.abs(got - np.asarray(expected)).max()


def rotate(x, positions, frequencies, pairing="half", amplitude=1.0, rotary_offset=0):
    """x is [batch, heads, tokens, dim], and frequencies [pairs, axes] or [heads, pairs, axes]."""
    x, frequencies = x.detach().double().numpy().copy(), np.asarray(frequencies, np.float64)
    pairs, axes = frequencies.shape[-2:]
    frequencies = frequencies.reshape(-1, pairs, axes)
    frequencies = frequencies.repeat(x.shape[1] // len(frequencies), 0)
    angles = np.einsum("bta,hpa->bhtp", np.asarray(positions, np.float64).reshape(-1, x.shape[2], axes), frequencies)
    first = rotary_offset + np.arange(pairs) * (2 if pairing == "adjacent" else 1)
    second = first + (1 if pairing == "adjacent" else pairs)
    turned = (x[..., first] + 1j * x[..., second]) * amplitude * np.exp(1j * angles)
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def plain(dim, theta=10_000.0):
    return np.array([[theta ** (-2 * k / dim)] for k in range(dim // 2)])


def on_axes(frequencies, axis_of_pair, axes=3):
    return frequencies * np.eye(axes)[list(axis_of_pair)]


def yarn(dim, theta, factor, length):
    low, high = (dim * math.log(length / (2 * math.pi * turns)) / (2 * math.log(theta)) for turns in (32, 1))
    low, high = max(math.floor(low), 0), min(math.ceil(high), dim - 1)
    slowed = np.interp(np.arange(dim // 2), [low, high], [0, 1])[:, None]
    return plain(dim, theta) * (1 - slowed) + plain(dim, theta) / factor * slowed


def llama3(dim, theta, factor, length):
    kept = np.interp(length * plain(dim, theta) / (2 * math.pi), [1, 4], [0, 1])
    return plain(dim, theta) * kept + plain(dim, theta) / factor * (1 - kept)


def golden_gate(dim, heads, low=0.2, high=20.0):
    """(row, column) components; the cosine goes with the column."""
    angle = np.arange(heads * dim // 2).reshape(heads, -1) * math.pi * (math.sqrt(5) - 1) / 2
    return np.geomspace(low, high, dim // 2)[:, None] * np.stack((np.sin(angle), np.cos(angle)), -1)


def falcon(golden, theta=10_000.0):
    heads, pairs, _ = golden.shape
    frequencies = np.zeros((heads, 2 * pairs, 3))
    frequencies[:, :pairs, :1], frequencies[:, pairs:, 1:] = plain(2 * pairs, theta), golden
    return frequencies


class Scheme(NamedTuple):
    """How the package builds an encoding, and what its definition says."""

    build: object
    frequencies: np.ndarray
    options: dict = {}  # noqa: RUF012
    real_axes: int = 0  # how many of the last axes hold coordinates near -1 to 1

    def positions(self, batch=2, tokens=96, seed=0):
        """Near ones, and far ones of either sign up to 10,000,000."""
        axes, generator = self.frequencies.shape[-1], np.random.default_rng(seed)
        shape = (batch, tokens, axes)
        positions = (10 ** generator.uniform(0, 7, shape) * generator.choice([1, 1, -1], shape)).astype(np.int64)
        positions[0, 0], positions[0, 1] = 0, 10_000_000
        if self.real_axes:
            positions = positions.astype(np.float64)
            positions[..., -self.real_axes :] = generator.uniform(-2, 2, (batch, tokens, self.real_axes))
        return torch.from_numpy(positions if axes > 1 else positions[..., 0])

    def expected(self, x, positions):
        return rotate(x, positions, self.frequencies, **self.options)


DIM, HEADS = 64, 4
_ADJACENT = {"pairing": "adjacent"}
_TAIL = {"pairing": "adjacent", "rotary_offset": 40}
_DIVISORS = np.linspace(1, 9, DIM // 2)
_GOLDEN = 5 * noise(HEADS, DIM // 4, 2)
_FREE = noise(2, 10, 4).double() / 3

SCHEMES = {
    "rope": Scheme(lambda: rw.rope(DIM), plain(DIM)),
    "adjacent": Scheme(lambda: rw.rope(DIM, theta=5e5, **_ADJACENT), plain(DIM, 5e5), _ADJACENT),
    "partial": Scheme(lambda: rw.rope(DIM, rotary_dim=18, rotary_offset=5), plain(18), {"rotary_offset": 5}),
    "tail": Scheme(lambda: rw.rope(DIM, rotary_dim=24, **_TAIL), plain(24), _TAIL),
    "linear": Scheme(lambda: rw.rope(DIM, scaling=rw.Linear(3)), plain(DIM) / 3),
    "ntk": Scheme(lambda: rw.rope(DIM, scaling=rw.NTK(4)), plain(DIM, 1e4 * 4 ** (DIM / (DIM - 2)))),
    "dynamic": Scheme(
        lambda: rw.rope(DIM, scaling=rw.DynamicNTK(2, 100)).at_length(300), plain(DIM, 1e4 * 5 ** (DIM / (DIM - 2)))
    ),
    "yarn": Scheme(
        lambda: rw.rope(DIM, scaling=rw.YaRN(4, 4096)), yarn(DIM, 1e4, 4, 4096), {"amplitude": 1 + 0.1 * math.log(4)}
    ),
    "llama3": Scheme(lambda: rw.rope(DIM, theta=5e5, scaling=rw.Llama3()), llama3(DIM, 5e5, 8, 8192)),
    "longrope": Scheme(
        lambda: rw.rope(DIM, scaling=rw.LongRoPE([1] * 32, _DIVISORS, 4096, factor=8)).at_length(5000),
        plain(DIM) / _DIVISORS[:, None],
        {"amplitude": math.sqrt(1.25)},
    ),
    "anandasky": Scheme(lambda: rw.mrope(DIM, theta=1e6), on_axes(plain(DIM, 1e6), ([0, 1, 2] * 11)[:32])),
    "chunked": Scheme(
        lambda: rw.mrope(DIM, sections=(4, 6, 6), allocation="chunked", rotary_dim=32, **_ADJACENT),
        on_axes(plain(32), [0] * 4 + [1] * 6 + [2] * 6),
        _ADJACENT,
    ),
    "interleaved": Scheme(
        lambda: rw.mrope(DIM, sections=(12, 10, 10), allocation="interleaved"),
        on_axes(plain(DIM), [0, 1, 2] * 10 + [0, 0]),
    ),
    "axial": Scheme(lambda: rw.axial(DIM), on_axes(np.tile(plain(32), (2, 1)), [0] * 16 + [1] * 16, 2)),
    "golden_gate": Scheme(lambda: rw.golden_gate(DIM, heads=HEADS), golden_gate(DIM, HEADS), real_axes=2),
    "learned": Scheme(
        lambda: rw.Rotary(torch.tensor(plain(DIM)).float(), learnable=True), plain(DIM).astype(np.float32)
    ),
    "falcon": Scheme(
        lambda: rw.concat(rw.rope(DIM // 2, **_ADJACENT), rw.Rotary(_GOLDEN, **_ADJACENT)),
        falcon(_GOLDEN.numpy()),
        _ADJACENT,
        real_axes=2,
    ),
    "free": Scheme(lambda: rw.Rotary(_FREE, head_dim=DIM, amplitude=0.5), _FREE.numpy(), {"amplitude": 0.5}),
}
