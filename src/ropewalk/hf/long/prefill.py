"""Fills a cache a chunk at a time, so that memory stays near the cache's own size."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ropewalk._checks import whole
from ropewalk._errors import UnsupportedModel
from ropewalk.hf.patching import outermost
from ropewalk.hf.patching.cached_keys import find_cache

CHUNK = 512


class Prefilled(NamedTuple):
    cache: Any
    logits: Tensor


def prefill(
    model: Any,
    input_ids: Tensor,
    *,
    attention_mask: Tensor | None = None,
    cache: Any = None,
    chunk: int = CHUNK,
    progress: bool = False,
) -> Prefilled:
    """Read `input_ids`, `[batch, tokens]`, after whatever `cache` holds; return it and the last token's logits.

    `attention_mask` covers the cached tokens and the new ones. `progress` shows a bar, with the time left, on
    standard error. To go on with `generate`, prefill all but the last token, then pass it every token and the cache.
    """
    if not isinstance(input_ids, Tensor) or input_ids.is_floating_point():
        raise TypeError(f"input_ids is a {getattr(input_ids, 'dtype', type(input_ids))}; pass a tensor of token ids")
    if input_ids.dim() != 2 or not input_ids.numel():
        raise ValueError(f"input_ids has shape {list(input_ids.shape)}; pass [batch, tokens], with at least one token")
    past, root = cached_tokens(cache), outermost(model)
    shape = [len(input_ids), past + input_ids.shape[1]]
    if attention_mask is not None and list(attention_mask.shape) != shape:
        raise ValueError(f"attention_mask has shape {list(attention_mask.shape)}; pass {shape}, with cached tokens")
    extension = vars(root).get("_ropewalk_extension")
    tokens = shape[1] if attention_mask is None else int(attention_mask.count_nonzero(1).max())
    if extension and tokens > extension.length:  # now, and not after minutes of work
        raise ValueError(f"input_ids reach {tokens} tokens, past length={extension.length}; extend the model further")
    with Progress(root, progress) as bar:
        bar.expect(bar.work(past, shape[1]))
        for step in read_chunks(model, input_ids, cache, whole("chunk", chunk), bar, attention_mask):
            last = step
    return Prefilled(last.cache, last.logits[:, -1])


def cached_tokens(cache: Any) -> int:
    return 0 if cache is None else int(cache.get_seq_length())


class Progress(tqdm):
    """Counts work and not tokens, so that the time left allows for attention growing with the length."""

    def __init__(self, model: Any, shown: bool) -> None:
        config = model.config.get_text_config(decoder=True)
        # The length at which a token's attention costs as much as its pass through the weights.
        self._crossover = model.num_parameters() / (2 * config.num_hidden_layers * config.hidden_size)
        form = "{desc}{percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"
        super().__init__(total=1, disable=not shown, bar_format=form, smoothing=0.02, miniters=0, mininterval=1)

    def work(self, start: int, stop: int) -> int:
        return stop - start + round(stop**2 / 2 / self._crossover) - round(start**2 / 2 / self._crossover)

    def expect(self, work: int) -> None:
        """Set how much is left."""
        self.total = self.n + work

    def advance(self, start: int, stop: int) -> None:
        self.update(min(self.work(start, stop), self.total - self.n))


@torch.no_grad()
def read_chunks(
    model: Any, ids: Tensor, cache: Any, chunk: int, bar: Progress, mask: Tensor | None = None, logits: int = 1
) -> Iterator[Prefilled]:
    """For each chunk, the cache and the logits of at least its last `logits` tokens; 0 asks for all."""
    root = outermost(model)
    accepted, past = inspect.signature(root.forward).parameters, cached_tokens(cache)
    name = next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")
    options: dict[str, Any] = {"logits_to_keep": logits} if "logits_to_keep" in accepted else {}
    mask = None if mask is None else mask.to(root.device)
    for part in ids.to(root.device).split(chunk, 1):
        start, past = past, past + part.shape[1]
        if mask is not None:
            options["attention_mask"] = mask[:, :past]
            if "position_ids" in accepted:
                options["position_ids"] = (mask[:, :past].cumsum(1)[:, start:] - 1).clamp(min=0)
        output = model(input_ids=part, use_cache=True, return_dict=True, **{name: cache}, **options)
        cache = find_cache(*output.values())
        if cache is None or "logits" not in output:
            raise UnsupportedModel(
                f"{type(root).__name__} does not give logits and a cache; use a causal language model"
            )
        bar.advance(start, past)
        yield Prefilled(cache, output.logits)
