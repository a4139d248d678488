"""Positions for whole prompts: one, or several packed into a row."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ropewalk._checks import whole
from ropewalk.positions.placement import Piece, Scheme, count_tokens, find_scheme, place, visuals
from ropewalk.positions.segments import Image, Segment, Text, Video
from ropewalk.rotary import turns


@dataclass(frozen=True, eq=False)
class Layout:
    """Where a prompt's tokens sit. Nothing in it changes during decoding."""

    positions: Tensor
    """`[tokens, axes]` or `[batch, tokens, axes]`; the `"text"` scheme has no dimension for its one axis."""
    next_position: Tensor
    """Where generated text starts: a scalar, or one for each row or packed sequence."""
    boundaries: Tensor
    """int32 running totals of the sequences' real tokens, from 0, as variable-length attention takes them."""
    scheme: str

    @property
    def delta(self) -> Tensor:
        """`next_position` less the number of real tokens: transformers' `rope_deltas`."""
        return self.next_position - self.boundaries.diff().view(self.next_position.shape)

    def next(self, n: int = 1, *, after: int = 0) -> Tensor:
        """The positions of `n` generated tokens, `after` others: `[n, axes]`, or `[sequences, n, axes]`."""
        scheme, after = find_scheme(self.scheme), whole("after", after, 0)
        steps = torch.arange(after, after + whole("n", n, 0), device=self.positions.device)
        counting = (self.next_position[..., None] + steps).to(self.positions.dtype)
        if scheme.axes == 1:
            return counting
        still = [torch.zeros_like(counting) for _ in range(scheme.axes - scheme.text_axes)]
        return torch.stack([counting] * scheme.text_axes + still, -1)

    def to(self, device: torch.device | str) -> "Layout":
        """The layout on `device`. Where that has no float64, real coordinates become float32."""
        positions = self.positions
        if positions.is_floating_point() and not turns.has_float64(torch.device(device)):
            positions = positions.float()
        return Layout(positions.to(device), self.next_position.to(device), self.boundaries.to(device), self.scheme)


def layout(segments: Iterable[Segment], *, scheme: str) -> Layout:
    """Lay out one prompt.

    The schemes are `"qwen2-vl"`, `"qwen2.5-vl"`, `"qwen3-vl"`, `"spatial-reset"`, `"anandasky"`, `"falcon"`, and
    `"text"` for one axis.

    >>> lay = layout([Text(2), Image(2, 3), Text(1)], scheme="qwen2-vl")
    >>> lay.positions[:, 2].tolist(), lay.next(1).tolist()
    ([0, 1, 2, 3, 4, 2, 3, 4, 5], [[6, 6, 6]])
    """
    if not isinstance(segments, Iterable):
        raise TypeError(f"segments={segments!r} must be a list, such as [rw.Text(5), rw.Image(2, 3)]")
    packed = packed_layout([segments], scheme=scheme)
    return Layout(packed.positions, packed.next_position[0], packed.boundaries, scheme)


def packed_layout(sequences: Any, *, scheme: str = "text") -> Layout:
    """Lay out sequences that share one row, each from 0. A sequence is a length, or a list of segments.

    >>> lay = packed_layout([3, 1, 2])
    >>> lay.positions.tolist(), lay.boundaries.tolist()
    ([0, 1, 2, 0, 0, 1], [0, 3, 4, 6])
    """
    rules = find_scheme(scheme)
    sequences = sequences.tolist() if hasattr(sequences, "tolist") else sequences
    if not isinstance(sequences, Iterable):
        raise TypeError(f"sequences={sequences!r} must be a list, of lengths or of lists of segments")
    sequences = list(sequences)
    if rules.axes == 1 and all(type(each) is int and each >= 0 for each in sequences):
        edges = [0, *accumulate(sequences)]
        counting = np.arange(edges[-1]) - np.array(edges[:-1], np.int64).repeat(sequences)
        return from_arrays(rules, counting[:, None], sequences, edges).to(torch.get_default_device())
    prompts = [_pieces(rules, sequence) for sequence in sequences]
    edges = [0, *accumulate(sum(count_tokens(rules, piece) for piece in prompt) for prompt in prompts)]
    positions: np.ndarray = np.zeros((edges[-1], rules.axes), rules.dtype)
    following = [place(rules, prompt, positions[edges[n] : edges[n + 1]]) for n, prompt in enumerate(prompts)]
    return from_arrays(rules, positions, following, edges).to(torch.get_default_device())


def from_arrays(scheme: Scheme, positions: np.ndarray, following: list[int], edges: list[int]) -> Layout:
    """A layout on the CPU."""
    return Layout(
        torch.from_numpy(positions[..., 0] if scheme.axes == 1 else positions),
        torch.from_numpy(np.array(following, np.int64)),
        torch.from_numpy(np.array(edges, np.int32)),
        scheme.name,
    )


def _pieces(scheme: Scheme, sequence: Any) -> list[Piece]:
    if isinstance(sequence, Segment):
        raise TypeError(f"sequences holds the lone segment {sequence!r}; put each sequence's segments in a list")
    if not isinstance(sequence, Iterable):
        return [whole("length", sequence, 0)]
    pieces: list[Piece] = []
    for segment in sequence:
        if isinstance(segment, Text):
            pieces.append(int(segment.tokens))
        elif isinstance(segment, Image):
            pieces += visuals(scheme, 1, segment.rows, segment.cols, None)
        elif isinstance(segment, Video):
            pieces += visuals(scheme, segment.frames, segment.rows, segment.cols, segment.stride)
        else:
            raise TypeError(f"segments holds {segment!r}; use rw.Text, rw.Image and rw.Video")
    return pieces
