"""Turns one block of a config's rope parameters into a `Scaling`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ropewalk._checks import one_of, positive
from ropewalk.rotary.scalings import NTK, DynamicNTK, Linear, Llama3, LongRoPE, Scaling, YaRN, geometric

Settings = Mapping[str, Any]

UNSCALED = ("default", "mrope", "axial")
_ORIGINAL = "original_max_position_embeddings"
_OLD_NAMES = {"su": "longrope", "xdrope": "dynamic", "deepseek_yarn": "yarn"}


@dataclass(frozen=True)
class Proportional(Scaling):
    """Gemma 4's: the fastest `proportion` of the whole head's pairs turn, slowed by `factor`; the rest stand still."""

    proportion: float
    factor: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.proportion <= 1:
            raise ValueError(f"partial_rotary_factor={self.proportion} must be from 0 to 1")

    def scale(self, theta: float, pairs: int, length: int) -> tuple[Tensor, float]:
        frequencies = geometric(theta, pairs) / self.factor
        frequencies[math.floor(self.proportion * pairs) :] = 0
        return frequencies, 1.0


def read_scaling(parameters: Settings, config: Settings) -> Scaling | None:
    """The scaling that `parameters` asks for, in the spelling of transformers 4 or 5; `config` is the text config.

    >>> read_scaling({"type": "dynamic", "factor": 2.0}, {"max_position_embeddings": 4096})
    DynamicNTK(factor=2.0, original_length=4096)
    """
    kind = scaling_type(parameters)
    if kind in UNSCALED:
        return None
    given = {key: value for key, value in parameters.items() if value is not None}
    if config.get("model_type") == "phimoe" and kind != "longrope":
        raise ValueError(f"rope_type={kind!r} is not supported for PhiMoE, whose amplitudes need 'longrope'")
    try:
        return _READERS[kind](given, {key: value for key, value in config.items() if value is not None})
    except KeyError as missing:
        raise ValueError(f"rope_type={kind!r} needs {missing.args[0]}; add it to the config") from None


def scaling_type(parameters: Settings) -> str:
    """The block's type, by its name in transformers 5."""
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    if kind == "yarn" and "long_factor" in parameters:  # as the first Phi-3 configs spell it
        return "longrope"
    one_of("rope_type", kind, (*UNSCALED, *_READERS, *_OLD_NAMES))
    return _OLD_NAMES.get(kind, kind)


def _original_length(block: Settings, config: Settings) -> int:
    # As in transformers, the config's own key wins, except over the blocks of single layer types.
    per_layer = any(isinstance(each, Mapping) for each in config.get("rope_parameters", {}).values())
    length = (not per_layer and config.get(_ORIGINAL)) or block.get(_ORIGINAL) or config["max_position_embeddings"]
    return int(length) if isinstance(length, float) and length.is_integer() else length


def _factor(block: Settings, config: Settings) -> float:
    if "factor" in block:
        return block["factor"]
    return config["max_position_embeddings"] / positive(_ORIGINAL, _original_length(block, config))


def _dynamic(block: Settings, config: Settings) -> Scaling:
    if block.get("alpha") and config.get("model_type", "").startswith("hunyuan"):
        return NTK(block["alpha"])  # a fixed change of base, despite its label
    return DynamicNTK(block["factor"], config["max_position_embeddings"])


def _yarn(block: Settings, config: Settings) -> Scaling:
    plain = YaRN(
        _factor(block, config),
        _original_length(block, config),
        beta_fast=block.get("beta_fast") or 32.0,
        beta_slow=block.get("beta_slow") or 1.0,
        truncate=block.get("truncate", True),
        amplitude=block.get("attention_factor"),
    )
    if not block.get("mscale_all_dim"):  # transformers then ignores mscale as well
        return plain
    if block.get("mscale"):
        scaling = replace(plain, mscale=block["mscale"], mscale_all_dim=block["mscale_all_dim"])
    else:
        scaling = replace(plain, amplitude=plain.full_amplitude, mscale_all_dim=block["mscale_all_dim"])
    # Only DeepSeek's latent attention multiplies its softmax scale.
    if "kv_lora_rank" in config and config.get("model_type") != "dots3_note_text":
        return scaling
    return replace(plain, amplitude=scaling.full_amplitude)


def _llama3(block: Settings, config: Settings) -> Scaling:
    low, high = block["low_freq_factor"], block["high_freq_factor"]
    return Llama3(block["factor"], _original_length(block, config), low_freq_factor=low, high_freq_factor=high)


def _longrope(block: Settings, config: Settings) -> Scaling:
    moe = config.get("model_type") == "phimoe"
    return LongRoPE(
        block["short_factor"],
        block["long_factor"],
        _original_length(block, config),
        factor=_factor(block, config),
        amplitude=block["short_mscale"] if moe else block.get("attention_factor"),
        long_amplitude=block["long_mscale"] if moe else None,
    )


_READERS: dict[str, Callable[[Settings, Settings], Scaling]] = {
    "linear": lambda block, _: Linear(block["factor"]),
    "dynamic": _dynamic,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": lambda block, _: Proportional(block.get("partial_rotary_factor", 1.0), block.get("factor", 1.0)),
}
