"""Loads a model as every command does: safetensors only, no remote code, in a dtype that the device is quick in."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from ropewalk._checks import one_of
from ropewalk._devices import is_native, usable
from ropewalk._hub import model_file, read_json
from ropewalk.hf.configs.values import build, clean

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load(
    model: str | os.PathLike[str], *, device: str | torch.device | None = None, dtype: str | torch.dtype | None = None
) -> tuple[Any, Any]:
    """The model of a hub id or a folder, in eval mode, and its tokenizer, or None if it has none.

    By default it goes to the accelerator if there is one, and keeps the checkpoint's dtype unless the device would
    emulate that; then it is float32.
    """
    settings, device = clean(read_json(model_file(model, "config.json"))), usable(device)
    source = os.path.expanduser(model)
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{model} has model_type={kind!r}, which transformers {transformers.__version__}"
            " does not know, and ropewalk runs no remote code"
        )
    config = build(kind, settings | {"name_or_path": source})
    if dtype is None:
        dtype = config.dtype if is_native(config.dtype, device) else torch.float32
    elif dtype not in _DTYPES.values():
        dtype = _DTYPES[one_of("dtype", dtype, _DTYPES)]
    try:
        loaded, found = _model_class(config).from_pretrained(
            source, config=config, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
    except KeyError as error:
        raise ValueError(f"the config of {model} asks for {error}, which transformers does not know") from None
    except (ArithmeticError, AssertionError, AttributeError, IndexError) as error:
        raise ValueError(f"transformers cannot build a model from the files of {model}: {error}") from None
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"the weights of {model} cannot be loaded: {error}") from None
    if missing := sorted(found["missing_keys"]):
        raise ValueError(f"the weights of {model} lack {len(missing)} tensors, such as {missing[0]}")
    return loaded.to(device).eval(), _tokenizer(source, config)


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModel


def _tokenizer(source: str, config: Any) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False)
    except Exception as error:  # each tokenizer class fails in its own way
        if any(Path(source).glob("tokenizer*")):
            raise ValueError(f"the tokenizer of {source} cannot be loaded: {error}") from None
        return None  # vision and audio models have none
    # Without its files, transformers may build one that knows only the special tokens.
    return (
        tokenizer
        if tokenizer("the", add_special_tokens=False)["input_ids"] not in ([], [tokenizer.unk_token_id])
        else None
    )
