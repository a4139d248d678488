"""Makes the contents of a config file safe to hand to transformers, and its numbers safe to compute with."""

import numbers
import re
import reprlib
import textwrap
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from transformers import CONFIG_MAPPING

from ropewalk.hf.configs.families import Config

_DEEPEST, _MOST_VALUES = 32, 1_000_000
# Config classes build a list entry for each of these.
_COUNTS = ((re.compile(r"(^|_)(layers?|depth|blocks)$"), 10_000), (re.compile("^num_labels$"), 200_000))
_SMALLEST, _LARGEST = 1e-15, 1e15


def clean(file: Mapping[str, Any]) -> dict[str, Any]:
    """A copy made of dicts and lists, in which any `rope_scaling` has been added to the `rope_parameters` beside it."""
    return _merge_overrides(_plain(dict(file), "config", 0, count()))


def build(kind: str, values: dict[str, Any]) -> Config:
    """transformers' object for `clean` values."""
    kind = "ministral" if kind == "mistral" and "layer_types" in values else kind  # as AutoConfig does
    try:
        config = CONFIG_MAPPING[kind].from_dict(clean(values) | {"model_type": kind})
    except Exception as error:  # the classes' checks raise many kinds
        raise ValueError(f"transformers rejects this {kind} config: {textwrap.shorten(str(error), 400)}") from error
    if kind == "olmo3" and "rope_theta" in values and not values.get("rope_parameters"):
        config.rope_parameters["sliding_attention"]["rope_theta"] = values["rope_theta"]  # transformers forgets these
    return config


def check_sizes(settings: Mapping[str, Any]) -> None:
    """Refuse a number, alone or in a list, from which a frequency or a length could overflow."""
    for name, value in settings.items():
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, numbers.Real) and each and not _SMALLEST <= abs(each) <= _LARGEST:  # type: ignore[operator]
                raise ValueError(f"{name}={reprlib.repr(each)} must be between {_SMALLEST:g} and {_LARGEST:g}")


def _plain(value: Any, name: str, depth: int, seen: Iterator[int]) -> Any:
    if next(seen) > _MOST_VALUES:
        raise ValueError(f"the config holds over {_MOST_VALUES:,} values, which no model needs")
    if depth > _DEEPEST:
        raise ValueError(f"{name} is nested over {_DEEPEST} levels deep, which no config is")
    if isinstance(value, list):
        return [_plain(each, name, depth + 1, seen) for each in value]
    if isinstance(value, Mapping):
        if value.get("__float__") in ("Infinity", "-Infinity", "NaN"):  # as transformers writes them
            return float(value["__float__"])
        return {key: _plain(each, str(key), depth + 1, seen) for key, each in value.items()}
    for pattern, most in _COUNTS:
        if isinstance(value, int) and value > most and pattern.search(name):
            raise ValueError(f"{name}={reprlib.repr(value)} is over the limit of {most:,}")
    return value


def _merge_overrides(values: dict[str, Any]) -> dict[str, Any]:
    """Let `rope_scaling` add to `rope_parameters`. In transformers it replaces them, and the base is lost."""
    merged = {k: _merge_overrides(v) if isinstance(v, dict) else v for k, v in values.items()}
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(merged.get(key) or {}, dict):
            raise ValueError(f"{key}={merged[key]!r} must be a dict, such as {{'rope_type': 'linear', 'factor': 2}}")
    parameters, override = merged.get("rope_parameters"), merged.get("rope_scaling")
    if parameters and "rope_scaling" in merged:
        del merged["rope_scaling"]
    if parameters and override and override != parameters:
        if any(isinstance(each, dict) for each in parameters.values()):
            raise ValueError(f"rope_scaling={override} does not say which layer type it is for; use rope_parameters")
        kind = override.get("rope_type") or override.get("type")
        parameters.update(override | ({"rope_type": kind} if kind else {}))
    return merged
