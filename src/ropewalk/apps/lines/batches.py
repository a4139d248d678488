"""Training batches. Each follows from the seed and its number alone, so that a resumed run goes on as it would have."""

import math
from collections.abc import Sequence
from random import Random

import torch
from PIL import Image
from torch import Tensor

from ropewalk.apps.lines.config import END, PATCH
from ropewalk.apps.lines.images import to_ink
from ropewalk.apps.lines.losses import IGNORED, Batch
from ropewalk.apps.lines.model import Model
from ropewalk.apps.lines.synthesis import Synthesiser, random_length
from ropewalk.apps.lines.wear import vary

Example = tuple[Image.Image, str]  # a line at the model's width, and its text
_USUAL_LENGTH = 9  # widths; a batch holds more lines when they are shorter
_REAL_SHARE = 0.5
_MOST_PADDED = 1.5  # times its height; a line is read without padding, so it must not be learnt with much


class Batches:
    """Lines of like height go together. With a synthesiser, its lines fill the half that real ones leave."""

    def __init__(
        self, model: Model, examples: Sequence[Example], synthesiser: Synthesiser | None, size: int, seed: int
    ) -> None:
        self.examples, self.synthesiser, self.seed = examples, synthesiser, seed
        self.width, self.tokens = model.config.line_width, {c: n for n, c in enumerate(model.characters, 1)}
        self.room = size * _USUAL_LENGTH * self.width  # pixels of height in a batch
        self.edges, share = [0], _REAL_SHARE if synthesiser else 1
        heights = [*sorted(image.height for image, _ in examples), math.inf]
        for number, height in enumerate(heights[:-1], 1):
            is_full = (number - self.edges[-1] + 1) * height > self.room * share
            if is_full or heights[number] > _MOST_PADDED * heights[self.edges[-1]]:
                self.edges.append(number)
        self._epoch, self._groups = -1, [list[Example]()]

    def get(self, number: int, difficulty: float = 1.0) -> Batch:
        """Batch `number`. Below a `difficulty` of 1, synthetic lines are shorter and keep to commoner characters."""
        longest, commonest = (3 + 9 * difficulty, 300 * 30**difficulty) if difficulty < 1 else (math.inf, math.inf)
        random = Random(f"{self.seed} batch {number}")
        real = self._real(number) if self.examples else []
        height = max([image.height * random.uniform(0.97, 1.06) for image, _ in real], default=0)
        height = height or min(random_length(random), longest * random.uniform(0.6, 1)) * self.width
        height = max(2, round(height / PATCH)) * PATCH
        lines: list[tuple[Tensor, str, list[tuple[float, float, float]]]]
        lines = [(vary(to_ink(image), height, random), text, []) for image, text in real]
        if self.synthesiser:
            for _ in range(len(real) or max(1, round(self.room / height))):
                line = self.synthesiser.line(self.width, height, random, commonest)
                lines.append((to_ink(line.image), line.text, line.places))
        tokens = torch.full((len(lines), max(len(text) for _, text, _ in lines) + 1), IGNORED)
        places = torch.zeros(*tokens.shape, 3)
        for row, (_, text, known) in enumerate(lines):
            tokens[row, : len(text) + 1] = torch.tensor([*map(self.tokens.__getitem__, text), END])
            places[row, : len(known)] = torch.tensor(known).view(-1, 3)
        return Batch(torch.stack([ink for ink, _, _ in lines]), tokens, places)

    def _real(self, number: int) -> list[Example]:
        epoch, index = divmod(number, len(self.edges) - 1)
        if epoch != self._epoch:
            random = Random(f"{self.seed} epoch {epoch}")
            order = sorted(self.examples, key=lambda example: example[0].height * random.uniform(0.95, 1.05))
            self._groups = [order[start:stop] for start, stop in zip(self.edges, self.edges[1:], strict=False)]
            random.shuffle(self._groups)
            self._epoch = epoch
        return self._groups[index]
