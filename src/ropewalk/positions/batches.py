"""Positions for a padded batch, read off its token ids."""

from collections import deque
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor

from ropewalk._checks import positive, whole
from ropewalk.positions.layouts import Layout, from_arrays
from ropewalk.positions.placement import Piece, Scheme, Visual, find_scheme, place, visuals


def batch_layout(
    input_ids: Tensor,
    *,
    scheme: str = "text",
    attention_mask: Tensor | None = None,
    image_token_id: int | None = None,
    image_grids: Any = None,
    video_token_id: int | None = None,
    video_grids: Any = None,
    video_strides: Any = None,
    merge: int = 1,
) -> Layout:
    """Lay out `input_ids`, `[batch, tokens]`, so that each row equals its prompt alone. Padding sits at 0.

    Args:
        attention_mask: 1 for real tokens, and 0 for padding on either side.
        image_grids, video_grids: (rows, cols) or (frames, rows, cols) for each item, in order through the batch,
            as processors give them in `image_grid_thw` and `video_grid_thw`.
        video_strides: the `Video.stride` of each video.
        merge: patches on a side that make one token (`spatial_merge_size`).

    >>> import torch
    >>> lay = batch_layout(torch.ones(2, 3, dtype=int), attention_mask=torch.tensor([[0, 1, 1], [1, 1, 1]]))
    >>> lay.positions.tolist(), lay.next(1).tolist()
    ([[0, 0, 1], [0, 1, 2]], [[2], [3]])
    """
    rules, merge = find_scheme(scheme), whole("merge", merge)
    ids, real = _read_ids(input_ids, attention_mask)
    kinds = [
        _Kind(rules, "image", image_token_id, image_grids, None, merge),
        _Kind(rules, "video", video_token_id, video_grids, video_strides, merge),
    ]
    if image_token_id is not None and image_token_id == video_token_id:
        raise ValueError(f"image_token_id and video_token_id are both {image_token_id}; list all in video_grids")
    labels = np.zeros(ids.shape, np.int8)
    for label, kind in enumerate(kinds, 1):
        labels += kind.find(ids, real) * np.int8(label)
    positions: np.ndarray = np.zeros((*ids.shape, rules.axes), rules.dtype)
    following, lengths = [], real.sum(1).tolist()
    for row, (first, length) in enumerate(zip(real.argmax(1).tolist(), lengths, strict=True)):
        span = slice(first, first + length)
        if real[row, span].all():
            following.append(place(rules, _pieces(rules, labels[row, span], kinds, row), positions[row, span]))
        else:  # padding amid the tokens, as when turns of a chat are padded one by one
            gathered = positions[row, real[row]]
            following.append(place(rules, _pieces(rules, labels[row, real[row]], kinds, row), gathered))
            positions[row, real[row]] = gathered
    lay = from_arrays(rules, positions, following, [0, *accumulate(lengths)])
    return lay if lay.positions.device == input_ids.device else lay.to(input_ids.device)


class _Kind:
    """Images or videos: their token id, and the blocks that are still to be placed."""

    def __init__(self, scheme: Scheme, name: str, token_id: int | None, grids: Any, strides: Any, merge: int) -> None:
        grids = [] if grids is None else _as_list(grids)
        strides = [None] * len(grids) if strides is None else [positive("stride", each) for each in _as_list(strides)]
        if grids and token_id is None:
            raise ValueError(f"{name}_grids needs {name}_token_id, the id that stands for a patch")
        if len(strides) != len(grids):
            raise ValueError(f"video_strides has {len(strides)} entries and video_grids {len(grids)}; give one each")
        self.name, self.token_id, self.blocks = name, token_id, deque[Visual]()
        for sizes, stride in zip(grids, strides, strict=True):
            if not isinstance(sizes, list | tuple) or len(sizes) not in (2, 3):
                raise ValueError(f"{name}_grids holds {sizes!r}; give (rows, cols) or (frames, rows, cols) for each")
            frames, rows, cols = [whole(f"{name}_grids", size) for size in (1, *sizes)[-3:]]
            if rows % merge or cols % merge:
                raise ValueError(f"{name}_grids holds {sizes}, which merge={merge} does not divide; check both")
            self.blocks += visuals(scheme, frames, rows // merge, cols // merge, stride)

    def find(self, ids: np.ndarray, real: np.ndarray) -> np.ndarray:
        found = np.zeros_like(real) if self.token_id is None else (ids == self.token_id) & real
        tokens, patches = np.count_nonzero(found), sum(each.frames * each.rows * each.cols for each in self.blocks)
        if tokens != patches:
            raise ValueError(
                f"input_ids has {tokens} {self.name} tokens, but {self.name}_grids describes {patches};"
                " check the grids and merge"
            )
        return found


def _as_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else [np.asarray(each).tolist() for each in values]


def _read_ids(input_ids: Tensor, attention_mask: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(input_ids, Tensor) or input_ids.is_floating_point():
        raise TypeError(f"input_ids is {getattr(input_ids, 'dtype', type(input_ids))}; pass a tensor of integers")
    if input_ids.dim() != 2 or not input_ids.shape[1]:
        raise ValueError(f"input_ids has shape {list(input_ids.shape)}; pass [batch, tokens]")
    ids = input_ids.numpy(force=True)
    if attention_mask is None:
        return ids, np.ones(ids.shape, bool)
    if attention_mask.shape != input_ids.shape:
        raise ValueError(f"attention_mask has shape {list(attention_mask.shape)}; it must match {list(ids.shape)}")
    mask = (attention_mask.float() if attention_mask.is_floating_point() else attention_mask).numpy(force=True)
    real = mask == 1
    if np.count_nonzero(real) != np.count_nonzero(mask):
        raise ValueError("attention_mask holds values besides 0 and 1; pass 1 for real tokens and 0 for padding")
    return ids, real


def _pieces(scheme: Scheme, labels: np.ndarray, kinds: list[_Kind], row: int) -> list[Piece]:
    """Cut one row's real tokens into text and visual blocks. Labels are 0 for text, or 1 + an index into `kinds`."""
    pieces: list[Piece] = []
    start = placed = 0
    for stop in [*((labels[1:] != labels[:-1]).nonzero()[0] + 1).tolist(), len(labels)]:
        while start < stop and labels[start]:
            kind = kinds[labels[start] - 1]
            block = kind.blocks.popleft()
            end = start + block.frames * block.rows * block.cols
            if end > stop:
                raise ValueError(
                    f"row {row} has a run of {stop - start} {kind.name} tokens where {kind.name}_grids describes"
                    f" {end - start}; check the order of the grids"
                )
            if start - scheme.prefix < placed or end + scheme.suffix > len(labels):
                raise ValueError(f"row {row} has patches without the cls, register and end-of-image tokens around them")
            pieces += (start - scheme.prefix - placed, block)
            start, placed = end, end + scheme.suffix
        start = stop
    return [piece for piece in (*pieces, len(labels) - placed) if piece]
