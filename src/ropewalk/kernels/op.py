"""The registered op `ropewalk::rotate`, its gradients, and the backends behind it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ropewalk.kernels import geometry, plans, reference
from ropewalk.kernels.geometry import Turn

torch.library.define(
    "ropewalk::rotate",
    "(Tensor[] tensors, Tensor table, str backend, bool adjacent, int offset, int head_dim, int? token_dim,"
    " bool inverse) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
rotate = torch.ops.ropewalk.rotate.default


def _run(tensors: list[Tensor], table: Tensor, backend: str, *turn: Any) -> list[Tensor]:
    plan = plans.find(backend, tensors, table, Turn(*turn), False) if tensors else None
    if plan is None:
        raise TypeError(f"the {backend} kernel needs dense tensors on its own device; call Phases.rotate instead")
    return list(plan.launch(tensors, table))


def _describe(tensors: list[Tensor], table: Tensor, backend: str, *turn: Any) -> list[Tensor]:
    geometry.check(tensors, table, Turn(*turn))
    return [torch.empty_like(x) for x in tensors]


def _remember(ctx: Any, tensors: Sequence[Tensor], table: Tensor, backend: str, turn: Turn) -> None:
    ctx.backend, ctx.turn = backend, turn
    # The inputs' gradients need only the table, so fixed frequencies keep no activations alive.
    ctx.save_for_backward(table, *(tensors if table.requires_grad else ()))


def _gradients(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[list[Tensor | None], Tensor | None]:
    from ropewalk.kernels.routing import rotate as route  # which imports this module

    (table, *tensors), turn = ctx.saved_tensors, ctx.turn
    given = [gradient for gradient in gradients if gradient is not None]
    if not given:
        return list(gradients), None
    turned = iter(route(given, table, Turn(*turn[:4], not turn.inverse), chosen=ctx.backend))
    of_table = None
    if tensors:
        used = [x for x, gradient in zip(tensors, gradients, strict=True) if gradient is not None]
        of_table = reference.table_gradient(used, given, table, turn)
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
