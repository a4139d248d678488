"""What a rotation is asked to do, and whether its tensors allow it. Every backend shares these checks.

A *table* is `[batch, tokens, heads, 2 * pairs]`, where batch and heads may be 1. It is laid out like the channels
that it turns, with each pair's cosine in the first member's place and its sine in the second's.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Turn(NamedTuple):
    """The settings of one rotation."""

    adjacent: bool
    offset: int  # the first rotated channel
    head_dim: int
    token_dim: int | None
    inverse: bool = False


def table_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the table, and of the arithmetic (attention's scores too), for inputs of `dtype`."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def token_and_head_dims(ndim: int, token_dim: int | None) -> tuple[int, int]:
    """Tokens and heads are the two dimensions before the channels, in either order."""
    first = ndim - 3
    return (first, first + 1) if token_dim in (first, -3) else (first + 1, first)


def check(tensors: Sequence[Tensor], table: Tensor, turn: Turn) -> None:
    """Refuse whatever would give a wrong result or take a kernel outside a tensor."""
    if table.dim() != 4 or table.shape[3] % 2 or not table.shape[2] or not table.shape[3]:
        raise ValueError(f"table has shape {list(table.shape)}; it must be [batch, tokens, heads, 2 * pairs]")
    batch, tokens, heads, width = table.shape
    if not 0 <= turn.offset <= turn.head_dim - width:
        raise ValueError(f"offset={turn.offset} puts {width} rotated channels outside head_dim={turn.head_dim}")
    if len(tensors) not in (1, 2):
        raise ValueError(f"tensors has {len(tensors)} entries; pass q, or q and k")
    for name, x in zip("qk", tensors, strict=False):
        if x.dtype not in DTYPES:
            raise TypeError(f"{name} has dtype {x.dtype}; cast it to float32, bfloat16, float16 or float64")
        if x.dtype != tensors[0].dtype:
            raise TypeError(f"{name} has dtype {x.dtype} and q {tensors[0].dtype}; cast one, or rotate each alone")
        if table.dtype != table_dtype(x.dtype):
            raise TypeError(f"table has dtype {table.dtype}; {x.dtype} inputs need {table_dtype(x.dtype)}")
        if x.device != table.device:
            raise ValueError(f"{name} is on {x.device} and positions on {table.device}; move them to one device")
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} is sparse or nested; pass a dense tensor, packed as [tokens, heads, head_dim]")
        problem = shape_problem(x.shape, batch, tokens, heads, turn)
        if problem:
            raise ValueError(f"{name} has shape {list(x.shape)}{problem}")


def shape_problem(shape: Sequence[int], batch: int, tokens: int, heads: int, turn: Turn) -> str | None:
    ndim = len(shape)
    if ndim != 4 and (ndim != 3 or turn.token_dim is None):
        return "; pass [batch, heads, tokens, head_dim], or packed [tokens, heads, head_dim] with token_dim=0"
    if turn.token_dim not in (None, ndim - 3, ndim - 2, -3, -2):
        return f", where token_dim={turn.token_dim!r} cannot hold the tokens; use {ndim - 3} or {ndim - 2}"
    token_dim, head_dim = token_and_head_dims(ndim, turn.token_dim)
    if shape[-1] != turn.head_dim:
        return f", but the encoding has head_dim={turn.head_dim}; its last dimension must match"
    if shape[token_dim] != tokens:
        return (
            f", with {shape[token_dim]} tokens in dimension {token_dim}, but positions has {tokens};"
            " pass one position for each token, or set token_dim"
        )
    if batch != 1 and (ndim == 3 or shape[0] != batch):
        return f", but positions has a batch of {batch}; pass one row of positions, or one for each row"
    if shape[head_dim] % heads:
        return (
            f", but the frequencies differ over {heads} heads; its head count must be a multiple of that"
            " (expand k first, with repeat_interleave)"
        )
    return None


def as_grid(x: Tensor, heads: int, token_dim: int | None) -> Tensor:
    """A view `[batch, tokens, heads of the table, heads that share one, channels]`."""
    if token_and_head_dims(x.dim(), token_dim)[0] == x.dim() - 2:
        x = x.transpose(-3, -2)
    if x.dim() == 3:
        x = x.unsqueeze(0)
    return x.view(x.shape[0], x.shape[1], heads, x.shape[2] // heads, x.shape[3])


def grid_layout(x: Tensor, heads: int, token_dim: int | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sizes and strides of `as_grid`, without the cost of making views."""
    token_dim, head_dim = token_and_head_dims(x.dim(), token_dim)
    shape, stride = x.shape, x.stride()
    group = shape[head_dim] // heads
    return (
        (shape[0] if len(shape) == 4 else 1, shape[token_dim], heads, group, shape[-1]),
        (stride[0], stride[token_dim], stride[head_dim] * group, stride[head_dim], stride[-1]),
    )


def reach(x: Tensor) -> int:
    """Bytes from a tensor's first element to just past its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size() if x.numel() else 0


def check_memory(tensors: Sequence[Tensor], table: Tensor) -> None:
    """The checks of a kernel that takes raw addresses."""
    if table.stride(3) != 1:
        raise ValueError(f"table has strides {list(table.stride())}; make its last dimension contiguous")
    for x in (*tensors, table):
        if x.numel() and x.storage_offset() * x.element_size() + reach(x) > x.untyped_storage().nbytes():
            raise ValueError(f"a tensor of shape {list(x.shape)} has had its storage freed or shrunk; restore it first")


def check_angles(positions: Tensor, frequencies: Tensor) -> None:
    """The checks of a table kernel, which takes the raw addresses of contiguous tensors."""
    if not 0 < positions.shape[2] == frequencies.shape[1] or not positions.dtype is frequencies.dtype is torch.float64:
        raise ValueError(f"positions {positions.shape} and frequencies {frequencies.shape} need float64 and equal axes")
    for x in (positions, frequencies):
        if x.device != positions.device or x.untyped_storage().nbytes() < 8 * x.storage_offset() + x.nbytes:
            raise ValueError(f"a tensor on {x.device} holds no values on {positions.device}; load or move it first")


def check_writable(tensors: Sequence[Tensor]) -> None:
    """In place, an element that is reachable twice would be turned twice."""
    for index, x in enumerate(tensors):
        if x.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("q or k was made in inference mode and cannot change outside it; use rotate, or clone it")
        covered = 1
        for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
            if size > 1 and stride < covered and x.numel():
                raise ValueError(
                    f"a tensor of shape {list(x.shape)} and strides {list(x.stride())} may overlap itself, as an"
                    " expanded view does; use rotate, or clone it before rotate_"
                )
            covered += (size - 1) * stride
        if any(np.shares_memory(_footprint(x), _footprint(other)) for other in tensors[:index]):
            raise ValueError("q and k share memory; use rotate, or clone one before rotate_")


def _footprint(x: Tensor) -> np.ndarray:
    """An array over a tensor's addresses, on any device. It is never read."""

    class Addresses:
        __array_interface__ = {  # noqa: RUF012
            "version": 3,
            "data": (x.data_ptr() or 1, True),
            "typestr": f"|V{x.element_size()}",
            "shape": tuple(x.shape),
            "strides": tuple(stride * x.element_size() for stride in x.stride()),
        }

    return np.asarray(Addresses())
