"""The lines that a run's error is measured on, where none are given."""

import math
import re
from itertools import accumulate
from random import Random

from PIL import Image

from ropewalk.apps.lines.line import Line
from ropewalk.apps.lines.synthesis import Synthesiser

Loaded = list[tuple[Line, Image.Image]]
_SHARE, _ENOUGH = 0.05, 150
_LARGEST_SHARE, _MOST = 0.2, 300  # what may be held out so as not to part a page


def split(lines: Loaded, *, by_page: bool = True) -> tuple[Loaded, Loaded]:
    """Those to train on, and those to validate on: whole pages, as a page's own lines flatter a model."""
    pages: dict[str | int, Loaded] = {}
    for number, (line, image) in enumerate(lines):
        pages.setdefault(_page(line) if by_page else number, []).append((line, image))
    Random(0).shuffle(shuffled := list(pages.values()))
    count = min(_ENOUGH, math.ceil(len(lines) * _SHARE), max(0, len(lines) - 1))
    whole = next(end for end in accumulate(map(len, shuffled), initial=0) if end >= count)
    if whole <= min(_MOST, _LARGEST_SHARE * len(lines)):
        count = whole
    ordered = [each for page in shuffled for each in page]
    return ordered[count:], ordered[:count]


def _page(line: Line) -> str:
    """Line images are of one page if their names differ only in their last number.

    >>> _page(Line("scans/p12_l03.jp2", Image.Image))
    'scans/p12_l'
    """
    return line.file if line.id is not None else re.sub(r"(?<!\d)\d+[^\d/\\]*\.\w+$", "", line.file)


def synthetic(synthesiser: Synthesiser, width: int) -> list[Line]:
    random = Random("validation")
    return [
        Line("", each.image.copy, each.text) for each in (synthesiser.any_line(width, random) for _ in range(_ENOUGH))
    ]
