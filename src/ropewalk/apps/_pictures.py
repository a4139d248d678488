"""Reads pictures as people see them."""

import os
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

Picture = str | os.PathLike[str] | Image.Image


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
