"""Greedy decoding after a prefix whose cache can serve any number of questions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from ropewalk import hf

_ROOM = 384  # tokens, for a usual question and answer; each time that it runs out costs one copy of the cache


class Prefix:
    """Tokens that the model has read."""

    def __init__(self, model: Any, ids: list[int], progress: bool = False) -> None:
        self._model = model
        self._cache = hf.prefill(model, torch.tensor([ids]), progress=progress).cache
        for index, layer in enumerate(getattr(self._cache, "layers", ())):
            if type(layer) is DynamicLayer and layer.keys is not None:
                self._cache.layers[index] = _RoomyLayer(layer)

    @contextmanager
    def continue_from(self, ids: list[int]) -> Iterator[Iterator[int]]:
        """The likeliest next tokens after the prefix and `ids`, without end. Afterwards the prefix is as it was."""
        with hf.branch(self._cache) as cache:
            yield self._tokens(cache, ids)

    def _tokens(self, cache: Any, ids: list[int]) -> Iterator[int]:
        while True:
            cache, logits = hf.prefill(self._model, torch.tensor([ids]), cache=cache)
            ids = [int(logits.argmax())]
            yield ids[0]


class _RoomyLayer(DynamicLayer):
    """Writes new tokens into spare room, where DynamicLayer would copy the whole document for each."""

    keys: Tensor
    values: Tensor

    def __init__(self, filled: DynamicLayer) -> None:
        self.__dict__ |= vars(filled)
        self._reserve(0)

    def _reserve(self, new: int) -> None:
        held = self.keys, self.values
        self._stores = [torch.nn.functional.pad(tensor, (0, 0, 0, new + _ROOM)) for tensor in held]
        self._show(held[0].shape[2])

    def _show(self, length: int) -> None:
        self.keys, self.values = (store[:, :, :length] for store in self._stores)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start, new = self.keys.shape[2], key_states.shape[2]
        if start + new > self._stores[0].shape[2]:
            self._reserve(new)
        for store, states in zip(self._stores, (key_states, value_states), strict=True):
            store[:, :, start : start + new] = states
        self._show(start + new)
        return self.keys, self.values


def write_answer(
    tokens: Iterator[int], tokenizer: Any, ends: set[int], most: int, on_text: Callable[[str], object] | None = None
) -> tuple[str, bool]:
    """The text, and whether the model ended it. `on_text` gets pieces that join to it, each once it is certain."""
    ids: list[int] = []
    text, sent, has_ended = "", 0, False
    while len(ids) < most and not has_ended:
        token = next(tokens)
        if has_ended := token in ends:
            break
        ids.append(token)
        text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).lstrip()
        if has_ended := not tokenizer.chat_template and "\n" in text:  # a base model would go on for ever
            text = text.partition("\n")[0]
        text = text.rstrip("\ufffd").rstrip()  # a character may be spread over several tokens
        if on_text and text[sent:]:
            on_text(text[sent:])
            sent = len(text)
    return text, has_ended
