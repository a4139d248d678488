"""From any way of naming a config to transformers' object for its text model, with the class's defaults filled in."""

import os
from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from ropewalk._hub import read_config
from ropewalk.hf.configs.families import ALIASES, ALIBI, FAMILIES, REFUSALS, SINUSOIDAL, Config

_TEXT_PARTS = {"text_config", "decoder", "decoder_config", "thinker_config"}


class NotRotary(ValueError):
    """The model's positions are known, and are not a rotation."""

    def __init__(self, model_type: str, scheme: str, remedy: str) -> None:
        super().__init__(model_type, scheme, remedy)
        self.model_type, self.scheme, self.remedy = model_type, scheme, remedy

    def __str__(self) -> str:
        return f"model_type={self.model_type!r} uses {self.scheme}, not a rotation; {self.remedy}"


def text_config(source: Any) -> Config:
    """The config of the text decoder, which is of a type in the table."""
    if isinstance(source, str | os.PathLike):
        source = read_config(source)
    if isinstance(source, PreTrainedConfig) and not type(source).__module__.startswith("transformers."):
        source = source.to_dict()  # of a class that the caller has loaded from remote code
    if isinstance(source, Mapping):
        source = _construct(_merge_overrides(_plain(source)))
    if not isinstance(source, PreTrainedConfig):
        raise TypeError(f"config is a {type(source).__name__}; pass a dict, a path, a hub id or a model's .config")
    config = _innermost(source)
    if config.model_type == "falcon" and config.alibi:
        raise _alibi("falcon")
    if config.model_type not in FAMILIES:
        raise _refusal(config.model_type)
    return config


def _innermost(config: Config) -> Config:
    while config.model_type not in FAMILIES and _TEXT_PARTS & set(config.sub_configs):
        inner = config.get_text_config(decoder=True)
        if inner.model_type == config.model_type:
            break
        config = inner
    return config


def _plain(value: Any) -> Any:
    """A copy made of dicts and lists, with the infinities that transformers writes as `{"__float__": "Infinity"}`."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if not isinstance(value, Mapping):
        return value
    return float(value["__float__"]) if "__float__" in value else {key: _plain(each) for key, each in value.items()}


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


def _construct(values: dict[str, Any]) -> Config:
    if values.get("model_type") == "internvl_chat":  # a wrapper in remote code that leaves the positions alone
        values = values.get("llm_config") or {}
    kind = values.pop("model_type", None)
    if not kind or not isinstance(kind, str):
        raise ValueError(f"config has model_type={kind!r}; add it, as the pairing and the defaults depend on it")
    kind = ALIASES.get(kind, kind)
    if kind not in CONFIG_MAPPING or not (kind in FAMILIES or _TEXT_PARTS & set(CONFIG_MAPPING[kind].sub_configs)):
        raise _refusal(kind)
    try:
        config = CONFIG_MAPPING[kind].from_dict(_plain(values))
        if "num_attention_heads" in values and "text_config" in config.sub_configs and not values.get("text_config"):
            config = type(config.text_config).from_dict(values)  # the old flat layout, which some classes drop
    except Exception as error:  # the classes' checks raise many kinds
        raise ValueError(f"transformers rejects this {kind} config: {' '.join(str(error).split())}") from error
    if kind == "olmo3" and "rope_theta" in values and not values.get("rope_parameters"):
        config.rope_parameters["sliding_attention"]["rope_theta"] = values["rope_theta"]  # transformers forgets these
    return config


def _alibi(kind: str) -> NotRotary:
    return NotRotary(kind, "ALiBi", "see rw.alibi_slopes and rw.alibi_attention")


def _refusal(kind: str) -> ValueError:
    if kind in ALIBI:
        return _alibi(kind)
    if kind in SINUSOIDAL:
        return NotRotary(kind, "a sinusoidal table", "see rw.sinusoidal")
    if kind in REFUSALS:
        return ValueError(f"model_type={kind!r} {REFUSALS[kind]}")
    if kind in CONFIG_MAPPING:
        reason = "is not among the rotary text models that ropewalk has checked"
    else:
        reason = "is unknown to transformers, and ropewalk runs no remote code"
    return ValueError(f"model_type={kind!r} {reason}; if it rotates, build its encoding with rw.rope or rw.Rotary")
