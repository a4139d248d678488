"""Exact, fast positions for transformers."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ropewalk._public import *  # noqa: F403
    from ropewalk.hf.configs import from_config as from_config
    from ropewalk.hf.long.cache import drop_span as drop_span
    from ropewalk.hf.long.extend import extend as extend
    from ropewalk.hf.patching import patch as patch
    from ropewalk.hf.patching import unpatch as unpatch

# These need the `hf` extra, so `from ropewalk import *` leaves them out.
_HF_NAMES = {
    "from_config": "configs",
    "patch": "patching",
    "unpatch": "patching",
    "extend": "long.extend",
    "drop_span": "long.cache",
}


def __getattr__(name: str) -> Any:
    # The names load on first use, so that `ropewalk --help` answers without importing torch.
    if name in _HF_NAMES:
        return getattr(import_module(f"ropewalk.hf.{_HF_NAMES[name]}"), name)
    if name == "hf":
        return import_module("ropewalk.hf")
    if name == "__all__" or not name.startswith("_"):
        public = import_module("ropewalk._public")
        if name == "__all__" or name in public.__all__:
            globals().update({each: getattr(public, each) for each in ("__all__", *public.__all__)})
            return globals()[name]
    raise AttributeError(f"module 'ropewalk' has no attribute {name!r}")


def __dir__() -> list[str]:
    # help() fetches every name that is listed.
    return sorted([*__getattr__("__all__"), *(_HF_NAMES if find_spec("transformers") else ())])
