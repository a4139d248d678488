"""Checks of scalar arguments. Each error names the argument, its value and what is allowed."""

import math
import numbers
from collections.abc import Collection
from typing import Any


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name}={value!r} must be a whole number")
    if int(value) < least:
        raise ValueError(f"{name}={value!r} must be at least {least}")
    return int(value)


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name}={value!r} must be a number")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name}={value!r} must be finite and above 0")
    return float(value)


def one_of(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name}={value!r} is unknown; use one of {', '.join(map(repr, allowed))}")
    return value
