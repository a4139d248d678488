"""Attention that returns its log-sum-exp, so that parts over different keys can be joined exactly."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import logsigmoid, pad

from ropewalk._checks import flag, positive
from ropewalk.attention import _flash, _plain
from ropewalk.kernels.geometry import DTYPES, table_dtype

Part = tuple[Tensor, Tensor]


def attend(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, mask: Tensor | None = None, scale: float | None = None
) -> Part:
    """softmax(scale * q k^T + mask) v, and the log-sum-exp of each row of scores. Both are differentiable.

    `q` is `[batch, heads, queries, dim]`; `k` and `v` are `[batch, key_heads, keys, dim]`, and consecutive query
    heads share a key head. With `causal`, the queries are the last tokens. `mask` broadcasts to
    `[batch, heads, queries, keys]`: True where a key is visible, or numbers to add to the scores. `scale` defaults to
    1 / sqrt(dim). The log-sum-exp is `[batch, heads, queries]`, in float32 (float64 for float64). A query that sees
    no key gives zeros and -inf.

    >>> q = k = v = torch.zeros(1, 1, 3, 8)
    >>> attend(q, k, v, causal=True)[1].exp().round()
    tensor([[[1., 2., 3.]]])
    """
    q, k, v, scale = checked(q, k, v, scale)
    queries, keys, causal = q.shape[2], k.shape[2], flag("causal", causal)
    bias = None if mask is None else _bias(mask, q, keys)
    if not q.numel() or not keys:
        return nothing(q, k, v)
    if not causal or queries == 1:
        return _block(q, k, v, bias, False, scale)
    if queries == keys:
        return _block(q, k, v, bias, True, scale)
    # The kernels' causal mask starts at the first key, so the last tokens' own square is a block of its own.
    past = keys - queries
    if past < 0:
        bias = bias if bias is None or bias.shape[2] == 1 else bias[:, :, -past:]
        out, lse = _block(q[:, :, -past:], k, v, bias, True, scale)
        return pad(out, (0, 0, -past, 0)), pad(lse, (-past, 0), value=-torch.inf)
    return merge(
        *(
            _block(q, k[:, :, span], v[:, :, span], None if bias is None else bias[..., span], square, scale)
            for span, square in ((slice(past), False), (slice(past, None), True))
        )
    )


def merge(*parts: Part) -> Part:
    """Joins `(out, lse)` pairs for the same queries and disjoint keys into the pair for all the keys.

    >>> q, k, v = torch.randn(3, 1, 2, 6, 8)
    >>> out, lse = merge(attend(q, k[:, :, :4], v[:, :, :4]), attend(q, k[:, :, 4:], v[:, :, 4:]))
    >>> torch.allclose(out, attend(q, k, v)[0], atol=1e-5)
    True
    """
    if not parts:
        raise ValueError("merge got no parts; pass one or more (out, lse) pairs from attend")
    for index, part in enumerate(parts):
        if not (isinstance(part, tuple | list) and len(part) == 2 and all(isinstance(x, Tensor) for x in part)):
            raise TypeError(f"parts[{index}] is not an (out, lse) pair; call merge(attend(...), attend(...))")
        if part[0].shape != parts[0][0].shape or part[1].shape != part[0].shape[:-1]:
            raise ValueError(
                f"parts[{index}] has shapes {tuple(part[0].shape)} and {tuple(part[1].shape)}; every part needs"
                f" {tuple(parts[0][0].shape)} and {tuple(parts[0][0].shape[:-1])}, for the same queries"
            )
    total, lse = parts[0]
    for out, other in parts[1:]:
        lead = (lse - other).nan_to_num(0)  # two empty parts tie
        share = lead.unsqueeze(-1)
        total = torch.addcmul(total * share.sigmoid(), out, share.neg().sigmoid())
        lse = torch.maximum(lse, other) - logsigmoid(lead.abs())  # logaddexp, whose gradient would be NaN at such a tie
    return total.to(parts[0][0].dtype), lse


def checked(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, Tensor, Tensor, float]:
    """The arguments that every attention takes, cast as autocast asks. The kernels themselves trust the shapes."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor) or x.dtype not in DTYPES:
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{name} is {found}; pass a float32, bfloat16, float16 or float64 tensor")
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; pass [batch, heads, tokens, head_dim]")
    (batch, heads, _, dim), (key_batch, key_heads, keys, key_dim) = q.shape, k.shape
    if batch != key_batch or dim != key_dim or not dim or not v.shape[3] or v.shape[:3] != (batch, key_heads, keys):
        raise ValueError(
            f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}; all need one batch size,"
            " q and k one head_dim above 0, and k and v the same heads and tokens"
        )
    if not key_heads or heads % key_heads:
        raise ValueError(f"q has {heads} heads and k has {key_heads}; q's must be a multiple of k's")
    device = q.device
    if k.device != device or v.device != device:
        raise ValueError(f"q, k and v are on {device}, {k.device} and {v.device}; move them to one device")
    kind = "cpu" if q.is_cpu else device.type
    if kind != "meta" and q.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        q, k, v = (x.to(torch.get_autocast_dtype(kind)) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; cast them to one dtype")
    return q, k, v, dim**-0.5 if scale is None else positive("scale", scale)


def nothing(q: Tensor, k: Tensor, v: Tensor) -> Part:
    """The result for no queries or no keys, on which the kernels crash. It stays in the graph, with zero gradients."""
    zero = q[:0].sum() + k[:0].sum() + v[:0].sum()
    lse = q.new_full(q.shape[:3], -torch.inf, dtype=table_dtype(q.dtype))
    return q.new_zeros(*q.shape[:3], v.shape[3]) + zero, lse + zero


def needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _bias(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    if not isinstance(mask, Tensor) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"mask is {found}; pass a bool tensor (True where visible) or a floating-point bias")
    full = (*q.shape[:3], keys)
    if mask.ndim > 4 or any(n not in (1, m) for n, m in zip(mask.shape[::-1], full[::-1], strict=False)):
        raise ValueError(f"mask has shape {tuple(mask.shape)}; it must broadcast to {full}")
    if mask.device != q.device:
        raise ValueError(f"mask is on {mask.device}; move it to {q.device}")
    mask = mask[(None,) * (4 - mask.ndim)]
    if mask.dtype == torch.bool:
        mask = torch.full_like(mask, -torch.inf, dtype=q.dtype).masked_fill_(mask, 0)
    elif mask.dtype != q.dtype:
        mask = mask.to(table_dtype(q.dtype))
    return mask.expand(-1, -1, -1, keys)


def _block(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Part:
    out, lse = fused(q, k, v, bias, causal, scale)
    if bias is None:
        return out, lse
    if causal:
        seen, first = (bias != -torch.inf).max(3)
        blind = ~seen | (first > torch.arange(q.shape[2], device=q.device))
    else:
        blind = bias.amax(3) == -torch.inf
    return out, lse.masked_fill(blind, -torch.inf)


def fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Part:
    """`_flash.forward`, with gradients."""
    batch, heads, queries, dim = q.shape
    key_heads = k.shape[1]
    if queries == 1 and heads > key_heads:
        # A group's heads become the rows of one head, which reads its keys once.
        if bias is not None and bias.shape[1] > 1:
            bias = bias.reshape(bias.shape[0], key_heads, -1, bias.shape[3])
        out, lse = fused(q.reshape(batch, key_heads, -1, dim), k, v, bias, False, scale)
        return out.reshape(batch, heads, 1, -1), lse.reshape(batch, heads, 1)
    if bias is not None and needs_grad(bias):
        return _plain.forward(q, k, v, bias, causal, scale)  # the fused kernels give a bias no gradient
    return (_Block.apply if needs_grad(q, k, v) else _flash.forward)(q, k, v, bias, causal, scale)


class _Block(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Part:
        out, lse = _flash.forward(q, k, v, bias, causal, scale)
        return out, lse  # vmap's rule cannot take the kernel's named tuple

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Part) -> None:
        ctx.save_for_backward(*inputs[:4], *output)
        ctx.options = inputs[4:]
        ctx.set_materialize_grads(False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, bias, out, lse = ctx.saved_tensors
        channels = v.shape[3]
        grad = torch.zeros_like(out) if grad is None else grad
        if lse_grad is not None:
            # The kernels use `out` only in dscores = weights * (grad . v - grad . out), and the log-sum-exp adds
            # weights * lse_grad. So one more channel, with v = 0, grad = 1 and out = -lse_grad, supplies it.
            extra = _flash.ALIGNMENT
            v, grad = pad(v, (0, extra)), pad(grad, (0, extra), value=1)
            out = torch.cat([out, pad(-lse_grad[..., None].to(out.dtype), (0, extra - 1))], 3)
        dq, dk, dv = _flash.backward(grad, q, k, v, out, lse.masked_fill(lse == -torch.inf, 0), bias, *ctx.options)
        return dq, dk, dv[..., :channels], None, None, None
