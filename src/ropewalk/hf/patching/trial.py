"""Runs a model on a few tokens, to compare it before and after a change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Evaluate without gradients, and leave the training flags and the random state as they were."""
    flags = {module: module.training for module in model.modules()}
    try:
        for module in flags:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        for module, training in flags.items():
            module.training = training


def token_ids(model: Any, count: int) -> Tensor:
    """`[1, count]`. The lowest and highest ids are often special, and some vocabularies have barely 30."""
    ids = torch.randint(10, 30, (1, count), generator=torch.Generator().manual_seed(0), device="cpu")
    return ids if model.device.type == "meta" else ids.to(model.device)  # offloaded weights are on meta


def check_ids(model: Any, *tokenized: Tensor) -> None:
    highest, size = max(int(ids.max()) for ids in tokenized), model.get_input_embeddings().num_embeddings
    if highest >= size:
        raise ValueError(f"the tokenizer gives id {highest}, and the model has {size} tokens; use the model's own")


def inputs(model: Any, count: int) -> dict[str, Tensor]:
    names = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    return dict.fromkeys(names, token_ids(model, count))


def run(model: Any, count: int) -> Tensor:
    """The main output for `count` tokens."""
    with undisturbed(model):
        output = model(**inputs(model, count))
    values = output.values() if isinstance(output, dict) else output
    return next(value for value in values if isinstance(value, Tensor) and value.dim() > 1).cpu()


def difference(before: Tensor, after: Tensor) -> float:
    """The relative change of the median token, since rounding alone can send one to another expert."""
    before, after = (each.double().nan_to_num(nan=0, posinf=0, neginf=0).flatten(0, -2) for each in (before, after))
    return ((after - before).norm(dim=-1) / before.norm(dim=-1).clamp(min=1e-30)).median().item()


def tolerance(model: Any) -> float:
    rounds = torch.is_autocast_enabled(model.device.type) if model.device.type != "meta" else False
    return 0.1 if rounds or any(each.element_size() < 4 for each in model.parameters()) else 1e-3
