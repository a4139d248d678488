"""Reads from an attention mask which slots make up each sequence, as padding and packing leave them."""

from typing import NamedTuple

import torch
from torch import Tensor

_ROWS = 256  # of the mask at a time, to bound the temporaries


class Sequence(NamedTuple):
    """In these rows of the batch, the `queries` are the last of the tokens in the slots `keys`."""

    rows: slice
    queries: slice | Tensor
    keys: slice | Tensor


def find_sequences(mask: Tensor | None, queries: int, keys: int, longer_than: int) -> list[Sequence]:
    """Every sequence; or none, if no query sees more than `longer_than` keys. A padding token belongs to none."""
    if mask is None:
        # As in transformers, several queries without a mask start at the first slot, of a static cache perhaps.
        seen = keys if queries == 1 else queries
        return [Sequence(slice(None), slice(None), slice(seen))] if seen > longer_than else []
    if mask.shape[1] != 1:
        raise _refusal("differs between heads")
    mask = mask[:, 0].expand(-1, queries, -1)
    if not any(_sees_more(part, longer_than) for part in mask.split(_ROWS, 1)):
        return []
    alike = len(mask) == 1 or not mask.stride(0) or all(torch.equal(row, mask[0]) for row in mask[1:])
    masks = mask[:1] if alike else mask
    ends = [_ends(row) for row in masks]
    own = torch.arange(queries, device=mask.device)
    own = own + max(int((last - own).max()) for _, last in ends)
    return [
        Sequence(slice(None) if alike else slice(index, index + 1), *found)
        for index, row in enumerate(masks)
        for found in _in_row(row, *ends[index], own)
    ]


def _visible(mask: Tensor) -> Tensor:
    return mask if mask.dtype is torch.bool else mask > torch.finfo(mask.dtype).min / 2


def _sees_more(mask: Tensor, count: int) -> bool:
    return bool(_visible(mask).sum(-1, dtype=torch.int32).max() > count)


def _ends(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the last slot that each query sees; the last is -1 where it sees none."""
    firsts, lasts = [], []
    for part in mask.split(_ROWS):
        visible = _visible(part)
        if part.dtype is not torch.bool and ((part != 0) & visible).any():
            raise _refusal("adds to the scores")
        sees_any, first = visible.max(1)
        firsts.append(first)
        lasts.append(torch.where(sees_any, mask.shape[1] - 1 - visible.flip(1).max(1)[1], -1))
    return torch.cat(firsts), torch.cat(lasts)


def _in_row(mask: Tensor, first: Tensor, last: Tensor, own: Tensor) -> list[tuple[slice | Tensor, slice | Tensor]]:
    slots, real = torch.arange(mask.shape[1], device=mask.device), last == own
    if own[-1] >= len(slots):
        raise _refusal("is not causal")
    found = []
    for start in first[real].unique():
        queries = (real & (first == start)).nonzero()[:, 0]
        keys = _visible(mask[queries[-1]])
        is_causal = all(
            torch.equal(_visible(mask[_compact(part)]), keys & (slots <= own[part, None]))
            for part in queries.split(_ROWS)
        )
        if not is_causal or keys[own].sum() != len(queries):
            raise _refusal("is not causal")
        found.append((_compact(queries), _compact(keys.nonzero()[:, 0])))
    return found


def _compact(indices: Tensor) -> slice | Tensor:
    """A slice where that is the same, since it copies nothing."""
    first, last = int(indices[0]), int(indices[-1])
    return slice(first, last + 1) if last - first + 1 == len(indices) else indices


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"attention_mask {reason}; past the trained length, grouped attention takes causal masks with padding or"
        " packing only, so use another method of rw.extend"
    )
