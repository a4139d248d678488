"""ropewalk for Hugging Face transformers: reading configs, patching, extending and measuring models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ropewalk._errors import require

require("transformers", "hf")

if TYPE_CHECKING:
    from ropewalk.hf.loading import load as load
    from ropewalk.hf.long.cache import branch as branch
    from ropewalk.hf.long.extend import read_trained_length as read_trained_length
    from ropewalk.hf.long.prefill import prefill as prefill

_HOMES = {"load": "loading", "prefill": "long.prefill", "branch": "long.cache", "read_trained_length": "long.extend"}


def __getattr__(name: str) -> Any:
    # On first use, as reading a config should not wait for transformers' model classes to load.
    if name not in _HOMES:
        raise AttributeError(f"module 'ropewalk.hf' has no attribute {name!r}")
    return getattr(import_module(f"ropewalk.hf.{_HOMES[name]}"), name)
