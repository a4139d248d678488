"""Errors that are not a bad argument."""

from importlib.util import find_spec


class UnsupportedModel(Exception):
    """ropewalk cannot reproduce this model's positions, and has left it as it was."""


def require(package: str, extra: str) -> None:
    """Name the extra that brings `package`, if that is missing."""
    if find_spec(package) is None:
        raise ModuleNotFoundError(f"this needs {package}: pip install 'ropewalk[{extra}]'", name=package)


def is_out_of_memory(error: RuntimeError) -> bool:
    """On the CPU, PyTorch has no class for it."""
    return type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)
