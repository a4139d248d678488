import random
from functools import partial

import pytest
import torch

import ropewalk as rw
from tests.attention.dense import alibi, assert_same, attention, tensors, with_gradients

TOLERANCES = {torch.float64: 1e-11, torch.float32: 3e-5, torch.float16: 8e-3, torch.bfloat16: 6e-2}


def on_gpu(function, **options):
    """`function`, taking and returning CPU tensors."""
    options = {name: x.cuda() if torch.is_tensor(x) else x for name, x in options.items()}

    def call(*inputs):
        outputs = function(*(x.cuda() for x in inputs), **options)
        return outputs.cpu() if torch.is_tensor(outputs) else tuple(x.cpu() for x in outputs)

    return call


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("masking", ["none", "bool", "bias"])
def test_attend_matches_float64_with_gradients_of_both_outputs(dtype, masking):
    draw = random.Random(0)
    for seed in range(40):
        batch, key_heads, group = (draw.randint(1, 3) for _ in range(3))
        queries, keys = draw.choice([0, 1, 1, 2, 7, 40, 200]), draw.choice([0, 1, 7, 7, 40, 530])
        dim = draw.choice([8, 20, 64, 128, 256])
        value_dim = draw.choice([dim, dim, 3, 16])
        inputs = tensors(batch, key_heads * group, key_heads, queries, keys, dim, value_dim, dtype, seed)
        if draw.random() < 0.3:
            inputs = [x.mT.contiguous().mT for x in inputs]
        shape = [draw.choice([1, n]) for n in (batch, key_heads * group, queries, keys)]
        visible = torch.rand(shape) < draw.choice([0.1, 0.7])
        mask = {"none": None, "bool": visible, "bias": torch.randn(shape).to(dtype).masked_fill(~visible, -torch.inf)}
        options = {"causal": draw.random() < 0.5, "mask": mask[masking]}
        expected = with_gradients(partial(attention, **options), *inputs)
        assert_same(with_gradients(on_gpu(rw.attend, **options), *inputs), expected, TOLERANCES[dtype])
        assert_same(on_gpu(rw.attend, **options)(*inputs), expected[:2], TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_float32_bias_is_not_rounded_to_the_queries_dtype(dtype):
    inputs, mask = tensors(1, 2, 2, 5, 40, 16, dtype=dtype), 3000 + torch.randn(5, 40)
    assert_same(on_gpu(rw.attend, mask=mask)(*inputs)[:1], attention(*inputs, mask=mask)[:1], TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("queries", [1, 600])
def test_alibi_in_heads_too_wide_for_the_triton_kernel(dtype, queries):
    inputs = tensors(2, 4, 2, queries, 1100, 160, dtype=dtype)
    options = {"slopes": rw.alibi_slopes(4), "key_mask": torch.arange(1100) >= torch.tensor([[0], [600]])}
    got = with_gradients(on_gpu(rw.alibi_attention, **options), *inputs)
    assert_same(got, with_gradients(partial(alibi, **options), *inputs), TOLERANCES[dtype])


def test_compiled_attend():
    inputs = tensors(2, 4, 2, 50, 90, 64, dtype=torch.float16)
    got = with_gradients(on_gpu(torch.compile(rw.attend, fullgraph=True), causal=True), *inputs)
    assert_same(got, with_gradients(partial(attention, causal=True), *inputs), TOLERANCES[torch.float16])
