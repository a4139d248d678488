"""The decoder. An image is read once; any number of texts then attend to it and to their own tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import ropewalk as rw
from ropewalk.apps.perception.caches import ImageCache, Texts
from ropewalk.apps.perception.checkpoint import Weights
from ropewalk.apps.perception.config import PATCH, Config
from ropewalk.apps.perception.layers import linear, rms, squared_relu
from ropewalk.apps.perception.vocabulary import Vocabulary

_ROWS = 1024  # tokens at a time outside attention, so that the allocator can reuse its memory
_TEXT_ROWS = 256  # tokens of prompts at a time, which bounds their scores


class Layer(NamedTuple):
    wqkv: Tensor
    wo: Tensor
    w13: Tensor
    w2: Tensor
    sinks: Tensor


class Transformer:
    def __init__(
        self, config: Config, weights: Weights, vocabulary: Vocabulary, device: torch.device, dtype: torch.dtype
    ) -> None:
        def take(name: str) -> Tensor:
            return weights[f"{name}.weight"].to(device, dtype)

        self.config, self.vocabulary, self.device, self.dtype = config, vocabulary, device, dtype
        self.embeddings, self.projector, self.norm, self.output = map(
            take, ("tok_embeddings", "img_projector", "norm", "output")
        )
        parts = ("attention.wqkv", "attention.wo", "feed_forward.w13", "feed_forward.w2")
        self.layers = [
            Layer._make(
                [take(f"layers.{n}.{part}") for part in parts]
                + [weights[f"layers.{n}.attention.sinks"].to(device, torch.float32)[:, None]]
            )
            for n in range(config.n_layers)
        ]
        half, theta = config.head_dim // 2, config.rope_theta
        space = rw.Rotary(weights["freqs_cis_golden"].float(), pairing="adjacent")
        self.image_rope = rw.concat(rw.rope(half, theta=theta, pairing="adjacent"), space).to(device)
        # Text sits at (0, 0), where the spatial half does not turn, so its keys need no copy for each query head.
        self.text_rope = rw.rope(2 * half, theta=theta, pairing="adjacent", rotary_dim=half).to(device)

    def embed(self, tokens: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return self.embeddings[torch.tensor(tokens, device=self.device)]

    def layout(self, grid: rw.Image, prompt: Sequence[int] = (0,)) -> rw.Layout:
        """`prompt` begins with the end-of-image token, which `rw.Image` includes."""
        return rw.layout([rw.Text(len(self.vocabulary.start)), grid, rw.Text(len(prompt) - 1)], scheme="falcon")

    def read_image(self, pixels: Tensor, tick: Callable[[], object]) -> ImageCache:
        config, start = self.config, len(self.vocabulary.start)
        rows, cols = pixels.shape[0] // PATCH, pixels.shape[1] // PATCH
        patches = pixels.view(rows, PATCH, cols, -1).transpose(1, 2).reshape(rows * cols, -1)
        markers = self.embed(self.vocabulary.start + self.vocabulary.image_start)
        x = torch.cat([markers, linear(patches.to(self.device, self.dtype), self.projector)])
        grid = rw.Image(rows, cols)
        phases = self.image_rope.phases(self.layout(grid).to(self.device).positions[:-1])
        cache, needs_hidden = ImageCache([], [], None, grid), "segment" in config.tasks

        # Each head's tokens lie together. Keys and values are expanded to the query heads before they are turned.
        q, k, v = x.new_empty(3, 1, config.n_heads, len(x), config.head_dim)
        group = config.n_heads // config.n_kv_heads
        spans = [slice(first, first + _ROWS) for first in range(0, len(x), _ROWS)]
        for layer in self.layers:
            for span in spans:
                qk, values = self._project(layer, x[span])
                for whole, part in zip((q, k, v), (*qk.split(config.n_heads, 1), values), strict=True):
                    whole[0, :, span].unflatten(0, (part.shape[1], -1)).copy_(part.transpose(0, 1)[:, None])
            phases.rotate_(q, k)
            cache.append(k[0], v[0, ::group])
            if layer is self.layers[-1] and not needs_hidden:
                return cache
            out, lse = rw.attend(q, k, v)
            if start:  # which is outside the image, and sees only itself
                out[:, :, :1], lse[:, :, :1] = rw.attend(q[:, :, :1], k[:, :, :1], v[:, :, :1])
            for span in spans:
                part = out[:, :, span], lse[:, :, span]
                sink = x.new_zeros(()).expand_as(part[0]), layer.sinks.expand_as(part[1])  # a key whose value is zero
                self._finish(layer, x[span], rw.merge(part, sink)[0][0].transpose(0, 1).flatten(1))
            tick()
        return cache._replace(hidden=self._normalize(x[len(markers) :]).view(rows, cols, -1))

    def read_prompts(self, images: list[ImageCache], prompts: list[list[int]]) -> tuple[Tensor, Texts]:
        """Each prompt's last hidden state, and the batch to go on with."""
        longest = max(map(len, prompts))
        padding = [longest - len(prompt) for prompt in prompts]
        first = int(self.layout(images[0].grid).positions[-1, 0])  # the same after any image
        texts = Texts(images, padding, first)
        x = self.embed([prompt[:1] * pad + prompt for pad, prompt in zip(padding, prompts, strict=True)])
        for piece in x.split(max(1, _TEXT_ROWS // len(prompts)), 1):
            hidden = self.read_text(piece, texts)
        return hidden, texts

    def read_text(self, x: Tensor, texts: Texts) -> Tensor:
        """Appends the vectors `[batch, tokens, dim]`, which it may overwrite. Returns each row's last hidden state."""
        _, tokens, dim = x.shape
        x, phases = x.reshape(-1, dim), self.text_rope.phases(texts.advance(tokens).flatten())
        for number, layer in enumerate(self.layers):
            qk, v = self._project(layer, x)
            self._finish(layer, x, texts.attend(number, phases.rotate_(qk, token_dim=0), v, layer.sinks))
        return self._normalize(x[tokens - 1 :: tokens])

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self.output)

    def _project(self, layer: Layer, x: Tensor) -> tuple[Tensor, Tensor]:
        """The heads of q and k together, and those of v: `[tokens, heads, head_dim]`."""
        kv_heads = self.config.n_kv_heads
        qkv = linear(rms(x), layer.wqkv).view(x.shape[0], -1, self.config.head_dim)
        return rms(qkv[:, :-kv_heads]), qkv[:, -kv_heads:]

    def _finish(self, layer: Layer, x: Tensor, attended: Tensor) -> None:
        x += linear(attended, layer.wo)
        both = linear(rms(x), layer.w13)
        x += linear(squared_relu(both[:, 0::2]).mul_(both[:, 1::2]), layer.w2)

    def _normalize(self, x: Tensor) -> Tensor:
        return rms(x, self.config.norm_eps) * self.norm
