"""Causal attention past a model's trained length: near keys at their true distance, far keys at coarser positions.

Query i with a group size G and a near window W sees a far key j at the distance i // G - j // G + W - W // G, as in
Self-Extend. G keys now crowd onto each position, and together would drown the near ones. So a far score s becomes
s + (s - m) * log2(G) / 8, where m is the log-sum-exp of the near scores: the faint crowd fades, while a key as strong
as the near ones keeps its weight. A constant penalty would fade that one too, and lose what was to be recalled.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ropewalk.attention import _plain
from ropewalk.attention.blocks import Part, attend, merge
from ropewalk.rotary.derived import Fixed
from ropewalk.rotary.encoding import Rotary
from ropewalk.rotary.phases import Phases

_SHARPENING = 1 / 8  # for each doubling of the group
_FIRST_KEYS = 4  # where heads rest their attention: they are no crowd, and count towards m
_KEPT_TABLES = 4  # the rows of a padded batch each need their own


class Block(NamedTuple):
    """Queries `start` to `stop` see the first `far` keys in groups of `group`."""

    start: int
    stop: int
    far: int
    group: int


@dataclass(frozen=True)
class Grouping:
    """Which keys are far, and how coarse. That depends on the query's own position alone.

    >>> list(Grouping(8192).blocks(8000, 8200)), next(Grouping(8192).blocks(32_767, 32_768)).group
    ([Block(start=8000, stop=8192, far=0, group=1), Block(start=8192, stop=8200, far=6144, group=4)], 15)
    """

    trained_length: int

    @property
    def window(self) -> int:
        return max(self.trained_length // 4, 1)

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        """The window moves a block at a time, so that neither part of the attention needs a mask."""
        trained, window = self.trained_length, self.window
        size = min(max(window // 8, 1), 1024)
        if start < trained:
            yield Block(start, min(stop, trained), 0, 1)
            start = trained
        for first in range(start - (start - trained) % size, stop, size):
            # The far keys fill one more window of distances: the trained length's second half is rarely seen.
            group = math.ceil((first + size - window) / window)
            yield Block(max(first, start), min(first + size, stop), first - window, group)


class GroupedAttention:
    """For queries and keys that `rope` has turned at consecutive positions. Layers with one encoding can share it."""

    def __init__(self, rope: Rotary, grouping: Grouping) -> None:
        along_text = rope.frequencies.sum(-1, keepdim=True)  # text moves on every axis at once
        self.rope = Fixed(along_text, rope.head_dim, rope.pairing, 1.0, rope.rotary_offset)
        self.grouping = grouping
        self._tables: dict[object, Phases] = {}

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """The queries are the last tokens. `sinks` has one more score for each head, which has no value."""
        past, window = k.shape[2] - q.shape[2], self.grouping.window
        scale = q.shape[3] ** -0.5 if scale is None else scale
        blocks = list(self.grouping.blocks(past, k.shape[2]))
        reach = {block.group: block.far for block in blocks}
        outputs, coarse_group, coarse_keys = [], 1, k
        for start, stop, far, group in blocks:
            queries = q[:, :, start - past : stop - past]
            parts = [_attend(queries, k[:, :, far:stop], v[:, :, far:stop], True, scale, softcap)]
            if sinks is not None:
                out, lse = parts[0]
                parts.append((torch.zeros_like(out), sinks.to(lse).view(-1, 1).expand_as(lse)))
            if far:
                if group != coarse_group:
                    coarse_group, coarse_keys = group, self._coarsen(k[:, :, : reach[group]], 0, group, 0)
                moved = self._coarsen(queries, start, group, window - window // group)
                first, gain = min(_FIRST_KEYS, window), 1 + _SHARPENING * math.log2(group)
                near = merge(*parts, _attend(moved, coarse_keys[:, :, :first], v[:, :, :first], False, scale, softcap))
                # A key head's queries as one long head: the kernel then reads its keys fewer times.
                folded = moved.reshape(len(q), k.shape[1], -1, q.shape[3])
                crowd = coarse_keys[:, :, first:far], v[:, :, first:far]
                out, lse = _attend(folded, *crowd, False, gain * scale, softcap and gain * softcap)
                parts = [near, (out.reshape_as(near[0]), lse.reshape_as(near[1]) - (gain - 1) * near[1])]
            outputs.append(merge(*parts)[0] if len(parts) > 1 else parts[0][0])
        return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]

    def _coarsen(self, x: Tensor, start: int, group: int, offset: int) -> Tensor:
        """Move tokens from position p, counted from `start`, to p // group + offset."""
        key = (start, x.shape[2], group, x.device, x.dtype, torch.is_inference_mode_enabled())
        phases = self._tables.get(key)
        if phases is None:
            positions = torch.arange(start, start + x.shape[2], device=x.device)
            phases = self.rope.phases(positions // group + offset - positions, dtype=x.dtype)
            if not start:  # the keys' table serves every layer, for a whole block of decoding steps
                self._tables = dict([*self._tables.items(), (key, phases)][-_KEPT_TABLES:])
        return phases.rotate(x)


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, softcap: float | None) -> Part:
    if softcap is None or not k.shape[2]:
        return attend(q, k, v, causal=causal, scale=scale)
    return _plain.forward(q, k, v, None, causal, scale, softcap)  # no fused kernel caps its scores
