"""Draws answers on their image."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from ropewalk.apps._pictures import Picture, read_image
from ropewalk.apps.perception.results import Answer

_OPACITY = 110  # of 255


def draw(image: Picture, answers: Answer | Iterable[Answer]) -> Image.Image:
    """A copy of `image`, upright, with each object's mask, box and query in a colour of its own."""
    picture = read_image(image)
    answers = [answers] if isinstance(answers, Answer) else answers
    found = [(answer.query, each) for answer in answers for each in answer.objects]
    # Hues a golden angle apart stay distinct, however many there are.
    colours = [ImageColor.getrgb(f"hsv({137.5 * number % 360},85%,100%)") for number in range(len(found))]
    for (_, each), colour in zip(found, colours, strict=True):
        if each.mask is not None:
            if (size := (each.mask.width, each.mask.height)) != picture.size:
                raise ValueError(f"image has size {picture.size} and a mask {size}; pass the answers for this image")
            if each.mask.area:
                cover = Image.fromarray(np.asarray(each.mask.strip(), np.uint8) * np.uint8(_OPACITY))
                picture.paste(colour, (each.mask.columns.start, 0), cover)
    line = max(1, round(max(picture.size) / 400))
    pen, font = ImageDraw.Draw(picture), _font(max(10, 7 * line))
    for (query, each), colour in zip(found, colours, strict=True):
        left, top, width, height = map(round, each.bbox)
        pen.rectangle((left, top, left + max(width - 1, 0), top + max(height - 1, 0)), outline=colour, width=line)
        label = " ".join(query.split())
        _, _, length, depth = font.getbbox(label)
        length, depth = length + 2 * line, depth + line
        x, y = max(0, min(left, picture.width - length)), max(0, top - depth)
        pen.rectangle((x, y, x + length, y + depth), fill=colour)
        pen.text((x + line, y), label, fill="black" if colour[1] > 128 else "white", font=font)
    return picture


def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own lacks even accented letters, so the system's usual one comes first."""
    for name in ("DejaVuSans.ttf", "Arial.ttf"):
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
