"""Settings in a config file that contradict each other, or that have no effect."""

import math
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from ropewalk.hf.configs.families import FAMILIES, Block, Config
from ropewalk.hf.configs.layers import Group
from ropewalk.hf.configs.scaling import Proportional, scaling_type
from ropewalk.rotary.derived import Geometric
from ropewalk.rotary.scalings import LongRoPE, YaRN

_ORIGINAL = "original_max_position_embeddings"
_ALWAYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "max_position_embeddings"}
_AXES = {"mrope_section", "mrope_interleaved", "interleaved"}
_READ = {
    "linear": {"factor"},
    "proportional": {"factor"},
    "dynamic": {"factor", "alpha"},
    "llama3": {"factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"},
    "longrope": {"factor", _ORIGINAL, "attention_factor", "short_factor", "long_factor"},
    "yarn": {"factor", _ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"},
}


def conflicts(file: dict[str, Any], text: Config, groups: list[Group]) -> list[str]:
    """One sentence for each. `file` is the config as it was written, before transformers settled its disputes."""
    for part in ("thinker_config", "llm_config", "text_config"):
        file = file[part] if file.get(part) and isinstance(file[part], dict) else file
    found = list(_said_twice(file))
    for group in groups:
        if group.rope:
            found += _without_effect(group.block, group.rope, text)
            found += _lengths(group.rope, text)
            found += _channels(group.block, group.rope, text)
    return list(dict.fromkeys(found))


def _said_twice(file: dict[str, Any]) -> Iterator[str]:
    old, new = file.get("rope_scaling") or {}, file.get("rope_parameters") or {}
    for key in sorted(old.keys() & new.keys()):
        if old[key] != new[key]:
            yield f"{key} is {old[key]} in rope_scaling and {new[key]} in rope_parameters; the first is used."
    block = new | old
    for key, used in (("rope_theta", "second"), ("partial_rotary_factor", "second"), (_ORIGINAL, "first")):
        if file.get(key) and block.get(key) and file[key] != block[key]:
            yield f"{key} is {file[key]} at the top level and {block[key]} in the rope block; the {used} is used."
    for each in (old, new):
        kinds = each.get("rope_type"), each.get("type")
        if all(kinds) and kinds[0] != kinds[1] and kinds[1] not in ("mrope", "su", "xdrope", "deepseek_yarn"):
            yield f"rope_type is {kinds[0]!r} and type is {kinds[1]!r}; the first is used."


def _without_effect(block: Block, rope: Geometric, text: Config) -> Iterator[str]:
    kind = scaling_type(block)
    read = _ALWAYS | _READ.get(kind, set()) | (_AXES if rope.axes > 1 else set())
    read |= {"llama_4_scaling_beta"}  # the attention's, which scales its queries by position
    if text.model_type == "phimoe":
        read |= {"short_mscale", "long_mscale"}
    unread = sorted(key for key, value in block.items() if key not in read and value is not None)
    if unread:
        yield f"{', '.join(unread)}: no effect on the rotation of a {text.model_type} model with rope_type {kind!r}."
    if kind == "yarn" and block.get("mscale"):
        if block.get("attention_factor"):
            yield "attention_factor and mscale both set YaRN's amplitude; the first is used."
        elif not block.get("mscale_all_dim"):
            yield "mscale has no effect without mscale_all_dim."


def _lengths(rope: Geometric, text: Config) -> Iterator[str]:
    limit, scaling = getattr(text, "max_position_embeddings", None), rope.scaling
    if limit and isinstance(scaling, YaRN | LongRoPE):
        reach = scaling.factor * scaling.original_length
        if not math.isclose(reach, limit, rel_tol=0.01):
            yield (
                f"factor {scaling.factor:g} times the original {scaling.original_length:,} tokens is {reach:,.0f},"
                f" but max_position_embeddings is {limit:,}; the factor is used."
            )


def _channels(block: Block, rope: Geometric, text: Config) -> Iterator[str]:
    family = FAMILIES[text.model_type]
    if getattr(text, "rotary_dim", None) not in (None, rope.rotary_dim):
        yield f"rotary_dim is {text.rotary_dim}, but the model rotates {rope.rotary_dim} channels."
    fraction = block.get("partial_rotary_factor", 1)
    if fraction != 1 and not family.latent and not isinstance(rope.scaling, Proportional) and _ignores_fraction(text):
        yield f"partial_rotary_factor is {fraction}, but transformers' {text.model_type} model cannot rotate a part."
    if rope.axes == 3:
        interleaved = family.allocation == "interleaved"
        if block.get("mrope_interleaved", interleaved) != interleaved:
            yield f"mrope_interleaved is {not interleaved}, but this model's allocation is always {family.allocation}."
        counts, sections = [rope.axis_of_pair.count(axis) for axis in range(3)], block.get("mrope_section")
        if interleaved and sections and list(sections) != counts:
            yield f"mrope_section is {list(sections)}, but interleaving gives t, h and w {counts} pairs."


def _ignores_fraction(text: Config) -> bool:
    folder = type(text).__module__.split(".")[-2]
    source = files("transformers") / "models" / folder / f"modeling_{folder}.py"
    return source.is_file() and "partial_rotary_factor" not in source.read_text(encoding="utf-8")
