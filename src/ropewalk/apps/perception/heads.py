"""The heads that turn a hidden state into a centre, a size or a mask vector, and values back into input vectors."""

import math

import torch
from torch import Tensor

from ropewalk.apps.perception.checkpoint import Weights
from ropewalk.apps.perception.config import Config
from ropewalk.apps.perception.layers import linear, squared_relu

Pair = tuple[float, float]

_CANDIDATES = 10


class Heads:
    """They compute in float32, one hidden state `[1, dim]` at a time."""

    def __init__(self, config: Config, weights: Weights, device: torch.device) -> None:
        self._mask_layers = config.num_segm_layers - 1
        self._weights = {
            name: tensor.to(device, torch.float32)
            for name, tensor in weights.items()
            if name.startswith(("coord_", "size_", "proj_segm."))
        }

    def bins(self, head: str, hidden: Tensor) -> Tensor:
        """Logits `[2, bins]`: x and y for `"coord"`, height and width for `"size"`."""
        inner = squared_relu(linear(hidden.float(), self._weights[f"{head}_decoder.w1.weight"]))
        return linear(inner, self._weights[f"{head}_decoder.w2.weight"]).view(2, -1)

    def embed(self, head: str, value: Pair) -> Tensor:
        waves = self._weights[f"{head}_encoder.embed.weight"]
        angles = 2 * math.pi * (waves * waves.new_tensor(value)).sum(1)
        return linear(torch.cat([angles.cos(), angles.sin()])[None], self._weights[f"{head}_encoder.transform.weight"])

    def mask_vector(self, hidden: Tensor) -> Tensor:
        hidden = hidden.float()
        for layer in range(self._mask_layers):
            weight, bias = (self._weights[f"proj_segm.layers.{layer}.{part}"] for part in ("weight", "bias"))
            hidden = squared_relu(linear(hidden, weight) + bias)
        return linear(hidden, self._weights["proj_segm.pixel_layer.weight"])[0]


def choose_centre(logits: Tensor, earlier: list[Pair], threshold: float) -> Pair:
    """The likeliest candidate that is not within `threshold` of an earlier centre, or else the likeliest."""
    bins = logits.shape[1]
    candidates = [(x / bins, y / bins) for x, y in logits.topk(min(_CANDIDATES, bins)).indices.T.tolist()]
    for x, y in candidates:
        if all(max(abs(x - other_x), abs(y - other_y)) >= threshold for other_x, other_y in earlier):
            return x, y
    return candidates[0]


def choose_size(logits: Tensor) -> Pair:
    """The bins are spaced evenly in the logarithm, from 1 / bins to 1."""
    bins = logits.shape[1]
    octaves = math.log2(bins)
    height, width = (2 ** (logits.argmax(1).cpu() / (bins - 1) * octaves - octaves)).tolist()
    return height, width
