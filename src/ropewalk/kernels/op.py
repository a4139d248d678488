"""The registered op `ropewalk::rotate`. gradients.py gives it its backward."""

from typing import Any

import torch
from torch import Tensor

from ropewalk.kernels import geometry, plans
from ropewalk.kernels.geometry import Turn

torch.library.define(
    "ropewalk::rotate",
    "(Tensor[] tensors, Tensor table, str backend, bool adjacent, int offset, int head_dim, int? token_dim,"
    " bool inverse) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
rotate = torch.ops.ropewalk.rotate.default


def _run(tensors: list[Tensor], table: Tensor, backend: str, *turn: Any) -> list[Tensor]:
    plan = plans.find(backend, tensors, table, Turn(*turn), False)
    if plan is None:
        raise TypeError(f"the {backend} kernel needs dense tensors on its own device; call Phases.rotate instead")
    return list(plan.launch(tensors, table))


def _describe(tensors: list[Tensor], table: Tensor, backend: str, *turn: Any) -> list[Tensor]:
    geometry.check(tensors, table, Turn(*turn))
    return [torch.empty_like(x) for x in tensors]


torch.library.impl("ropewalk::rotate", "default", _run)
torch.library.register_fake("ropewalk::rotate", _describe)
