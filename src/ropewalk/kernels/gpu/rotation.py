"""Plans the programs of a rotation, and of a table's gradient."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ropewalk.kernels import geometry
from ropewalk.kernels.geometry import Turn
from ropewalk.kernels.gpu import launcher, programs
from ropewalk.kernels.plans import Accumulate, Launch

_BYTES_PER_PROGRAM = 4096  # each of 128 threads moves 16 bytes of first members and 16 of second ones
_RUN = 4  # tokens that a head keeps together where they are neighbours in memory
_ENOUGH_PROGRAMS = 2048  # to fill a large GPU


def prepare(tensors: Sequence[Tensor], table: Tensor, turn: Turn, in_place: bool) -> Launch:
    q, k, alone = tensors[0], tensors[-1], len(tensors) == 1
    new_q, new_k = (x if in_place else torch.empty_like(x) for x in (q, k))
    _, tokens, table_heads, width = table.shape
    layouts = [_layout(x, turn.token_dim) for x in (q, new_q, k, new_k)]
    strides, align = _in_units([*(stride for _, stride in layouts), _layout(table, 1)[1]])
    row, rows = _row(q, table, turn)
    run = _RUN if 0 < layouts[0][1][1] < layouts[0][1][2] else 1
    (q_batch, _, q_heads), (k_batch, _, k_heads) = layouts[0][0], layouts[2][0]
    q_programs, k_programs = (
        batch * cdiv(cdiv(tokens, run) * run * heads, rows) for batch, heads in ((q_batch, q_heads), (k_batch, k_heads))
    )
    kept = (0, 0) if in_place else (turn.offset, turn.head_dim - turn.offset - width)
    heads = (q_heads or table_heads, k_heads or table_heads, table_heads)  # without heads there is no program to divide
    in_turn = table_heads > 1 and not alone and q.shape == k.shape
    numbers = (
        tokens,
        q_programs,
        *strides[:-1],
        in_turn,
        *heads,
        turn.inverse,
        *kept,
        next_power_of_2(max(1, *kept)),
        *row,
    )
    start = launcher.bind(
        programs.rotate, q_programs + (not alone) * k_programs, (*numbers, run, rows, align), q.device
    )

    def launch(tensors: Sequence[Tensor], table: Tensor) -> tuple[Tensor, ...]:
        new_q, new_k = q, k = tensors[0], tensors[-1]
        if not in_place:
            new_q = torch.empty_like(q)
            new_k = new_q if alone else torch.empty_like(k)
        start(q, new_q, k, new_k, table)
        return (new_q,) if alone else (new_q, new_k)

    return launch


def prepare_table_gradient(x: Tensor, gradient: Tensor, total: Tensor, turn: Turn) -> Accumulate:
    ((batch, tokens, heads), of_x), (_, of_gradient) = (_layout(each, turn.token_dim) for each in (x, gradient))
    strides, align = _in_units([of_x, of_gradient])
    row, rows = _row(x, total, turn)
    blocks = cdiv(tokens * total.shape[2], rows)
    splits = batch if len(total) > 1 else min(batch, cdiv(_ENOUGH_PROGRAMS, blocks))
    numbers = (
        tokens,
        batch,
        splits,
        *strides,
        total.shape[2],
        heads // total.shape[2],
        turn.inverse,
        *row,
        rows,
        align,
    )
    start = launcher.bind(programs.table_gradient, splits * blocks, numbers, x.device)

    def accumulate(x: Tensor, gradient: Tensor, total: Tensor) -> None:
        parts = total.new_empty(splits, *total.shape[1:])
        start(x, gradient, parts)
        total += parts.sum_to_size(total.shape)

    return accumulate


def _layout(x: Tensor, token_dim: int | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Sizes (batch, tokens, heads), and strides of those and the channels: 0 for a size of 1, which broadcasts."""
    (batch, tokens, _, heads, _), (*outer, _, head, step) = geometry.grid_layout(x, 1, token_dim)
    sizes = (batch, tokens, heads)
    return sizes, (*(stride * (size > 1) for size, stride in zip(sizes, (*outer, head), strict=True)), step)


def _in_units(strides: Sequence[tuple[int, ...]]) -> tuple[list[int], int]:
    """Flattened, with the strides between rows divided by the alignment that they share."""
    align = math.gcd(8, *(stride for each in strides for stride in each[:3]))
    return [value for *outer, step in strides for value in (*(stride // align for stride in outer), step)], align


def _row(x: Tensor, table: Tensor, turn: Turn) -> tuple[tuple[int, ...], int]:
    """The constants that describe a row, and how many rows a program takes."""
    pairs = table.shape[3] // 2
    block = next_power_of_2(pairs)
    return (turn.offset, pairs, block, turn.adjacent), max(1, _BYTES_PER_PROGRAM // (2 * block * x.element_size()))
