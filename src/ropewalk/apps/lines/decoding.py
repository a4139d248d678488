"""Writes a batch of lines greedily from a key-value cache, checking guesses of the next characters on the way."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from ropewalk.apps.lines.config import END, LONGEST_TEXT
from ropewalk.apps.lines.model import Model, attention, packed

_PIXELS_AT_ONCE = 200_000  # keeps the encoder's activations in the processor's cache
_MOST_PER_WIDTH = 7  # characters in a length of one width: two columns of the smallest notes
_TOKENS_IN_A_PASS = 48  # up to here, a pass costs mostly its overhead, so few lines fill it with guesses
_MOST_AHEAD = 8  # tokens of one line in a pass


@dataclass(frozen=True)
class Reading:
    """`confidence` is the geometric mean of the probabilities of the characters and of the line's end."""

    text: str
    confidence: float


@dataclass
class _Draft:
    """A line being written. `tokens` open with END, and the cache holds the patches and all of them but the last."""

    patches: int
    first_position: int
    limit: int
    tokens: list[int] = field(default_factory=lambda: [END])
    guesses: list[int] = field(default_factory=list)
    log_probability: float = 0.0

    def inputs(self, count: int) -> list[int]:
        """Where there is no guess, any character will do: the decoder mostly finds its place after a wrong one."""
        return [self.tokens[-1], *self.guesses, *[END + 1] * count][:count]

    def advance(self, inputs: list[int], choices: list[int], scores: list[float], end_scores: list[float]) -> bool:
        """Keep the choices that followed right inputs, and the others as guesses. Returns whether the line goes on."""
        for number, given in enumerate(inputs):
            if given != self.tokens[-1]:
                break
            is_full = len(self.tokens) > self.limit
            self.tokens.append(END if is_full else choices[number])
            self.log_probability += (end_scores if is_full else scores)[number]
            if self.tokens[-1] == END:
                return False
            self.guesses = choices[number + 1 :]
        return True


def _most_characters(model: Model, height: int) -> int:
    return min(LONGEST_TEXT, 2 + _MOST_PER_WIDTH * height // model.config.line_width)


def _cache_shape(model: Model, lines: int, height: int) -> tuple[int, ...]:
    sizes, slots = model.config.decoder, math.prod(model.grid(height)) + _most_characters(model, height) + _MOST_AHEAD
    return sizes.layers, 2, lines, sizes.key_heads, slots, sizes.head_dim


def cache_bytes(model: Model, height: int) -> int:
    """What each line takes in a batch whose longest line has this height."""
    return math.prod(_cache_shape(model, 1, height)) * torch.float32.itemsize


def _runs(inks: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The lines for each pass of the encoder, with neighbours of one height stacked."""
    step = max(1, _PIXELS_AT_ONCE // max(map(Tensor.numel, inks)))
    for start in range(0, len(inks), step):
        yield [torch.stack(list(alike)) for _, alike in groupby(inks[start : start + step], len)]


def _fill(model: Model, stacks: list[Tensor], cache: Tensor) -> list[_Draft]:
    """Put the patches of these lines in the first rows of `cache`."""
    prefixes, drafts, positions = model.see(*(stack.to(cache.device) for stack in stacks)), [], []
    for lines, height, _ in (stack.shape for stack in stacks):
        places = model.positions(height, 1)
        drafts += [_Draft(len(places) - 1, int(places[-1, 0]), _most_characters(model, height)) for _ in range(lines)]
        positions.append(places[:-1].repeat(lines, 1))
    places = torch.cat([torch.arange(each.patches) for each in drafts]).to(cache.device)
    rows = torch.repeat_interleave(torch.tensor([each.patches for each in drafts])).to(cache.device)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        for store, new in zip(cache[layer], (k, v), strict=True):
            store[rows, :, places] = new[0].transpose(0, 1)
        # Nothing reads the patches' last states.
        return packed(prefixes, q, k, v, is_causal=True) if layer < len(cache) - 1 else q[:, :, :0]

    model.decode(torch.cat([each.flatten(0, 1) for each in prefixes])[None], torch.cat(positions), attend)
    return drafts


def _choices(model: Model, drafts: list[_Draft], inputs: list[list[int]], cache: Tensor) -> Tensor:
    """One pass: the log probabilities after each of `inputs`. A wrong guess's keys lie where the next pass writes."""
    device, count, sizes = cache.device, len(inputs[0]), model.config.decoder
    starts = [(each.patches + len(each.tokens) - 1, each.first_position + len(each.tokens) - 1) for each in drafts]
    slots, positions = (torch.tensor(starts, device=device)[..., None] + torch.arange(count, device=device)).unbind(1)
    used = max(starts)[0] + count
    # The queries of a group stand in as tokens, so that their keys are read once.
    last_seen = slots.repeat(1, sizes.heads // sizes.key_heads)[:, None, :, None]
    mask = torch.where(torch.arange(used, device=device) <= last_seen, 0.0, -math.inf)
    index = slots[:, None, :, None].expand(-1, sizes.key_heads, -1, sizes.head_dim)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = cache[layer, :, : len(drafts), :, :used].unbind()
        grouped = q.reshape(len(q), sizes.key_heads, -1, sizes.head_dim)
        return attention(grouped, keys.scatter_(2, index, k), values.scatter_(2, index, v), mask).reshape(q.shape)

    x = model.embed(torch.tensor(inputs, device=device))
    return model.logits(model.decode(x, positions[..., None].expand(-1, -1, 3), attend)).log_softmax(-1)


@torch.inference_mode()
def transcribe(model: Model, inks: Sequence[Tensor]) -> list[Reading]:
    """Greedy readings. No line is padded for another, and guesses change only the number of passes."""
    # Zeros, as a stray NaN would spread from a hidden slot.
    cache = model.embedding.new_zeros(_cache_shape(model, len(inks), max(map(len, inks))))
    drafts: list[_Draft] = []
    for stacks in _runs(inks):
        drafts += _fill(model, stacks, cache[:, :, len(drafts) :])
    going = drafts.copy()
    while going:
        count = min(_MOST_AHEAD, max(1, _TOKENS_IN_A_PASS // len(going)))
        inputs = [each.inputs(count) for each in going]
        choices = _choices(model, going, inputs, cache)
        scores, best = choices.max(-1)
        goes_on = list(map(_Draft.advance, going, inputs, best.tolist(), scores.tolist(), choices[..., END].tolist()))
        for row in reversed(range(len(going))):
            if not goes_on[row]:  # the last line moves into its place
                going[row] = going[-1]
                going.pop()
                if row < len(going):
                    used = going[row].patches + len(going[row].tokens)
                    cache[:, :, row, :, :used] = cache[:, :, len(going), :, :used]
    return [Reading(model.spell(each.tokens), math.exp(each.log_probability / len(each.tokens[1:]))) for each in drafts]
