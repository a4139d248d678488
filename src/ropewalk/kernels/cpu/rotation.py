"""Plans the loops of a rotation and launches the worker."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ropewalk._torch_private import empty_strided_cpu
from ropewalk.kernels import geometry
from ropewalk.kernels.cpu import rotate_worker, runtime
from ropewalk.kernels.geometry import Turn
from ropewalk.kernels.plans import Launch

_BYTES_PER_THREAD = 1 << 16
_BYTES_TO_SPECIALISE = 1 << 17  # from here on, a worker compiled for the row's exact shape repays its half second
_CACHED_BYTES = 1 << 24  # a tensor that the last-level cache may hold


class _Loop(NamedTuple):
    size: int
    source: int
    target: int
    table: int


def prepare(tensors: Sequence[Tensor], table: Tensor, turn: Turn, in_place: bool) -> Launch:
    if not table.is_cpu:
        raise ValueError(f"the numba backend runs on the CPU, and q is on {table.device}; let the device choose")
    outputs = tensors if in_place else [torch.empty_like(x) for x in tensors]
    boxes = []
    for index, (x, out) in enumerate(zip(tensors, outputs, strict=True)):
        for origin, channel, loops in _boxes(x, out, table, turn) if x.numel() else ():
            loops += [_Loop(1, 0, 0, 0)] * (rotate_worker.LOOPS - len(loops))
            rows = math.prod(loop.size for loop in loops)
            boxes += [index, rows, *origin, *channel, *(value for loop in loops for value in loop)]
    width, work = table.shape[3], sum(x.nbytes for x in tensors)
    kept = (0, 0) if in_place else (turn.offset, turn.head_dim - turn.offset - width)
    row = (width // 2, turn.offset, *kept, -1 if turn.inverse else 1)
    dense = all(x.stride(-1) == 1 for x in (*tensors, *outputs))
    storage = str(tensors[0].dtype).removeprefix("torch.")
    worker = rotate_worker.worker(storage, turn.adjacent, row if dense and work >= _BYTES_TO_SPECIALISE else None)
    job = [len(boxes) // rotate_worker.BOX, *row, *boxes]
    loops_job, grain = struct.pack(f"{len(job)}q", *job), runtime.grain(work, _BYTES_PER_THREAD)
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


def _boxes(x: Tensor, out: Tensor, table: Tensor, turn: Turn) -> list[tuple[_Loop, _Loop, list[_Loop]]]:
    """Cover a tensor's rows with loop nests that follow its memory: (origin, channels, loops from the inside)."""
    heads = table.shape[2]
    sizes, source = geometry.grid_layout(x, heads, turn.token_dim)
    target = geometry.grid_layout(out, heads, turn.token_dim)[1]
    shared = [stride if size > 1 else 0 for size, stride in zip(table.shape[:3], table.stride(), strict=False)]
    item, entry = x.element_size(), table.element_size()
    *loops, channel = (
        _Loop(size, into * item, out_of * item, step * entry)
        for size, into, out_of, step in zip(sizes, source, target, (*shared, 0, 1), strict=True)
    )
    loops = sorted((loop for loop in loops if loop.size > 1), key=lambda loop: loop.target)
    start = _Loop(0, 0, 0, 0)
    # A tile of the table stays in L1; a tensor that streams from memory does better with longer runs and L2.
    tile = max(1, (1 << 14 if x.nbytes < _CACHED_BYTES else 1 << 16) // (table.shape[3] * entry))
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
