"""The rules by which each scheme places text, images and video on the axes."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ropewalk._checks import one_of
from ropewalk.positions.grids import grid


class Scheme(NamedTuple):
    name: str
    axes: int = 3
    moves_time: bool = True  # whether patches start from the running position in t ...
    moves_space: bool = True  # ... and in h and w
    timed: bool = False  # whether frames may be a stride apart
    frames_are_images: bool = False
    prefix: int = 0  # tokens of an image before its patches ...
    suffix: int = 0  # ... and after them

    @property
    def dtype(self) -> type:
        return np.float64 if self.name == "falcon" else np.int64

    @property
    def text_axes(self) -> int:
        """How many of the first axes count text; the others stay at 0."""
        return 1 if self.name == "falcon" else self.axes


_SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("text", axes=1),
        Scheme("qwen2-vl"),
        Scheme("qwen2.5-vl", timed=True),
        Scheme("qwen3-vl", frames_are_images=True),
        Scheme("spatial-reset", moves_space=False, timed=True),
        Scheme("anandasky", moves_time=False, moves_space=False),
        Scheme("falcon", frames_are_images=True, prefix=5, suffix=1),
    )
}


class Visual(NamedTuple):
    """An image, or frames that share one block of positions."""

    frames: int
    rows: int
    cols: int
    stride: float


Piece = int | Visual  # a number is a run of text


def find_scheme(name: str) -> Scheme:
    return _SCHEMES[one_of("scheme", name, _SCHEMES)]


def visuals(scheme: Scheme, frames: int, rows: int, cols: int, stride: float | None) -> list[Visual]:
    """An image or a video, as the blocks in which the scheme places it."""
    if scheme.axes == 1:
        raise ValueError("scheme='text' has no place for images or video; name the model's scheme, such as 'qwen3-vl'")
    if stride is not None and stride != 1 and not scheme.timed:
        raise ValueError(f"stride={stride} has no meaning under scheme={scheme.name!r}; leave it out")
    if stride is None and frames > 1 and scheme.name == "qwen2.5-vl":
        raise ValueError("scheme='qwen2.5-vl' needs each video's stride: seconds between frames * tokens_per_second")
    if scheme.frames_are_images:
        return [Visual(1, rows, cols, 1)] * frames
    return [Visual(frames, rows, cols, stride or 1)]


def count_tokens(scheme: Scheme, piece: Piece) -> int:
    return piece if isinstance(piece, int) else scheme.prefix + piece.frames * piece.rows * piece.cols + scheme.suffix


def place(scheme: Scheme, pieces: Iterable[Piece], out: np.ndarray) -> int:
    """Write positions into the zeros `out`, `[tokens, axes]`, and return where text would go on."""
    token = position = 0
    for piece in pieces:
        rows = out[token : token + count_tokens(scheme, piece)]
        token += len(rows)
        if isinstance(piece, int):
            counting = np.arange(position, position + piece)
            for axis in range(scheme.text_axes):
                rows[:, axis] = counting
            position += piece
        elif scheme.name == "falcon":
            rows[:, 0] = position
            rows[scheme.prefix : -scheme.suffix, 1:] = _coordinates(piece.rows, piece.cols)
            position += 1
        else:
            position = _place_patches(scheme, piece, rows, position)
    return position


@lru_cache(maxsize=1)  # a video's frames share theirs
def _coordinates(rows: int, cols: int) -> np.ndarray:
    with torch.device("cpu"):
        return grid(rows, cols, normalized=True).numpy()


def _place_patches(scheme: Scheme, piece: Visual, out: np.ndarray, position: int) -> int:
    time, space = position * scheme.moves_time, position * scheme.moves_space
    block = out.reshape(piece.frames, piece.rows, piece.cols, 3)
    if piece.frames == 1:
        block[..., 0], last = time, 0
    else:
        # Strides come rounded, often to float32: 10 frames at 0.7 must reach 7, not 6.
        steps = (np.arange(piece.frames) * (piece.stride * (1 + 2**-23))).astype(np.int64)
        block[..., 0], last = (time + steps)[:, None, None], int(steps[-1])
    block[..., 1] = np.arange(space, space + piece.rows)[:, None]
    block[..., 2] = np.arange(space, space + piece.cols)
    return max(position, time + max(last + 1, piece.rows, piece.cols))
