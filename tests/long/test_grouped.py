import random

import pytest
import torch

import ropewalk as rw
from ropewalk.attention.grouped import GroupedAttention, Grouping

from .oracle import dense


def random_case(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    trained, key_heads, batch = draw.choice([4, 9, 32, 70]), draw.choice([1, 2]), draw.choice([1, 2])
    tokens, heads = draw.randint(trained + 1, 3 * trained + 20), key_heads * draw.choice([1, 3])
    q, k, v = (
        torch.randn(batch, count, tokens, width, generator=generator, dtype=torch.float64)
        for count, width in ((heads, 12), (key_heads, 12), (key_heads, draw.choice([12, 5])))
    )
    sinks = draw.choice([None, torch.randn(heads, generator=generator)])
    options = {"scale": draw.uniform(0.2, 0.5), "softcap": draw.choice([None, 2.0]), "sinks": sinks}
    return q, k, v, trained, rw.rope(12, theta=100.0, rotary_dim=draw.choice([8, 12])), options


@pytest.mark.parametrize("seed", range(16))
def test_any_split_of_the_queries_follows_the_definition(seed):
    q, k, v, trained, rope, options = random_case(seed)
    expected = dense(q, k, v, trained, rope.frequencies[:, 0], **options)
    attention, tokens = GroupedAttention(rope, Grouping(trained)), q.shape[2]
    q, k = rope(q, k, torch.arange(tokens) + 1000 * seed)
    torch.testing.assert_close(attention(q, k, v, **options), expected)
    cuts = sorted({0, tokens - 1, tokens, *random.Random(seed).sample(range(tokens), 3)})
    for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
        part = attention(q[:, :, start:stop], k[:, :, :stop], v[:, :, :stop], **options)
        torch.testing.assert_close(part, expected[:, :, start:stop])


@pytest.mark.parametrize("seed", range(3))
def test_gradients_follow_the_definition_even_after_inference_mode(seed):
    *inputs, trained, rope, options = random_case(seed)
    attention = GroupedAttention(rope, Grouping(trained))
    with torch.inference_mode():
        attention(*inputs, **options)
    q, k, v = (x.requires_grad_() for x in inputs)
    ours = attention(*rope(q, k, torch.arange(q.shape[2])), v, **options)
    expected = dense(q, k, v, trained, rope.frequencies[:, 0], **options)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), (q, k, v)) for out in (ours, expected)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float16, 3e-3), (torch.bfloat16, 3e-2)])
def test_an_amplitude_is_not_applied_again_in_any_dtype(dtype, tolerance):
    rope = rw.rope(16, scaling=rw.YaRN(4, 16))
    q, k, v = torch.randn(3, 1, 2, 100, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    out = GroupedAttention(rope, Grouping(32))(*rope(q, k, torch.arange(100)), v)
    assert out.dtype is dtype
    assert (out - dense(q, k, v, 32, rope.frequencies[:, 0], rope.amplitude**2 / 4)).abs().max() < tolerance


@pytest.mark.parametrize("trained", [8, 50, 8192, 131_072])
def test_far_keys_stay_between_the_window_and_half_the_trained_length(trained):
    grouping = Grouping(trained)
    for start, stop, far, group in grouping.blocks(trained, 128 * trained):
        offset = grouping.window - grouping.window // group
        assert start // group - (far - 1) // group + offset >= grouping.window
        assert (stop - 1) // group + offset <= trained // 2 + 1
        assert stop - far < trained
