"""ALiBi and grouped attention on a GPU, beside PyTorch's fused kernels and compiled FlexAttention."""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import ropewalk as rw
from bench import peers
from bench.alibi import dense_bias, left_padding
from bench.report import agree, heading, race
from ropewalk.attention.grouped import GroupedAttention, Grouping

LARGEST_BIAS = 1 << 32  # numbers
SMALL, LARGE = (8, 8, 64), (32, 8, 128)  # heads, key heads, dim
# Batch, queries, keys, heads, and whether there is a backward pass.
CASES = [
    (1, 512, 512, SMALL, False),
    (1, 8192, 8192, SMALL, False),
    (1, 32_768, 32_768, SMALL, False),
    (1, 1_048_576, 1_048_576, SMALL, False),
    (1, 32_768, 32_768, LARGE, False),
    (4, 4096, 4096, LARGE, False),
    (1, 16_384, 16_384, LARGE, True),
    (1, 1, 2048, LARGE, False),
    (1, 1, 32_768, LARGE, False),
    (4, 1, 8192, LARGE, False),
]


def gpu_attention():
    if not torch.cuda.is_available():
        return print("\nThere is no CUDA device, so the GPU benchmark did not run.")
    columns = ("batch x queries x keys, q+k heads, dim", "ropewalk")
    heading("GPU: ALiBi", *columns, "compiled FlexAttention", "fused, with building the bias", "fused alone")
    for case in CASES:
        _alibi(*case)
    heading("GPU: grouped attention, trained to 8,192", *columns, "plain causal attention")
    for queries in (32_768, 1):
        _grouped(queries)


def _inputs(batch, queries, keys, sizes):
    heads, key_heads, dim = sizes
    shapes = (heads, queries), (key_heads, keys), (key_heads, keys)
    tensors = [torch.randn(batch, *shape, dim, dtype=torch.bfloat16, device="cuda") for shape in shapes]
    return f"{batch} x {queries:,} x {keys:,}, {heads}+{key_heads}, {dim}", tensors


def _alibi(batch, queries, keys, sizes, training):
    label, inputs = _inputs(batch, queries, keys, sizes)
    q, k, v = (x.requires_grad_(training) for x in inputs)
    slopes, past = rw.alibi_slopes(sizes[0], device="cuda"), keys - queries
    key_mask = left_padding(batch, keys).cuda() if batch > 1 else None
    gradient = torch.randn_like(q) / 4

    def finish(out):
        return torch.autograd.grad(out, inputs, gradient) if training else [out]

    def visible(b, h, i, j):
        return i + past >= j if key_mask is None else (i + past >= j) & key_mask[b, j]

    def bias():
        return dense_bias(slopes, queries, keys, key_mask).to(q.dtype)

    def dense(bias):
        return finish(scaled_dot_product_attention(q, k, v, bias, enable_gqa=True))

    def score(product, b, h, i, j):
        return product + slopes[h] * (j - i - past)

    flex = peers.compiled(flex_attention)
    blocks = torch.compile(create_block_mask, dynamic=False)(visible, batch, None, queries, keys, device="cuda")
    others = {"flex": lambda: finish(flex(q, k, v, score, blocks, enable_gqa=True)), "built": None, "ready": None}
    if q[..., 0].numel() * keys <= LARGEST_BIAS:
        ready = bias()
        others |= {"built": lambda: dense(bias()), "ready": lambda: dense(ready)}

    def ours():
        return finish(rw.alibi_attention(q, k, v, key_mask=key_mask))

    # The peers differ on queries that see only padding.
    kept = slice(queries // 2 if batch > 1 else 0, None)
    for name, call in others.items():
        if call:
            agree(name, *([x[:, :, kept] for x in each()] for each in (call, ours)), 0.07)
    label += ", left padding" * (batch > 1) + ", with backward" * training
    race(label, ours, others, rounds=1 if keys > 100_000 else 5)


def _grouped(queries):
    label, (q, k, v) = _inputs(1, queries, 32_768, LARGE)
    grouped = GroupedAttention(rw.rope(128), Grouping(8192))

    def plain(q, k, v):
        return scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=True)

    within = [x[:, :, :8192] for x in (q, k, v)]
    agree("plain attention", [plain(*within)], [grouped(*within)], 0.07)
    race(label, lambda: grouped(q, k, v), {"plain": lambda: plain(q, k, v)})
