"""Reads any number of lines, in batches of like height, in bounded memory."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

import torch
from PIL import Image, ImageOps

from ropewalk._devices import usable
from ropewalk._hub import Source
from ropewalk.apps._pictures import Picture, read_image
from ropewalk.apps.lines import checkpoint
from ropewalk.apps.lines.decoding import Reading, cache_bytes, transcribe
from ropewalk.apps.lines.images import may_be_negative, to_ink
from ropewalk.apps.lines.line import Line, OnError, loaded, refuse
from ropewalk.apps.lines.model import Model

_WINDOW = 1024  # lines that are loaded and sorted together
_CPU_CACHE, _ACCELERATOR_CACHE = 100_000_000, 2_000_000_000  # bytes of keys and values in a batch


class Reader:
    def __init__(self, model: Model) -> None:
        self.model = model

    def read(self, images: Iterable[Picture]) -> list[Reading]:
        """A reading for each file or Pillow image, in order. One that cannot be read raises `ValueError`."""
        if isinstance(images, str | os.PathLike | Image.Image):
            raise TypeError(f"images={images!r} must be a list; for one image, pass [image]")
        lines = (
            Line(f"image {number}" if isinstance(image, Image.Image) else str(image), partial(read_image, image))
            for number, image in enumerate(images)
        )
        return [reading for _, reading in self.read_lines(lines)]

    def read_lines(self, lines: Iterable[Line], on_error: OnError = refuse) -> Iterator[tuple[Line, Reading]]:
        """Each line with its reading, in order. One that cannot be read is told to `on_error` and left out."""
        pending = loaded(lines, self.model.config.line_width, on_error)
        while window := list(islice(pending, _WINDOW)):
            yield from read_loaded(self.model, window)


def read_loaded(model: Model, lines: Sequence[tuple[Line, Image.Image]]) -> list[tuple[Line, Reading]]:
    """The readings of lines whose images are already at the model's width.

    One that may yet be light on dark is read both ways, and the surer reading counts.
    """
    images, readings = [image for _, image in lines], dict[int, Reading]()
    doubtful = [number for number, image in enumerate(images) if may_be_negative(image)]
    images += [ImageOps.invert(images[number]) for number in doubtful]
    order = sorted(range(len(images)), key=lambda number: -images[number].height)
    room = _CPU_CACHE if model.embedding.is_cpu else _ACCELERATOR_CACHE
    while order:
        count = max(1, room // cache_bytes(model, images[order[0]].height))
        batch, order = order[:count], order[count:]
        readings.update(zip(batch, transcribe(model, [to_ink(images[number]) for number in batch]), strict=True))
    for inverted, number in enumerate(doubtful, len(lines)):
        readings[number] = max(readings[number], readings[inverted], key=lambda reading: reading.confidence)
    return [(line, readings[number]) for number, (line, _) in enumerate(lines)]


def load(model: Source | None = None, *, device: str | torch.device | None = None) -> Reader:
    """The reader of a folder or a hub id, or else the shipped one; by default, on the accelerator if there is one."""
    place = usable(device)
    return Reader(checkpoint.load(model).to(place))
