"""Copies of methods that see other values for some of their module's globals. The module itself is untouched."""

import inspect
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn


def globals_used(cls: type) -> dict[str, dict[str, Any]]:
    """For each method of a module's class, the functions of its own file that it refers to."""
    found = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith(("torch.", "builtins")):
            for name, method in vars(base).items():
                if isinstance(method, FunctionType) and name != "__init__":
                    found[name] = _functions_of(inspect.unwrap(method))
    return {name: used for name, used in found.items() if used}


def _functions_of(method: Any) -> dict[str, Any]:
    scope = getattr(method, "__globals__", {})
    used = {name: scope[name] for name in _names(method.__code__) if name in scope} if scope else {}
    return {name: value for name, value in used.items() if isinstance(value, FunctionType | nn.Module)}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def rebound(function: Any, replacements: Mapping[str, Any]) -> FunctionType:
    """A copy of `function`, and of each decorator's layer around it, with `replacements` among its globals."""
    inner, scope, closure = getattr(function, "__wrapped__", None), function.__globals__, function.__closure__
    if inner is None:
        # Dynamo would look a scope with a `__name__` up in sys.modules, and guard the stock values.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | dict(replacements)
    else:
        inner_copy = rebound(inner, replacements)
        closure = tuple(CellType(inner_copy) if _holds(cell, inner) else cell for cell in closure or ())
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, closure)
    for name in ("__kwdefaults__", "__annotations__", "__doc__", "__module__", "__qualname__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function), **({} if inner is None else {"__wrapped__": inner_copy}))
    return copy


def _holds(cell: CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty cell
        return False
