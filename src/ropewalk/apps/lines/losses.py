"""The decoder's loss, and two that use the places of synthetic characters to teach it sooner."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ropewalk.apps.lines.config import END
from ropewalk.apps.lines.model import Model

IGNORED = -100
_MISREAD = 0.08  # the share of the decoder's inputs that are swapped, so that it goes on after a mistake


class Batch(NamedTuple):
    ink: Tensor  # [lines, height, width]
    tokens: Tensor  # [lines, longest + 1]: the characters, END, and then IGNORED
    places: Tensor  # [lines, longest + 1, 3]: row, column and size in widths; size 0 where that is not known


def summed_losses(model: Model, batch: Batch, *, stem_only: bool = False) -> Tensor:
    """Sums over the characters, `[3]`: for writing them, for naming them from their patches, for looking there."""
    ink, tokens, places = batch
    (prefix,), placed, wanted = model.see(ink, stem_only=stem_only), places[..., 2] > 0, tokens != IGNORED
    where = _patch_weights(places, *model.grid(ink.shape[1]), ink.shape[1] / ink.shape[2])
    named = F.rms_norm((where @ prefix)[placed], prefix.shape[-1:])
    naming = F.cross_entropy(model.logits(named), tokens[placed], reduction="sum")
    if stem_only:
        return F.pad(naming[None], (1, 1))
    looks = []

    def watch(layer: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        # The first head of each group learns where to look: early layers find the character
        # just written, and later ones the next. The other heads stay free.
        patches, groups, layers = prefix.shape[1], k.shape[1], len(model.decoder)
        scores = q[:, :: q.shape[1] // groups, patches:] @ k[:, :, :patches].mT * q.shape[-1] ** -0.5
        last = F.pad(where, (0, 0, 1, -1))
        targets = [last if (layer * groups + group) < layers * groups * 0.35 else where for group in range(groups)]
        looks.append(-(scores.float().log_softmax(-1) * torch.stack(targets, 1)).sum() / (groups * layers))

    inputs = tokens[:, :-1].clamp(min=END)
    others = tokens[wanted][torch.randint(int(wanted.sum()), inputs.shape, device=ink.device)]
    swapped = (torch.rand(inputs.shape, device=ink.device) < _MISREAD) & (others != END)
    states = model.write(prefix, F.pad(torch.where(swapped, others, inputs), (1, 0), value=END), watch)
    writing = F.cross_entropy(model.logits(states[wanted]), tokens[wanted], reduction="sum")
    return torch.stack((writing, naming, torch.stack(looks).sum()))


def _patch_weights(places: Tensor, rows: int, cols: int, length: float) -> Tensor:
    """`[lines, characters, rows * cols]`: a bell around each character's centre, and zeros where it has none."""
    y, x, size = places[..., None].unbind(-2)
    down = ((torch.arange(rows, device=y.device) + 0.5) * length / rows - y) / (0.05 + 0.08 * size)
    across = ((torch.arange(cols, device=y.device) + 0.5) / cols - x) / (0.01 + 0.35 * size)
    return (-0.5 * (down[..., None] ** 2 + across[..., None, :] ** 2)).flatten(-2).softmax(-1) * (size > 0)
