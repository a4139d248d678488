"""A line that is yet to be loaded, and what becomes of one that is bad."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from PIL import Image

from ropewalk.apps.lines.images import scaled

OnError = Callable[[str], None]


@dataclass(frozen=True)
class Line:
    """`id` names the line within a page's `file`. `text` is empty where there is no transcription."""

    file: str
    load: Callable[[], Image.Image]
    text: str = ""
    double_column: bool | None = None
    id: str | None = None

    @property
    def name(self) -> str:
        return self.file if self.id is None else f"{self.file}#{self.id}"


def refuse(message: str) -> None:
    raise ValueError(message)


def loaded(lines: Iterable[Line], width: int, on_error: OnError) -> Iterator[tuple[Line, Image.Image]]:
    for line in lines:
        try:
            image = scaled(line.load(), width)
        except ValueError as error:
            on_error(f"{line.name}: {error}")
        else:
            yield line, image


def written(text: str) -> str:
    """The characters that leave ink. They are not normalised, as that would merge variants that scholars keep apart.

    >>> written("\\ufeff如是 我聞\\r\\n")
    '如是我聞'
    """
    unseen = [each for each in set(text) if each.isspace() or unicodedata.category(each) in ("Cc", "Cf", "Cs")]
    return text.translate(dict.fromkeys(map(ord, [*unseen, "\ufffe", "\uffff"])))
