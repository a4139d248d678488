"""Launches the table program."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ropewalk.kernels import geometry
from ropewalk.kernels.gpu import launcher, programs

_PAIRS_PER_PROGRAM = 256


def table(positions: Tensor, frequencies: Tensor, amplitude: float, adjacent: bool) -> Tensor:
    """As `reference.table`, in float32."""
    positions, frequencies = positions.contiguous(), frequencies.contiguous()
    geometry.check_angles(positions, frequencies)
    (batch, tokens, _), (heads, _, pairs) = positions.shape, frequencies.shape
    out = positions.new_empty(batch, tokens, heads, 2 * pairs, dtype=torch.float32)
    if out.numel():
        _bound(batch * tokens, frequencies.shape, amplitude, adjacent, out.device)(positions, frequencies, out)
    return out


@lru_cache(maxsize=256)
def _bound(
    tokens: int, shape: torch.Size, amplitude: float, adjacent: bool, device: torch.device
) -> Callable[..., None]:
    heads, axes, pairs = shape
    block = next_power_of_2(pairs)
    rows = max(1, _PAIRS_PER_PROGRAM // block)
    numbers = (tokens, heads, axes, amplitude, pairs, block, adjacent, rows)
    return launcher.bind(programs.table, cdiv(tokens * heads, rows), numbers, device)
