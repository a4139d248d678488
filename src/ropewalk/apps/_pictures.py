"""Reads pictures as people see them."""

import os
import struct
import warnings
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

Picture = str | os.PathLike[str] | Image.Image

_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


def read_image(source: Picture) -> Image.Image:
    """8-bit RGB, turned as its EXIF orientation says, on white where it is transparent."""
    try:
        if isinstance(source, Image.Image):
            return _to_rgb(_upright(source))
        with open(os.path.expanduser(source), "rb") as file, warnings.catch_warnings():
            # Pillow warns from 89 million pixels, which phones reach, and refuses twice that.
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(file)
            if image.format == "EPS":  # Pillow would run it in Ghostscript
                raise UnidentifiedImageError
            if image.format == "TIFF" and (pages := _count_pages(image)) > 1:
                raise ValueError(f"it has {pages} pages; save each as a file of its own")
            return _to_rgb(_upright(image))
    except UnidentifiedImageError:
        raise ValueError("not an image in a known format; use one such as PNG, JPEG, WebP or TIFF") from None
    except Image.DecompressionBombError:
        raise ValueError(f"the image has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels; scale it down") from None
    except MemoryError:
        raise ValueError("the image does not fit in memory; scale it down") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise ValueError(getattr(error, "strerror", None) or f"the image cannot be read: {error}") from None


def _count_pages(tiff: Image.Image) -> int:
    """Previews apart, which scanners and cameras add after a page."""
    previews = [frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1 for frame in ImageSequence.Iterator(tiff)]
    tiff.seek(0)
    return 1 + previews[1:].count(0)


def _upright(image: Image.Image) -> Image.Image:
    """A copy without EXIF. `ImageOps.exif_transpose` writes that again, and fails on any tag of an unusual type."""
    image.load()  # which turns a TIFF
    turn = None
    with suppress(SyntaxError, IndexError, struct.error):  # EXIF that cannot be read, which viewers pass over too
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    image = image.transpose(Image.Transpose[turn]) if turn else image.copy()
    image.info = {key: value for key, value in image.info.items() if not str(key).endswith(("exif", "xmp"))}
    return image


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
