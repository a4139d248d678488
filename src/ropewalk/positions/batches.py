"""Positions for a padded batch, read off its token ids."""

from collections import deque
from typing import Any

import numpy as np
from torch import Tensor

from ropewalk._checks import positive, whole
from ropewalk.positions.layouts import Layout, from_arrays
from ropewalk.positions.placement import Piece, Scheme, Visual, find_scheme, place, visuals

_TEXT, _IMAGE, _VIDEO = 1, 2, 3  # a token's label; padding has 0
_NAMES = {_IMAGE: "image", _VIDEO: "video"}
Run = tuple[int, int, int]  # label, start, stop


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
    if image_token_id is not None and image_token_id == video_token_id:
        raise ValueError(f"image_token_id and video_token_id are both {image_token_id}; list all in video_grids")
    labels, queues = real.astype(np.int8), {}
    for label, token_id, grids, strides in (
        (_IMAGE, image_token_id, image_grids, None),
        (_VIDEO, video_token_id, video_grids, video_strides),
    ):
        if token_id is not None or grids is not None or strides is not None:
            queues[label] = _blocks(rules, _NAMES[label], grids, strides, merge)
            _mark(labels, label, ids, real, token_id, queues[label])
    positions: np.ndarray = np.zeros((*ids.shape, rules.axes), rules.dtype)
    following, edges = [], [0]
    for row, row_labels in enumerate(labels):
        runs = _runs(row_labels)
        if runs and runs[-1][2] - runs[0][1] > sum([stop - start for _, start, stop in runs]):
            # Padding amid the tokens, as when turns of a chat are padded one by one.
            out = positions[row, real[row]]
            following.append(place(rules, _pieces(rules, _runs(row_labels[real[row]]), queues, row), out))
            positions[row, real[row]] = out
        else:
            out = positions[row, runs[0][1] : runs[-1][2]] if runs else positions[row, :0]
            following.append(place(rules, _pieces(rules, runs, queues, row), out))
        edges.append(edges[-1] + len(out))
    lay = from_arrays(rules, positions, following, edges)
    return lay if input_ids.is_cpu else lay.to(input_ids.device)


def _blocks(scheme: Scheme, name: str, grids: Any, strides: Any, merge: int) -> deque[Visual]:
    """The blocks of all images, or of all videos, in the order in which they are to be placed."""
    argument = f"{name}_grids"
    grids = [] if grids is None else _as_list(argument, grids)
    if strides is None:
        strides = [None] * len(grids)
    else:
        strides = [positive("video_strides", each) for each in _as_list("video_strides", strides)]
    if len(strides) != len(grids):
        raise ValueError(f"video_strides has {len(strides)} entries and video_grids {len(grids)}; give one each")
    blocks: deque[Visual] = deque()
    for sizes, stride in zip(grids, strides, strict=True):
        if type(sizes) is not list or len(sizes) not in (2, 3):
            raise ValueError(f"{argument} holds {sizes!r}; give (rows, cols) or (frames, rows, cols) for each")
        frames, rows, cols = [n if type(n) is int and n > 0 else whole(argument, n) for n in (1, *sizes)[-3:]]
        if rows % merge or cols % merge:
            raise ValueError(f"{argument} holds {sizes}, which merge={merge} does not divide; check both")
        blocks += visuals(scheme, frames, rows // merge, cols // merge, stride)
    return blocks


def _mark(labels: np.ndarray, label: int, ids: np.ndarray, real: np.ndarray, token: Any, blocks: deque[Visual]) -> None:
    name = _NAMES[label]
    if token is None:
        if blocks:
            raise ValueError(f"{name}_grids needs {name}_token_id, the id that stands for a patch")
        return
    found = (ids == whole(f"{name}_token_id", token, 0)) & real
    tokens, patches = np.count_nonzero(found), sum([each.frames * each.rows * each.cols for each in blocks])
    if tokens != patches:
        raise ValueError(
            f"input_ids has {tokens} {name} tokens, but {name}_grids describes {patches}; check the grids and merge"
        )
    labels[found] = label


def _as_list(name: str, values: Any) -> list[Any]:
    listed = [np.asarray(each).tolist() for each in values] if isinstance(values, list | tuple) else values
    listed = listed.tolist() if hasattr(listed, "tolist") else listed
    if not isinstance(listed, list):
        raise TypeError(f"{name}={values!r} must be a list or a tensor, with one entry for each item")
    return listed


def _read_ids(input_ids: Tensor, attention_mask: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(input_ids, Tensor) or input_ids.is_floating_point():
        raise TypeError(f"input_ids is {getattr(input_ids, 'dtype', type(input_ids))}; pass a tensor of integers")
    ids = input_ids.cpu().numpy()
    if ids.ndim != 2 or not ids.shape[1]:
        raise ValueError(f"input_ids has shape {list(ids.shape)}; pass [batch, tokens]")
    if attention_mask is None:
        return ids, np.ones(ids.shape, bool)
    if not isinstance(attention_mask, Tensor):
        raise TypeError(f"attention_mask is a {type(attention_mask).__name__}; pass a tensor shaped as input_ids")
    mask = (attention_mask.detach().float() if attention_mask.is_floating_point() else attention_mask).cpu().numpy()
    if mask.shape != ids.shape:
        raise ValueError(f"attention_mask has shape {list(mask.shape)}; it must match {list(ids.shape)}")
    real = mask == 1
    if np.count_nonzero(real) != np.count_nonzero(mask):
        raise ValueError("attention_mask holds values besides 0 and 1; pass 1 for real tokens and 0 for padding")
    return ids, real


def _runs(labels: np.ndarray) -> list[Run]:
    """The stretches of one label in a row, without those of padding."""
    runs, start = [], 0
    for last in [*(labels[1:] != labels[:-1]).nonzero()[0].tolist(), len(labels) - 1]:
        if label := labels.item(last):
            runs.append((label, start, last + 1))
        start = last + 1
    return runs


def _pieces(scheme: Scheme, runs: list[Run], queues: dict[int, deque[Visual]], row: int) -> list[Piece]:
    """Cut one row's adjoining runs into text and visual blocks."""
    pieces: list[Piece] = []
    placed, row_end = (runs[0][1], runs[-1][2]) if runs else (0, 0)
    for label, start, stop in runs:
        while label != _TEXT and start < stop:
            block = queues[label].popleft()
            end = start + block.frames * block.rows * block.cols
            if end > stop:
                raise ValueError(
                    f"row {row} has a run of {stop - start} {_NAMES[label]} tokens where {_NAMES[label]}_grids"
                    f" describes {end - start}; check the order of the grids"
                )
            if start - scheme.prefix < placed or end + scheme.suffix > row_end:
                raise ValueError(f"row {row} has patches without the cls, register and end-of-image tokens around them")
            pieces += (start - scheme.prefix - placed, block)
            start, placed = end, end + scheme.suffix
    return [piece for piece in (*pieces, row_end - placed) if piece]
