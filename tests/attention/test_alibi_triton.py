"""The Triton kernel of ALiBi: on a GPU where there is one, and otherwise in Triton's interpreter."""

import random
from functools import partial

import pytest
import torch

import ropewalk as rw

from . import test_alibi as shared
from .dense import alibi, assert_same, tensors, with_gradients

pytest.importorskip("triton")
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


@pytest.fixture
def launches(monkeypatch):
    """Brings bounds and spans within reach of short inputs."""
    from ropewalk.kernels.gpu import alibi as module

    monkeypatch.setattr(module, "_UNBOUNDED_KEYS", 100)
    monkeypatch.setattr(module, "_PARTS", 2)
    monkeypatch.setattr(module, "_SHORTEST_SPAN", 64)
    return module


def kernel(*inputs, **options):
    """Takes and returns CPU tensors."""
    options = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in options.items()}
    with rw.backend("triton"):
        return rw.alibi_attention(*(x.to(DEVICE) for x in inputs), **options).cpu()


@pytest.mark.usefixtures("launches")
@pytest.mark.parametrize("seed", range(40 if ON_GPU else 8))
def test_random_cases_match_float64_with_gradients(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, key_heads, group = (draw.randint(1, 2) for _ in range(3))
    keys = draw.choice([1, 9, 64, 131, 270, 270])
    queries = draw.choice([keys if keys < 200 else 90, 1, 5, 70])
    dim = draw.choice([8, 40])
    inputs = tensors(batch, key_heads * group, key_heads, queries, keys, dim, draw.choice([dim, 5]), seed=seed)
    if draw.random() < 0.3:
        inputs = [x.transpose(1, dim).contiguous().transpose(1, dim) for x, dim in zip(inputs, (2, 3, 2), strict=True)]
    inputs.append(torch.tensor([draw.choice([0.0, 0.01, 0.3, 0.7, 3.1, 40.0]) for _ in range(key_heads * group)]))
    options = {"causal": seed % 2 == 0, "key_mask": shared.random_mask(draw, batch, keys) if seed % 4 > 1 else None}
    got = with_gradients(lambda *x: kernel(*x[:3], slopes=x[3], **options), *inputs)
    expected = with_gradients(partial(alibi, **options), *inputs)
    assert_same(got[:4], expected[:4], 2e-5)
    assert_same(got[4:], expected[4:], 3e-3)  # a sum over all the scores, each times its distance


@pytest.mark.usefixtures("launches")
@pytest.mark.parametrize(("causal", "holes"), [(True, False), (False, True)])
@pytest.mark.parametrize("spoil", shared.SPOILERS)
def test_far_keys_that_matter_are_kept(spoil, causal, holes):
    (q, k, v), slopes = tensors(1, 1, 1, 400, 400), torch.tensor([0.5])
    spoil(q, k, v)
    q, key_mask = q if ON_GPU else q[:, :, 280:], (torch.arange(400) % 7 != 0)[None] if holes else None
    got = kernel(q, k, v, slopes=slopes, causal=causal, key_mask=key_mask)
    size = alibi(q, k, v.abs(), slopes, causal, key_mask).amax(3, keepdim=True)
    assert ((got - alibi(q, k, v, slopes, causal, key_mask)).abs() <= 1e-4 * size + 1e-12).all()


def test_the_reach_is_short_whatever_the_keys_share(launches):
    q, k, v = (x.to(DEVICE) for x in tensors(1, 2, 2, 40, 2000))
    reach = launches.forward(q, k + 100, v, torch.tensor([1 / 2, 1 / 16], device=DEVICE), None, None, True, 8**-0.5)[2]
    assert 17 * 2 < reach[0, 0] < 40 * 2
    assert 17 * 16 < reach[0, 1] < 40 * 16


@pytest.mark.usefixtures("launches")
def test_a_far_nan_or_a_negative_slope_is_not_hidden():
    q, k, v = tensors(1, 3, 3, 20, 300)
    k[0, 0, 1, 0] = torch.nan
    out = kernel(q, k, v, slopes=torch.tensor([5.0, -1, 5], requires_grad=True))
    assert [bool(head.isnan().all()) for head in out[0]] == [True, True, False]


@pytest.mark.skipif(not ON_GPU, reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 5e-3), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize(("queries", "keys", "dim"), [(2100, 2100, 64), (700, 3000, 128), (3, 9000, 80)])
@pytest.mark.parametrize("causal", [True, False])
def test_real_sizes_in_every_dtype(dtype, tolerance, queries, keys, dim, causal):
    inputs = tensors(1, 6, 2, queries, keys, dim, dtype=dtype)
    got = with_gradients(partial(kernel, causal=causal), *inputs)
    assert_same(got, with_gradients(partial(alibi, slopes=rw.alibi_slopes(6), causal=causal), *inputs), tolerance)


@pytest.mark.skipif(not ON_GPU, reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("queries", [1, 1500])
def test_a_cuda_graph_and_a_compiled_one(queries):
    q, k, v = (x.cuda() for x in tensors(2, 4, 2, queries, 5000, 64, dtype=torch.float16))
    call = partial(rw.alibi_attention, key_mask=torch.arange(5000).cuda() >= torch.tensor([[0], [70]]).cuda())
    call(q, k, v)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call(q, k, v)
    k *= 3
    graph.replay()
    assert torch.equal(out, call(q, k, v))
    assert torch.equal(out, torch.compile(call, fullgraph=True)(q, k, v))
