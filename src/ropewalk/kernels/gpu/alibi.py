"""Launches the programs of ALiBi attention. Nothing here reads from or waits for the GPU."""

from typing import Any

import torch
from torch import Tensor

from ropewalk.kernels.gpu import alibi_programs, launcher

_UNBOUNDED_KEYS = 1024  # with no more, the bound costs more than it saves
_PARTS = 64  # of a head's keys, searched for their extremes side by side
_ENOUGH_PROGRAMS = 512  # to fill a large GPU
_SHORTEST_SPAN = 1024  # of keys, for one program
_FEW_QUERIES = 16


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor,
    mask: Tensor | None,
    anchors: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the log-sum-exps of each span of keys, and each row's and head's reach if there is a bound."""
    (batch, heads, queries, dim), (_, key_heads, keys, value_dim) = q.shape, v.shape
    blocks = _blocks(q, v, _FEW_QUERIES if queries <= _FEW_QUERIES else None)
    programs, span, found, reaches = batch * heads * -(-queries // blocks["M"]), keys, None, None
    of_k, of_v = _described(k), _described(v)
    if queries <= _FEW_QUERIES:  # too few programs to fill the GPU, and too little work to repay a bound
        if keys > 4 * _SHORTEST_SPAN:
            span = -(-keys * programs // (_ENOUGH_PROGRAMS * _SHORTEST_SPAN)) * _SHORTEST_SPAN
    elif keys > _UNBOUNDED_KEYS:
        found, reaches = slopes.new_empty(batch, key_heads, _PARTS, 2), q.new_zeros(batch, heads, dtype=torch.int64)
        sizes = (keys, -(-keys // (_PARTS * 64)) * 64, dim, value_dim, 64)
        launcher.run(alibi_programs.extremes, (batch, key_heads, _PARTS), q.device, of_k, of_v, found, *sizes)
    spans = -(-keys // span)
    out = (q if spans == 1 else slopes).new_empty(spans * batch, heads, queries, value_dim)
    lse = slopes.new_empty(spans, batch, heads, queries)
    tensors = (_described(q), of_k, of_v, _described(out), lse, reaches, slopes.contiguous(), mask, anchors, found)
    numbers = (scale, queries, keys, min(span, keys), heads, heads // key_heads, causal, dim, value_dim)
    launcher.run(alibi_programs.forward, (programs, spans), q.device, *tensors, *numbers, **blocks, PARTS=_PARTS)
    if spans > 1:
        out = (out.unflatten(0, (spans, batch)) * lse.softmax(0).unsqueeze(4)).sum(0).to(q.dtype)
    return out, lse, reaches


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor,
    mask: Tensor | None,
    anchors: Tensor | None,
    out: Tensor,
    lse: Tensor,
    reaches: Tensor,
    causal: bool,
    scale: float,
    learn_slopes: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the slopes. No two programs add to one entry, so they are repeatable."""
    (batch, heads, queries, dim), (_, key_heads, keys, value_dim) = q.shape, v.shape
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    dslopes, blocks = torch.empty_like(lse) if learn_slopes else None, _blocks(q, v, backward=True)
    given = [_described(x) for x in (q, k, v, grad)]
    shared = (lse, torch.empty_like(lse), reaches, slopes.contiguous(), mask, anchors, scale, queries, keys)
    sizes = (heads, heads // key_heads, causal, dim, value_dim)
    for kernel, programs, own in (
        (alibi_programs.query_gradient, heads * -(-queries // blocks["M"]), (_described(out), _described(dq), dslopes)),
        (alibi_programs.key_gradient, key_heads * -(-keys // blocks["M"]), (_described(dk), _described(dv))),
    ):
        launcher.run(kernel, (batch * programs,), q.device, *given, *own, *shared, *sizes, **blocks)
    return dq, dk, dv, torch.zeros_like(slopes) if dslopes is None else dslopes.sum((0, 2))


def _described(x: Tensor) -> tuple[Any, ...]:
    *strides, step = x.stride()
    return (x, *strides) if step == 1 else _described(x.clone(memory_format=torch.contiguous_format))


def _blocks(q: Tensor, v: Tensor, rows: int | None = None, backward: bool = False) -> dict[str, int]:
    """Sizes that fit the 99 kB of shared memory that every GPU since Ampere has."""
    wide = max(q.shape[3], v.shape[3]) > 64
    if q.dtype is torch.float32:
        return {"M": rows or 32, "N": 32, "num_warps": 4, "num_stages": 1 if wide else 2}
    return {"M": rows or 64, "N": 32 if backward and wide else 64, "num_warps": 4, "num_stages": 2 if wide else 3}
