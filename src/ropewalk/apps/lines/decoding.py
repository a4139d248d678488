"""Writes a batch of lines, a character at a time, from a key-value cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from ropewalk.apps.lines.config import END, LONGEST_TEXT
from ropewalk.apps.lines.model import Model, attention

_PIXELS_AT_ONCE = 200_000  # keeps the stem's activations in the processor's cache
_MOST_PER_WIDTH = 7  # characters in a length of one width: two columns of the smallest notes


@dataclass(frozen=True)
class Reading:
    """`confidence` is the geometric mean of the probabilities of the characters and of the line's end."""

    text: str
    confidence: float


def _most_characters(height: int, width: int) -> int:
    return min(LONGEST_TEXT, 2 + _MOST_PER_WIDTH * height // width)


def cache_bytes(model: Model, height: int) -> int:
    """What each line takes in a batch whose longest line has this height."""
    (rows, cols), sizes = model.grid(height), model.config.decoder
    slots = rows * cols + 1 + _most_characters(height, model.config.line_width)
    return slots * sizes.layers * 2 * sizes.key_heads * sizes.head_dim * 4


class _Cache:
    """Each line's patches end at slot `used`, so that all lines write their next character to one slot."""

    def __init__(self, model: Model, lines: int, used: int, room: int) -> None:
        sizes, device = model.config.decoder, model.embedding.device
        self.slots = torch.empty(sizes.layers, 2, lines, sizes.key_heads, used + room, sizes.head_dim, device=device)
        self.seen = torch.ones(lines, 1, 1, used + room, dtype=torch.bool, device=device)
        self.used, self.filling = used, slice(0)

    def fill(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        start = self.used - k.shape[2]
        self.slots[layer, :, self.filling, :, start : self.used] = torch.stack((k, v))
        self.slots[layer, :, self.filling, :, :start] = 0  # hidden, but a stray NaN would still spread
        self.seen[self.filling, ..., :start] = False

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self.slots[layer, ..., : self.used, :]
        keys[:, :, -1:], values[:, :, -1:] = k, v
        # The queries of a group stand in as tokens, so that their keys are read once.
        grouped = q.reshape(len(q), k.shape[1], -1, q.shape[-1])
        return attention(grouped, keys, values, self.seen[..., : self.used]).reshape(q.shape)

    def keep(self, going: Tensor) -> Tensor:
        """Drop the other lines by moving the last ones into their places. Returns the old places of those left."""
        order = torch.arange(count := int(going.sum()), device=going.device)
        gaps, last = (~going[:count]).nonzero()[:, 0], going[count:].nonzero()[:, 0] + count
        order[gaps] = last
        self.slots[:, :, gaps, :, : self.used], self.seen[gaps] = (
            self.slots[:, :, last, :, : self.used],
            self.seen[last],
        )
        self.slots, self.seen = self.slots[:, :, :count], self.seen[:count]
        return order


@torch.inference_mode()
def transcribe(model: Model, inks: Sequence[Tensor]) -> list[Reading]:
    """Greedy readings. Neighbours of one height share a pass of the encoder, and no line is padded for another."""
    device, longest = model.embedding.device, max(map(len, inks))
    limits = torch.tensor([_most_characters(*ink.shape) for ink in inks])
    rows, cols = model.grid(longest)
    cache = _Cache(model, len(inks), rows * cols + 1, int(limits.max()))
    first_states, starts = [], []
    for height, alike in groupby(inks, len):
        for batch in torch.stack(list(alike)).to(device).split(max(1, _PIXELS_AT_ONCE // (height * inks[0].shape[1]))):
            cache.filling = slice(cache.filling.stop, cache.filling.stop + len(batch))
            opening = torch.full((len(batch), 1), END, device=device)
            first_states.append(model.write(model.see(batch), opening, cache.fill))
            starts.append(model.positions(height, 1)[-1:].expand(len(batch), 1, 3))
    states, positions, limits = torch.cat(first_states), torch.cat(starts), limits.to(device)

    written = torch.full((len(inks), int(limits.max()) + 1), END, device=device)
    scores = torch.zeros(len(inks), device=device)
    lines = torch.arange(len(inks), device=device)
    for step in range(written.shape[1]):
        choices = model.logits(states[:, 0]).log_softmax(-1)
        tokens = choices.argmax(-1).masked_fill(limits[lines] == step, END)
        written[lines, step] = tokens
        scores[lines] += choices.gather(1, tokens[:, None])[:, 0]
        if not (left := int((going := tokens != END).sum())):
            break
        if left < len(lines):
            order = cache.keep(going)
            lines, tokens, positions = lines[order], tokens[order], positions[order]
        cache.used, positions = cache.used + 1, positions + 1
        states = model.decode(model.embed(tokens[:, None]), positions, cache.attend)
    confidences = (scores / ((written != END).sum(1) + 1)).exp().tolist()
    return [Reading(model.spell(row), sure) for row, sure in zip(written.tolist(), confidences, strict=True)]
