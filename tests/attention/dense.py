"""Attention from its definition, in float64."""

import torch


def tensors(batch, heads, key_heads, queries, keys, dim=8, value_dim=None, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (heads, queries, dim), (key_heads, keys, dim), (key_heads, keys, value_dim or dim)
    return [torch.randn(batch, *shape, generator=generator).to(dtype) for shape in shapes]


def distances(queries, keys):
    return torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)


def attention(q, k, v, causal=False, mask=None, scale=None):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (scale or q.shape[3] ** -0.5)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.double()
    if causal:
        scores = scores.masked_fill(distances(q.shape[2], k.shape[2]) < 0, -torch.inf)
    blind = (scores == -torch.inf).all(3, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    return (scores.softmax(3) @ v).masked_fill(blind, 0), scores.logsumexp(3).masked_fill(blind[..., 0], -torch.inf)


def with_gradients(function, *inputs):
    """The outputs, then the inputs' gradients of a fixed random weighting of them."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    loss = sum((x.masked_fill(x.isinf(), 0) * torch.randn(x.shape, generator=generator)).sum() for x in outputs)
    return *outputs, *torch.autograd.grad(loss, inputs)


def assert_same(got, expected, tolerance=1e-5):
    for one, other in zip(got, expected, strict=True):
        torch.testing.assert_close(one.double(), other.double(), atol=tolerance, rtol=tolerance)


def alibi(q, k, v, slopes, causal=True, key_mask=None, scale=None):
    bias = -slopes.double()[:, None, None] * distances(q.shape[2], k.shape[2]).abs()
    if key_mask is not None:
        bias = bias.masked_fill(key_mask[:, None, None] == 0, -torch.inf)
    return attention(q, k, v, causal, bias, scale)[0]
