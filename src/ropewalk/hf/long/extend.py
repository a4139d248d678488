"""`extend`: a model past its trained length, with no training."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from ropewalk._checks import one_of, whole
from ropewalk._errors import UnsupportedModel
from ropewalk.attention.grouped import Grouping
from ropewalk.hf import alibi
from ropewalk.hf.long import grouping, limits, rescaling
from ropewalk.hf.patching import Report, outermost, patch, unpatch
from ropewalk.hf.patching.changes import Changes, is_changed
from ropewalk.rotary.scalings import DynamicNTK

METHODS = ("grouped", "yarn", "ntk", "linear")
_BLOOM_LENGTH = 2048


class _Extension(NamedTuple):
    length: int
    method: str
    trained: int
    fixed_length: int | None  # of an earlier `patch`


def extend(model: nn.Module, *, length: int, method: str = "grouped", trained_length: int | None = None) -> Report:
    """Let this instance of a transformers decoder read `length` tokens. `unpatch` undoes it; a new call replaces it.

    Args:
        method: `"grouped"` changes nothing within the trained length; past it, near keys keep their true distance and
            far keys get coarser positions. `"yarn"`, `"ntk"` and `"linear"` rescale the frequencies at every length,
            and write that in the config. An ALiBi model needs no method: it is patched, and its limit lifted.
        trained_length: how many tokens the model reads well, where its config misstates that.

    Returns:
        The report of `patch`, with a line on the extension.

    Raises:
        UnsupportedModel: with the reason. The model is then as it was.
    """
    root, length, method = outermost(model), whole("length", length), one_of("method", method, METHODS)
    trained = read_trained_length(root) if trained_length is None else whole("trained_length", trained_length, 4)
    if alibi.uses_alibi(root):
        if method != "grouped":
            raise ValueError(f"method={method!r} rescales frequencies, and an ALiBi model has none; leave it out")
    elif length <= trained:
        raise ValueError(f"length={length} is within the model's trained length, {trained}; it needs no extension")
    report, earlier = vars(root).get("_ropewalk_report"), vars(root).get("_ropewalk_extension")
    wanted = _Extension(length, method, trained, earlier.fixed_length if earlier else report and report.length)
    if not earlier and any("_ropewalk_extension" in vars(module) for module in root.modules()):
        raise ValueError(f"model is a {type(root).__name__} of which a part is extended; unpatch it first")
    if earlier:
        unpatch(root)
    was_stock = not any(map(is_changed, root.modules()))
    try:
        return _extend(root, wanted)
    except BaseException:
        if was_stock:
            unpatch(root)
        if earlier:
            _extend(root, earlier)
        raise


def read_trained_length(model: Any) -> int:
    """The length that the config claimed before any `extend`; UnsupportedModel if it states none."""
    model = outermost(model)
    if earlier := vars(model).get("_ropewalk_extension"):
        return earlier.trained
    config = model.config.get_text_config(decoder=True)
    names = ("max_position_embeddings", "max_seq_len", "seq_length")
    stated = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    if not stated and config.model_type != "bloom":
        raise UnsupportedModel(f"the config of {type(model).__name__} states no trained length; pass trained_length")
    block = getattr(config, "rope_parameters", None) or {}
    block = block.get("full_attention") or block
    if block.get("rope_type") == "yarn":  # often added to a config whose own length stays as it was
        return max(stated, int((block.get("factor") or 1) * (block.get("original_max_position_embeddings") or 0)))
    return stated or _BLOOM_LENGTH


def _extend(root: Any, wanted: _Extension) -> Report:
    report = copy.deepcopy(patch(root, length=wanted.fixed_length))
    with Changes() as changes:
        _own_configs(root, changes)
        if alibi.uses_alibi(root):
            alibi.lift_limit(root, changes, wanted.length)
            done = "ALiBi needs no change"
        else:
            done = _extend_rotary(root, wanted, changes)
        report.patched["length"] = f"{wanted.length:,} tokens, from {wanted.trained:,}: {done}"
        for module in root.modules():
            if isinstance(module, PreTrainedModel):
                changes.set(module, "_ropewalk_report", report)
                changes.set(module, "_ropewalk_extension", wanted)
    return report


def _extend_rotary(root: Any, wanted: _Extension, changes: Changes) -> str:
    length, method, trained, _ = wanted
    decoder = _decoder(root)
    holders = [module for module in decoder.modules() if "ropewalk_tables" in vars(module)]
    if not holders:
        raise UnsupportedModel(f"the decoder of {type(root).__name__} has no rotary positions that patch can reach")
    if method == "grouped":
        for module in holders:  # or its frequencies would start to change just where grouping does
            own = module.ropewalk_tables
            dynamic = {key: table for key, table in own.items() if isinstance(table.scaling, DynamicNTK)}
            fixed = {key: replace(table, length=table.length or trained) for key, table in dynamic.items()}
            changes.set(module, "ropewalk_tables", own | fixed)
    else:
        rescaling.install(decoder, method, trained, length, changes)
    tables = [table for module in holders for table in module.ropewalk_tables.values()]
    for module in () if any(table.follows_length for table in tables) else decoder.modules():
        if "ropewalk_cached" in vars(module):  # cached keys no longer need turning to new frequencies
            changes.set(module, "ropewalk_cached", [])
    done = f"frequencies rescaled by {method}, factor {length / trained:g}"
    if method == "grouped":
        layers = grouping.install(decoder, tables, trained, length, changes)
        done = f"keys over {Grouping(trained).window:,} tokens back are grouped in {layers} layers"
        for module in root.modules() if layers else ():
            if isinstance(module, PreTrainedModel) and decoder in module.modules():
                changes.override(module, _unsaveable)
    decoder.config.max_position_embeddings = length
    changes.set(decoder, "ropewalk_length", length)
    changes.override(decoder, limits.checked_forward)
    return done


def _decoder(root: Any) -> Any:
    if root.config.is_encoder_decoder:
        raise UnsupportedModel(f"{type(root).__name__} is not a decoder-only language model")
    decoder = root.get_decoder()
    return decoder if isinstance(decoder, PreTrainedModel) else root.base_model  # some call their head `decoder`


def _own_configs(root: Any, changes: Changes) -> None:
    """Other models may have been built from the same config objects."""
    copies: dict[int, Any] = {}
    for module in root.modules():
        if "config" in vars(module):
            changes.set(module, "config", copy.deepcopy(module.config, copies))


def _unsaveable(cls: Any) -> dict[str, Callable[..., Any]]:
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_changed(self):  # built by `type(model)(config)`
            return cls.save_pretrained(self, *args, **kwargs)
        raise ValueError(
            "stock transformers would load this model without its grouped attention; call rw.unpatch(model) before"
            " saving and rw.extend after loading, or extend with method='yarn', which a config can hold"
        )

    return {"save_pretrained": save_pretrained}
