"""Using a filled cache again without reading its tokens again: `branch` and `drop_span`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from ropewalk._checks import whole
from ropewalk._errors import UnsupportedModel
from ropewalk.hf import alibi
from ropewalk.hf.patching import outermost
from ropewalk.hf.patching.cached_keys import find_rotations
from ropewalk.hf.patching.changes import is_changed


@contextmanager
def branch(cache: Any) -> Iterator[Any]:
    """A cache to read on from, after which `cache` is as it was. Use neither `cache` meanwhile nor the branch later.

    Full-attention layers, the bulk, are shared and then cropped, so the branch must keep its rows and earlier tokens.
    """
    _check_cache(cache)
    shared = [each for each in cache.layers if type(each).crop is DynamicLayer.crop and each.is_croppable]
    lengths = [layer.get_seq_length() for layer in shared]
    try:
        yield copy.deepcopy(cache, {id(layer): layer for layer in shared})
    finally:
        for layer, length in zip(shared, lengths, strict=True):
            layer.crop(length - layer.get_seq_length())


def _check_cache(cache: Any) -> None:
    if not isinstance(cache, Cache):
        raise TypeError(f"cache is a {type(cache).__name__}; pass the cache that the model returned")


def drop_span(model: nn.Module, cache: Any, start: int, stop: int) -> None:
    """Remove the tokens `start` to `stop` (exclusive) from every row of `cache`, and move the later ones back.

    `model` is the patched or extended model that filled it. Remove the same tokens from your `input_ids` and
    `attention_mask`; the span must hold no padding. Keep the first few tokens, on which most models rest their
    attention. The later tokens keep what they learnt from the span, so this is not the same as never having read it.
    """
    root, start, stop = outermost(model), whole("start", start, 0), whole("stop", stop, 0)
    _check_cache(cache)
    for index, layer in enumerate(cache.layers):
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer):
            raise UnsupportedModel(f"layer {index} of the cache is a {type(layer).__name__}, which cannot drop tokens")
    tokens = cache.get_seq_length()
    if not start <= stop <= tokens:
        raise ValueError(f"start={start} and stop={stop} must be in order, and within the cache's {tokens} tokens")
    if not any(map(is_changed, root.modules())):
        raise ValueError("model is not patched, so its encoding is unknown; call rw.patch(model) or rw.extend first")
    if start == stop:
        return
    rotations = [None] * len(cache.layers) if alibi.uses_alibi(root) else find_rotations(root)
    moves = [(layer, found and (found.member, found.rotary)) for layer, found in zip(cache.layers, rotations)]  # noqa: B905
    moves = [(layer, move) for layer, move in moves if layer.keys is not None]
    for layer, _ in moves:
        forgotten = tokens - layer.keys.shape[2]
        if forgotten and stop > forgotten:
            raise ValueError(
                f"stop={stop} is inside the window of a sliding layer, which has forgotten the tokens that would move"
                f" into it; end the span by {forgotten}"
            )
    for layer, move in moves:
        forgotten = tokens - layer.keys.shape[2]
        for member in ("keys", "values"):
            held: Tensor = getattr(layer, member)
            before, after = held[:, :, : max(start - forgotten, 0)], held[:, :, max(stop - forgotten, 0) :]
            if move and move[0] == member:
                after = move[1].shift(after, start - stop)
            setattr(layer, member, torch.cat((before, after), 2))
        if layer.is_sliding:
            layer.cumulative_length -= stop - start
