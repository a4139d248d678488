"""How far back each ALiBi head can matter, proved from the actual q, k and v.

A query's anchor `a` is its nearest visible key, normally its own token. For any vector c, a key j that lies d tokens
beyond the anchor has

    weight[j] / weight[a] <= exp(excess - slope * d),  excess = scale * (|q| * max|k - c| - q . (k[a] - c))

by Cauchy-Schwarz. Summing the geometric series over d gives the reach beyond which all keys together weigh less than
one rounding error of the anchor's weight, and add less than one rounding error of the anchor's value.
"""

import math

import torch
from torch import Tensor

from ropewalk.attention._plain import accumulator

_ELEMENTS = 1 << 22  # of q, examined at once
_SLACK = 1 + 2**-12  # covers the rounding of the bound itself


def anchors(queries: int, keys: int, visible: Tensor | None, causal: bool, device: torch.device) -> Tensor:
    """The index of each query's nearest visible key, or -1 where it sees none. `visible` is `[keys]`."""
    positions = torch.arange(keys - queries, keys, device=device)
    if visible is None:
        return positions.clamp(min=-1 if causal else 0)
    index = torch.arange(keys, device=device)
    own = positions.clamp(min=0)
    before = torch.where(visible, index, -1).cummax(0).values[own].masked_fill(positions < 0, -1)
    if causal:
        return before
    after = torch.where(visible, index, keys).flip(0).cummin(0).values.flip(0)[own]
    closer = (before < 0) | (after - positions < positions - before)
    return torch.where(closer & (after < keys), after, before)


def reaches(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, visible: Tensor | None, anchor: Tensor | None, scale: float
) -> Tensor:
    """For each head, how many keys beyond an anchor can matter: `[heads]`, on the CPU.

    `anchor` is None when every query's anchor is its own token.
    """
    group = q.shape[1] // k.shape[1]
    step = max(1, _ELEMENTS // (q.shape[0] * group * max(q.shape[2], k.shape[2]) * q.shape[3]))
    parts = zip(q.unflatten(1, (-1, group)).split(step, 1), k.split(step, 1), v.split(step, 1), strict=True)
    excess = torch.cat([_excess(*part, visible, anchor, scale) for part in parts]).cpu().double()
    slopes = slopes.cpu().double()
    rounding = torch.finfo(accumulator(q.dtype)).eps / 2
    # The keys beyond the reach, on both sides, sum to 2 * exp(excess - slope * reach) / (exp(slope) - 1).
    reach = (excess + math.log(2 / rounding) - (-torch.expm1(-slopes)).log()) / slopes - 1
    keys = k.shape[2]
    return reach.nan_to_num(nan=keys).clamp(0, keys).ceil().long()


def _excess(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, anchor: Tensor | None, scale: float) -> Tensor:
    """The largest excess of each head. `q` is `[batch, key_heads, group, queries, dim]`."""
    wide = accumulator(q.dtype)
    q, k = q.to(wide), k.to(wide)
    sizes = torch.maximum(v.amax(3), -v.amin(3)).to(wide)
    # Trained keys share a large component, which no softmax sees: c is their mean.
    if visible is None:
        k = k - k.mean(2, keepdim=True)
    else:
        hidden = ~visible[:, None]
        k = k.masked_fill(hidden, 0)
        k = k.sub_(k.sum(2, keepdim=True) / visible.sum()).masked_fill_(hidden, 0)
        sizes = sizes.masked_fill(~visible, 0)
    highest = torch.linalg.vector_norm(q, dim=4) * torch.linalg.vector_norm(k, dim=3).amax(2)[:, :, None, None]
    own = slice(-q.shape[3], None) if anchor is None else anchor
    excess = scale * (_SLACK * highest - (q * k[:, :, None, own]).sum(4))
    # A far value may be much larger than the anchor's. The ratio stops where a weight would underflow anyway.
    ratio = (sizes.amax(2, keepdim=True) / sizes[:, :, own]).nan_to_num(nan=1).clamp(max=1 / torch.finfo(wide).tiny)
    excess += ratio.log().unsqueeze(2)
    if anchor is not None:
        excess.masked_fill_(anchor < 0, 0)
    return excess.amax((0, 3)).flatten()
