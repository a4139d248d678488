"""Arithmetic that the transformer, its heads and the upsampler share."""

import math

import torch
from torch import Tensor

_FEW_ROWS = 64
_HAS_MKL = torch.backends.mkl.is_available()  # other builds run a batch of products one by one


def rms(x: Tensor, eps: float = 2**-23) -> Tensor:
    """The norm without a weight. Its epsilon is float32's in every dtype, and not the config's `norm_eps`."""
    if not x.is_cpu:
        return torch.rms_norm(x, x.shape[-1:], eps=eps)
    # Which is not fused on a CPU, where this takes fewer passes.
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return (x * torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()).to(x.dtype)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for `[rows, channels]`."""
    rows, channels = x.shape
    if rows > _FEW_ROWS or not (_HAS_MKL and x.is_cpu and x.dtype is torch.float32):
        return x @ weight.T
    # With few rows, the speed is that of reading the weights, which MKL may do on one thread, or repack first. A batch
    # of small products avoids both. Each takes rows from far apart, so that together they make a few long streams.
    streams = math.gcd(weight.shape[0], 4 if rows <= 4 else 16)
    pieces = weight.view(streams, -1, channels).permute(1, 2, 0)
    return torch.bmm(x.expand(pieces.shape[0], -1, -1), pieces).permute(1, 2, 0).contiguous().view(rows, -1)


def squared_relu(x: Tensor) -> Tensor:
    return x.relu().square_()


def finite(x: Tensor) -> Tensor:
    """For logits, which would otherwise turn into confident nonsense."""
    if not math.isfinite(x.sum(dtype=torch.float32)):
        raise ValueError("the model's output is not finite: its weights are damaged, or it overflows float16")
    return x
