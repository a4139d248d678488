"""Resizes pictures as the models were trained."""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ropewalk.apps.perception.config import PATCH

Size = tuple[int, int]  # height, width

_MOST_PIXELS, _FEWEST_PIXELS, _LONGEST_RATIO = 1_003_520, 3136, 200
_MOST_ENLARGED = 100_000_000  # pixels, before the second resize


def resized_sizes(height: int, width: int, min_size: int, max_size: int) -> tuple[Size, Size]:
    """The sizes after each of the two resizes: into the range, and then to whole patches.

    >>> resized_sizes(2000, 2000, 256, 1024)
    ((1024, 1024), (992, 992))
    """
    if min(height, width) < PATCH:
        raise ValueError(f"the image is {width} x {height}, with a side under {PATCH} pixels; use a larger one")
    h, w, aspect = height, width, width / height
    if min(h, w) < min_size or max(h, w) > max_size:
        side = min_size if min(h, w) < min_size else max_size
        h, w = (int(side / aspect), side) if w < h else (side, int(side * aspect))
        if w > max_size:
            h, w = int(max_size / aspect), max_size
        if h > max_size:
            h, w = max_size, int(max_size * aspect)
    if min(h, w) < PATCH:
        raise ValueError(
            f"the image is {width} x {height}, and at {w} x {h} has a side under {PATCH} pixels;"
            " crop it or raise the largest size"
        )
    if max(h, w) / min(h, w) > _LONGEST_RATIO:
        raise ValueError(f"the image is {width} x {height}, over {_LONGEST_RATIO} times as long as wide; crop it")
    if h * w > max(height * width, _MOST_ENLARGED):
        raise ValueError(
            f"the image is {width} x {height}, and would be enlarged to {w} x {h}; lower the smallest size"
        )
    rows, cols = round(h / PATCH), round(w / PATCH)
    if rows * cols * PATCH**2 > _MOST_PIXELS:
        shrink = math.sqrt(h * w / _MOST_PIXELS)
        rows, cols = math.floor(h / shrink / PATCH), math.floor(w / shrink / PATCH)
    elif rows * cols * PATCH**2 < _FEWEST_PIXELS:
        grow = math.sqrt(_FEWEST_PIXELS / (h * w))
        rows, cols = math.ceil(h * grow / PATCH), math.ceil(w * grow / PATCH)
    return (h, w), (rows * PATCH, cols * PATCH)


def to_pixels(image: Image.Image, min_size: int, max_size: int) -> Tensor:
    """`[height, width, 3]`, from -1 to 1."""
    for height, width in resized_sizes(image.height, image.width, min_size, max_size):
        # One axis at a time, width first: versions of Pillow differ in the order that they choose.
        image = image.resize((width, image.height), Image.Resampling.BICUBIC)
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    return (torch.from_numpy(np.array(image)).float() * (1 / 255) - 0.5) / 0.5
