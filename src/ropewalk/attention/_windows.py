"""How far each ALiBi head can matter, proved from the actual q, k and v.

Distances are counted from a query's anchor: its nearest visible key, normally its own token. Scores are taken with
the keys' mean removed, which no softmax sees and which is large in trained models.

- Cauchy-Schwarz: a key at distance d weighs at most exp(scale * |q| * max|k| - slope * d).
- Jensen: n keys within distance e weigh at least n * exp(scale * q . their mean - slope * e). This is applied to the
  anchor alone, and to a run of keys beside it.

Summing the first over d gives the reach beyond which all keys together weigh less than one rounding error of the
second, and add less than one rounding error of those keys' values.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

_ELEMENTS = 1 << 19  # of q or k, examined at once
_RUN = 32
_SLACK = 1 + 2**-12  # covers the rounding of the bound itself


def anchors(queries: int, keys: int, visible: Tensor | None, causal: bool, device: torch.device) -> Tensor:
    """The index of each query's nearest visible key, or -1 where it sees none. `visible` is `[..., keys]`."""
    nearest = index = torch.arange(keys, device=device)
    if visible is not None:
        nearest = before = torch.where(visible, index, -1).cummax(-1).values
        if not causal:
            after = torch.where(visible, index, keys).flip(-1).cummin(-1).values.flip(-1)
            closer = (before < 0) | (after - index < index - before)
            nearest = torch.where(closer & (after < keys), after, before)
    if queries <= keys:
        return nearest[..., keys - queries :]
    earlier = nearest[..., :1].expand(*nearest.shape[:-1], queries - keys)
    return torch.cat((torch.full_like(earlier, -1) if causal else earlier, nearest), -1)


def reaches(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, visible: Tensor | None, anchor: Tensor, causal: bool, scale: float
) -> Tensor:
    """For each head, how many keys beyond an anchor can matter."""
    keys, groups = k.shape[2], (k.shape[1], -1)
    step = max(1, _ELEMENTS * k.shape[1] // max(q.numel(), k.numel()))
    parts = zip(*(x.split(step, 1) for x in (q.unflatten(1, groups), k, v, slopes.view(1, *groups, 1))), strict=True)
    excess = torch.cat([_excess(q, k, v, m, visible, anchor, scale) for q, k, v, m in parts], 1).flatten(1, 2)
    # On each side, the keys beyond the reach sum to exp(excess - slope * (reach + 1)) / (1 - exp(-slope)).
    allowed = torch.finfo(slopes.dtype).eps / (2 if causal else 4)
    slopes = slopes[:, None]
    reach = ((excess - math.log(allowed) - (-torch.expm1(-slopes)).log()) / slopes - 1).nan_to_num(nan=keys)
    if causal:  # no query needs more keys than there are before it
        reach = reach.minimum(anchor if visible is None else anchor - visible.byte().argmax())
    return reach.amax((0, 2)).clamp(0, keys).ceil().long()


def _excess(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, visible: Tensor | None, anchor: Tensor, scale: float
) -> Tensor:
    """Each query's log(upper bound / lower bound). `q` is `[batch, key_heads, group, queries, dim]`."""
    q, k, v = (x.to(slopes.dtype) for x in (q, k, v))
    if visible is None:
        present = k.new_ones(k.shape[2])
        k = k - k.mean(2, keepdim=True)
    else:
        present, hidden = visible.to(k.dtype), ~visible[:, None]
        k, v = k.masked_fill(hidden, 0), v.masked_fill(hidden, 0)
        k.sub_(k.sum(2, keepdim=True) / present.sum()).masked_fill_(hidden, 0)
    upper = scale * _SLACK * vector_norm(q, dim=4) * vector_norm(k, dim=3).amax(2)[:, :, None, None]
    # A far value may be much larger than the near ones. The ratio stops where a weight would underflow anyway.
    sizes = vector_norm(v, dim=3)
    shortfall = (sizes / sizes.amax(2, keepdim=True)).nan_to_num(0).clamp(min=torch.finfo(k.dtype).tiny).log() * present
    lower = torch.full_like(upper, -torch.inf)
    for width in (1, min(_RUN, k.shape[2])):
        run = (anchor + 1) // width - 1  # the last whole run up to the anchor
        count, total, lost = (
            _sums(x, width).index_select(2, run.clamp(min=0)) for x in (present[None, None], k, shortfall)
        )
        mean = (scale * vecdot(q, total.unsqueeze(2)) + lost.unsqueeze(2)) / count
        bound = mean + count.log() - slopes * (2 * width - 2)
        lower = torch.maximum(lower, bound.masked_fill((run < 0) | (count == 0), -torch.inf))
    return upper - lower


def _sums(x: Tensor, width: int) -> Tensor:
    return x if width == 1 else x[:, :, : x.shape[2] // width * width].unflatten(2, (-1, width)).sum(3)
