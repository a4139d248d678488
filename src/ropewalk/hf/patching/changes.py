"""Reversible changes to single modules. Each module keeps its own record, so a deep copy can be undone by itself."""

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

_RECORD = "_ropewalk_undo"
Methods = Callable[[Any], Mapping[str, Any]]


class _Attribute(NamedTuple):
    name: str
    previous: tuple[Any, ...]  # empty if there was none


class _Class(NamedTuple):
    stock: type
    derived: type


class Changes:
    """One call's changes. As a context manager, it takes them back if the block raises."""

    def __init__(self) -> None:
        self._touched: list[nn.Module] = []
        self._classes: dict[tuple[type, Methods], type] = {}

    def set(self, module: nn.Module, name: str, value: Any) -> None:
        """Set a plain attribute of `module`."""
        attributes = vars(module)
        self._record(module, _Attribute(name, (attributes[name],) if name in attributes else ()))
        attributes[name] = value

    def override(self, module: nn.Module, methods: Methods) -> None:
        """Move `module` to a subclass of the same name that has `methods(its class)`.

        A subclass, unlike a method bound to the instance, is right in copies and replicas, and compiles once.
        """
        stock = type(module)
        if (stock, methods) not in self._classes:
            names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
            self._classes[stock, methods] = type(stock.__name__, (stock,), {**names, **methods(stock)})
        self._record(module, _Class(stock, self._classes[stock, methods]))
        _retype(module, self._classes[stock, methods])

    def _record(self, module: nn.Module, entry: _Attribute | _Class) -> None:
        vars(module).setdefault(_RECORD, []).append(entry)
        self._touched.append(module)

    def __enter__(self) -> "Changes":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        while kind and self._touched:
            _undo_last(self._touched.pop())


def is_changed(module: nn.Module) -> bool:
    return _RECORD in vars(module)


def undo_all(model: nn.Module) -> None:
    changed = {name: module for name, module in model.named_modules() if is_changed(module)}
    for name, module in changed.items():
        classes = [entry.derived for entry in vars(module)[_RECORD] if isinstance(entry, _Class)]
        if classes and type(module) is not classes[-1]:
            raise ValueError(
                f"{name or 'model'} became a {type(module).__name__} after it was patched, and unpatch would undo"
                " that too; load the model again instead"
            )
    for module in changed.values():
        while is_changed(module):
            _undo_last(module)


def _undo_last(module: nn.Module) -> None:
    entry = vars(module)[_RECORD].pop()
    if isinstance(entry, _Class):
        _retype(module, entry.stock)
    elif entry.previous:
        vars(module)[entry.name] = entry.previous[0]
    else:
        vars(module).pop(entry.name, None)
    if not vars(module)[_RECORD]:
        del vars(module)[_RECORD]


def _retype(module: nn.Module, cls: type) -> None:
    old, module.__class__ = type(module), cls
    # accelerate's hooks keep the bound `forward` in the instance.
    for name, value in vars(module).items():
        if isinstance(value, MethodType) and value.__self__ is module:
            method = value.__name__
            if value.__func__ is getattr(old, method, None):
                vars(module)[name] = MethodType(getattr(cls, method), module)
