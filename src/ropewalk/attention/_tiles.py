"""Covers each ALiBi head's window with rectangles, each of which is one call of a fused kernel."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 256  # queries in a rectangle; the CPU kernel is slower with fewer than 192
_SMALL_BLOCK = 32  # wastes less on a reach below BLOCK
_KEY_ROWS = 1 << 17  # keys of all the rectangles in one call: bounds the memory of their gradients
_SCORES = 1 << 23  # of a call whose bias has to be written out


class Tile(NamedTuple):
    """`repeats` rectangles of `queries` by `keys`, each `queries` further down the diagonal.

    The kernels have two batch dimensions, so a tile has either several heads or several rectangles.
    """

    heads: slice
    key_heads: slice
    first_query: int
    queries: int
    first_key: int
    keys: int
    masked: bool
    repeats: int = 1

    def of_queries(self, x: Tensor) -> Tensor:
        """The tile's view of `[batch, heads, queries, ...]`, as `[batch, heads or rectangles, queries, ...]`."""
        x = x[:, self.heads, self.first_query : self.first_query + self.repeats * self.queries]
        return x if self.repeats == 1 else x[:, 0].unflatten(1, (self.repeats, self.queries))

    def of_keys(self, x: Tensor) -> Tensor:
        x = x[:, self.key_heads, self.first_key : self.first_key + (self.repeats - 1) * self.queries + self.keys]
        return x if self.repeats == 1 else x[:, 0].unfold(1, self.keys, self.queries).mT

    def add_to_keys(self, total: Tensor, part: Tensor) -> None:
        view = self.of_keys(total)
        step = self.keys if self.repeats == 1 else self.queries  # rectangles overlap, but slices this narrow do not
        for start in range(0, self.keys, step):
            view[:, :, start : start + step] += part[:, :, start : start + step]


def closeness(last: int, queries: int, keys: int, causal: bool, like: Tensor) -> Tensor:
    """Minus the distance of each diagonal of a rectangle whose last query is at key `last`; -inf for the future."""
    line = torch.arange(-last, keys + queries - 1 - last, dtype=like.dtype, device=like.device)
    if last < keys + queries - 2:
        future = line[max(last + 1, 0) :]
        future.fill_(-torch.inf) if causal else future.neg_()
    return line


def bias(slopes: Tensor, last: int, queries: int, keys: int, causal: bool, visible: Tensor | None) -> Tensor:
    """`[batch or 1, heads, queries, keys]`, for the queries in reverse order. `slopes` is `[heads, 1, 1]`, above 0.

    In that order the bias depends on row + column alone, so without a mask it is a view of one line for each head.
    """
    line = closeness(last, queries, keys, causal, slopes)
    if visible is None:
        return (slopes * line).as_strided((1, len(slopes), queries, keys), (0, keys + queries - 1, 1, 1))
    near = torch.where(visible[:, None, None], line.as_strided((queries, keys), (1, 1)), -torch.inf)
    # Measured from the nearest visible key: in a long stretch of padding, a large bias would round the scores away.
    return slopes * near.sub_(near.amax(3, keepdim=True).clamp_(min=-1e30))


def plan(
    reach: list[int], key_heads: int, batch: int, keys: int, anchor: Tensor, visible: Tensor | None, causal: bool
) -> Iterator[Tile]:
    """Tiles that hold every key within `reach[head]` of each query's anchor. Each query is in at most one."""
    queries, group = len(anchor), len(reach) // key_heads
    blocks = _blocks(anchor, keys, causal)
    hidden = None if visible is None else pad((~visible).cumsum(0), (1, 0)).tolist()
    begin, last = (0, keys - 1) if visible is None else visible.nonzero()[[0, -1], 0].tolist()
    shared: dict[tuple[int, int, int, int, bool], list[int]] = defaultdict(list)
    for head, far in enumerate(reach):
        repeating = []
        for start, size, low, high, own in blocks:
            low, high = low - far, high + 1 + (0 if causal else far)
            first, stop = max(low, begin), min(high, last + 1)
            masked = not own or (hidden is not None and hidden[stop] != hidden[first])
            if anchor.is_cpu and not masked and size == BLOCK and (first, stop) == (low, high):
                repeating.append(start)
            else:
                shared[start, size, first, stop - first, masked].append(head)
        rows = _SMALL_BLOCK if far < BLOCK else BLOCK
        width = rows + far * (1 if causal else 2)
        most = max(1, _KEY_ROWS // (batch * width))
        heads = slice(head, head + 1), slice(head // group, head // group + 1)
        for start, stop in _runs(repeating, BLOCK):
            for first in range(start, stop, most * rows):
                count = min(most, (stop - first) // rows)
                yield Tile(*heads, first, rows, first + keys - queries - far, width, False, count)
    for rectangle, members in shared.items():
        written_out = rectangle[4] or not anchor.is_cpu
        most = max(1, _SCORES // (rectangle[1] * rectangle[3])) if written_out else len(reach)
        for start, stop in _runs(members, 1):
            while start < stop:
                size = min(stop - start, most)
                # Whole groups, or part of one: the kernels infer which key head serves which query head.
                size = (
                    size // group * group if size >= group and not start % group else min(size, group - start % group)
                )
                yield Tile(slice(start, start + size), slice(start // group, -(-(start + size) // group)), *rectangle)
                start += size


def _blocks(anchor: Tensor, keys: int, causal: bool) -> list[tuple[int, int, int, int, bool]]:
    """For each block of queries: start, size, the span of keys that its windows start from, and whether every query
    is its own anchor. Queries that see nothing come first and are left out."""
    queries = len(anchor)
    blind = int((anchor < 0).sum())
    positions = torch.arange(keys - queries + blind, keys, device=anchor.device)
    gaps = (positions - anchor[blind:]).abs()
    spans = torch.stack([gaps - positions, positions - gaps if causal else positions + gaps, gaps])
    spans = pad(spans, (0, -len(gaps) % BLOCK), value=-(queries + keys)).view(3, len(gaps[::BLOCK]), BLOCK).amax(2)
    return [
        (start, min(BLOCK, queries - start), -low, high, not gap)
        for start, (low, high, gap) in zip(range(blind, queries, BLOCK), spans.T.tolist(), strict=True)
    ]


def _runs(values: list[int], step: int) -> Iterator[tuple[int, int]]:
    """Start and stop of each stretch of values that are `step` apart."""
    for _, members in groupby(enumerate(values), lambda pair: pair[1] - pair[0] * step):
        run = [value for _, value in members]
        yield run[0], run[-1] + step
