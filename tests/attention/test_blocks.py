import random
from functools import partial

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from ropewalk.attention import _flash, _plain
from ropewalk.attention.blocks import attend, merge

from .dense import assert_same, attention, tensors, with_gradients


class CudaStandIn:
    """The memory-efficient kernel's conventions, on the CPU. It checks the code around the kernel, not the kernel."""

    @staticmethod
    def forward(q, k, v, bias, with_lse, dropout, causal, *, scale):
        assert q.shape[1] == k.shape[1]
        assert bias is None or (bias.stride(3) == 1 and not any(step % 8 for step in bias.stride()[:3]))
        out, lse = _plain.forward(q, k, v, bias, causal, scale)
        return out, torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=torch.inf), None, None

    @staticmethod
    def backward(grad, q, k, v, bias, out, lse, *rest, scale):
        assert not lse.shape[2] % 32
        return *_plain.backward(grad, q, k, v, out, lse[..., : q.shape[2]], bias, rest[-1], scale), None


@pytest.fixture(params=["fused", "plain", "cuda stand-in"])
def kernel(request, monkeypatch):
    if request.param == "cuda stand-in":
        monkeypatch.setattr(_flash, "cuda_attention", CudaStandIn.forward)
        monkeypatch.setattr(_flash, "cuda_attention_backward", CudaStandIn.backward)
        monkeypatch.setattr(_flash, "forward", _flash._cuda_forward)
        monkeypatch.setattr(_flash, "backward", _flash._cuda_backward)
    if request.param == "plain":
        monkeypatch.setattr(_plain, "_SCORES", 200)
        monkeypatch.setattr(_flash, "forward", _plain.forward)
        monkeypatch.setattr(_flash, "backward", _plain.backward)


@pytest.mark.usefixtures("kernel")
def test_random_cases_match_float64_with_gradients_of_both_outputs():
    draw = random.Random(0)
    for seed in range(120):
        torch.manual_seed(seed)
        batch, key_heads, group = (draw.randint(1, 3) for _ in range(3))
        queries, keys = draw.choice([0, 1, 1, 2, 7, 40]), draw.choice([0, 1, 7, 7, 40, 530])
        inputs = tensors(batch, key_heads * group, key_heads, queries, keys, 8, draw.choice([3, 8, 8, 20]), seed=seed)
        if draw.random() < 0.3:
            inputs = [x.mT.contiguous().mT for x in inputs]
        shape = [draw.choice([1, n]) for n in (batch, key_heads * group, queries, keys)][draw.randint(0, 2) :]
        visible = torch.rand(shape) < draw.choice([0.1, 0.7])
        bias = torch.randn(shape).masked_fill(~visible, -torch.inf)
        mask = draw.choice([None, visible, bias, bias.double(), bias.mT.contiguous().mT])
        options = {"causal": draw.random() < 0.5, "mask": mask, "scale": draw.choice([None, 0.2])}
        expected = with_gradients(partial(attention, **options), *inputs)
        assert_same(with_gradients(partial(attend, **options), *inputs), expected, 2e-5)
        assert_same(attend(*inputs, **options), expected[:2])


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.float16, 6e-3), (torch.bfloat16, 5e-2)],
)
def test_merged_parts_equal_the_whole_in_value_and_gradient(dtype, tolerance):
    inputs = tensors(2, 4, 2, 9, 30, dtype=dtype)
    mask = torch.ones(2, 1, 9, 30, dtype=torch.bool)
    mask[0, :, :, :10] = mask[1, :, 4] = False  # one part of a row is empty; all parts of a row are

    def in_parts(q, k, v):
        spans = slice(10), slice(10, 11), slice(11, 11), slice(11, 30)
        return merge(*(attend(q, k[:, :, s], v[:, :, s], mask=mask[..., s]) for s in spans))

    got = with_gradients(in_parts, *inputs)
    assert (got[0].dtype, got[1].dtype) == (dtype, torch.promote_types(dtype, torch.float32))
    assert not got[0][1, :, 4].any()
    assert (got[1][1, :, 4] == -torch.inf).all()
    assert_same(got, with_gradients(partial(attention, mask=mask), *inputs), tolerance)


def test_a_bias_gets_its_gradient():
    inputs = *tensors(2, 4, 2, 5, 9), torch.randn(4, 5, 9)
    got = with_gradients(lambda q, k, v, bias: attend(q, k, v, causal=True, mask=bias), *inputs)
    assert_same(got, with_gradients(lambda q, k, v, bias: attention(q, k, v, True, bias), *inputs))


def test_the_log_sum_exp_alone_has_a_gradient():
    inputs = tensors(1, 2, 1, 5, 9)
    got = with_gradients(lambda q, k: attend(q, k, inputs[2])[1], *inputs[:2])
    assert_same(got, with_gradients(lambda q, k: attention(q, k, inputs[2])[1], *inputs[:2]))


@pytest.mark.parametrize("queries", [1, 3])
def test_a_grouped_cache_is_not_copied(queries):
    q, k, v = tensors(1, 8, 2, queries, 20_000, 32)
    with torch.profiler.profile(profile_memory=True) as profile:
        attend(q, k, v, causal=True)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < k.nbytes / 10


def test_compiles_as_one_graph():
    inputs = tensors(2, 4, 2, 5, 9)
    options = {"causal": True, "mask": torch.arange(9) > 5}
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_same(*(with_gradients(partial(f, **options), *inputs) for f in (compiled, attention)))


@pytest.mark.parametrize("masked", [False, True])
def test_the_cuda_calls_fit_pytorch_s_signatures_and_shapes(monkeypatch, masked):
    monkeypatch.setattr(_flash, "_fits_cuda", lambda q, v: True)
    monkeypatch.delattr(_plain, "forward")
    monkeypatch.delattr(_plain, "backward")
    with FakeTensorMode():
        shapes = (2, 6, 5, 16), (2, 2, 11, 16), (2, 2, 11, 8)
        inputs = [torch.empty(shape, device="meta", dtype=torch.float16, requires_grad=True) for shape in shapes]
        mask = torch.ones(6, 5, 11, dtype=torch.bool, device="meta") if masked else None
        out, lse = attend(*inputs, causal=True, mask=mask)
        gradients = torch.autograd.grad(out.sum() + lse.sum(), inputs)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((2, 6, 5, 8), torch.float16, (2, 6, 5), torch.float32)
    assert tuple(gradient.shape for gradient in gradients) == shapes


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(4, 3, 8)}, ValueError, r"q has shape \(4, 3, 8\)"),
        ({"q": torch.ones(1, 3, 3, 8)}, ValueError, "q has 3 heads and k has 2"),
        ({"k": torch.ones(2, 2, 5, 8)}, ValueError, "one batch size"),
        ({"v": torch.ones(1, 2, 4, 8)}, ValueError, "same heads and tokens"),
        ({"v": torch.ones(1, 2, 5, 8).half()}, TypeError, "one dtype"),
        ({"v": torch.ones(1, 2, 5, 8, device="meta")}, ValueError, "one device"),
        ({"k": [1.0]}, TypeError, "k is list"),
        ({"mask": torch.ones(3, 5, dtype=torch.long)}, TypeError, "mask is torch.int64"),
        ({"mask": torch.ones(5, 3)}, ValueError, r"broadcast to \(1, 4, 3, 5\)"),
        ({"scale": torch.nan}, ValueError, "scale=nan"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        attend(**dict(zip("qkv", tensors(1, 4, 2, 3, 5), strict=True)) | change)


def test_merge_refuses_what_is_not_parts_for_the_same_queries():
    part = attend(*tensors(1, 2, 2, 3, 5))
    with pytest.raises(ValueError, match="no parts"):
        merge()
    with pytest.raises(TypeError, match=r"parts\[0\] is not"):
        merge(*part)
    with pytest.raises(ValueError, match=r"parts\[1\] has shapes"):
        merge(part, attend(*tensors(1, 2, 2, 1, 5)))
