"""Plans the loops of a rotation and launches the worker."""

import math
import struct
from collections.abc import Sequence
from ctypes import c_void_p
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ropewalk._torch_private import empty_strided_cpu
from ropewalk.kernels import geometry
from ropewalk.kernels.cpu import rotate_worker, runtime
from ropewalk.kernels.geometry import Turn
from ropewalk.kernels.plans import Accumulate, Launch

_BYTES_PER_THREAD = 1 << 16
_BYTES_TO_SPECIALISE = 1 << 17  # from here on, a worker compiled for the row's exact shape repays its half second
_CACHED_BYTES = 1 << 24  # a tensor that the last-level cache may hold
_TILE_BYTES = 1 << 18  # of the table, to stay in L2
_STREAMING_TILE_BYTES = 1 << 22  # long enough to fill a new huge page while its zeros are still in the cache


class _Loop(NamedTuple):
    size: int
    source: int
    target: int
    table: int


def prepare(tensors: Sequence[Tensor], table: Tensor, turn: Turn, in_place: bool) -> Launch:
    if not table.is_cpu:
        raise ValueError(f"the numba backend runs on the CPU, and q is on {table.device}; let the device choose")
    outputs = tensors if in_place else [torch.empty_like(x) for x in tensors]
    boxes = [
        (index, *box)
        for index, (x, out) in enumerate(zip(tensors, outputs, strict=True))
        if x.numel()
        for box in _boxes(x, out, table, turn)
    ]
    width, work = table.shape[3], sum(x.nbytes for x in tensors)
    kept = (0, 0) if in_place else (turn.offset, turn.head_dim - turn.offset - width)
    row = (width // 2, turn.offset, *kept, -1 if turn.inverse else 1)
    worker = _worker((*tensors, *outputs), turn, row, work)
    loops_job, grain = _job(row, boxes), runtime.grain(work, _BYTES_PER_THREAD)
    like_q, like_k = ((tuple(out.shape), out.stride(), out.dtype) for out in (outputs[0], outputs[-1]))
    alone, large, pack, run = len(tensors) == 1, work >= runtime.HUGE_PAGE, struct.Struct("5Q").pack, runtime.run

    def launch(tensors: Sequence[Tensor], table: Tensor) -> tuple[Tensor, ...]:
        new_q, new_k = q, k = tensors[0], tensors[-1]
        if not in_place:
            new_q = empty_strided_cpu(*like_q)
            new_k = new_q if alone else empty_strided_cpu(*like_k)
            if large:
                runtime.ask_for_huge_pages(new_q)
                runtime.ask_for_huge_pages(new_k)
        addresses = pack(table.data_ptr(), q.data_ptr(), new_q.data_ptr(), k.data_ptr(), new_k.data_ptr())
        run(worker, grain, loops_job + addresses)
        return (new_q,) if alone else (new_q, new_k)

    return launch


def prepare_table_gradient(x: Tensor, gradient: Tensor, total: Tensor, turn: Turn) -> Accumulate:
    heads, shared = total.shape[2], _table_strides(total)
    # Swapping the two conjugates their product, as an inverse turn needs.
    turned, by = (x, gradient) if turn.inverse else (gradient, x)
    sizes = geometry.grid_layout(x, heads, turn.token_dim)[0]
    strides = zip(sizes, _byte_strides(turned, heads, turn), shared, _byte_strides(by, heads, turn), strict=True)
    batch, tokens, table_heads, group, channel = (_Loop(*each) for each in strides)
    origin = _Loop(0, turn.offset * channel.source, 0, turn.offset * channel.table)
    # Threads take whole tokens, so that no two add to one entry.
    loops = [*(loop for loop in (group, table_heads, batch) if loop.size > 1), tokens]
    row = (total.shape[3] // 2, 0, 0, 0, -1)
    loops_job = _job(row, [(0, origin, channel, loops)], together=batch.size * table_heads.size * group.size)
    worker, grain = _worker((x, gradient), turn, row, x.nbytes, True), runtime.grain(x.nbytes, _BYTES_PER_THREAD)

    def accumulate(x: Tensor, gradient: Tensor, total: Tensor) -> None:
        turned, by = (x, gradient) if turn.inverse else (gradient, x)
        runtime.run(worker, grain, loops_job + struct.pack("3Q", by.data_ptr(), turned.data_ptr(), total.data_ptr()))

    return accumulate


def _worker(tensors: Sequence[Tensor], turn: Turn, row: tuple[int, ...], work: int, summing: bool = False) -> c_void_p:
    exact = work >= _BYTES_TO_SPECIALISE and all(x.stride(-1) == 1 for x in tensors)
    storage = str(tensors[0].dtype).removeprefix("torch.")
    return rotate_worker.worker(storage, turn.adjacent, row if exact else None, summing)


def _job(row: tuple[int, ...], boxes: Sequence[tuple[int, _Loop, _Loop, list[_Loop]]], together: int = 1) -> bytes:
    """All of a worker's job but the addresses."""
    job = [len(boxes), *row, together]
    for index, origin, channel, loops in boxes:
        padded = loops + [_Loop(1, 0, 0, 0)] * (rotate_worker.LOOPS - len(loops))
        job += [index, math.prod(loop.size for loop in loops), *origin, *channel, *chain(*padded)]
    return struct.pack(f"{len(job)}q", *job)


def _byte_strides(x: Tensor, heads: int, turn: Turn) -> list[int]:
    return [stride * x.element_size() for stride in geometry.grid_layout(x, heads, turn.token_dim)[1]]


def _table_strides(table: Tensor) -> list[int]:
    """In bytes, along the dimensions of `geometry.as_grid`: 0 wherever rows share an entry."""
    outer = (stride * (size > 1) for size, stride in zip(table.shape[:3], table.stride(), strict=False))
    return [stride * table.element_size() for stride in (*outer, 0, 1)]


def _boxes(x: Tensor, out: Tensor, table: Tensor, turn: Turn) -> list[tuple[_Loop, _Loop, list[_Loop]]]:
    """Cover a tensor's rows with loop nests that follow its memory: (origin, channels, loops from the inside)."""
    heads, entry = table.shape[2], table.element_size()
    sizes = geometry.grid_layout(x, heads, turn.token_dim)[0]
    strides = zip(
        sizes, _byte_strides(x, heads, turn), _byte_strides(out, heads, turn), _table_strides(table), strict=True
    )
    *loops, channel = (_Loop(*each) for each in strides)
    loops = sorted((loop for loop in loops if loop.size > 1), key=lambda loop: loop.target)
    start = _Loop(0, 0, 0, 0)
    tile = max(1, (_TILE_BYTES if x.nbytes < _CACHED_BYTES else _STREAMING_TILE_BYTES) // (table.shape[3] * entry))
    if len(loops) < 2 or not loops[0].table or loops[1].table or loops[0].size < 2 * tile:
        return [(start, channel, loops)]
    # Heads lie outside tokens: give every head a tile of tokens before moving on, or each would fetch the table anew.
    tokens, sharing, *outer = loops
    tiles, rest = divmod(tokens.size, tile)
    tile_loop = _Loop(tiles, *(stride * tile for stride in tokens[1:]))
    rest_start = _Loop(0, *(stride * tile * tiles for stride in tokens[1:]))
    return [
        (start, channel, [tokens._replace(size=tile), sharing, tile_loop, *outer]),
        (rest_start, channel, [tokens._replace(size=rest), sharing, *outer]),
    ]
