"""Pictures of characters, from the fonts that really have them."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from fontTools.ttLib import TTFont
from PIL import Image, ImageDraw, ImageFont

_EM = 56  # pixels
_NO_CHARACTER = "\U0010ffff"  # which every font draws as its box


class Font:
    """The first face of a font file."""

    def __init__(self, path: Path) -> None:
        try:
            with open(path, "rb") as file:
                self._listed = set(TTFont(file, fontNumber=0, lazy=True).getBestCmap() or ())
            self._face = ImageFont.truetype(path, _EM, layout_engine=ImageFont.Layout.BASIC)
        except Exception as error:  # each of a font's tables fails in its own way
            reason = getattr(error, "strerror", None) or "not a TrueType or OpenType font"
            raise ValueError(f"{path}: {reason}") from None
        self._box = self._draw(_NO_CHARACTER)
        self.glyph = lru_cache(maxsize=30_000)(self._glyph)
        # Faces fill their em differently, so sizes are measured against dense, square characters.
        sizes = [max(glyph.size) for glyph in map(self.glyph, "國義南道書高無為") if glyph]
        self.size = float(np.mean(sizes)) if sizes else 0.9 * _EM

    def _glyph(self, character: str) -> Image.Image | None:
        """The character's ink, cut close. Fonts also list characters that they leave blank or draw as their box."""
        glyph = self._draw(character) if ord(character) in self._listed else None
        return None if glyph == self._box else glyph

    def _draw(self, character: str) -> Image.Image | None:
        canvas = Image.new("L", (2 * _EM, 2 * _EM))
        ImageDraw.Draw(canvas).text((_EM, _EM), character, 255, self._face, "mm")
        return canvas.crop(box) if (box := canvas.getbbox()) else None


class Typecase:
    """Several fonts, which stand in for each other. A file that is named twice is chosen twice as often."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        opened = {path: Font(Path(os.path.expanduser(path))) for path in dict.fromkeys(paths)}
        self.fonts = [opened[path] for path in paths]

    def has(self, character: str) -> bool:
        return any(font.glyph(character) for font in self.fonts)

    def find(self, character: str, first: int) -> tuple[Image.Image, float]:
        """A glyph and its font's size, from font number `first` or the next that has it."""
        for font in self.fonts[first:] + self.fonts[:first]:
            if glyph := font.glyph(character):
                return glyph, font.size
        raise ValueError(f"no font has {character!r}")
