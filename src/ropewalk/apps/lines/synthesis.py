"""Training lines from a text and fonts."""

import io
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from random import Random

from PIL import Image
from tqdm import tqdm

from ropewalk._checks import whole
from ropewalk._files import writing
from ropewalk.apps.lines.glyphs import Typecase
from ropewalk.apps.lines.line import written
from ropewalk.apps.lines.sources import METADATA, require_empty
from ropewalk.apps.lines.typesetting import Typesetter
from ropewalk.apps.lines.wear import print_and_scan

_NARROWEST, _WIDEST = 16, 256  # pixels


@dataclass(frozen=True)
class SyntheticLine:
    """`places` has the row and column of each character's centre and its size, in widths of the line."""

    image: Image.Image
    text: str
    places: list[tuple[float, float, float]]
    double_column: bool


class Synthesiser:
    """Draws the characters of `text` that some font has, and now and then one of `others`. `missing` holds the rest."""

    def __init__(self, text: str, fonts: Sequence[str | os.PathLike[str]], *, others: str = "") -> None:
        self.typecase, text = Typecase(fonts), written(text)
        counts = Counter(text)
        self.missing = "".join(sorted(each for each in counts if not self.typecase.has(each)))
        self._text = text.translate(dict.fromkeys(map(ord, self.missing)))
        if not self._text:
            raise ValueError("the fonts have none of the text's characters" if text else "the text is empty")
        self.characters = "".join(sorted(filter(self.typecase.has, {*counts, *others})))
        commonest_first = (character for character, _ in counts.most_common() if self.typecase.has(character))
        self._ranks = {character: rank for rank, character in enumerate(commonest_first)}
        self._weights = list(accumulate(counts.get(character, 0.01) ** 0.3 for character in self.characters))

    def omissions(self) -> str:
        shown = self.missing[:40] + "..." * (len(self.missing) > 40)
        return f"no font has {len(self.missing):,} of the text's characters, so they are not drawn: {shown}"

    def save(self, folder: str | os.PathLike[str], count: int, *, width: int = 40, seed: int = 0) -> None:
        """Fill a new folder. If this is stopped, its `metadata.jsonl` lists the lines that are whole."""
        if not _NARROWEST <= whole("width", width) <= _WIDEST:
            raise ValueError(f"width={width} must be from {_NARROWEST} to {_WIDEST} pixels")
        digits, folder, random = len(str(whole("count", count))), Path(os.path.expanduser(folder)), Random(seed)
        folder.mkdir(parents=True, exist_ok=True)
        require_empty(folder)
        for number in tqdm(range(1, count + 1), unit=" lines", disable=None, leave=False):
            _add(self.any_line(width, random), folder / f"{number:0{digits}}.png")

    def any_line(self, width: int, random: Random) -> SyntheticLine:
        """Of any length, and never blank."""
        while not (line := self.line(width, round(random_length(random) * width), random)).text:
            pass
        return line

    def line(self, width: int, height: int, random: Random, commonest: float = math.inf) -> SyntheticLine:
        """Of only the `commonest` characters."""
        text = (
            character for character in self._stream(random) if self._ranks.get(character, len(self._ranks)) < commonest
        )
        column = Typesetter(self.typecase, text, height / width, random).set()
        image = print_and_scan(column.ink, (width, height), random)
        return SyntheticLine(image, column.text, column.places, column.double_column)

    def _stream(self, random: Random) -> Iterator[str]:
        """Phrases of the text, between characters drawn at random, so that rare ones are seen often enough."""
        share, drawn = random.choice((0.15, 0.5, 0.5, 0.9)), ""
        while True:
            if drawn and random.random() < 0.09:  # repeats, which a decoder is apt to skip or to loop on
                start = random.randrange(max(0, len(drawn) - 10), len(drawn))
                phrase = drawn[start : start + random.randint(1, 4)]
            elif random.random() < share:
                phrase = "".join(random.choices(self.characters, cum_weights=self._weights, k=random.randint(1, 5)))
            else:
                start = random.randrange(len(self._text))
                phrase = self._text[start : start + random.randint(1, 6)]
            drawn += phrase
            yield from phrase


def _add(line: SyntheticLine, file: Path) -> None:
    """Write the image and its row, or neither."""
    row, listing = (
        {"file_name": file.name, "text": line.text, "double_column": line.double_column},
        file.with_name(METADATA),
    )
    listed = listing.stat().st_size if listing.exists() else 0
    line.image.save(packed := io.BytesIO(), "PNG")
    try:
        with writing(file):
            file.write_bytes(packed.getvalue())
        with writing(listing), open(listing, "a", encoding="utf-8") as rows:
            rows.write(json.dumps(row, ensure_ascii=False) + "\n")
    except BaseException:
        if listed:
            os.truncate(listing, listed)
        else:
            listing.unlink(missing_ok=True)
        file.unlink(missing_ok=True)
        raise


def random_length(random: Random) -> float:
    """The length of a line in widths: most are full columns, some end early, and a few are very long."""
    shortest, longest = random.choices([(0.6, 7), (7, 12.5), (12.5, 24)], [20, 72, 8])[0]
    return random.uniform(shortest, longest)
