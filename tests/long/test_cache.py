"""`prefill` and `drop_span`."""

import copy

import pytest
import torch
from transformers import StaticCache

import ropewalk as rw
from ropewalk.hf.long import memory
from tests.families import build

from .census import assert_same, logits, tokens
from .test_extend import LONGROPE, small

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_prefill_equals_one_pass_and_generate_goes_on_from_it(kind, capsys):
    model, ids, mask = small(kind), tokens(15, 2), torch.ones(2, 15, dtype=torch.long)
    mask[0, :6] = 0
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: sizes.append(given[0].shape[1]))
    cache, last = rw.hf.prefill(model, ids[:, :-1], attention_mask=mask[:, :-1], chunk=4, progress=True)
    assert sizes == [4, 4, 4, 2]
    assert "100%" in capsys.readouterr().err
    assert not last.requires_grad
    assert_same(last[0], logits(model, ids[:1, 6:-1])[0, -1])
    options = {"attention_mask": mask, "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(ids, cache=cache, **options), model.generate(ids, **options))


def test_prefill_refuses_bad_input_before_any_work():
    model = small()
    rw.extend(model, length=40)
    model.register_forward_pre_hook(lambda *_: pytest.fail("it started"))
    for ids, options, message in (
        (tokens(41), {}, "past length=40"),
        (tokens(4)[0], {}, "input_ids has shape"),
        (tokens(0), {}, "at least one token"),
        ([[1]], {}, "tensor of token ids"),
        (tokens(4), {"chunk": 0}, "chunk=0"),
        (tokens(4), {"attention_mask": torch.ones(1, 3)}, "attention_mask has shape"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            rw.hf.prefill(model, ids, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: small(num_hidden_layers=1, rope_parameters=YARN),
        lambda: small("mistral", num_hidden_layers=1, sliding_window=8),
        lambda: small("mistral", num_hidden_layers=1, sliding_window=64),
        lambda: small("bloom", num_hidden_layers=1),
        lambda: build("deepseek_v3", num_hidden_layers=1).model,
        lambda: build("qwen3_vl", num_hidden_layers=1).model,
    ],
)
def test_in_one_layer_a_dropped_span_was_never_read(make):
    model, ids = make(), tokens(30, 2)
    expected = logits(model, torch.cat((ids[:, :3], ids[:, 14:]), 1))[:, -1]
    rw.patch(model)
    cache = rw.hf.prefill(model, ids[:, :-2]).cache
    rw.drop_span(model, cache, 3, 14)
    assert cache.get_seq_length() == 17
    assert_same(rw.hf.prefill(model, ids[:, -2:], cache=cache).logits, expected)


def test_prefill_stops_after_one_chunk_if_the_cache_will_not_fit(monkeypatch):
    model, chunks, growth = small(), [], 30 * 2 * 2 * 32 * 4  # tokens, layers, keys and values, channels, bytes
    model.register_forward_hook(lambda *_: chunks.append(1))
    monkeypatch.setattr(memory, "free_memory", lambda _: growth - 1)
    with pytest.raises(MemoryError, match="a cache of 40 tokens"):
        rw.hf.prefill(model, tokens(40), chunk=10)
    assert len(chunks) == 1
    monkeypatch.setattr(memory, "free_memory", lambda _: growth)
    assert rw.hf.prefill(model, tokens(40), chunk=10).cache.get_seq_length() == 40


def test_a_grouped_chat_outlives_its_length():
    model, ids = small(num_hidden_layers=1), tokens(30)
    rw.extend(model, length=40)
    cache = rw.hf.prefill(model, ids[:, :-1]).cache
    for _ in range(4):
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 8, "do_sample": False}
        expected, ids = model.generate(ids, **options), model.generate(ids, cache=cache, **options)
        assert torch.equal(ids, expected)
        rw.drop_span(model, cache, 4, 12)
        ids = torch.cat((ids[:, :4], ids[:, 12:]), 1)


def test_keys_of_a_layer_without_rotation_do_not_move():
    model = small("smollm3", no_rope_layers=[1, 0])
    rw.patch(model)
    cache = rw.hf.prefill(model, tokens(12)).cache
    before = copy.deepcopy(cache)
    rw.drop_span(model, cache, 0, 5)
    kept = [torch.equal(a.keys, b.keys[:, :, 5:]) for a, b in zip(cache.layers, before.layers, strict=True)]
    assert kept == [False, True]


def test_a_span_that_cannot_be_dropped_leaves_the_cache_as_it_was():
    sliding, following = small("mistral", sliding_window=8), small(rope_parameters=LONGROPE)
    cache = rw.hf.prefill(sliding, tokens(20)).cache
    with pytest.raises(ValueError, match="not patched"):
        rw.drop_span(sliding, cache, 1, 2)
    rw.patch(sliding)
    rw.patch(following)
    for model, given, span, error, message in (
        (sliding, cache, (2, 15), ValueError, "end the span by 13"),
        (sliding, cache, (5, 2), ValueError, "in order"),
        (sliding, cache, (2, 21), ValueError, "20 tokens"),
        (sliding, cache, (-1, 2), ValueError, "start=-1"),
        (sliding, None, (1, 2), TypeError, "cache is a NoneType"),
        (sliding, StaticCache(sliding.config, 8), (0, 0), rw.UnsupportedModel, "cannot drop"),
        (following, rw.hf.prefill(following, tokens(5)).cache, (1, 2), ValueError, "follow the length"),
    ):
        with pytest.raises(error, match=message):
            rw.drop_span(model, given, *span)
    assert [layer.get_seq_length() for layer in cache.layers] == [20, 20]


@pytest.mark.parametrize(
    "settings",
    [{}, {"kind": "mistral", "sliding_window": 4}, {"kind": "lfm2", "layer_types": ["conv", "full_attention"]}],
    ids=str,
)
def test_each_branch_sees_only_the_trunk(settings):
    model, ids = small(**settings), tokens(20)
    cache = rw.hf.prefill(model, ids[:, :10]).cache
    for ending in (ids[:, 10:], ids[:, 15:]):
        with rw.hf.branch(cache) as branch:
            found = rw.hf.prefill(model, ending, cache=branch).logits
        assert_same(found, logits(model, torch.cat((ids[:, :10], ending), 1))[:, -1])
