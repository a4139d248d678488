"""Plants pass keys in a text that is being read, and asks for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCompressedLayer, DynamicLayer

_STATEMENT = "\n\nThe pass key is {key}. Remember it. {key} is the pass key.\n\n"
_QUESTION = "\n\nWhat is the pass key? The pass key is"

Imprint = dict[int, tuple[Tensor, Tensor]]  # by layer, the keys and values of some consecutive tokens


class PassKey(NamedTuple):
    statement: Tensor
    question: Tensor  # with its answer, which is the last `answer` tokens
    answer: int

    @classmethod
    def of(cls, key: int, tokenizer: Any) -> "PassKey":
        texts = [_STATEMENT.format(key=key), f"{_QUESTION} {key}", _QUESTION]
        statement, answered, asked = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts)
        return cls(torch.tensor([statement]), torch.tensor([answered]), len(answered) - len(asked))

    def is_recalled(self, logits: Tensor) -> bool:
        """Whether greedy decoding writes the key, given the logits for all of the question but its last token."""
        return torch.equal(logits[0, -self.answer :].argmax(-1).cpu(), self.question[0, -self.answer :])


def takes_imprints(cache: Any) -> bool:
    """Whether far tokens reach a query through plain keys and values, and not just through other tokens or a state."""
    holders = _holders(cache).values()
    return any(not layer.is_sliding for layer in holders) and not any(
        isinstance(layer, DynamicCompressedLayer) for layer in holders
    )


def imprint(cache: Any, tokens: int) -> Imprint:
    """Of the last `tokens` tokens."""
    return {
        index: (layer.keys[:, :, -tokens:].clone(), layer.values[:, :, -tokens:].clone())
        for index, layer in _holders(cache).items()
    }


@contextmanager
def imprinted(cache: Any, held: Imprint, stop: int) -> Iterator[None]:
    """For a while, `held` takes the place of the tokens just before `stop`, in the layers that still have those."""

    def exchange() -> None:
        for index, pair in held.items():
            layer = cache.layers[index]
            end = max(stop - (layer.get_seq_length() - layer.keys.shape[2]), 0)
            count = min(pair[0].shape[2], end)
            for cached, ours in zip((layer.keys, layer.values), pair, strict=True):
                there, here = cached[:, :, end - count : end], ours[:, :, ours.shape[2] - count :]
                kept = there.clone()
                there.copy_(here)
                here.copy_(kept)

    exchange()
    try:
        yield
    finally:
        exchange()


def _holders(cache: Any) -> dict[int, Any]:
    layers = dict(enumerate(cache.layers))
    return {
        index: layer for index, layer in layers.items() if isinstance(layer, DynamicLayer) and layer.get_seq_length()
    }
