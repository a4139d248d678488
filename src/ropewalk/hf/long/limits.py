"""An extended decoder's checks on each request: its length, and for grouped attention, its positions."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ropewalk.hf.patching.cached_keys import find_cache


def checked_forward(cls: Any) -> dict[str, Callable[..., Any]]:
    """The `forward` of a decoder that holds `ropewalk_length`, and `ropewalk_grouped` if it is grouped."""
    stock = cls.forward
    names = list(inspect.signature(stock).parameters)[1:]

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        tokens = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
        if tokens is not None and "ropewalk_length" in vars(self):  # `type(model)(config)` builds one without
            cache, grouped = find_cache(*given.values()), getattr(self, "ropewalk_grouped", None)
            past = 0 if cache is None else cache.get_seq_length()
            # A compiled graph is broken only if the check could fail. A static cache holds no more than its size.
            most = cache.get_max_length() if isinstance(past, Tensor) else past + tokens.shape[1]
            unchecked = self.ropewalk_length if grouped is None else grouped.trained_length
            if most > unchecked or not torch.compiler.is_compiling():
                _check(self, tokens.shape[1], past, given.get("attention_mask"), given.get("position_ids"))
        return stock(self, *args, **kwargs)

    return {"forward": forward}


@torch.compiler.disable
def _check(decoder: Any, new: int, past: Any, mask: Any, positions: Tensor | None) -> None:
    length, grouped = decoder.ropewalk_length, getattr(decoder, "ropewalk_grouped", None)
    past, padded = int(past), isinstance(mask, Tensor) and mask.dim() == 2
    if past + new == 1:  # a lone token is at no distance from anything
        return
    if grouped is not None:
        grouped.masks.clear()  # the caller may have written to one
    if positions is not None:
        tokens = int(positions.max()) + 1
    else:
        tokens = int(mask.count_nonzero(1).max()) if padded and past + new > length else past + new
    if tokens > length:
        raise ValueError(
            f"the sequence has {tokens} tokens but the model was extended to length={length};"
            " call rw.extend with a larger length, or shorten the cache with rw.drop_span"
        )
    if grouped is None or max(tokens, past + new) <= grouped.trained_length or not (padded or mask is None):
        return
    if positions is None:
        positions = torch.arange(past, past + new, device=mask.device if padded else None)
    real = mask.to(positions.device) != 0 if padded else positions.new_ones(1, past + new, dtype=torch.bool)
    _check_consecutive(positions, real[:, : past + new], grouped.trained_length, not padded and not past)


def _check_consecutive(positions: Tensor, real: Tensor, trained: int, may_be_packed: bool) -> None:
    """The cache keeps no positions, so grouped attention takes them to count the tokens."""
    if may_be_packed:
        wrong = ((positions.diff() != 1) & (positions[..., 1:] != 0)).any()
    else:
        new = positions.shape[-1]
        ahead, is_new = positions - (real.cumsum(1) - 1)[:, -new:], real[:, -new:]
        least = ahead.where(is_new, ahead.max()).amin(-1, keepdim=True)
        wrong = (is_new & ((ahead != least) | (ahead < 0)) & (real.sum(1, keepdim=True) > trained)).any()
    if wrong:
        raise ValueError(
            "position_ids must rise by one with each token past the trained length, as grouped attention counts"
            " tokens; leave out padding as generate does, or for images use another method of rw.extend"
        )
