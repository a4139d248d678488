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
    holders = {name: module for name, module in decoder.named_modules() if "ropewalk_tables" in vars(module)}
    tables = {table.layer_type: table for module in holders.values() for table in module.ropewalk_tables.values()}
    stretches = {
        layer_type: _rewrite(blocks.get(layer_type, blocks), config, table, method, trained, length / trained)
        for layer_type, table in tables.items()
        if layer_type not in _LOCAL_LAYERS
    }
    if method == "yarn" and getattr(config, "head_dim", 0) is None:  # where transformers' YaRN would fail
        config.head_dim = config.hidden_size // config.num_attention_heads
    try:
        scalings = {kind: read_scaling(blocks.get(kind, blocks), config.to_dict()) for kind in stretches}
        with torch.device("meta"):
            saved = _stock_class(decoder)(type(config).from_dict(config.to_dict()))
        for name, module in holders.items():
            new = dict(module.ropewalk_tables)
            for key, table in new.items():
                if (kind := table.layer_type) in stretches:
                    new[key] = replace(table, theta=table.theta * stretches[kind], scaling=scalings[kind], length=None)
                    _assert_same(saved.get_submodule(name), new[key])
            changes.set(module, "ropewalk_tables", new)
    except Exception as error:  # each family refuses in its own way
        raise UnsupportedModel(
            f"transformers would not reproduce method={method!r} from a {config.model_type} config;"
            " use method='grouped'"
        ) from error
    for name, module in saved.named_modules():
        if hasattr(module, "kv_lora_rank") and hasattr(module, "scaling"):  # latent attention's follows YaRN's factor
            changes.set(decoder.get_submodule(name), "scaling", module.scaling)


def _rewrite(block: dict[str, Any], config: Any, table: Table, method: str, trained: int, factor: float) -> float:
    """Return the factor on the base."""
    kind, scaling = scaling_type(block), table.scaling
    if kind not in (*_UNSCALED, *_BUILDS_ON[method]):
        raise UnsupportedModel(f"a config cannot hold method={method!r} on top of {kind!r}; use method='grouped'")
    slowing, earlier = factor if method == "ntk" else 1.0, getattr(scaling, "factor", 1.0)
    if kind in _UNSCALED:
        slowing *= block.pop("alpha", None) or 1.0  # Hunyuan's fixed change of base
        kind, earlier = "default", 1.0
        block.pop("factor", None)
    if method == "yarn":
        original = trained if kind == "default" else getattr(scaling, "original_length", trained)
        block["original_max_position_embeddings"] = original
        if getattr(config, "original_max_position_embeddings", None):  # which would win over the block's
            config.original_max_position_embeddings = original
    if method != "ntk":
        kind, block["factor"] = method if kind == "default" else kind, earlier * factor
    stretch = slowing ** (table.ladder / max(table.ladder - 1, 1))
    block.pop("type", None)
    block.update(rope_type=kind, rope_theta=block.get("rope_theta", table.theta) * stretch)
    return stretch


def _stock_class(module: Any) -> Any:
    """Beneath the subclasses of the same name that patching adds."""
    return [cls for cls in type(module).__mro__ if cls.__name__ == type(module).__name__][-1]


def _assert_same(stock: Any, table: Table) -> None:
    """`stock` is a rotary module on the meta device."""
    like, positions = torch.zeros(1, device="cpu"), torch.arange(0, 300, 20, device="cpu")[None]
    if table.axes_first:
        positions = positions.expand(table.axes, -1, -1)
    with torch.device("cpu"):
        theirs = type(stock)(stock.config)(like, positions, *[table.layer_type] * bool(table.layer_type))
    torch.testing.assert_close(table(like, positions), theirs, rtol=0, atol=2e-4)
