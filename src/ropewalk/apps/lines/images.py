"""Brings a line's image to the one width and contrast that a model reads."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from ropewalk.apps.lines.config import PATCH

LONGEST_LINE = 100  # in widths
_WIDEST_LINE = 4  # in heights, as a close crop of one flat character may be
_SPARSE, _USUAL = 0.62, 0.72  # shares of the width that the ink spans
_MOST_FROM_SIDES = 0.4  # standard deviations; the sides may also be rulings, or a black mask
_SURE = 0.85  # woodblock lines lie beyond this negativity; closely cropped heavy type can lie on the wrong side of 0
_FAINTEST_INK = 24  # grey levels; stretching less than this would make ink of blank paper


def scaled(image: Image.Image, width: int) -> Image.Image:
    """Grey, dark on light, without wide blank margins at the sides, and `width` pixels across."""
    image = _unpadded(image.convert("L"))
    size = f"the image is {image.width} x {image.height}"
    if image.width > _WIDEST_LINE * image.height:
        raise ValueError(f"{size}, but a line runs from top to bottom; turn it upright")
    if image.height > LONGEST_LINE * image.width:
        raise ValueError(f"{size}, over {LONGEST_LINE} times as long as wide; cut it into shorter lines")
    line = _resized(image, width, 0, image.width)
    if _negativity(line) > _SURE:
        image, line = ImageOps.invert(image), ImageOps.invert(line)
    ink = (to_ink(line) > 0.5).sum(0).cumsum(0).numpy()
    first, last = ink.searchsorted((0.01 * ink[-1], 0.99 * ink[-1]))
    left, right = first * image.width / width, (last + 1) * image.width / width
    if ink[-1] < width or right - left > _SPARSE * image.width:
        return line
    half = max((right - left) / _USUAL, image.height / LONGEST_LINE) / 2
    return _resized(image, width, max(0, (left + right) / 2 - half), min(image.width, (left + right) / 2 + half))


def may_be_negative(line: Image.Image) -> bool:
    return _negativity(line) > -_SURE


def _negativity(line: Image.Image) -> float:
    """Strokes are the long tail of the levels. Where heavy ones fill half of the line, its sides show the ground."""
    levels, side = np.asarray(line, np.float32), max(1, line.width // 13)
    levels = (levels - levels.mean()) / (levels.std() + 1e-3)
    sides = (levels[:, :side].mean() + levels[:, -side:].mean()) / 2
    return float((levels * levels * levels).mean() - sides.clip(-_MOST_FROM_SIDES, _MOST_FROM_SIDES))


def _unpadded(image: Image.Image) -> Image.Image:
    """Without a border of one flat colour, unless that is also the paper's."""
    corner = image.crop((0, 0, 1, 1)).tobytes()[0]
    other = image.point([255 * (abs(level - corner) > 1) for level in range(256)])
    if (box := other.getbbox()) is None or 2 * (box[3] - box[1]) < box[2] - box[0]:  # blank, or one flat stroke
        return image
    return image.crop(box) if np.asarray(other.crop(box)).mean() > 0.75 * 255 else image


def _resized(image: Image.Image, width: int, left: float, right: float) -> Image.Image:
    height = max(1, round(image.height * width / (right - left)))
    return image.resize((width, height), Image.Resampling.LANCZOS, (left, 0, right, image.height))


def to_ink(line: Image.Image) -> Tensor:
    """`[height, width]`, with paper near 0 and ink near 1, and blank paper added to fill the last patches."""
    levels = np.array(line)
    shares = np.bincount(levels.ravel(), minlength=256).cumsum() / levels.size
    ink, paper = shares.searchsorted((0.01, 0.7)).tolist()
    darkness = (paper - torch.from_numpy(levels).float()) / max(paper - ink, _FAINTEST_INK)
    return F.pad(darkness.clamp(-0.5, 1.5), (0, 0, 0, -line.height % PATCH))
