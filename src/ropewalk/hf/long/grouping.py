"""Moves a patched decoder's attention onto `GroupedAttention`, through transformers' `AttentionInterface`.

Each layer gets a view of its config that names our function. The model's own config still names the stock one,
which therefore shapes the masks, and serves every call within the trained length.
"""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ropewalk._errors import UnsupportedModel
from ropewalk.attention.grouped import GroupedAttention, Grouping
from ropewalk.hf._transformers_private import ATTENTION_NAME, attention_name
from ropewalk.hf.long.sequences import Sequence, find_sequences
from ropewalk.hf.patching import trial
from ropewalk.hf.patching.cached_keys import CachedRotation, find_rotation
from ropewalk.hf.patching.changes import Changes
from ropewalk.hf.patching.tables import Table

_NAME = "ropewalk_grouped"
_IMPLEMENTATIONS = ("sdpa", "eager")
_SPARSE_OR_BIASED = ("indices", "block_indices", "position_bias")
_Call = tuple[Tensor, Tensor, Tensor, Any, dict[str, Any]]  # q, k, v, the mask and the other arguments


@dataclass
class Shared:
    """What one decoder's layers have in common."""

    trained_length: int
    layers: dict[nn.Module, list[_Call]] | None = None  # filled while the decoder is being probed
    masks: dict[int, tuple[Any, list[Sequence]]] = field(default_factory=dict)  # of the current forward pass

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"masks": {}}  # weak references cannot be pickled

    def sequences(self, mask: Tensor | None, queries: int, keys: int) -> list[Sequence]:
        known = self.masks.get(id(mask))
        if known is not None and known[0]() is mask:
            return known[1]
        found = find_sequences(mask, queries, keys, self.trained_length)
        if mask is not None:
            self.masks[id(mask)] = weakref.ref(mask), found
        return found


class _ConfigView:
    def __init__(self, config: Any, shared: Shared, attention: GroupedAttention | None = None) -> None:
        self.ropewalk_config, self.ropewalk_shared, self.ropewalk_attention = config, shared, attention
        setattr(self, ATTENTION_NAME, _NAME)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "ropewalk_")):  # a copy asks before it has a config
            raise AttributeError(name)
        return getattr(self.ropewalk_config, name)


def install(decoder: Any, tables: list[Table], trained: int, length: int, changes: Changes) -> int:
    """Return how many layers are grouped."""
    if attention_name(decoder.config) not in _IMPLEMENTATIONS:
        raise UnsupportedModel(_other_implementation(decoder.config))
    shared, step = (
        Shared(trained),
        min([100, *(getattr(table.scaling, "original_length", 102) - 2 for table in tables)]),
    )
    changes.set(decoder, "ropewalk_grouped", shared)
    # Not from position 0, which resets a recurrent layer.
    here, there, several = _watch(decoder, shared, [1], [1 + step], list(range(min(8, trained))))
    if not several:
        raise UnsupportedModel("its attention does not go through transformers' AttentionInterface")
    attentions: dict[CachedRotation, GroupedAttention] = {}
    grouped = 0
    for index, (module, calls) in enumerate(several.items()):
        window = _window(module, calls[0][4])
        if window is not None and window <= trained:
            continue
        rotation = find_rotation(index, {"keys": here[module][0][1]}, {"keys": there[module][0][1]}, tables, step)
        if rotation is None:
            continue
        if window is not None and window < length:
            raise UnsupportedModel(f"its sliding window of {window:,} tokens is wider than its trained length")
        if rotation not in attentions:
            long = replace(rotation.table, length=rotation.table.length or trained + 1)  # LongRoPE's long factors
            attentions[rotation] = GroupedAttention(rotation._replace(table=long).rotary, Grouping(trained))
        _check(module, attentions[rotation], *calls[0])
        changes.set(module, "config", _ConfigView(module.config, shared, attentions[rotation]))
        grouped += 1
    return grouped


def _watch(decoder: Any, shared: Shared, *runs: list[int]) -> list[dict[nn.Module, list[_Call]]]:
    """For each list of positions, the arguments that reach each layer's attention function."""
    parts = [module for module in decoder.modules() if not isinstance(module, PreTrainedModel)]
    seen, configs = [], {module: module.config for module in parts if "config" in vars(module)}
    try:
        for module, config in configs.items():
            module.config = _ConfigView(config, shared)
        for positions in runs:
            shared.layers = {}
            ids = trial.token_ids(decoder, len(positions))
            with trial.undisturbed(decoder):
                decoder(input_ids=ids, position_ids=ids.new_tensor([positions]))
            seen.append(shared.layers)
    except Exception as error:
        raise UnsupportedModel(f"its decoder does not run on token ids and positions alone ({error})") from error
    finally:
        shared.layers = None
        for module, config in configs.items():
            module.config = config
    return seen


def _window(module: Any, options: dict[str, Any]) -> int | None:
    """The most keys that a layer's query sees, if its mask limits that."""
    config, index = module.config, getattr(module, "layer_idx", None)
    kinds = getattr(config, "layer_types", None) or ()
    if index is not None and index < len(kinds) and kinds[index] == "chunked_attention":
        return config.attention_chunk_size
    return options.get("sliding_window") or None


def _check(module: Any, attention: GroupedAttention, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any) -> None:
    """Within the trained length, our attention must be the layer's own."""
    name = type(module).__name__
    for option in _SPARSE_OR_BIASED:
        if options.get(option) is not None:
            raise UnsupportedModel(f"{name} has sparse or biased attention (it passes `{option}`)")
    try:
        with trial.undisturbed(module):
            expected = _stock(module, module.config)(module, q, k, v, mask, **options)[0]
            ours = _run(attention, find_sequences(mask, q.shape[2], k.shape[2], 0), q, k, v, options)
    except (ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise UnsupportedModel(f"{name} is not plain causal attention ({str(error).split(';')[0]})") from error
    tolerance = 1e-4 + 8 * torch.finfo(ours.dtype).eps
    if ours.shape != expected.shape or not (ours - expected).float().norm() <= tolerance * expected.float().norm():
        raise UnsupportedModel(f"{name} is not plain causal attention")


def _stock(module: nn.Module, config: Any) -> Callable[..., Any]:
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    return ALL_ATTENTION_FUNCTIONS.get_interface(attention_name(config), eager)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    view, arguments = module.config, (query, key, value, attention_mask)
    shared = view.ropewalk_shared
    if shared.layers is not None:
        shared.layers.setdefault(module, []).append((*arguments, options))
    elif key.shape[2] > shared.trained_length and (out := _past_trained(view, *arguments, options)) is not None:
        return out, None
    return _stock(module, view.ropewalk_config)(module, *arguments, **options)


@torch.compiler.disable
def _past_trained(view: _ConfigView, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any) -> Tensor | None:
    if attention_name(view.ropewalk_config) not in _IMPLEMENTATIONS:
        raise ValueError(_other_implementation(view.ropewalk_config))
    sequences = view.ropewalk_shared.sequences(mask, q.shape[2], k.shape[2])
    if not sequences or view.ropewalk_attention is None:
        return None
    if options.get("dropout"):
        raise ValueError(f"dropout={options['dropout']} has no grouped form; call model.eval(), or set it to 0")
    if options.get("output_attentions"):
        raise ValueError("output_attentions=True is not available past the trained length; pass a shorter input")
    return _run(view.ropewalk_attention, sequences, q, k, v, options)


def _run(attention: GroupedAttention, sequences: list[Sequence], q: Tensor, k: Tensor, v: Tensor, given: Any) -> Tensor:
    sinks = given.get("sinks") if given.get("s_aux") is None else given["s_aux"]
    options = {"scale": given.get("scaling"), "softcap": given.get("softcap"), "sinks": sinks}
    result = v.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[3])
    for rows, queries, keys in sequences:
        out = attention(q[rows, :, queries], k[rows, :, keys], v[rows, :, keys], **options)
        result[rows, queries] = out.transpose(1, 2).to(result.dtype)
    return result


def _other_implementation(config: Any) -> str:
    return (
        f"grouped attention cannot read the masks of attn_implementation={attention_name(config)!r};"
        " call model.set_attn_implementation('sdpa')"
    )


AttentionInterface.register(_NAME, _attention)
