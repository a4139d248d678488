"""One block of attention and its gradients, on PyTorch's fused kernels where there is one.

Nothing here checks its arguments or records a graph. `causal` needs as many queries as keys. `bias` is
four-dimensional and broadcasts. A row with no visible key gives zeros, but the kernels disagree on its log-sum-exp.
`backward` takes the output and log-sum-exp of the whole row, of which this block may be only a part.
"""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import pad

from ropewalk._torch_private import (
    cpu_attention,
    cpu_attention_backward,
    cuda_attention,
    cuda_attention_backward,
    cuda_flash_attention,
)
from ropewalk.attention import _plain

Gradients = tuple[Tensor, Tensor, Tensor]

ALIGNMENT = 8  # of channels and of the bias's strides, on CUDA
_CUDA_ROWS = 32  # the CUDA kernel pads its log-sum-exp to a multiple of this


def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    if q.is_cpu and q.shape[3] == v.shape[3]:
        return cpu_attention(_rows(q), _rows(k), _rows(v), 0.0, causal, attn_mask=_cpu_bias(bias), scale=scale)
    if q.is_cpu:
        channels, width = v.shape[3], max(q.shape[3], v.shape[3])
        out, lse = forward(_widen(q, width), _widen(k, width), _widen(v, width), bias, causal, scale)
        return out[..., :channels], lse
    return (_cuda_forward if _fits_cuda(q, v) else _plain.forward)(q, k, v, bias, causal, scale)


def _cuda_forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    k, v = _aligned(k), _aligned(v)
    if bias is None and q.is_cuda and can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, causal, True)):
        return cuda_flash_attention(_aligned(q), k, v, 0.0, causal, scale=scale)[:2]
    if bias is not None and bias.dtype != q.dtype:  # the kernel would have the bias rounded to q's dtype
        out, lse = _cuda_forward(q.float(), k.float(), v.float(), bias, causal, scale)
        return out.to(q.dtype), lse
    parts = [
        cuda_attention(_aligned(q[:, heads]), k, v, _cuda_bias(bias, q, k, heads), True, 0.0, causal, scale=scale)
        for heads in _group_members(q, k)
    ]
    return _regroup([part[0] for part in parts]), _regroup([part[1][..., : q.shape[2]] for part in parts])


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
) -> Gradients:
    if q.is_cpu:
        width = max(q.shape[3], v.shape[3])
        # A list, as torch 2.14's compiler cannot trace a generator here.
        dq, dk, dv = cpu_attention_backward(
            *[_widen(x, width) for x in (grad, q, k, v, out)], lse, 0.0, causal, attn_mask=_cpu_bias(bias), scale=scale
        )
        return dq[..., : q.shape[3]], dk[..., : q.shape[3]], dv[..., : v.shape[3]]
    return (_cuda_backward if _fits_cuda(q, v) else _plain.backward)(grad, q, k, v, out, lse, bias, causal, scale)


def _cuda_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> Gradients:
    if bias is not None and bias.dtype != q.dtype:
        dq, dk, dv = _cuda_backward(
            grad.float(), q.float(), k.float(), v.float(), out.float(), lse, bias, causal, scale
        )
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)
    k, v = _aligned(k), _aligned(v)
    lse = pad(lse, (0, -q.shape[2] % _CUDA_ROWS), value=torch.inf)
    no_seed = torch.zeros((), dtype=torch.int64)
    parts = [
        cuda_attention_backward(
            *(_token_major(grad[:, heads]), _aligned(q[:, heads]), k, v, _cuda_bias(bias, q, k, heads)),
            *(_token_major(out[:, heads]), lse[:, heads].contiguous(), no_seed, no_seed, 0.0),
            [True, True, True, False],
            causal,
            scale=scale,
        )
        for heads in _group_members(q, k)
    ]
    of_q, of_k, of_v, _ = zip(*parts, strict=True)
    return _regroup(list(of_q)), sum(of_k[1:], of_k[0]), sum(of_v[1:], of_v[0])


def _rows(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)


def _widen(x: Tensor, width: int) -> Tensor:
    return _rows(x if x.shape[3] == width else pad(x, (0, width - x.shape[3])))


def _cpu_bias(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else _rows(bias)


def _fits_cuda(q: Tensor, v: Tensor) -> bool:
    return (
        q.is_cuda
        and torch.version.hip is None
        and q.dtype != torch.float64
        and q.shape[3] % ALIGNMENT == v.shape[3] % ALIGNMENT == 0
    )


def _group_members(q: Tensor, k: Tensor) -> list[slice]:
    """The CUDA kernel wants one query head for each key head, so it is called once for each member of a group."""
    group = q.shape[1] // k.shape[1]
    return [slice(member, None, group) for member in range(group)]


def _regroup(members: list[Tensor]) -> Tensor:
    return members[0] if len(members) == 1 else torch.stack(members, 2).flatten(1, 2)


def _aligned(x: Tensor) -> Tensor:
    offset = 0 if torch.compiler.is_compiling() else x.storage_offset()  # reading it would break the graph
    if x.stride(3) == 1 and not any(step % ALIGNMENT for step in (*x.stride()[:3], offset)):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _token_major(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _cuda_bias(bias: Tensor | None, q: Tensor, k: Tensor, heads: slice) -> Tensor | None:
    if bias is None:
        return None
    keys = k.shape[2]
    bias = bias if bias.shape[1] == 1 else bias[:, heads]
    padded = q.new_empty(*bias.shape[:3], keys + -keys % ALIGNMENT)[..., :keys].copy_(bias)
    return padded.expand(q.shape[0], k.shape[1], q.shape[2], keys)
