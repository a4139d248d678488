"""The keys and values of images and of the texts after them, and the attention that reads both.

Decoding is bound by memory. With tokens in the last dimension, plain products read a cache at nearly twice the speed
of the CPU's fused attention kernel, and one softmax over image, text and sink is quicker than merging three parts.
"""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

import ropewalk as rw

_ALIGNMENT = 32  # tokens


class ImageCache(NamedTuple):
    """The tokens up to the last patch, for each layer."""

    keys: list[Tensor]  # [heads, head_dim, aligned tokens], scaled; each query head turns keys by its own frequencies
    values: list[Tensor]  # [kv_heads, tokens, head_dim], stored transposed
    hidden: Tensor | None  # [rows, cols, dim], if the model has masks
    grid: rw.Image

    def append(self, keys: Tensor, values: Tensor) -> None:
        """Copies one layer's `[heads, tokens, head_dim]`."""
        self.keys.append(_tokens_last(keys).mul_(keys.shape[2] ** -0.5))
        self.values.append(_tokens_last(values)[..., : values.shape[1]].mT)


def _tokens_last(heads: Tensor) -> Tensor:
    count, tokens, dim = heads.shape
    result = heads.new_zeros(count, dim, tokens + -tokens % _ALIGNMENT)
    for first in range(0, tokens, 8 * _ALIGNMENT):  # in pieces that stay in the processor's cache
        piece = heads[:, first : first + 8 * _ALIGNMENT].mT
        result[..., first : first + piece.shape[2]] = piece
    return result


class Texts:
    """A batch of texts, padded on the left, each after its image. Neighbours with one image read it together."""

    def __init__(self, images: list[ImageCache], padding: list[int], first_position: int) -> None:
        like = images[0].values[0]
        self._first, self._length, self._tokens = first_position, 0, 0
        self._padding, self._padded = torch.tensor(padding, device=like.device)[:, None], any(padding)
        self._hidden: Tensor | None = None
        # [layers, keys and values, batch, kv_heads, head_dim, tokens]
        self._cache = like.new_empty(len(images[0].values), 2, len(images), like.shape[0], like.shape[2], 0)
        self._images = images

    def advance(self, tokens: int) -> Tensor:
        """Makes room for more tokens, and returns their positions `[batch, tokens]`."""
        past, self._length, self._tokens = self._length, self._length + tokens, tokens
        if self._length > self._cache.shape[5]:
            old = self._cache
            self._cache = old.new_empty(*old.shape[:5], (self._length * 3 // 2 // _ALIGNMENT + 1) * _ALIGNMENT)
            self._cache[..., :past] = old[..., :past]
        counts = torch.arange(self._length, device=self._cache.device) - self._padding
        self._hidden = None
        if self._padded or tokens > 1:
            self._hidden = ((counts < 0)[:, None] | (counts[:, None] > counts[:, past:, None]))[:, None]
        return self._first + counts[:, past:]

    def keep(self, rows: list[int]) -> None:
        self._images = [self._images[row] for row in rows]
        self._padding, self._cache = self._padding[rows], self._cache[:, :, rows]

    def attend(self, layer: int, qk: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        """Stores and attends the new tokens, `[batch * tokens, heads, head_dim]`. `qk` holds q's heads, then k's."""
        tokens, (_, kv_heads, dim) = self._tokens, v.shape
        qk = qk.view(-1, tokens, qk.shape[1], dim).transpose(1, 2)
        keys, values = self._cache[layer, ..., : self._length].unbind()
        torch.mul(qk[:, -kv_heads:].mT, dim**-0.5, out=keys[..., -tokens:])
        values[..., -tokens:] = v.view(-1, tokens, kv_heads, dim).permute(0, 2, 3, 1)
        parts, first = [], 0
        for _, same in groupby(self._images, id):
            image, *others = same
            rows = slice(first, first := first + 1 + len(others))
            hidden = None if self._hidden is None else self._hidden[rows]
            shared = image.keys[layer], image.values[layer]
            parts.append(_attend(qk[rows, :-kv_heads], shared, (keys[rows], values[rows]), hidden, sinks))
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _attend(
    q: Tensor, image: tuple[Tensor, Tensor], own: tuple[Tensor, Tensor], hidden: Tensor | None, sinks: Tensor
) -> Tensor:
    """`q` is `[batch, heads, tokens, head_dim]`, and the result `[batch * tokens, heads * head_dim]`."""
    batch, heads, tokens, dim = q.shape
    (kv_heads, patches, _), length = image[1].shape, own[0].shape[3]
    # Batch and tokens are rows against the image, which all share. A group of heads are rows against their own text.
    far = torch.bmm(q.transpose(0, 1).reshape(heads, -1, dim), image[0]).view(heads, batch, tokens, -1)
    near = torch.bmm(q.reshape(batch * kv_heads, -1, dim), own[0].flatten(0, 1)).view(batch, heads, tokens, length)
    if hidden is not None:
        near.masked_fill_(hidden, -torch.inf)
    sinks = sinks.view(heads, 1, 1, 1).expand(-1, batch, tokens, -1)
    weights = torch.cat([far[..., :patches], near.transpose(0, 1), sinks], 3).softmax(3).to(q.dtype)
    far = torch.bmm(weights[..., :patches].view(kv_heads, -1, patches), image[1]).view(heads, batch, tokens, dim)
    near = weights[..., patches:-1].transpose(0, 1).reshape(batch * kv_heads, -1, length)
    near = torch.bmm(near, own[1].flatten(0, 1).mT).view(batch, heads, tokens, dim)
    return near.add_(far.transpose(0, 1)).transpose(1, 2).reshape(batch * tokens, -1)
