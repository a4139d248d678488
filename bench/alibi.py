"""ALiBi beside a dense bias and compiled FlexAttention, and its growth up to a million tokens."""

import subprocess
import sys
import time

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import ropewalk as rw
from bench.report import agree, heading, race, row
from ropewalk._timing import duration

HEADS, DIM = 8, 64


def _inputs(queries, keys, batch=1, heads=HEADS, key_heads=HEADS, dim=DIM):
    torch.manual_seed(0)
    return torch.randn(batch, heads, queries, dim), *torch.randn(2, batch, key_heads, keys, dim)


def dense_bias(slopes, queries, keys, key_mask):
    ahead = torch.arange(keys, dtype=torch.float32, device=slopes.device)
    ahead = ahead - ahead[keys - queries :, None]
    ahead = ahead.masked_fill_(ahead > 0, -torch.inf)[None, None]
    if key_mask is not None:
        ahead = torch.where(key_mask[:, None, None], ahead, -torch.inf)
    return slopes[:, None, None] * ahead


def _against_dense(label, q, k, v, key_mask=None, training=False, **options):
    shape = rw.alibi_slopes(q.shape[1]), q.shape[2], k.shape[2], key_mask
    ready = dense_bias(*shape)
    inputs = [x.requires_grad_(training) for x in (q, k, v)]

    def finish(out):
        return torch.autograd.grad(out.sum(), inputs) if training else [out]

    def ours():
        return finish(rw.alibi_attention(q, k, v, key_mask=key_mask))

    def dense(bias):
        return finish(scaled_dot_product_attention(q, k, v, bias, enable_gqa=True))

    def unfused():
        keys, values = (x.repeat_interleave(group, 1) if group > 1 else x for x in (k, v))
        return finish((q * q.shape[3] ** -0.5 @ keys.mT).add_(ready).softmax(3) @ values)

    group = q.shape[1] // k.shape[1]
    peers = {"unfused": unfused, "built": lambda: dense(dense_bias(*shape)), "ready": lambda: dense(ready)}
    for name, peer in peers.items():
        # Unfused, a query that sees only padding gives NaN.
        agree(name, [x.nan_to_num() for x in peer()], ours(), 1e-4 if training else 1e-5)
    race(label, ours, peers, **options)


def left_padding(batch, keys):
    return torch.arange(keys) >= torch.arange(batch)[:, None] * (keys // (2 * batch))


def dense():
    heading("ALiBi beside a dense bias", "case", "ropewalk", "unfused", "fused, with building the bias", "fused alone")
    for tokens in (16, 128, 512, 2048, 6144, 8192):
        _against_dense(f"{tokens:,} tokens", *_inputs(tokens, tokens), rounds=3)
    _against_dense("4 x 1,024 tokens, left padding", *_inputs(1024, 1024, 4), left_padding(4, 1024), rounds=3)
    _against_dense("4,096 tokens, with backward", *_inputs(4096, 4096), training=True, rounds=3)
    for keys in (128, 2048, 32_768):
        _against_dense(f"1 token after {keys:,}", *_inputs(1, keys))
    _against_dense("4 x 1 token after 2,048, left padding", *_inputs(1, 2048, 4), left_padding(4, 2048))
    _against_dense("1 token after 8,192, 32+8 heads of 128", *_inputs(1, 8192, 1, 32, 8, 128))


def flex(tokens=32_768):
    heading("ALiBi beside FlexAttention", "case", "ropewalk", "compiled FlexAttention")
    q, k, v = _inputs(tokens, tokens)
    slopes = rw.alibi_slopes(HEADS)
    causal = torch.compile(create_block_mask)(lambda b, h, i, j: i >= j, None, None, tokens, tokens, device="cpu")
    compiled = torch.compile(flex_attention)

    def peer():
        return compiled(q, k, v, lambda score, b, h, i, j: score + slopes[h] * (j - i), causal)

    agree("FlexAttention", [peer()], [rw.alibi_attention(q, k, v)], 1e-5)
    race(f"{tokens:,} tokens", lambda: rw.alibi_attention(q, k, v), {"flex": peer}, rounds=1)


def _sampled_error(q, k, v, out, rows):
    """Against the definition in float64, over every key."""
    worst = 0.0
    for head, slope in enumerate(rw.alibi_slopes(HEADS).tolist()):
        ahead = torch.arange(k.shape[2], dtype=torch.float64) - rows[:, None]
        scores = q[0, head, rows].double() @ k[0, head].double().T / DIM**0.5 + slope * ahead
        exact = scores.masked_fill_(ahead > 0, -torch.inf).softmax(1) @ v[0, head].double()
        agree("float64 attention", [exact], [out[0, head, rows]], 1e-5)
        worst = max(worst, (exact - out[0, head, rows]).abs().max().item())
    return worst


def _one_length(tokens):
    import resource

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    rw.alibi_attention(*_inputs(1024, 1024))
    before = peak()
    q, k, v = _inputs(tokens, tokens)
    start = time.perf_counter()
    out = rw.alibi_attention(q, k, v)
    seconds, memory = time.perf_counter() - start, peak() - before
    rows = torch.cat([torch.tensor([0, tokens - 1]), torch.randint(tokens, (14,))])
    error = _sampled_error(q, k, v, out, rows)
    row(f"{tokens:,}", duration(seconds), f"{memory / 1e6:,.0f} MB", f"{4 * q.nbytes / 1e6:,.0f} MB", f"{error:.1e}")


def growth(lengths=(30_000, 120_000)):
    heading("ALiBi by length", "tokens", "time", "peak memory", "q, k, v and output", "error of 16 rows")
    for tokens in lengths:  # a new process each, for its peak memory
        subprocess.run([sys.executable, "-c", f"import bench.alibi as b; b._one_length({tokens})"], check=True)


def alibi():
    growth()  # first, because a child process starts with its parent's peak memory
    dense()
    flex()


def alibi_million():
    """Needs 11 GB of memory."""
    growth((1_048_576,))
