"""Remembers how to launch a kernel for each geometry, so that a repeated call skips the checks and the planning.

With one token the arithmetic takes under a microsecond, and the rest of a call's time is the Python in here.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ropewalk._torch_private import ORDINARY_KEYS, dispatch_keys, increment_version
from ropewalk.kernels import geometry
from ropewalk.kernels.geometry import Turn

# Each has `prepare(tensors, table, turn, in_place) -> Launch` and
# `prepare_table_gradient(x, gradient, total, turn) -> Accumulate`. Their compilers are slow to import, so that waits.
KERNELS = {"numba": "ropewalk.kernels.cpu.rotation", "triton": "ropewalk.kernels.gpu.rotation"}
PLAIN = (Tensor, torch.nn.Parameter)
Launch = Callable[[Sequence[Tensor], Tensor], tuple[Tensor, ...]]
Accumulate = Callable[[Tensor, Tensor, Tensor], None]
Signature = tuple[Any, ...]

_MOST_PLANS = 1024


class Plan(NamedTuple):
    launch: Launch
    differentiable: bool  # whether any input requires a gradient


_plans: dict[tuple[Any, ...], Any] = {}


def signature(x: Tensor) -> Signature | None:
    """All that a plan depends on, or None for a tensor whose memory does not simply hold its values."""
    if type(x) in PLAIN and (keys := dispatch_keys(x).raw_repr()) in ORDINARY_KEYS:
        room = x.untyped_storage().nbytes()
        return keys, x.shape, x.stride(), x.dtype, x.requires_grad, x.storage_offset(), room, x.get_device()
    return None


def find(
    backend: str,
    tensors: Sequence[Tensor],
    table: Tensor,
    turn: Turn,
    in_place: bool,
    of_table: Signature | None = None,
) -> Plan | None:
    """The plan for q, or q and k; None where a kernel cannot read them. Bad arguments raise."""
    of_table, of_q = of_table or signature(table), signature(tensors[0])
    of_k = signature(tensors[1]) if len(tensors) > 1 else ()
    if of_table is None or of_q is None or of_k is None:
        return None
    key = (backend, turn, in_place, len(tensors), of_table, of_q, of_k)
    plan = _plans.get(key)
    if plan is None:
        geometry.check(tensors, table, turn)
        geometry.check_memory(tensors, table)
        launch = import_module(KERNELS[backend]).prepare(tensors, table, turn, in_place)
        differentiable = any(x.requires_grad for x in (table, *tensors))
        plan = _keep(key, Plan(_declaring_writes(launch, tensors) if in_place else launch, differentiable))
    return plan


def add_table_gradient(backend: str, x: Tensor, gradient: Tensor, total: Tensor, turn: Turn) -> None:
    """Add one tensor's share of `reference.table_gradient` to a dense `total`. All three must have a signature."""
    if x.numel():
        key = (backend, turn, signature(x), signature(gradient), signature(total))
        accumulate = _plans.get(key)
        if accumulate is None:
            if x.shape != gradient.shape:
                raise ValueError(
                    f"q or k has shape {list(x.shape)}, but had {list(gradient.shape)} when it was rotated"
                )
            geometry.check((x, gradient), total, turn)
            geometry.check_memory((x, gradient), total)
            accumulate = _keep(key, import_module(KERNELS[backend]).prepare_table_gradient(x, gradient, total, turn))
        accumulate(x, gradient, total)


def _keep(key: tuple[Any, ...], plan: Any) -> Any:
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    _plans[key] = plan
    return plan


def _declaring_writes(launch: Launch, example: Sequence[Tensor]) -> Launch:
    """Hold an in-place launch to the rules of PyTorch's own in-place ops."""
    geometry.check_writable(example)
    inference, alone = any(x.is_inference() for x in example), len(example) == 1
    reach = max(geometry.extent(x) * x.element_size() for x in example)
    disjoint_gaps = set()  # q and k are often slices of one projection, each within the other's reach

    def write(tensors: Sequence[Tensor], table: Tensor) -> tuple[Tensor, ...]:
        if inference and not torch.is_inference_mode_enabled():
            geometry.check_writable(tensors)
        if not alone and -reach < (gap := tensors[1].data_ptr() - tensors[0].data_ptr()) < reach:  # noqa: SIM102
            if gap not in disjoint_gaps:
                geometry.check_writable(tensors)
                disjoint_gaps.add(gap)
        increment_version(tensors)
        return launch(tensors, table)

    return write
