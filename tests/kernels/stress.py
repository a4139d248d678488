"""`python -m tests.kernels.stress BACKEND FIRST COUNT`: random rotations against the definition.

Seeds in one run of KIND share their dtype, heads and channels, which is what a kernel is compiled for. Their sizes,
views and positions differ.
"""

import random
import sys

import numpy as np
import torch

import ropewalk as rw

from .oracle import DTYPES, PAIRINGS, Case, array, rounding, scattered, several

KIND = 5000


def encoding(kind):
    choose = random.Random(kind)
    pairs, offset = choose.choice((1, 2, 3, 4, 7, 8, 13, 16, 29, 32, 36, 64)), choose.choice((0, 0, 1, 6))
    heads, axes = choose.choice((1, 1, 2, 3)), choose.randint(1, 3)
    torch.manual_seed(kind)
    rope = rw.Rotary(
        torch.rand(heads, pairs, axes, dtype=torch.float64),
        head_dim=offset + 2 * pairs + choose.choice((0, 0, 3, 8)),
        pairing=choose.choice(PAIRINGS),
        rotary_offset=offset,
        amplitude=choose.choice((1.0, 1.2)),
    )
    return rope, DTYPES[kind % 4], [heads * choose.randint(1, 3) for _ in range(choose.choice((1, 2, 2)))]


def view(shape, dtype, choose):
    """A scattered, dense, expanded or overlapping view, and the tensor that it looks into."""
    style = choose.random()
    if style < 0.5:
        return scattered(shape, dtype, choose)
    if style < 0.7:
        base = torch.randn(shape).to(dtype)
        return base, base
    if style < 0.85:
        base = torch.randn([choose.choice((1, size, size)) for size in shape]).to(dtype)
        return base.expand(shape), base
    strides = [choose.choice((0, 1, 1, 2, 5, shape[-1], 7 * shape[-1])) for _ in shape]
    base = torch.randn(2 + sum(size * stride for size, stride in zip(shape, strides, strict=True))).to(dtype)
    return base.as_strided(shape, strides, 1), base


def draw(choose, rope, dtype, heads):
    ndim, token_dim = choose.choice(((4, None), (4, None), (4, 1), (4, 2), (3, 0), (3, 1)))
    batch, tokens = choose.randint(1, 3) if ndim == 4 else 1, choose.choice((1, 1, 2, 3, 5, 9))
    positions = torch.randn(choose.choice((1, batch)), tokens, rope.axes) * choose.choice((1, 1e3, 1e6))
    positions = positions.squeeze(-1).to(choose.choice((torch.int64, torch.int32, torch.float32, torch.float64)))
    inner = [(tokens, count) if token_dim == ndim - 3 else (count, tokens) for count in heads]
    views = [view([batch, *each, rope.head_dim][-ndim:], dtype, choose) for each in inner]
    return Case(rope, positions, *map(list, zip(*views, strict=True)), token_dim)


def check(case, backend, mode):
    """Returns whether the call was refused, as only an overlapping view may be, and only in place."""
    phases, before = case.rope.phases(case.positions), [base.clone() for base in case.bases]
    wanted = [case.definition(x).rotate(case.canonical(x), mode == "backward").numpy() for x in case.tensors]
    refused = False
    if mode == "backward":
        inputs = [torch.zeros_like(x, requires_grad=True) for x in case.tensors]
        outputs = torch.autograd.grad(phases.rotate(*inputs, token_dim=case.token_dim), inputs, case.tensors)
    elif mode == "forward":
        outputs = several(phases.rotate(*case.tensors, token_dim=case.token_dim))
    else:
        try:
            outputs = several(phases.rotate_(*case.tensors, token_dim=case.token_dim))
            for out, base in zip(outputs, before, strict=True):
                base.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(out)
        except ValueError as error:
            shares = any(base.dim() == 1 or 0 in x.stride() for x, base in zip(case.tensors, case.bases, strict=True))
            if not (shares and "overlap" in str(error)):
                raise
            outputs, wanted, refused = [], [], True
    assert all(map(torch.equal, case.bases, before)), "wrote where it should not"
    for out, expected in zip(outputs, wanted, strict=True):
        floor = 1e-8 if out.dtype is torch.float64 else 2e-6  # float64 angles of millions round at 1e-9
        assert (
            np.abs(array(case.canonical(out)) - expected) <= rounding(out, backend) * np.abs(expected) + floor
        ).all()
    return refused


def stress(backend, seeds):
    """Returns how many were refused."""
    kind, refused = None, 0
    for seed in seeds:
        if seed // KIND != kind:
            settings = encoding(kind := seed // KIND)
        choose = random.Random(seed)
        torch.random.default_generator.manual_seed(seed)
        try:
            refused += check(draw(choose, *settings), backend, choose.choice(("forward", "in place", "backward")))
        except Exception as error:
            raise AssertionError(f"seed {seed} on {backend}") from error
    return refused


if __name__ == "__main__":
    from ropewalk.kernels.cpu import rotation

    name, first, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    if name == "triton" and torch.cuda.is_available():
        torch.set_default_device("cuda")
    with rw.backend(name):
        for start in range(first, first + count, KIND):
            # A third of the kinds get the workers that only large inputs would.
            rotation._BYTES_TO_SPECIALISE = 1 << 17 if start // KIND % 3 else 0
            seeds = range(start, min(start + KIND, first + count))
            print(f"{name}: {seeds} passed; {stress(name, seeds)} overlapping views refused in place", flush=True)
