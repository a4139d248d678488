"""Reads pictures as people see them, and resizes them as the models were trained."""

import math
import os
import warnings

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from ropewalk.apps.perception.config import PATCH

Picture = str | os.PathLike[str] | Image.Image
Size = tuple[int, int]  # height, width

_MOST_PIXELS, _FEWEST_PIXELS, _LONGEST_RATIO = 1_003_520, 3136, 200


def read_image(source: Picture) -> Image.Image:
    """8-bit RGB, turned as its EXIF orientation says, on white where it is transparent."""
    try:
        if isinstance(source, Image.Image):
            return _to_rgb(ImageOps.exif_transpose(source))
        with open(os.path.expanduser(source), "rb") as file, warnings.catch_warnings():
            # Pillow warns from 89 million pixels, which phones reach, and refuses twice that.
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(file)
            if image.format == "EPS":  # Pillow would run it in Ghostscript
                raise UnidentifiedImageError
            if image.format == "TIFF" and (pages := getattr(image, "n_frames", 1)) > 1:
                raise ValueError(f"it has {pages} pages; save each as a file of its own")
            return _to_rgb(ImageOps.exif_transpose(image))
    except UnidentifiedImageError:
        raise ValueError("not an image in a known format; use one such as PNG, JPEG, WebP or TIFF") from None
    except Image.DecompressionBombError:
        raise ValueError(f"the image has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels; scale it down") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise ValueError(getattr(error, "strerror", None) or f"the image cannot be read: {error}") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        levels, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= levels.min() <= levels.max() <= white:
            raise ValueError(f"its levels run from {levels.min()} to {levels.max()}; scale them to 0..{white}")
        grey = (levels * np.float32(255 / white)).round().astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image, paper = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    paper.paste(image, mask=image)
    return paper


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
