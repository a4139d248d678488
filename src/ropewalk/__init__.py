"""Exact, fast positions for transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ropewalk._public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # The names load on first use, so that `ropewalk --help` answers without importing torch.
    if name == "__all__" or not name.startswith("_"):
        public = import_module("ropewalk._public")
        if name == "__all__" or name in public.__all__:
            globals().update({each: getattr(public, each) for each in ("__all__", *public.__all__)})
            return globals()[name]
    raise AttributeError(f"module 'ropewalk' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__getattr__("__all__"))
