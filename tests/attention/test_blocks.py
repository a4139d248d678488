import random
from functools import partial

import pytest
import torch

from ropewalk.attention import _flash, _plain
from ropewalk.attention.blocks import attend, merge

from .dense import assert_same, attention, tensors, with_gradients


@pytest.fixture(params=["fused", "plain"])
def kernel(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(_plain, "_SCORES", 200)
        monkeypatch.setattr(_flash, "forward", _plain.forward)
        monkeypatch.setattr(_flash, "backward", _plain.backward)


@pytest.mark.usefixtures("kernel")
def test_random_cases_match_float64_with_gradients_of_both_outputs():
    draw = random.Random(0)
    for seed in range(150):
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
