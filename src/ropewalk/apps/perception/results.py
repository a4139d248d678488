"""What the models return."""

from dataclasses import dataclass, field
from typing import Any

from ropewalk.apps.perception.masks import Mask


@dataclass(frozen=True)
class Instance:
    """One object that a query describes."""

    bbox: tuple[float, float, float, float]
    """Left, top, width and height in the original image's pixels, clipped to it."""
    box: tuple[float, float, float, float]
    """As the model gave it: the centre's x and y, width and height, in fractions of the image and not clipped."""
    mask: Mask | None = None
    """From `segment`, at the original size. It may be empty."""

    @classmethod
    def from_box(cls, box: tuple[float, float, float, float], size: tuple[int, int], mask: Mask | None) -> "Instance":
        """`size` is the image's width and height.

        >>> Instance.from_box((0.125, 0.5, 0.5, 0.25), (200, 100), None).bbox
        (0.0, 37.5, 75.0, 25.0)
        """
        (left, right), (top, bottom) = (
            (max(centre - extent / 2, 0.0) * pixels, min(centre + extent / 2, 1.0) * pixels)
            for centre, extent, pixels in zip(box[:2], box[2:], size, strict=True)
        )
        return cls((left, top, right - left, bottom - top), box, mask)


@dataclass(frozen=True)
class Answer:
    """The result for one image and one query."""

    file: str | None
    """None if the image did not come from a path."""
    query: str
    """For `ocr`, the kind of content."""
    objects: list[Instance]
    text: str | None
    """From `ocr`."""
    truncated: bool
    """Whether the token limit stopped the model before it had finished."""
    tokens: list[int] = field(repr=False)

    def records(self) -> list[dict[str, Any]]:
        """What `--json` prints: one record for each object, in COCO's conventions, or one for the text."""
        common = {"file": self.file, "query": self.query, "truncated": self.truncated}
        if self.text is not None:
            return [common | {"text": self.text}]
        return [
            common
            | {"bbox": list(each.bbox)}
            | ({} if each.mask is None else {"area": each.mask.area, "segmentation": each.mask.rle()})
            for each in self.objects
        ]


class BatchError(ValueError):
    """Some images of a list could not be used. It is raised once the others are done, and holds their answers."""

    def __init__(self, errors: dict[int, ValueError], answers: list[Answer]) -> None:
        super().__init__(errors, answers)
        self.errors = errors
        """By the image's place in the list."""
        self.answers = answers

    def __str__(self) -> str:
        return "; ".join(f"image {index}: {error}" for index, error in self.errors.items())


class TokenLimitWarning(UserWarning):
    """An answer is incomplete."""
