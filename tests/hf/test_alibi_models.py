import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, StaticCache

from ropewalk import UnsupportedModel, extend
from ropewalk.hf import alibi
from ropewalk.hf.patching import Report, patch, unpatch
from ropewalk.hf.patching.changes import Changes

FALCON = {"model_type": "falcon", "alibi": True}
KINDS = {
    "bloom": {"model_type": "bloom"},
    "mpt": {"model_type": "mpt"},
    "falcon": {**FALCON, "multi_query": False, "parallel_attn": False, "bias": True},
    "bloom-sliced": {"model_type": "bloom", "pretraining_tp": 2, "slow_but_exact": True},
    "mpt-options": {"model_type": "mpt", "attn_config": {"alibi_bias_max": 16, "clip_qkv": 0.5, "softmax_scale": 0.9}},
    "falcon-one-key-head": FALCON,
    "falcon-groups": {**FALCON, "new_decoder_architecture": True, "num_kv_heads": 2},
}
families = pytest.mark.parametrize("kind", list(KINDS)[:3])


def build(kind, **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": 2}
    settings = copy.deepcopy({**KINDS[kind], **sizes, "pad_token_id": 0, "eos_token_id": None, **changes})
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings)).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def pair(kind, **changes):
    """Stock's dense attention with its listed faults repaired, and the patched model."""
    dense, patched = build(kind, **changes), build(kind, **changes)
    alibi.correct(dense, Changes(), Report())
    patch(patched)
    return dense, patched


def tokens(count, batch=1):
    return torch.randint(1, 50, (batch, count), generator=torch.Generator().manual_seed(count))


def padding(count):
    """Rows with none, left, right and inner padding."""
    mask = torch.ones(4, count, dtype=torch.long)
    mask[1, : count // 3] = mask[2, -count // 4 :] = mask[3, 2 : count // 2] = 0
    return mask


def assert_close(got, expected, tolerance=2e-4):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_padded_batches_match_dense_attention(kind):
    dense, patched = pair(kind)
    for count, rows in ((12, 3), (12, 4), (300, 3), (300, 4)):
        ids, mask = tokens(count, rows), padding(count)[:rows]
        got, expected = (model(ids, attention_mask=mask).logits for model in (patched, dense))
        assert_close(got[mask == 1], expected[mask == 1])
        assert got.isfinite().all()


@pytest.mark.parametrize("kind", ["bloom", "mpt"])
def test_models_without_a_fault_get_no_note_and_match_stock(kind):
    model = build(kind)
    before = model(tokens(40)).logits
    assert patch(model).notes == []
    assert_close(model(tokens(40)).logits, before)


def test_falcon_s_bias_is_not_rounded_to_bfloat16(monkeypatch):
    stock, model, ids = build("falcon"), build("falcon"), tokens(700)
    assert "bfloat16" in patch(model).notes[0]
    got = model(ids).logits
    assert (got - stock(ids).logits).abs().max() > 0.05
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda x: x)
    assert_close(got, stock(ids).logits)


def test_mpt_follows_its_alibi_bias_max():
    stock, model, ids = build("mpt-options"), build("mpt-options"), tokens(40)
    assert "alibi_bias_max=16" in patch(model).notes[0]
    got = model(ids).logits
    assert (got - stock(ids).logits).abs().max() > 0.05
    bias = stock.transformer.build_mpt_alibi_tensor(6, 2048, 16)
    stock.transformer.build_mpt_alibi_tensor = lambda *_, **__: bias
    assert_close(got, stock(ids).logits)


@families
@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_chunks_and_single_tokens_equal_one_pass(kind, static):
    _, model = pair(kind)
    ids, mask = tokens(320, 4), padding(320)
    cache = StaticCache(model.config, 330) if static else DynamicCache()
    spans = [(0, 20), (20, 317), (317, 318), (318, 320)]
    parts = [model(ids[:, a:b], attention_mask=mask[:, :b], cache=cache, use_cache=True).logits for a, b in spans]
    assert_close(torch.cat(parts, 1)[mask == 1], model(ids, attention_mask=mask).logits[mask == 1])


@families
def test_generation_matches_dense_attention(kind):
    dense, patched = pair(kind)
    inputs = {"input_ids": tokens(12, 2), "attention_mask": padding(12)[:2], "max_new_tokens": 5, "use_cache": True}
    scored = {"return_dict_in_generate": True, "output_logits": True}
    expected = torch.stack(dense.generate(**inputs, **scored).logits)
    for options in ({}, {"cache_implementation": "static"}, {"use_cache": False}):
        assert_close(torch.stack(patched.generate(**inputs | options, **scored).logits), expected)
    assert torch.equal(patched.generate(**inputs, num_beams=2), dense.generate(**inputs, num_beams=2))


@families
def test_training_gradients_match_with_checkpointing(kind):
    models, ids, mask = pair(kind), tokens(280, 4), padding(280)
    labels = ids.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    models[1].activation_checkpointing_enable()
    for model in models:
        model.train()(ids, attention_mask=mask, labels=labels).loss.backward()
    for expected, got in zip(*(model.parameters() for model in models), strict=True):
        assert_close(got.grad, expected.grad, 2e-5)


@pytest.mark.parametrize("kind", ["bloom", "falcon-groups"])
def test_attention_dropout_is_applied_in_training_only(kind):
    dense, patched = pair(kind, attention_dropout=0.5)
    for training in (True, False):
        results = []
        for model in (dense, patched):
            model.set_attn_implementation("eager")
            torch.manual_seed(1)
            results.append(model.train(training)(tokens(12)).logits)
        assert_close(*results)


@families
@pytest.mark.parametrize("rows", [3, 4])
def test_attention_weights_are_returned_on_request(kind, rows):
    dense, patched = pair(kind)
    dense.set_attn_implementation("eager")
    mask = padding(12)[:rows]
    got, expected = (m(tokens(12, rows), attention_mask=mask, output_attentions=True) for m in (patched, dense))
    assert_close(*(each.attentions[1].transpose(1, 2)[mask == 1] for each in (got, expected)))


def test_falcon_keeps_packed_sequences_apart():
    _, model = pair("falcon-groups")
    ids, positions = tokens(30), torch.cat([torch.arange(11), torch.arange(19)])[None]
    alone = torch.cat([model(part).logits for part in ids.split([11, 19], 1)], 1)
    assert_close(model(ids, position_ids=positions, use_cache=False).logits, alone)


def test_mpt_takes_a_full_mask_as_stock_does():
    dense, patched = pair("mpt")
    mask = torch.full((1, 1, 12, 12), -torch.inf).triu(1)
    mask[..., 7:, :4], mask[..., :3, :3] = -torch.inf, 0
    assert_close(*(model(tokens(12), attention_mask=mask).logits for model in (patched, dense)))


@families
@torch.no_grad()
def test_nothing_of_tokens_by_tokens_is_allocated(kind):
    _, model = pair(kind, num_hidden_layers=1)
    with torch.profiler.profile(profile_memory=True) as profile:
        model(tokens(3000), attention_mask=padding(3000)[1:2])
    assert 3000 * 48 < max(event.self_cpu_memory_usage for event in profile.events()) < 3000**2


@families
def test_one_instance_changes_and_copies_undo_to_the_bit(kind):
    model, other, ids = build(kind), build(kind), tokens(20)
    before, names = model(ids).logits, {name: set(vars(module)) for name, module in model.named_modules()}
    patch(model)
    patched, twin = model(ids).logits, copy.deepcopy(model)
    assert not torch.equal(patched, before)
    assert torch.equal(other(ids).logits, before)
    unpatch(model)
    assert torch.equal(model(ids).logits, before)
    assert torch.equal(twin(ids).logits, patched)
    unpatch(twin)
    assert torch.equal(twin(ids).logits, before)
    assert {name: set(vars(module)) for name, module in twin.named_modules()} == names


@families
@torch.no_grad()
def test_bfloat16_keeps_far_positions_apart(kind):
    _, model = pair(kind)
    ids = tokens(1200)
    exact = model(ids).logits[:, -100:]
    assert (model.bfloat16()(ids).logits[:, -100:] - exact).norm() < 0.06 * exact.norm()


def test_the_length_limit_is_lifted_for_this_instance():
    model, ids = build("mpt", max_seq_len=32), tokens(100)
    config = model.config
    patch(model)
    extend(model, length=100)
    assert (model.config.max_seq_len, config.max_seq_len) == (100, 32)
    assert_close(model(ids).logits, build("mpt", max_seq_len=100)(ids).logits)
    with pytest.raises(ValueError, match=r"101 tokens .* length=100"):
        model(tokens(101))
    unpatch(model)
    assert model.config is model.transformer.config is config


def test_what_cannot_be_done_is_refused():
    assert not alibi.uses_alibi(build("falcon", alibi=False))
    with pytest.raises(UnsupportedModel, match="is_causal=False"):
        patch(build("bloom", is_causal=False))
    with pytest.raises(ValueError, match=r"attention_mask has shape \(1, 5\)"):
        pair("bloom")[1](tokens(9), attention_mask=torch.ones(1, 5))
