"""Checks of scalar arguments. Each error names the argument, its value and what is allowed."""

import math
import numbers
from collections.abc import Collection
from typing import Any

MOST_CHANNELS = MOST_HEADS = 1 << 16


def whole(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name}={value!r} must be a whole number")
    if int(value) < least:
        raise ValueError(f"{name}={value!r} must be at least {least}")
    if int(value) > most:
        raise ValueError(f"{name}={value!r} must be at most {most:,}")
    return int(value)


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name}={value!r} must be a number")
    if value <= 0 or not value < math.inf:
        raise ValueError(f"{name}={value!r} must be finite and above 0")
    if value < 1e-30 or not value < 1e30:  # beyond which float32 tables and scores overflow
        raise ValueError(f"{name}={value!r} must be between 1e-30 and 1e30")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """Refuses what is only truthy, such as the string "false"."""
    if value not in (True, False):
        raise TypeError(f"{name}={value!r} must be True or False")
    return bool(value)


def one_of(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name}={value!r} is unknown; use one of {', '.join(map(repr, allowed))}")
    return value
