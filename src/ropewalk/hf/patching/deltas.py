"""Moves `rope_deltas`, a request's offset between tokens and positions, from the shared model to its cache."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

from ropewalk.hf._transformers_private import PREPARE_POSITIONS
from ropewalk.hf.patching.cached_keys import find_cache
from ropewalk.hf.patching.changes import Changes
from ropewalk.hf.patching.report import Report


def install(model: nn.Module, changes: Changes, report: Report) -> None:
    for module in model.modules():
        if "rope_deltas" in vars(module):
            changes.set(module, "_ropewalk_generating", False)
            changes.override(module, _forward)
            report.note("`rope_deltas` now travels with each request's cache, so requests cannot disturb each other")
        if hasattr(module, PREPARE_POSITIONS) and _keeper(module) is not None:
            changes.override(module, _prepare)


def _keeper(model: nn.Module) -> Any:
    return next((each for each in (model, *model.children()) if "rope_deltas" in vars(each)), None)


def _restore(keeper: Any, cache: Any, positions_given: bool = False) -> None:
    # Asking a static cache its length reads the device, which stock does too unless positions are given.
    if cache is None or not (positions_given or cache.get_seq_length()):
        keeper.rope_deltas = None
    else:
        keeper.rope_deltas = getattr(cache, "_ropewalk_deltas", None if positions_given else keeper.rope_deltas)


def _forward(cls: Any) -> dict[str, Callable[..., Any]]:
    stock = cls.forward

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        cache = find_cache(*args, *kwargs.values())
        if not self._ropewalk_generating:  # or `generate` has just worked them out
            _restore(self, cache, kwargs.get("position_ids") is not None)
        self._ropewalk_generating = False
        output = stock(self, *args, **kwargs)
        cache = find_cache(cache, *(output.values() if isinstance(output, dict) else output))
        if cache is not None:
            cache._ropewalk_deltas = self.rope_deltas
        return output

    return {"forward": forward}


def _prepare(cls: Any) -> dict[str, Callable[..., Any]]:
    stock = getattr(cls, PREPARE_POSITIONS)

    @wraps(stock)
    def prepare(self: Any, inputs: Any, model_kwargs: dict[str, Any]) -> Any:
        keeper = _keeper(self)
        _restore(keeper, find_cache(*model_kwargs.values()))
        positions = stock(self, inputs, model_kwargs)
        keeper._ropewalk_generating = True
        return positions

    return {PREPARE_POSITIONS: prepare}
