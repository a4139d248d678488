"""The definition in NumPy's complex float64, sharing no code with ropewalk, and random cases to hold it against."""

import os
import random
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import ropewalk as rw

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
PAIRINGS = ("half", "adjacent")
each_kernel = ["numba", "triton"]


def array(x):
    return x.detach().cpu().double().numpy()


class Definition:
    """Everything is `[batch, heads, tokens, ...]` here."""

    def __init__(self, rope, positions, heads):
        frequencies = array(rope.frequencies).reshape(rope.heads, rope.pairs, rope.axes)
        tokens = positions.shape[-1 - (rope.axes > 1)]
        self.rope, self.positions = rope, array(positions).reshape(-1, tokens, rope.axes)
        angles = np.einsum("bta,hpa->bhtp", self.positions, frequencies.repeat(heads // rope.heads, 0))
        self.factors = rope.amplitude * np.exp(1j * angles)
        pair, adjacent = np.arange(rope.pairs), rope.pairing == "adjacent"
        self.first = rope.rotary_offset + (2 * pair if adjacent else pair)
        self.second = self.first + (1 if adjacent else rope.pairs)

    def pairs(self, x):
        return array(x)[..., self.first] + 1j * array(x)[..., self.second]

    def rotate(self, x, backwards=False):
        out, turned = array(x).copy(), self.pairs(x) * (self.factors.conj() if backwards else self.factors)
        out[..., self.first], out[..., self.second] = turned.real, turned.imag
        return torch.from_numpy(out)

    def frequency_gradient(self, x, gradient):
        of_angles = (self.pairs(gradient).conj() * 1j * self.pairs(x) * self.factors).real
        positions = np.broadcast_to(self.positions, (len(x), *self.positions.shape[1:]))
        by_head = np.einsum("bhtp,bta->hpa", of_angles, positions)
        return torch.from_numpy(by_head.reshape(self.rope.heads, -1, *by_head.shape[1:]).sum(1))


def rotated(rope, x, positions):
    return Definition(rope, positions, x.shape[1]).rotate(x)


def rounding(got, backend):
    truncates = backend == "triton" and got.is_cpu and got.dtype is torch.bfloat16  # the interpreter does
    return torch.finfo(got.dtype).eps * (1 if truncates else 0.5) if got.element_size() == 2 else 0


def assert_exact(got, expected, backend=None):
    """Within float32's error of float64 and, for half precision, one rounding."""
    assert got.shape == expected.shape
    atol = 1e-10 if got.dtype is torch.float64 else 2e-6
    torch.testing.assert_close(
        got.detach().cpu().double(), expected.cpu().double(), rtol=rounding(got, backend), atol=atol
    )


def scattered(shape, dtype, choose):
    """A random view of this shape, and the larger tensor that it looks into."""
    order = list(range(len(shape)))
    if choose.random() < 0.8:
        order[:-1] = choose.sample(order[:-1], len(shape) - 1)
    else:
        choose.shuffle(order)
    cuts = [(choose.choice((0, 0, 1, 3)), choose.choice((1, 1, 1, 1, 2))) for _ in shape]
    base = torch.randn([2 * cuts[dim][0] + cuts[dim][1] * shape[dim] for dim in order]).to(dtype)
    view = base.permute([order.index(dim) for dim in range(len(shape))])
    cut = (slice(start, start + step * size, step) for (start, step), size in zip(cuts, shape, strict=True))
    return view[tuple(cut)], base


class Case(NamedTuple):
    rope: rw.Rotary
    positions: torch.Tensor
    tensors: list
    bases: list
    token_dim: int | None

    def canonical(self, x):
        """As `[batch, heads, tokens, head_dim]`."""
        x = x.transpose(-3, -2) if self.token_dim == x.dim() - 3 else x
        return x if x.dim() == 4 else x[None]

    def definition(self, x):
        return Definition(self.rope, self.positions, self.canonical(x).shape[1])


def random_case(seed, dtype, pairing, learnable=False):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    pairs, offset = choose.choice((1, 2, 3, 4, 7, 8, 13, 16, 29, 32, 36)), choose.choice((0, 0, 1, 6))
    head_dim, heads = offset + 2 * pairs + choose.choice((0, 0, 3, 8)), choose.choice((1, 1, 2, 3))
    axes, tokens = choose.randint(1, 2), choose.choice((1, 2, 5, 9))
    settings = {"head_dim": head_dim, "pairing": pairing, "rotary_offset": offset, "learnable": learnable}
    frequencies = torch.randn(heads, pairs, axes, dtype=torch.float64)
    rope = rw.Rotary(frequencies, amplitude=choose.choice((1.0, 1.2)), **settings)
    ndim, token_dim = choose.choice(((4, None), (4, None), (4, 1), (4, 2), (3, 0), (3, 1)))
    batch = choose.randint(1, 3) if ndim == 4 else 1
    positions = (100 * torch.randn(choose.choice((1, batch)), tokens, axes)).squeeze(-1)
    views = []
    for _ in range(choose.choice((1, 2, 2))):
        inner = [heads * choose.randint(1, 3), tokens]
        shape = [batch, *(inner[::-1] if token_dim == ndim - 3 else inner), head_dim][-ndim:]
        views.append(scattered(shape, dtype, choose))
    return Case(rope, positions, *map(list, zip(*views, strict=True)), token_dim)


def several(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def run_python(*arguments, **environment):
    """In a new process, from the project's root. A variable given as None is unset."""
    variables = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    options = {"cwd": Path(__file__).parents[2], "capture_output": True, "text": True, "check": False}
    done = subprocess.run([sys.executable, *arguments], env=variables, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
