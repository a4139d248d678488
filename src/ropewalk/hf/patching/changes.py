"""Reversible changes to single modules. Each module keeps its own record, so a deep copy can be undone by itself."""

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

_RECORD, _RECIPE = "_ropewalk_undo", "_ropewalk_subclass"
Methods = Callable[[Any], Mapping[str, Any]]


class _Attribute(NamedTuple):
    name: str
    previous: tuple[Any, ...]  # empty if there was none


class _Subclass:
    """A class with the name of its base, and `methods(base)`. Pickle finds classes by name, so it stores this."""

    def __init__(self, base: Any, methods: Methods) -> None:
        self.recipe = base, methods
        self.stock: type = base.derived if isinstance(base, _Subclass) else base
        names = {name: getattr(self.stock, name) for name in ("__module__", "__qualname__", "__doc__")}
        own = {_RECIPE: self, "__reduce_ex__": _reduce, **names, **methods(self.stock)}
        self.derived: type = type(self.stock.__name__, (self.stock,), own)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Subclass, self.recipe

    def __deepcopy__(self, _: Any) -> "_Subclass":
        return self


def _recipe(cls: type) -> Any:
    return vars(cls).get(_RECIPE, cls)


def _reduce(module: nn.Module, _: int) -> tuple[Any, ...]:
    return _blank, (_recipe(type(module)),), module.__getstate__()


def _blank(recipe: Any) -> nn.Module:
    return object.__new__(recipe.derived if isinstance(recipe, _Subclass) else recipe)


class Changes:
    """One call's changes. As a context manager, it takes them back if the block raises."""

    def __init__(self) -> None:
        self._touched: list[nn.Module] = []
        self._classes: dict[tuple[type, Methods], _Subclass] = {}

    def set(self, module: nn.Module, name: str, value: Any) -> None:
        """Set a plain attribute of `module`."""
        attributes = vars(module)
        self._record(module, _Attribute(name, (attributes[name],) if name in attributes else ()))
        attributes[name] = value

    def override(self, module: nn.Module, methods: Methods) -> None:
        """Move `module` to a subclass of the same name that has `methods(its class)`.

        A subclass, unlike a method bound to the instance, is right in copies and replicas, and compiles once.
        `methods` is pickled with the module.
        """
        stock = type(module)
        if (stock, methods) not in self._classes:
            self._classes[stock, methods] = _Subclass(_recipe(stock), methods)
        self._record(module, self._classes[stock, methods])
        _retype(module, self._classes[stock, methods].derived)

    def _record(self, module: nn.Module, entry: _Attribute | _Subclass) -> None:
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
        classes = [entry.derived for entry in vars(module)[_RECORD] if isinstance(entry, _Subclass)]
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
    if isinstance(entry, _Subclass):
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
