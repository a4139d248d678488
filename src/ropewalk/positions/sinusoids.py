"""The additive table of the original transformer."""

from typing import Any

import torch
from torch import Tensor

from ropewalk._checks import whole
from ropewalk.kernels.reference import join_pairs
from ropewalk.rotary.schemes import rope


def sinusoidal(
    positions: Any, dim: int, *, theta: float = 10_000.0, pairing: str = "adjacent", dtype: torch.dtype = torch.float32
) -> Tensor:
    """`[..., dim]` for positions `[tokens]` or `[batch, tokens]`, at the angles `position * theta ** (-2k / dim)`.

    `"adjacent"` gives sin, cos, sin, cos, ...; `"half"` gives all the sines and then all the cosines.

    >>> sinusoidal([1], 4)
    tensor([[0.8415, 0.5403, 0.0100, 0.9999]])
    """
    if whole("dim", dim, 2) % 2:
        raise ValueError(f"dim={dim} is odd; each sine has a cosine, so use an even number")
    cos, sin = rope(dim, theta=theta, pairing=pairing).phases(positions, dtype=dtype).cos_sin()
    return join_pairs(sin, cos, pairing == "adjacent").view(*torch.as_tensor(positions).shape, dim).to(dtype)
