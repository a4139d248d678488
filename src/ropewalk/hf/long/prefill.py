"""Fills a cache a chunk at a time, so that memory stays near the cache's own size."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ropewalk._checks import whole
from ropewalk._errors import UnsupportedModel
from ropewalk.hf.configs.scaling import read_scaling
from ropewalk.hf.long.memory import check_growth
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
    A cache that will not fit in free memory is a MemoryError, after the first chunk.
    """
    if not isinstance(input_ids, Tensor) or input_ids.is_floating_point():
        raise TypeError(f"input_ids is a {getattr(input_ids, 'dtype', type(input_ids))}; pass a tensor of token ids")
    if input_ids.dim() != 2 or not input_ids.numel():
        raise ValueError(f"input_ids has shape {list(input_ids.shape)}; pass [batch, tokens], with at least one token")
    past, root, chunk = cached_tokens(cache), outermost(model), whole("chunk", chunk)
    shape = [len(input_ids), past + input_ids.shape[1]]
    if attention_mask is not None and list(attention_mask.shape) != shape:
        raise ValueError(f"attention_mask has shape {list(attention_mask.shape)}; pass {shape}, with cached tokens")
    lengths = torch.tensor(shape[1]) if attention_mask is None else attention_mask.count_nonzero(1)
    extension, tokens = vars(root).get("_ropewalk_extension"), int(lengths.max())
    if extension and tokens > extension.length:  # now, and not after minutes of work
        raise ValueError(f"input_ids reach {tokens} tokens, past length={extension.length}; extend the model further")
    is_long = input_ids.shape[1] > chunk
    with _as_one_pass(root, lengths) if is_long else nullcontext(), Progress(root, progress) as bar:
        bar.expect(bar.work(past, shape[1]))
        for index, last in enumerate(read_chunks(model, input_ids, cache, chunk, bar, attention_mask)):
            if not index and is_long:  # the first chunk shows what a token costs
                check_growth(last.cache, shape[1])
    return Prefilled(last.cache, last.logits[:, -1])


@contextmanager
def _as_one_pass(root: Any, lengths: Tensor) -> Iterator[None]:
    """Where the frequencies follow the length, give every chunk those of its row's final length."""
    owners = [module.ropewalk_tables for module in root.modules() if "ropewalk_tables" in vars(module)]
    if not owners:
        _refuse_mixed_frequencies(root.config.get_text_config(decoder=True), int(lengths.max()))
    following = [(tables, key, table) for tables in owners for key, table in tables.items() if table.follows_length]
    try:
        for tables, key, table in following:
            tables[key] = replace(table, reach=lengths)
        yield
    finally:
        for tables, key, table in following:
            tables[key] = table


def _refuse_mixed_frequencies(config: Any, tokens: int) -> None:
    """A stock model would leave each chunk's keys at other frequencies."""
    blocks = getattr(config, "rope_parameters", None) or {}
    for block in (blocks, *blocks.values()):
        if isinstance(block, dict) and block.get("rope_type") in ("dynamic", "longrope"):
            scaling: Any = read_scaling(block, config.to_dict())
            if scaling.depends_on_length and tokens > scaling.original_length:
                raise ValueError(
                    f"input_ids reach {tokens} tokens, and past {scaling.original_length} this model's frequencies"
                    " would change between chunks; call rw.patch(model) first"
                )


def cached_tokens(cache: Any) -> int:
    return 0 if cache is None else int(cache.get_seq_length())


class Progress(tqdm):
    """Counts work and not tokens, so that the time left allows for attention growing with the length."""

    def __init__(self, model: Any, shown: bool) -> None:
        config = model.config.get_text_config(decoder=True)
        # The length at which a token's attention costs as much as its pass through the weights.
        self._crossover = model.num_parameters() / (2 * config.num_hidden_layers * config.hidden_size) if shown else 1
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
