"""Remembers how to launch a kernel for each geometry, so that a repeated call skips the checks and the planning.

With one token the arithmetic takes under a microsecond, and the rest of a call's time is the Python in here.
"""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ropewalk._checks import one_of
from ropewalk._torch_private import ORDINARY_KEYS, dispatch_keys, increment_version, matcher
from ropewalk.kernels import geometry
from ropewalk.kernels.geometry import Turn

# Each has `rotation.prepare(tensors, table, turn, in_place) -> Launch`,
# `rotation.prepare_table_gradient(x, gradient, total, turn) -> Accumulate` and `tables.table`, a Table.
# Their compilers are slow to import, so that waits.
KERNELS = {"numba": "ropewalk.kernels.cpu", "triton": "ropewalk.kernels.gpu"}
PLAIN = (Tensor, torch.nn.Parameter)
Launch = Callable[[Sequence[Tensor], Tensor], tuple[Tensor, ...]]
Accumulate = Callable[[Tensor, Tensor, Tensor], None]
Table = Callable[[Tensor, Tensor, float, bool], Tensor]

_MOST_PLANS = 1024
_MOST_ALIKE = 32  # under one key, where they are tried in turn


class Plan(NamedTuple):
    launch: Launch
    requires_grad: tuple[bool, ...]  # of each tensor
    differentiable: bool  # whether any of them, or the table, does


# What a tensor must be like for a plan to be safe on it: a test of its layout, its item size, and its reach in bytes.
_Fit = tuple[Callable[[Tensor], bool], int, int]
_plans: dict[tuple[Any, ...], list[tuple[tuple[_Fit, ...], Any]]] = {}


def is_ordinary(x: Tensor) -> bool:
    """Whether a tensor's memory simply holds its values."""
    return type(x) in PLAIN and dispatch_keys(x).raw_repr() in ORDINARY_KEYS


def find(backend: str, tensors: Sequence[Tensor], table: Tensor, turn: Turn, in_place: bool) -> Plan | None:
    """The plan for q, or q and k; None where a kernel cannot read them. Bad arguments raise."""
    operands = (*tensors, table)
    if type(operands[0]) not in PLAIN:
        return None
    key = (backend, turn, in_place, len(operands), operands[0].numel())
    plan = _recall(key, operands)
    if plan is None and all(map(is_ordinary, operands)):
        launch = _checked_kernel(backend, tensors, table, turn).prepare(tensors, table, turn, in_place)
        requires_grad = tuple(x.requires_grad for x in tensors)
        launch = _declaring_writes(launch, tensors) if in_place else launch
        plan = _keep(key, operands, Plan(launch, requires_grad, table.requires_grad or any(requires_grad)))
    return plan


def add_table_gradient(backend: str, x: Tensor, gradient: Tensor, total: Tensor, turn: Turn) -> None:
    """Add one tensor's share of `reference.table_gradient` to a dense `total`. All three must be ordinary."""
    key, operands = (backend, turn, x.numel()), (x, gradient, total)
    accumulate = _recall(key, operands)
    if accumulate is None:
        if x.shape != gradient.shape:
            raise ValueError(f"q or k has shape {list(x.shape)}, but had {list(gradient.shape)} when it was rotated")
        kernel = _checked_kernel(backend, (x, gradient), total, turn)
        accumulate = _keep(key, operands, kernel.prepare_table_gradient(*operands, turn))
    accumulate(*operands)


@cache
def table_kernel(backend: str) -> Table:
    return import_module(f"{KERNELS[backend]}.tables").table


def _checked_kernel(backend: str, tensors: Sequence[Tensor], table: Tensor, turn: Turn) -> ModuleType:
    one_of("backend", backend, KERNELS)
    geometry.check(tensors, table, turn)
    geometry.check_memory(tensors, table)
    return import_module(f"{KERNELS[backend]}.rotation")


def _recall(key: tuple[Any, ...], operands: Sequence[Tensor]) -> Any:
    for fits, plan in _plans.get(key, ()):
        for x, (matches, item, reach) in zip(operands, fits):  # noqa: B905, as the key holds their number
            if x.is_nested or x.layout is not torch.strided or not matches(x):
                break
            if reach and x.storage_offset() * item + reach > x.untyped_storage().nbytes():
                break
        else:
            return plan
    return None


def _keep(key: tuple[Any, ...], operands: Sequence[Tensor], plan: Any) -> Any:
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    fits = tuple((matcher(x), x.element_size(), geometry.reach(x)) for x in operands)
    _plans[key] = [(fits, plan), *_plans.get(key, [])[: _MOST_ALIKE - 1]]
    return plan


def _declaring_writes(launch: Launch, example: Sequence[Tensor]) -> Launch:
    """Hold an in-place launch to the rules of PyTorch's own in-place ops."""
    geometry.check_writable(example)
    alone, reach = len(example) == 1, max(map(geometry.reach, example))
    disjoint_gaps = set()  # q and k are often slices of one projection, each within the other's reach

    def write(tensors: Sequence[Tensor], table: Tensor) -> tuple[Tensor, ...]:
        q, k = tensors[0], tensors[-1]
        if (q.is_inference() or k.is_inference()) and not torch.is_inference_mode_enabled():
            geometry.check_writable(tensors)
        if not alone and -reach < (gap := k.data_ptr() - q.data_ptr()) < reach and gap not in disjoint_gaps:
            geometry.check_writable(tensors)
            disjoint_gaps.add(gap)
        increment_version(tensors)
        return launch(tensors, table)

    return write
