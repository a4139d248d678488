"""Launches the table worker."""

import ctypes
import struct
from functools import cache

import torch
from torch import Tensor

from ropewalk._torch_private import empty_strided_cpu
from ropewalk.kernels import geometry
from ropewalk.kernels.cpu import runtime

_PAIRS_PER_THREAD = 1 << 12
_pack = struct.Struct("3q3Qd").pack


def table(positions: Tensor, frequencies: Tensor, amplitude: float, adjacent: bool) -> Tensor:
    """As `reference.table`, in float32."""
    positions, frequencies = positions.contiguous(), frequencies.contiguous()
    geometry.check_angles(positions, frequencies)
    if not positions.is_cpu:
        raise ValueError(f"the numba backend runs on the CPU, not on {positions.device}; let the device choose")
    (batch, tokens, axes), (heads, _, pairs) = positions.shape, frequencies.shape
    row = 2 * pairs
    out = empty_strided_cpu((batch, tokens, heads, row), (tokens * heads * row, heads * row, row, 1), torch.float32)
    runtime.ask_for_huge_pages(out)
    job = _pack(batch * tokens, heads, pairs, positions.data_ptr(), frequencies.data_ptr(), out.data_ptr(), amplitude)
    runtime.run(_worker(axes, adjacent), runtime.grain(batch * tokens * heads * pairs, _PAIRS_PER_THREAD), job)
    return out


@cache
def _worker(axes: int, adjacent: bool) -> ctypes.c_void_p:
    from ropewalk.kernels.cpu.table_worker import worker  # Numba takes a while to import

    return worker(axes, adjacent)
