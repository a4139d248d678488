"""The additive table of the original transformer."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ropewalk._checks import MOST_CHANNELS, one_of, positive, whole
from ropewalk._torch_private import watched
from ropewalk.kernels.reference import join_pairs
from ropewalk.rotary.encoding import PAIRINGS, as_tensor
from ropewalk.rotary.schemes import rope

# Building one takes longer than a short table. A later call may save its frequencies for a backward pass.
_remembered_rope = lru_cache(maxsize=16)(torch.inference_mode(False)(rope))


def sinusoidal(
    positions: Any, dim: int, *, theta: float = 10_000.0, pairing: str = "adjacent", dtype: torch.dtype = torch.float32
) -> Tensor:
    """`[..., dim]` for positions `[tokens]` or `[batch, tokens]`, at the angles `position * theta ** (-2k / dim)`.

    `"adjacent"` gives sin, cos, sin, cos, ...; `"half"` gives all the sines and then all the cosines.

    >>> sinusoidal([1], 4)
    tensor([[0.8415, 0.5403, 0.0100, 0.9999]])
    """
    if whole("dim", dim, 2, MOST_CHANNELS) % 2:
        raise ValueError(f"dim={dim} is odd; each sine has a cosine, so use an even number")
    positions, encoding = as_tensor("positions", positions, None), rope if watched() else _remembered_rope
    adjacent = one_of("pairing", pairing, PAIRINGS) == "adjacent"
    cos, sin = encoding(dim, theta=positive("theta", theta)).phases(positions, dtype=dtype).cos_sin()
    return join_pairs(sin, cos, adjacent).view(*positions.shape, dim).to(dtype)
