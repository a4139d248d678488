"""The rotation in plain PyTorch: the definition, and the backend wherever no kernel applies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ropewalk.kernels.geometry import Turn, as_grid, token_and_head_dims


def split_pairs(x: Tensor, adjacent: bool) -> tuple[Tensor, Tensor]:
    pairs = x.shape[-1] // 2
    return (x[..., 0::2], x[..., 1::2]) if adjacent else (x[..., :pairs], x[..., pairs:])


def join_pairs(first: Tensor, second: Tensor, adjacent: bool) -> Tensor:
    if adjacent:
        return torch.stack((first, second), -1).reshape(*first.shape[:-1], 2 * first.shape[-1])
    return torch.cat((first, second), -1)


def table(positions: Tensor, frequencies: Tensor, amplitude: float, adjacent: bool, dtype: torch.dtype) -> Tensor:
    """From float64 positions `[batch, tokens, axes]` and frequencies `[heads, axes, pairs]`."""
    # Products and sums, since a matrix product would follow autocast and TF32 settings.
    angles = positions[..., 0, None, None] * frequencies[:, 0]
    for axis in range(1, frequencies.shape[1]):
        angles = angles + positions[..., axis, None, None] * frequencies[:, axis]
    return join_pairs((angles.cos() * amplitude).to(dtype), (angles.sin() * amplitude).to(dtype), adjacent)


def rotate(x: Tensor, table: Tensor, turn: Turn) -> Tensor:
    start, width = turn.offset, table.shape[-1]
    grid = as_grid(x, table.shape[2], turn.token_dim).to(table.dtype)
    a, b = split_pairs(grid.narrow(-1, start, width), turn.adjacent)
    cos, sin = split_pairs(table.unsqueeze(3), turn.adjacent)
    sin = -sin if turn.inverse else sin
    out = join_pairs(a * cos - b * sin, b * cos + a * sin, turn.adjacent)
    if width != turn.head_dim:
        out = torch.cat((grid[..., :start], out, grid[..., start + width :]), -1)
    token_dim, head_dim = token_and_head_dims(x.dim(), turn.token_dim)
    out = out.reshape(*x.shape[:-3], x.shape[token_dim], x.shape[head_dim], turn.head_dim).to(x.dtype)
    return out.transpose(-3, -2) if token_dim > head_dim else out


def table_gradient(tensors: Sequence[Tensor], gradients: Sequence[Tensor], table: Tensor, turn: Turn) -> Tensor:
    """The gradient of the table, from the inputs and the gradients of their outputs."""
    total = torch.zeros_like(table)
    for pair in zip(tensors, gradients, strict=True):
        grids = (as_grid(each, table.shape[2], turn.token_dim).narrow(-1, turn.offset, table.shape[3]) for each in pair)
        (a, b), (grad_a, grad_b) = (split_pairs(grid.to(table.dtype), turn.adjacent) for grid in grids)
        cos, sin = grad_a * a + grad_b * b, grad_b * a - grad_a * b
        total = total + join_pairs(cos, -sin if turn.inverse else sin, turn.adjacent).sum(3).sum_to_size(table.shape)
    return total
