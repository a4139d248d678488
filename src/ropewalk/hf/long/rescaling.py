"""YaRN, NTK and linear extension: a change to the config, and the tables that follow from it."""

from dataclasses import replace
from typing import Any

import torch

from ropewalk._errors import UnsupportedModel
from ropewalk.hf.configs.scaling import read_scaling, scaling_type
from ropewalk.hf.patching.changes import Changes
from ropewalk.hf.patching.tables import Table

_LOCAL_LAYERS = ("sliding_attention", "chunked_attention")
# The types that each method can build on and still be written as one block of a config.
_BUILDS_ON = {"yarn": ("yarn",), "linear": ("linear", "proportional"), "ntk": ("linear", "proportional")}
_UNSCALED = ("default", "mrope", "dynamic")  # the last, within the trained length


def install(decoder: Any, method: str, trained: int, length: int, changes: Changes) -> None:
    """The decoder's config must be its own, as it is changed in place."""
    config = decoder.config
    blocks = getattr(config, "rope_parameters", None)
    if not blocks:
        raise UnsupportedModel(f"its config has no rope_parameters to hold method={method!r}; use method='grouped'")
    holders = [module for module in decoder.modules() if "ropewalk_tables" in vars(module)]
    tables = {table.layer_type: table for module in holders for table in module.ropewalk_tables.values()}
    rescaled = {}
    for layer_type, table in tables.items():
        if layer_type not in _LOCAL_LAYERS:
            block = blocks[layer_type] if layer_type else blocks
            _rewrite(block, config, table, method, trained, length / trained)
            rescaled[layer_type] = block["rope_theta"], read_scaling(block, config.to_dict())
    if method == "yarn" and getattr(config, "head_dim", 0) is None:  # where transformers' YaRN would fail
        config.head_dim = config.hidden_size // config.num_attention_heads
    saved = _reloaded(config, method)
    for module in holders:
        new = dict(module.ropewalk_tables)
        for key, table in new.items():
            if table.layer_type in rescaled:
                theta, scaling = rescaled[table.layer_type]
                new[key] = replace(table, theta=theta, scaling=scaling, length=None)
                _check_stock_agrees(module, saved, new[key], method)
        changes.set(module, "ropewalk_tables", new)
    if None in rescaled:
        before, after = (each.score_scale if each else 1 for each in (tables[None].scaling, rescaled[None][1]))
        for module in decoder.modules() if after != before else ():
            if hasattr(module, "kv_lora_rank") and hasattr(module, "scaling"):
                changes.set(module, "scaling", module.scaling * after / before)


def _rewrite(block: dict[str, Any], config: Any, table: Table, method: str, trained: int, factor: float) -> None:
    kind = scaling_type(block)
    if kind not in (*_UNSCALED, *_BUILDS_ON[method]):
        raise UnsupportedModel(f"a config cannot hold method={method!r} on top of {kind!r}; use method='grouped'")
    block.pop("type", None)
    block["rope_theta"] = table.theta
    if kind in _UNSCALED:
        block["rope_type"] = kind = "default"
        block.pop("factor", None)
        if block.pop("alpha", None):  # Hunyuan's fixed change of base
            block["rope_theta"] *= _base_stretch(table, table.scaling.factor)  # type: ignore[union-attr]
    if method == "ntk":
        block["rope_type"] = kind
        block["rope_theta"] *= _base_stretch(table, factor)
    elif kind == "default":
        block.update(rope_type=method, factor=factor)
        if method == "yarn":
            block["original_max_position_embeddings"] = trained
            if getattr(config, "original_max_position_embeddings", None):  # which would win over the block's
                config.original_max_position_embeddings = trained
    else:
        scaling: Any = table.scaling
        block.update(rope_type=kind, factor=scaling.factor * factor)
        if kind == "yarn":
            block["original_max_position_embeddings"] = scaling.original_length


def _base_stretch(table: Table, factor: float) -> float:
    return factor ** (table.ladder / max(table.ladder - 1, 1))


def _reloaded(config: Any, method: str) -> Any:
    try:
        saved = type(config).from_dict(config.to_dict())
    except Exception as error:  # each family validates in its own way
        raise _not_in_stock(config, method) from error
    return saved


def _check_stock_agrees(module: Any, config: Any, table: Table, method: str) -> None:
    """A stock module built from the saved config must give the same tables."""
    stock_class = next(cls for cls in type(module).__mro__ if cls.__base__.__name__ != cls.__name__)  # type: ignore[union-attr]
    like, positions = torch.zeros(1, device="cpu"), torch.arange(0, 300, 20, device="cpu")[None]
    if table.axes_first:
        positions = positions.expand(table.axes, -1, -1)
    try:
        with torch.device("cpu"):
            theirs = stock_class(config)(like, positions, *[table.layer_type] * bool(table.layer_type))
        torch.testing.assert_close(table(like, positions), theirs, rtol=0, atol=2e-4)
    except Exception as error:
        raise _not_in_stock(config, method) from error


def _not_in_stock(config: Any, method: str) -> UnsupportedModel:
    return UnsupportedModel(f"transformers cannot load {config.model_type} with method={method!r}; use 'grouped'")
