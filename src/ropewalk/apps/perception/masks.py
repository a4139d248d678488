"""Masks, held as run lengths, so that hundreds of them at a photo's size take little memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Mask:
    """`np.asarray(mask)` gives `[height, width]` booleans.

    >>> mask = Mask.from_array(np.array([[0, 1, 1], [0, 1, 0]]))
    >>> mask.area, mask.rle()
    (3, {'size': [2, 3], 'counts': '231'})
    """

    height: int
    width: int
    runs: np.ndarray = field(repr=False)
    """Down the columns, off and on in turn, beginning with off."""

    @classmethod
    def from_array(cls, array: np.ndarray) -> "Mask":
        pixels = np.asarray(array, bool).ravel("F")
        changes = np.flatnonzero(np.diff(pixels, prepend=False))
        return cls(array.shape[0], array.shape[1], np.diff(changes, prepend=0, append=pixels.size))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        pixels = np.repeat(np.arange(len(self.runs)) % 2 == 1, self.runs)
        return np.ascontiguousarray(pixels.reshape(self.width, self.height).T, dtype)

    @property
    def area(self) -> int:
        return int(self.runs[1::2].sum())

    @cached_property
    def columns(self) -> range:
        """From the first with a pixel on to the last."""
        after = self.runs[-1] if len(self.runs) % 2 else 0
        return range(self.runs[0] // self.height, self.width - after // self.height)

    def strip(self) -> "Mask":
        """Only those columns."""
        ends = self.runs.cumsum() - self.columns.start * self.height
        return Mask(self.height, len(self.columns), np.diff(ends.clip(0, len(self.columns) * self.height), prepend=0))

    def rle(self) -> dict[str, Any]:
        """COCO's compressed run-length encoding."""
        numbers, counts = self.runs.copy(), bytearray()
        numbers[3:] -= self.runs[1:-2]
        for number in numbers.tolist():
            while not -16 <= number < 16:
                counts.append(48 + 32 + (number & 31))
                number >>= 5
            counts.append(48 + (number & 31))
        return {"size": [self.height, self.width], "counts": counts.decode()}

    def iou(self, other: "Mask") -> float:
        """Intersection over union; 0 if both are empty."""
        if (self.height, self.width) != (other.height, other.width):
            raise ValueError(f"{self} and {other} differ in size; compare masks of one image")
        if self.columns.stop <= other.columns.start or other.columns.stop <= self.columns.start:
            return 0.0
        on = other.runs * (np.arange(len(other.runs)) % 2)
        # How many of the other's pixels are on before the end of each of our runs.
        before = np.interp(self.runs.cumsum(), np.append(0, other.runs.cumsum()), np.append(0, on.cumsum()))
        shared = float(np.diff(before)[::2].sum())
        return shared / max(self.area + other.area - shared, 1)


def suppress(masks: Sequence[Mask], threshold: float) -> list[int]:
    """Non-maximum suppression: largest first, the masks whose IoU with none kept so far is over `threshold`."""
    kept: list[int] = []
    for index in sorted(range(len(masks)), key=lambda index: -masks[index].area):
        if all(masks[index].iou(masks[other]) <= threshold for other in kept):
            kept.append(index)
    return kept
