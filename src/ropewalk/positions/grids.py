"""Coordinates of an image's patches."""

import torch
from torch import Tensor

from ropewalk._checks import flag, whole


def grid(rows: int, cols: int, *, cls: bool = False, registers: int = 0, normalized: bool = False) -> Tensor:
    """(row, column) for each of a vision encoder's tokens: cls, registers, then patches in raster order.

    cls sits at (0, 0) and the registers at (0, 1) onwards; with either, the patches start from (1, 1).
    `normalized` gives float64: rows span ±sqrt(rows / cols), columns ±sqrt(cols / rows), and the others are (0, 0).

    >>> grid(2, 3).T.tolist()
    [[0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]]
    """
    for name, size in (("rows", rows), ("cols", cols)):
        if not isinstance(size, torch.SymInt):  # which an exported model's sizes are
            whole(name, size)
    extra = flag("cls", cls) + whole("registers", registers, 0)
    if flag("normalized", normalized):
        down, across = _centred(rows, cols), _centred(cols, rows)
        first = torch.zeros(extra, 2, dtype=torch.float64)
    else:
        down, across = torch.arange(rows) + bool(extra), torch.arange(cols) + bool(extra)
        first = torch.stack((torch.zeros(extra, dtype=torch.int64), torch.arange(1 - bool(cls), registers + 1)), -1)
    patches = torch.stack(torch.meshgrid(down, across, indexing="ij"), -1).flatten(0, 1)
    return torch.cat((first, patches)) if extra else patches


def _centred(count: int, other: int) -> Tensor:
    """Evenly spaced, ends included; a lone value is the negative end."""
    size = torch.full((), count, dtype=torch.float64)
    return (2 * torch.arange(count, dtype=torch.float64) / (size - 1).clamp(min=1) - 1) * (size / other).sqrt()
