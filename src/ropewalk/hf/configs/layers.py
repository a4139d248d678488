"""The encoding of each of a text model's layers."""

import dataclasses
import reprlib
from typing import Any

from torch import Tensor

from ropewalk._checks import MOST_CHANNELS, positive, whole
from ropewalk.hf.configs.families import FAMILIES, Block, Config, Family
from ropewalk.hf.configs.scaling import Proportional, read_scaling, scaling_type
from ropewalk.hf.configs.sources import text_config
from ropewalk.hf.configs.values import check_sizes
from ropewalk.rotary.derived import Geometric
from ropewalk.rotary.encoding import Rotary
from ropewalk.rotary.scalings import Linear, Scaling
from ropewalk.rotary.schemes import deal

_NOT_ATTENTION = ("linear_attention", "conv", "recurrent")


@dataclasses.dataclass(frozen=True)
class Backwards(Scaling):
    """nanochat's pairs turn the other way."""

    scaling: Scaling | None

    @property
    def depends_on_length(self) -> bool:  # type: ignore[override]
        return self.scaling is not None and self.scaling.depends_on_length

    def scale(self, theta: float, pairs: int, length: int) -> tuple[Tensor, float]:
        frequencies, amplitude = (self.scaling or Linear(1)).scale(theta, pairs, length)
        return -frequencies, amplitude


@dataclasses.dataclass
class Group:
    """Layers that share an encoding, or that have none."""

    rope: Geometric | None
    layers: list[int]
    block: Block  # the rope parameters of the first


def from_config(config: Any, *, layer: int | None = None) -> Rotary | None:
    """The encoding of a text layer, or None if it does not rotate. No remote code runs, and nothing is guessed.

    Args:
        config: a dict, a config file, a folder, a hub id or transformers' config, in the spelling of version 4 or 5.
        layer: counted from 0. It may be left out where all layers are alike.

    >>> from_config({"model_type": "llama", "head_dim": 64, "rope_theta": 500_000}).theta
    500000.0
    """
    text = text_config(config)
    groups = read_groups(text)
    if layer is None:
        if len(groups) > 1:
            listed = "; ".join(f"{spans(group.layers)}: {_summary(group.rope)}" for group in groups)
            raise ValueError(f"this {text.model_type} config's layers differ ({listed}); pass layer=")
        return groups[0].rope
    layer = whole("layer", layer, 0)
    for group in groups:
        if layer in group.layers:
            return group.rope
    raise ValueError(f"layer={layer} must be below the model's {sum(len(group.layers) for group in groups)} layers")


def read_groups(text: Config) -> list[Group]:
    """All the layers of a `text_config`, grouped in the order in which each encoding first occurs."""
    family, values = FAMILIES[text.model_type], text.to_dict()
    groups: dict[Any, Group] = {}
    for name in ("max_position_embeddings", "original_max_position_embeddings"):
        if (length := getattr(text, name, None)) is not None:
            check_sizes({name: length})
            positive(name, length)
    for layer in range(whole("num_hidden_layers", text.num_hidden_layers)):
        try:
            config = text.per_layer_config[layer]
            block = _block(family, config, layer)
        except (LookupError, AttributeError, TypeError) as error:
            raise ValueError(f"this {text.model_type} config lacks settings for layer {layer}: {error!r}") from error
        settings = None if block is None else _settings(family, config, block, values)
        if settings not in groups:
            groups[settings] = Group(Geometric(*settings) if settings else None, [], block or {})
        groups[settings].layers.append(layer)
    return list(groups.values())


def spans(layers: list[int]) -> str:
    """Rising numbers, written short.

    >>> spans([0, 1, 2, 5, 7, 8])
    '0-2, 5, 7-8'
    """
    among = set(layers)
    starts, ends = ([layer for layer in layers if layer + step not in among] for step in (-1, 1))
    return ", ".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))


def _summary(rope: Geometric | None) -> str:
    if rope is None:
        return "no rotation"
    scaling = f", {type(rope.scaling).__name__}" if rope.scaling else ""
    return f"head_dim {rope.head_dim}, theta {rope.theta:g}{scaling}"


def _block(family: Family, config: Config, layer: int) -> Block | None:
    """A layer's rope parameters, if it rotates."""
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    kind = kinds[layer] if kinds else None
    if kind in _NOT_ATTENTION or not family.rotates(config, layer):
        return None
    if family.block:
        return family.block(config, layer)
    parameters = config.rope_parameters
    return parameters[kind] if config.nested_rope_parameter_keys(parameters) else parameters


def _check_block(family: Family, block: Block) -> None:
    """Refuse what transformers would pass over, though its author must have meant something by it."""
    check_sizes(block)
    if nested := [key for key, value in block.items() if isinstance(value, dict)]:
        raise ValueError(f"rope_parameters has blocks for {nested}, which are not this model's layer types")
    if block.get("rope_theta") is None:
        raise ValueError("rope_parameters has no rope_theta; add it (setting config.rope_scaling drops it)")
    kind = scaling_type(block)
    if kind == "axial":
        raise ValueError("rope_type='axial' is for a vision encoder; build its encoding with rw.axial")
    if kind == "default" and block.get("factor") not in (None, 1):
        raise ValueError(f"the config gives a factor but no rope_type to go with it, in {block}; name the scaling")
    if block.get("mrope_section") and not family.allocation:
        raise ValueError(
            f"mrope_section={block['mrope_section']} is set, but this model_type has one axis in transformers;"
            " build the encoding with rw.mrope"
        )


def _settings(family: Family, config: Config, block: Block, values: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of `Geometric`."""
    _check_block(family, block)
    scaling = read_scaling(block, values)
    if family.latent:
        width = whole("qk_rope_head_dim", config.qk_rope_head_dim)
        head_dim = _head(whole("qk_nope_head_dim", config.qk_nope_head_dim, 0) + width)
    else:
        heads = whole("num_attention_heads", config.num_attention_heads)
        head_dim = _head(getattr(config, "head_dim", None) or config.hidden_size // heads)
        fraction = 1 if isinstance(scaling, Proportional) else block.get("partial_rotary_factor", family.fraction)
        width = int(head_dim * positive("partial_rotary_factor", fraction))
        if family.states_width:
            width = config.rotary_dim or head_dim
    if width % 2 or not 0 < width <= head_dim:
        raise ValueError(f"the config rotates {width} of {head_dim} channels; that must be an even number of them")
    pairing = family.pairing
    if hasattr(type(config), "rope_interleave"):
        pairing = "adjacent" if config.rope_interleave else "half"
    follows, axes = _axes(family, block, width // 2)
    offset = head_dim - width if family.latent or family.tail else 0
    theta = positive("rope_theta", block["rope_theta"])
    return head_dim, theta, Backwards(scaling) if family.backwards else scaling, pairing, offset, follows, axes


def _head(width: Any) -> int:
    if whole("head_dim", width) > MOST_CHANNELS:
        raise ValueError(f"head_dim={reprlib.repr(width)} is over the limit of {MOST_CHANNELS:,}")
    return width


def _axes(family: Family, block: Block, pairs: int) -> tuple[tuple[int, ...], int]:
    """The axis of each pair, and the number of axes."""
    if family.allocation is None:
        return (0,) * pairs, 1
    if family.allocation == "alternating":
        return tuple(k % 2 for k in range(pairs)), 2
    sections = block.get("mrope_section") or family.sections
    counts = [whole("mrope_section", count, 0) for count in sections] if isinstance(sections, list | tuple) else []
    if len(counts) != 3 or (family.allocation != "interleaved" and sum(counts) != pairs):
        raise ValueError(f"mrope_section={sections} must be three counts that add up to the {pairs} rotated pairs")
    if family.allocation == "time last":  # ERNIE's sections are (h, w, t)
        if counts[0] != counts[1]:
            raise ValueError(f"mrope_section={sections} must give h and w the same number of pairs")
        return (1, 2) * counts[0] + (0,) * counts[2], 3
    return deal(pairs, counts, family.allocation), 3
