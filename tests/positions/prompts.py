"""Random prompts, and their positions worked out one token at a time."""

import itertools
import math

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st

import ropewalk as rw

SCHEMES = ["qwen2-vl", "qwen2.5-vl", "qwen3-vl", "spatial-reset", "anandasky", "falcon"]
TEXT, IMAGE, VIDEO = 0, 1, 2
seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def prompts(scheme, apart=False):
    """`apart` puts text after every image and frame group, which transformers needs to tell them apart."""
    size = st.integers(1, 4)
    stride = st.sampled_from([0.25, 1, 1.5, 12.5]) if scheme in ("qwen2.5-vl", "spatial-reset") else st.none()
    frames = st.just(1) if apart and scheme == "qwen3-vl" else st.integers(1, 6)
    segment = st.one_of(
        st.builds(rw.Text, size),
        st.builds(rw.Image, size, size),
        st.builds(rw.Video, frames, size, size, stride=stride),
    )
    segments = st.lists(segment, min_size=1, max_size=5)
    return segments.map(lambda each: [x for one in each for x in (one, rw.Text(1))]) if apart else segments


def walk(segments, scheme):
    """Token ids, positions, and where text goes on."""
    ids, positions, p = [], [], 0
    for segment in segments:
        if isinstance(segment, rw.Text):
            ids += [TEXT] * segment.tokens
            positions += [(t, 0, 0) if scheme == "falcon" else (t, t, t) for t in range(p, p + segment.tokens)]
            p += segment.tokens
            continue
        frames, stride = getattr(segment, "frames", 1), getattr(segment, "stride", None) or 1
        separate = scheme in ("qwen3-vl", "falcon")
        for times in [[0]] * frames if separate else [[math.floor(n * stride) for n in range(frames)]]:
            block, p = _block(scheme, p, times, segment.rows, segment.cols)
            patches = [VIDEO if isinstance(segment, rw.Video) else IMAGE] * (len(times) * segment.rows * segment.cols)
            ids += [TEXT] * 5 + patches + [TEXT] if scheme == "falcon" else patches
            positions += block
    return ids, torch.tensor(positions, dtype=torch.float64 if scheme == "falcon" else torch.int64), p


def _block(scheme, p, times, rows, cols):
    if scheme == "falcon":
        down, across = (np.linspace(-1, 1, a) * math.sqrt(a / b) for a, b in ((rows, cols), (cols, rows)))
        return [(p, 0, 0)] * 5 + list(itertools.product([p], down, across)) + [(p, 0, 0)], p + 1
    cells = list(itertools.product(times, range(rows), range(cols)))
    largest = max(map(max, cells))
    if scheme == "anandasky":
        return cells, max(p, largest + 1)
    if scheme == "spatial-reset":
        return [(p + t, r, c) for t, r, c in cells], p + largest + 1
    return [(p + t, p + r, p + c) for t, r, c in cells], p + largest + 1


def batch(rows, scheme, padding, merge=1):
    """The arguments of `batch_layout`. Padding carries the image's id, which the mask must hide."""
    rows_ids = [walk(row, scheme)[0] for row in rows]
    width = max(map(len, rows_ids)) + 1
    ids, mask = torch.full((len(rows), width), IMAGE), torch.zeros(len(rows), width, dtype=torch.int64)
    for index, row in enumerate(rows_ids):
        amid = sorted(np.random.default_rng(index).permutation(width)[: len(row)].tolist())
        places = {"left": slice(width - len(row), width), "right": slice(len(row)), "amid": amid}[padding]
        ids[index, places], mask[index, places] = torch.tensor(row), 1
    images, videos = ([each for row in rows for each in row if isinstance(each, kind)] for kind in (rw.Image, rw.Video))
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "image_grids": torch.tensor([(1, each.rows * merge, each.cols * merge) for each in images]),
        "video_grids": torch.tensor([(each.frames, each.rows * merge, each.cols * merge) for each in videos]),
        "video_strides": [each.stride or 1 for each in videos],
        "merge": merge,
    }
