"""The backward of a rotation, through the op or past it, and of the kernels' tables."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ropewalk._torch_private import direct_apply
from ropewalk.kernels import op, plans, reference, routing  # a backward is routed as any other rotation is
from ropewalk.kernels.geometry import Turn


def _remember(ctx: Any, tensors: Sequence[Tensor], table: Tensor, backend: str, turn: Turn) -> None:
    ctx.settings = backend, turn
    # The inputs' gradients need only the table, so fixed frequencies keep no activations alive.
    ctx.save_for_backward(table, *(tensors if table.requires_grad else ()))


def _gradients(ctx: Any, gradients: Sequence[Any]) -> tuple[Sequence[Tensor | None], Tensor | None]:
    """Of the tensors and of the table. An output that was not used has a gradient of None."""
    (table, *tensors), (backend, turn) = ctx.saved_tensors, ctx.settings
    used = slice(gradients[0] is None, len(gradients) - (gradients[-1] is None))
    given, of_tensors = gradients[used], list(gradients)
    if given:
        backwards = Turn(turn.adjacent, turn.offset, turn.head_dim, turn.token_dim, not turn.inverse)
        of_tensors[used] = routing.rotate(given, table, backwards, False, backend)
    return of_tensors, _table_gradient(tensors[used], given, table, turn, backend) if given and tensors else None


def _table_gradient(
    tensors: Sequence[Tensor], given: Sequence[Tensor], table: Tensor, turn: Turn, backend: str
) -> Tensor:
    if torch.is_grad_enabled() or not routing.is_eager(table, *tensors, *given):
        return reference.table_gradient(tensors, given, table, turn)  # which compilers fuse and autograd can follow
    total = table.new_zeros(table.shape)
    for x, gradient in zip(tensors, given, strict=True):
        if x.numel():
            plans.add_table_gradient(backend, x, gradient, total, turn)
    return total


torch.library.register_autograd(
    op.rotate,
    lambda ctx, gradients: (*_gradients(ctx, gradients), *[None] * (1 + len(Turn._fields))),
    setup_context=lambda ctx, inputs, output: _remember(ctx, inputs[0], inputs[1], inputs[2], Turn(*inputs[3:])),
)


class EagerRotate(torch.autograd.Function):
    """The op's kernel and gradients without the dispatcher, whose Python hops outweigh a small rotation."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, call: tuple[plans.Plan, str, Turn], *tensors: Tensor) -> tuple[Tensor, ...]:
        plan, backend, turn = call
        outputs = plan.launch(tensors, table)
        _remember(ctx, tensors, table, backend, turn)
        ctx.set_materialize_grads(False)
        if False in plan.requires_grad and not table.requires_grad:
            ctx.mark_non_differentiable(outputs[plan.requires_grad.index(False)])
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        of_tensors, of_table = _gradients(ctx, gradients)
        return (of_table, None, *of_tensors)


class EagerTable(torch.autograd.Function):
    """A table kernel, with gradients read off the table itself, so that no float64 angles are kept."""

    @staticmethod
    def forward(
        ctx: Any, positions: Tensor, frequencies: Tensor, amplitude: float, adjacent: bool, kernel: plans.Table
    ) -> Tensor:
        table = kernel(positions, frequencies, amplitude, adjacent)
        ctx.adjacent = adjacent
        ctx.save_for_backward(positions, frequencies, table)
        return table

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        positions, frequencies, table = ctx.saved_tensors
        (cos, sin), (of_cos, of_sin) = (reference.split_pairs(each, ctx.adjacent) for each in (table, gradient))
        of_angles = torch.addcmul(of_sin * cos, of_cos, sin, value=-1).double()
        of_positions = torch.einsum("bthp,hap->bta", of_angles, frequencies) if ctx.needs_input_grad[0] else None
        of_frequencies = torch.einsum("bta,bthp->hap", positions, of_angles) if ctx.needs_input_grad[1] else None
        return of_positions, of_frequencies, None, None, None


eager_rotate, eager_table = direct_apply(EagerRotate), direct_apply(EagerTable)
