"""Lays out a column as a block cutter would: main text, with runs of small notes in two columns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from random import Random

from PIL import Image, ImageDraw

from ropewalk.apps.lines.glyphs import Typecase

WIDTH = 64  # pixels across the column as it is drawn


@dataclass
class Column:
    """`places` has the row and column of each character's centre and its size, in widths of the column."""

    ink: Image.Image
    text: str = ""
    places: list[tuple[float, float, float]] = field(default_factory=list)
    double_column: bool = False


class Typesetter:
    """Sets one column, `length` times as long as it is wide, in a style of its own."""

    def __init__(self, typecase: Typecase, text: Iterator[str], length: float, random: Random) -> None:
        self.typecase, self.text, self.length, self.random = typecase, text, length, random
        self.waiting = next(text)
        self.column = Column(Image.new("L", (WIDTH, round(length * WIDTH))))
        uniform, chance = random.uniform, random.random
        self.font, self.mixed = random.randrange(len(typecase.fonts)), chance() < 0.3
        self.size = random.triangular(0.56, 0.95, 0.78)
        self.aspect = random.triangular(0.68, 1.12, 0.86)  # height over width
        self.gap = random.triangular(-0.06, 0.22, 0.02) * self.size
        self.packed = chance()  # how far a flat character gives up its room
        self.rise = uniform(-0.03, 0.15)  # of the horizontal strokes
        self.centre = 0.5 + uniform(-0.3, 0.3) * (1 - self.size)
        self.tilt = random.gauss(0, 0.04) / max(length, 4)
        self.note_size = min(0.47, self.size * uniform(0.47, 0.62))
        self.note_aspect = uniform(0.85, 1.3)
        self.note_offset = self.note_size * uniform(0.47, 0.62)
        self.note_gap = random.triangular(-0.02, 0.33, 0.0)

    def set(self) -> Column:
        random, y = self.random, self.random.uniform(0, 0.15)
        # The most characters in a run of main text, and in a run of notes.
        main, notes = random.choices([(99, 0), (4, 4), (7, 12), (10, 40), (0, 99)], [34, 17, 22, 17, 10])[0]
        in_note = not main or (notes > 0 and random.random() < 0.3)
        if random.random() < 0.04:
            y += random.uniform(0, 0.3 * self.length)
        end = self.length * (random.uniform(0, 1) if random.random() < 0.04 else 1) + 0.03
        while y + 0.3 < end:
            if in_note:
                y = self._note(y, end, random.randint(1, notes) if main else 2 * notes)
            else:
                y = self._main(y, end, random.randint(1, main) if notes else 2 * main)
            in_note = not in_note if main and notes else in_note
        self._neighbours()
        self._rulings()
        return self.column

    def _main(self, y: float, end: float, count: int) -> float:
        chance, x, size = self.random.random, self.centre, self.size
        if chance() < 0.1:  # a smaller hand, as in titles and colophons
            size *= self.random.uniform(0.6, 0.9)
            x += self.random.uniform(-0.2, 0.5) * (self.size - size)
        for _ in range(count):
            if (y := self._character(y, end, x, size, self.aspect, self.gap)) > end:
                break
            if chance() < 0.02:
                y += self.random.uniform(0.2, 1.5)
        return y

    def _note(self, top: float, end: float, count: int) -> float:
        """The right column, and then the left, which is no longer."""
        random, size = self.random, self.note_size
        gap, bottom, before = self.note_gap * (random.random() if count < 5 else 1), top, len(self.column.text)
        right = (count + 1) // 2
        offset = self.note_offset * (random.random() if count == 1 else 1)
        for _ in range(right):
            if (bottom := self._character(bottom, end, self.centre + offset, size, self.note_aspect, gap)) > end:
                break
        y, set_right = top + random.gauss(0, 0.03), len(self.column.text) - before
        left = min(count - right, set_right) - (random.randint(0, set_right) if random.random() < 0.12 else 0)
        gap = max(0.0, gap + random.gauss(0, 0.02))
        for _ in range(left):
            if (y := self._character(y, end, self.centre - offset, size, self.note_aspect, gap)) > end:
                break
        self.column.double_column |= len(self.column.text) - before > set_right
        return max(bottom, y) - 0.7 * gap + self.gap if max(bottom, y) <= end else end

    def _character(self, y: float, end: float, x: float, size: float, aspect: float, gap: float) -> float:
        """Sets the next character below `y` if it fits, and returns where the one after it starts."""
        glyph = self._shape(self.waiting, size, aspect)
        room = size * aspect + self.packed * 0.75 * (glyph.height / WIDTH - 0.04 - size * aspect)
        if y + room > end:
            return end + 1
        y_centre = y + room / 2 + self.random.gauss(0, 0.015 * size)
        x += self.tilt * (y_centre - self.length / 2) + self.random.gauss(0, 0.03 * size)
        self._stamp(glyph, y_centre, x)
        self.column.text, self.waiting = self.column.text + self.waiting, next(self.text)
        self.column.places.append((y_centre, x, size))
        return y + room + gap

    def _shape(self, character: str, size: float, aspect: float) -> Image.Image:
        gauss = self.random.gauss
        first = self.random.randrange(len(self.typecase.fonts)) if self.mixed else self.font
        glyph, font_size = self.typecase.find(character, first)
        scale = size * WIDTH / font_size * (1 + gauss(0, 0.04))
        width = max(1, round(glyph.width * scale * (1 + gauss(0, 0.05))))
        height = max(1, round(glyph.height * scale * aspect * (1 + gauss(0, 0.05))))
        rise, lean = self.rise + gauss(0, 0.03), gauss(0, 0.04)
        shear = (1, lean, -2 - lean * height / 2, rise, 1, -2 - rise * width / 2)
        glyph = glyph.resize((width, height), Image.Resampling.BILINEAR)
        return glyph.transform((width + 4, height + 4), Image.Transform.AFFINE, shear, Image.Resampling.BILINEAR)

    def _stamp(self, glyph: Image.Image, y: float, x: float) -> None:
        corner = round(x * WIDTH - glyph.width / 2), round(y * WIDTH - glyph.height / 2)
        self.column.ink.paste(255, corner, glyph)

    def _neighbours(self) -> None:
        """The edges of the columns on either side."""
        for side in (-1, 1):
            if self.column.text and self.random.random() < 0.38:
                size = self.random.choice((self.size, self.note_size))
                shown = min(self.random.uniform(0, 0.17), 0.55 - self.size / 2 - side * (self.centre - 0.5))
                glyphs = [self._shape(character, size, 1) for character in self.random.choices(self.column.text, k=4)]
                y = self.random.random()
                while y < self.length:
                    self._stamp(self.random.choice(glyphs), y, 0.5 + side * (0.5 + size / 2 - shown))
                    y += size * self.random.uniform(1, 1.5)

    def _rulings(self) -> None:
        random, draw, height = self.random, ImageDraw.Draw(self.column.ink), self.column.ink.height
        ruled = random.random() < 0.2
        for edge, inwards in ((0, 1), (WIDTH, -1)):
            if ruled and random.random() < 0.7:
                top, bottom = (edge + inwards * random.uniform(-2, 1 + 24 * (1 - self.size)) for _ in range(2))
                draw.line((top, 0, bottom, height), random.randint(90, 255), random.randint(1, 3))
        for edge in (0, height - 1):
            if random.random() < 0.1:
                draw.line((0, edge, WIDTH, edge), random.randint(150, 255), random.randint(2, 8))
