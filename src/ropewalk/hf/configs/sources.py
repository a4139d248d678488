"""From any way of naming a config to transformers' object for its text model, with the class's defaults filled in."""

import os
from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from ropewalk._hub import read_config
from ropewalk.hf.configs.families import ALIASES, ALIBI, FAMILIES, REFUSALS, SINUSOIDAL, Config
from ropewalk.hf.configs.values import build, clean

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
        source = _construct(clean(source))
    if not isinstance(source, PreTrainedConfig):
        raise TypeError(f"config is a {type(source).__name__}; pass a dict, a path, a hub id or a model's .config")
    config = _innermost(source)
    if config.model_type == "falcon" and config.alibi:
        raise _alibi("falcon")
    if config.model_type not in FAMILIES:
        raise _refusal(config.model_type)
    return config


def _innermost(config: Config) -> Config:
    while _type_of(config) not in FAMILIES and _TEXT_PARTS & set(config.sub_configs):
        inner = config.get_text_config(decoder=True)
        if _type_of(inner) == config.model_type:
            break
        config = inner
    return config


def _construct(values: dict[str, Any]) -> Config:
    kind = values.get("model_type")
    if kind == "internvl_chat" and isinstance(values.get("llm_config"), dict):  # remote code that only wraps it
        return _construct(values["llm_config"])
    if not kind or not isinstance(kind, str):
        raise ValueError(f"config has model_type={kind!r}; add it, as the pairing and the defaults depend on it")
    kind = ALIASES.get(kind, kind)
    if kind not in CONFIG_MAPPING or not (kind in FAMILIES or _TEXT_PARTS & set(CONFIG_MAPPING[kind].sub_configs)):
        raise _refusal(kind)
    config = build(kind, values)
    if "num_attention_heads" in values and "text_config" in config.sub_configs and not values.get("text_config"):
        return build(_type_of(config.text_config), values)  # the old flat layout, which some classes drop
    return config


def _type_of(config: Config) -> str:
    kind = getattr(config, "model_type", None)
    if not isinstance(kind, str):
        raise ValueError(f"the config's text model has model_type={kind!r}; give its name")
    return kind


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
