"""The MLX backend, against `mx.fast.rope`."""

import mlx.core as mx
import numpy as np
import torch

import ropewalk as rw
from bench.report import agree, heading, race, row
from ropewalk.mlx import convert

THETA = 500_000.0


def _fast(x, offset):
    return mx.fast.rope(x, 128, traditional=False, base=THETA, scale=1.0, offset=offset)


def _tensor(array):
    return torch.from_numpy(np.array(array.astype(mx.float32))).double()


def _race(label, ours, tokens, dtype):
    q, k = (mx.random.normal((1, heads, tokens, 128)).astype(dtype) for heads in (32, 8))
    call, tolerance = ours(mx.arange(100, 100 + tokens)), 2e-3 if dtype == mx.float32 else 0.1
    agree("mx.fast.rope", [_tensor(_fast(x, 100)) for x in (q, k)], map(_tensor, call(q, k)), tolerance)
    race(label, lambda: mx.eval(call(q, k)), {"fast": lambda: mx.eval(_fast(q, 100), _fast(k, 100))}, rounds=3)


def mlx():
    rope = rw.rope(128, theta=THETA)
    rotate = convert(rope)
    heading(f"MLX {mx.__version__} on {mx.default_device()}", "tokens; 32+8 heads of 128", "ropewalk", "`mx.fast.rope`")
    # Past 32 MB of outputs, MLX on a CPU keeps no buffers for reuse, and page faults swamp both sides.
    for tokens, dtype in ((1, mx.float32), (512, mx.float32), (512, mx.bfloat16), (1024, mx.float32)):
        label = f"{tokens:,}, {str(dtype).rpartition('.')[2]}"
        _race(f"{label}, phases ready", lambda positions: rotate.phases(positions).rotate, tokens, dtype)
        _race(f"{label}, with phases", lambda positions: lambda q, k: rotate(q, k, positions), tokens, dtype)

    heading("MLX, largest error against float64", "256 positions up to", "ropewalk", "`mx.fast.rope`")
    q = mx.random.normal((1, 8, 256, 128), key=mx.random.key(0))
    for end in (256, 131_072, 10_000_000):
        with rw.backend("reference"):
            exact = rope(_tensor(q), torch.arange(end - 256, end))
        results = rotate(q, mx.arange(end - 256, end)), _fast(q, end - 256)
        row(f"{end:,}", *[f"{(_tensor(each) - exact).abs().max():.1e}" for each in results])
