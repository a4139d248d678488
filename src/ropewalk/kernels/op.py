"""The registered op `ropewalk::rotate`, its gradients, and the backends behind it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ropewalk._checks import one_of
from ropewalk.kernels import geometry, plans, reference
from ropewalk.kernels.cpu import tables
from ropewalk.kernels.geometry import Turn

torch.library.define(
    "ropewalk::rotate",
    "(Tensor[] tensors, Tensor table, str backend, bool adjacent, int offset, int head_dim, int? token_dim,"
    " bool inverse) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
rotate = torch.ops.ropewalk.rotate.default


def _run(tensors: list[Tensor], table: Tensor, backend: str, *turn: Any) -> list[Tensor]:
    if not tensors or backend not in plans.KERNELS:
        _describe(tensors, table, backend, *turn)  # which says what is wrong
    plan = plans.find(backend, tensors, table, Turn(*turn), False)
    if plan is None:
        raise TypeError(f"the {backend} kernel needs dense tensors on its own device; call Phases.rotate instead")
    return list(plan.launch(tensors, table))


def _describe(tensors: list[Tensor], table: Tensor, backend: str, *turn: Any) -> list[Tensor]:
    one_of("backend", backend, plans.KERNELS)
    geometry.check(tensors, table, Turn(*turn))
    return [torch.empty_like(x) for x in tensors]


def _remember(ctx: Any, tensors: Sequence[Tensor], table: Tensor, backend: str, turn: Turn) -> None:
    ctx.backend, ctx.turn = backend, turn
    # The inputs' gradients need only the table, so fixed frequencies keep no activations alive.
    ctx.save_for_backward(table, *(tensors if table.requires_grad else ()))


def _gradients(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[list[Tensor | None], Tensor | None]:
    from ropewalk.kernels import routing  # which imports this module

    (table, *tensors), turn = ctx.saved_tensors, ctx.turn
    given = [gradient for gradient in gradients if gradient is not None]
    if not given:
        return list(gradients), None
    turned = iter(routing.rotate(given, table, Turn(*turn[:4], not turn.inverse), chosen=ctx.backend))
    of_table = None
    if tensors:
        used = [x for x, gradient in zip(tensors, gradients, strict=True) if gradient is not None]
        of_table = routing.table_gradient(used, given, table, turn, ctx.backend)
    return [None if gradient is None else next(turned) for gradient in gradients], of_table


torch.library.impl("ropewalk::rotate", "default", _run)
torch.library.register_fake("ropewalk::rotate", _describe)
torch.library.register_autograd(
    "ropewalk::rotate",
    lambda ctx, gradients: (*_gradients(ctx, gradients), *[None] * (1 + len(Turn._fields))),
    setup_context=lambda ctx, inputs, output: _remember(ctx, inputs[0], inputs[1], inputs[2], Turn(*inputs[3:])),
)


class EagerRotate(torch.autograd.Function):
    """The op's kernel and gradients without the dispatcher, whose Python hops outweigh a small rotation."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, call: tuple[plans.Launch, str, Turn], *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = call[0](tensors, table)
        _remember(ctx, tensors, table, *call[1:])
        ctx.set_materialize_grads(False)
        if not table.requires_grad:
            ctx.mark_non_differentiable(*(out for out, x in zip(outputs, tensors, strict=True) if not x.requires_grad))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        of_tensors, of_table = _gradients(ctx, gradients)
        return (of_table, None, *of_tensors)


class EagerTable(torch.autograd.Function):
    """The CPU's table kernel, with gradients read off the table itself, so that no float64 angles are kept."""

    @staticmethod
    def forward(ctx: Any, positions: Tensor, frequencies: Tensor, amplitude: float, adjacent: bool) -> Tensor:
        table = tables.table(positions, frequencies, amplitude, adjacent)
        ctx.adjacent = adjacent
        ctx.save_for_backward(positions, frequencies, table)
        return table

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        positions, frequencies, table = ctx.saved_tensors
        (cos, sin), (of_cos, of_sin) = (reference.split_pairs(each, ctx.adjacent) for each in (table, gradient))
        of_angles = torch.addcmul(of_sin * cos, of_cos, sin, value=-1).double()
        of_positions = torch.einsum("bthp,hap->bta", of_angles, frequencies) if ctx.needs_input_grad[0] else None
        of_frequencies = torch.einsum("bta,bthp->hap", positions, of_angles) if ctx.needs_input_grad[1] else None
        return of_positions, of_frequencies, None, None
