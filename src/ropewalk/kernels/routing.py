"""Chooses how a call runs: straight to a kernel, through the registered op, or on the reference."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ropewalk._checks import one_of
from ropewalk._torch_private import TRACING_TENSORS, is_exporting, transform_active, watched
from ropewalk.kernels import geometry, gradients, op, plans, reference
from ropewalk.kernels.geometry import Turn

_TRACED = (*plans.PLAIN, *TRACING_TENSORS)
_ON_CUDA = "triton" if find_spec("triton") else "reference"


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_forced = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force a backend in this thread, where otherwise the tensors' device decides.

    >>> with backend("reference"):
    ...     pass
    """
    previous, _forced.name = _forced.name, one_of("backend", name, ("reference", *plans.KERNELS))
    try:
        yield
    finally:
        _forced.name = previous


def backend_for(x: Tensor) -> str:
    return _forced.name or ("numba" if x.is_cpu else _ON_CUDA if x.is_cuda else "reference")


def is_eager(*tensors: Tensor) -> bool:
    """Whether nothing is tracing or transforming the call, and these tensors' memory holds their values."""
    return not watched() and all(map(plans.is_ordinary, tensors))


def _is_sharded(x: Tensor) -> bool:
    return type(x) not in _TRACED and hasattr(x, "device_mesh")  # DTensor itself takes a second to import


def alike(first: Any, second: Any) -> tuple[Tensor, Tensor]:
    """Both as DTensors if either is one, and otherwise as they are."""
    if not (_is_sharded(first) or _is_sharded(second)):
        return first, second
    from ropewalk.kernels import sharded

    anchor = first if _is_sharded(first) else second
    return sharded.beside(first, anchor), sharded.beside(second, anchor)


def like(values: Tensor, target: Any) -> Tensor:
    """`values`, which every rank holds, in a form that `target.copy_` takes even if that is a DTensor."""
    everywhere: Any = alike(values, target)[0]
    return everywhere.redistribute(placements=target.placements) if _is_sharded(target) else values


def _op_applies(tensors: Sequence[Tensor]) -> bool:
    # Exported graphs must run where ropewalk is not installed; transforms and subclasses need ops that they know.
    if is_exporting() or transform_active() or any(type(x) not in _TRACED for x in tensors):
        return False
    return is_compiling() or all(type(x) in TRACING_TENSORS or plans.is_ordinary(x) for x in tensors)


def rotate(
    tensors: Sequence[Tensor], table: Tensor, turn: Turn, in_place: bool = False, chosen: str | None = None
) -> tuple[Tensor, ...]:
    name = chosen or backend_for(table)
    if name != "reference" and not watched():
        plan = plans.find(name, tensors, table, turn, in_place)
        if plan and not (plan.differentiable and torch.is_grad_enabled()):
            return plan.launch(tensors, table)
        if plan and not in_place:
            return gradients.eager_rotate(table, (plan, name, turn), *tensors)
    geometry.check(tensors, table, turn)
    if in_place:  # copy_ tells autograd and the compiler of the write
        if is_eager(*tensors):
            geometry.check_writable(tensors)
        outputs = rotate([x.clone() for x in tensors] if table.requires_grad else tensors, table, turn, chosen=name)
        return tuple(x.copy_(out) for x, out in zip(tensors, outputs, strict=True))
    if any(_is_sharded(x) for x in (table, *tensors)):
        from ropewalk.kernels import sharded

        return tuple(
            sharded.rotate(x, table, turn, lambda x, t: rotate((x,), t, turn, chosen=name)[0]) for x in tensors
        )
    if name != "reference" and _op_applies((table, *tensors)):
        return tuple(op.rotate(list(tensors), table, name, *turn))
    return tuple(reference.rotate(x, table, turn) for x in tensors)


def table(positions: Tensor, frequencies: Tensor, amplitude: float, adjacent: bool, dtype: torch.dtype) -> Tensor:
    """As `reference.table`."""
    name = backend_for(positions)
    if dtype is torch.float32 and name != "reference" and is_eager(positions, frequencies):
        kernel = plans.table_kernel(name)
        if torch.is_grad_enabled() and (positions.requires_grad or frequencies.requires_grad):
            return gradients.eager_table(positions, frequencies, amplitude, adjacent, kernel)
        return kernel(positions, frequencies, amplitude, adjacent)
    return reference.table(*alike(positions, frequencies), amplitude, adjacent, dtype)
