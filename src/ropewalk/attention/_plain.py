"""Attention in ordinary operations, a few queries at a time, where no fused kernel applies."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ropewalk.kernels.geometry import table_dtype

_SCORES = 1 << 24  # held at once


def softmax(scores: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Weights and log-sum-exp. Where every score is -inf they are zeros and -inf, with zero gradients."""
    top = scores.detach().amax(dim, keepdim=True)
    empty = top == -torch.inf
    weights = (scores - top.masked_fill(empty, 0)).exp()
    total = weights.sum(dim, keepdim=True).masked_fill(empty, 1)
    return weights / total, (top + total.log()).squeeze(dim)


def forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Autograd can differentiate this, with respect to `bias` too. With `causal`, the queries are the last tokens."""
    wide = table_dtype(q.dtype)
    values, outs, lses = v.to(wide), [], []
    with torch.autocast(q.device.type if not q.is_meta else "cpu", enabled=False):
        for _, scores in _scores(q.to(wide), k.to(wide), bias, causal, scale, softcap):
            weights, lse = softmax(scores, -1)
            outs.append(_times(weights, values).to(q.dtype))
            lses.append(lse)
    return torch.cat(outs, 2), torch.cat(lses, 2)


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, key_heads = q.dtype, k.shape[1]
    grad, q, k, v, out = (x.to(lse.dtype) for x in (grad, q, k, v, out))
    dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for rows, weights, dscores in score_gradients(grad, q, k, v, out, lse, bias, causal, scale):
        dq[:, :, rows] = _times(dscores, k)
        dk += _fold(dscores, key_heads).mT @ _fold(q[:, :, rows], key_heads)
        dv += _fold(weights, key_heads).mT @ _fold(grad[:, :, rows], key_heads)
    return (scale * dq).to(dtype), (scale * dk).to(dtype), dv.to(dtype)


def score_gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some rows at a time: their attention weights, and the gradient of their scores."""
    grad, q, k, v, out = (x.to(lse.dtype) for x in (grad, q, k, v, out))
    for rows, scores in _scores(q, k, bias, causal, scale):
        weights, dout = (scores - lse[:, :, rows, None]).exp(), grad[:, :, rows]
        yield rows, weights, weights * (_times(dout, v.mT) - (dout * out[:, :, rows]).sum(-1, keepdim=True))


def _scores(
    q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, scale: float, softcap: float | None = None
) -> Iterator[tuple[slice, Tensor]]:
    batch, heads, queries, _ = q.shape
    step = max(1, _SCORES // (batch * heads * k.shape[2]))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        scores = _times(q[:, :, rows] * scale, k.mT)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if bias is not None:
            scores = scores + (bias if bias.shape[2] == 1 else bias[:, :, rows])
        if causal:
            future = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(
                k.shape[2] - queries + start + 1
            )
            scores = scores.masked_fill(future, -torch.inf)
        yield rows, scores


def _fold(x: Tensor, key_heads: int) -> Tensor:
    return x.reshape(x.shape[0], key_heads, -1, x.shape[3])


def _times(per_query_head: Tensor, per_key_head: Tensor) -> Tensor:
    return (_fold(per_query_head, per_key_head.shape[1]) @ per_key_head).view(*per_query_head.shape[:3], -1)
