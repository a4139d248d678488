"""First embeddings from the shapes of characters, so that one that is rarely seen starts beside those it resembles."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ropewalk.apps.lines.glyphs import Typecase
from ropewalk.apps.lines.model import Model

_SIDE, _DIRECTIONS = 32, 4
_FEWEST, _ENOUGH = 10, 3000  # characters to compare
_LARGEST_LOGIT = 36.0


@torch.no_grad()
def start_embeddings(model: Model, known: int, typecase: Typecase) -> None:
    """Set the rows of the characters after the first `known`, where a font has them."""
    width, drawn = model.embedding.shape[1], [n for n, each in enumerate(model.characters, 1) if typecase.has(each)]
    new, old = [n for n in drawn if n > known], [n for n in drawn if n <= known]
    old = old[:: len(old) // _ENOUGH + 1]
    if not new or len(old if known else new) < _FEWEST:
        return
    features = torch.stack([_edges(typecase, model.characters[n - 1]) for n in old + new])
    features -= features.mean(0)
    if known:  # by a ridge regression from the known characters' shapes to their rows
        seen, rows = features[: len(old)], model.embedding[old]
        gram = seen.T @ seen
        gram += 0.05 * gram.diagonal().mean() * torch.eye(len(gram))
        model.embedding[new] = rows.mean(0) + features[len(old) :] @ torch.linalg.solve(gram, seen.T @ rows)
    else:  # the main components, partly whitened
        left, strengths, _ = torch.linalg.svd(features, full_matrices=False)
        components = (left * strengths**0.3)[:, :width]
        spread = torch.nn.init.orthogonal_(torch.empty(components.shape[1], width))
        model.embedding[new] = F.normalize(components @ spread) * _LARGEST_LOGIT / width**0.5


def _edges(typecase: Typecase, character: str) -> Tensor:
    """Where a character has edges, on an 8 x 8 grid, and in which direction; averaged over the fonts."""
    pictures = []
    for font in dict.fromkeys(typecase.fonts):
        if glyph := font.glyph(character):
            side = max(*glyph.size, round(font.size)) + 4
            left, top = (glyph.width - side) // 2, (glyph.height - side) // 2
            pictures.append(np.asarray(glyph.crop((left, top, left + side, top + side)).resize((_SIDE, _SIDE))))
    down, across = torch.gradient(torch.from_numpy(np.stack(pictures)).float(), dim=(1, 2))
    angles = torch.arange(_DIRECTIONS)[:, None, None, None] * torch.pi / _DIRECTIONS
    edges = (down * angles.sin() + across * angles.cos()) ** 4 / (down**2 + across**2 + 1) ** 1.5
    return F.normalize(F.avg_pool2d(edges.mean(1), 6, 4, 1).sqrt().flatten(), dim=0)
