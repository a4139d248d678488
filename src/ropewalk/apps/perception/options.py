"""The settings of one call, and their limits."""

import numbers
from dataclasses import dataclass
from typing import Any

from ropewalk._checks import whole
from ropewalk.apps.perception.config import PATCH

_COMMON = ("min_size", "max_size", "max_tokens", "batch_size")
_NAMES = {
    "ocr": _COMMON,
    "detect": (*_COMMON, "dedup"),
    "segment": (*_COMMON, "dedup", "nms", "mask_detail", "mask_threshold"),
}
_LARGEST_CANVAS = 2048  # the upsampler then works in 6.4 GB


@dataclass(frozen=True)
class Options:
    """Keywords of `detect`, `segment` and `ocr`. None stands for the default.

    Args:
        min_size: smaller images are enlarged; 256 pixels, or 64 for `ocr`.
        max_size: larger images are reduced; 1,024 pixels. A multiple of 16.
        max_tokens: the longest answer; 2,048 tokens, or 4,096 for `ocr`. An object takes three.
        batch_size: how many images are held and decoded together.
        dedup: a centre this close to an earlier one, as a fraction of the image, gives way to the next likeliest.
        nms: a mask whose IoU with a larger one is over this is dropped, with its box.
        mask_detail: mask pixels along the side of a patch, before masks are resized to the image.
        mask_threshold: the probability above which a pixel is on.
    """

    task: str
    min_size: int | None = None
    max_size: int | None = None
    max_tokens: int | None = None
    batch_size: int = 1
    dedup: float = 0.01
    nms: float | None = None
    mask_detail: int = 8
    mask_threshold: float = 0.3

    @classmethod
    def checked(cls, task: str, /, **given: Any) -> "Options":
        for name, value in given.items():
            if name not in _NAMES[task]:
                raise TypeError(f"{task} has no option {name}; it has {', '.join(_NAMES[task])}")
            if value is None:
                continue
            if name in (*_COMMON, "mask_detail"):
                given[name] = whole(name, value)
            elif isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise TypeError(f"{name}={value!r} must be a number from 0 to 1")
            elif not 0 <= float(value) <= 1 or (name == "mask_threshold" and value in (0, 1)):
                raise ValueError(f"{name}={value!r} must lie between 0 and 1")
        options = cls(task, **{name: value for name, value in given.items() if value is not None})
        smallest, largest = options.sizes
        if largest % PATCH:
            raise ValueError(f"max_size={largest} must be a multiple of {PATCH}, such as {largest + -largest % PATCH}")
        if smallest > largest:
            raise ValueError(f"min_size={smallest} must be at most max_size={largest}")
        if PATCH % options.mask_detail:
            raise ValueError(f"mask_detail={options.mask_detail} must be 1, 2, 4, 8 or 16")
        if task == "segment":
            options.check_canvas(largest, PATCH)
        return options

    @property
    def sizes(self) -> tuple[int, int]:
        largest = self.max_size or 1024
        return self.min_size or min(64 if self.task == "ocr" else 256, largest), largest

    @property
    def token_limit(self) -> int:
        return self.max_tokens or (4096 if self.task == "ocr" else 2048)

    @staticmethod
    def check_canvas(max_size: int, longest_side: int) -> None:
        """Masks are made on a square of `max_size`, which a tiny image can outgrow when it is enlarged."""
        if not longest_side <= max_size <= _LARGEST_CANVAS:
            limit = f"at least {longest_side}" if longest_side > max_size else f"at most {_LARGEST_CANVAS}"
            raise ValueError(f"max_size={max_size} must be {limit} for masks")
