"""What a patched model promises, on tiny random models."""

import copy
import gc
import io
import weakref

import peft
import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from transformers.models.llama import modeling_llama

import ropewalk as rw
from tests.families import build
from tests.families.census import assert_same, counting


def patched(family="llama", **settings):
    case = build(family, **settings)
    stock = copy.deepcopy(case.model)
    rw.patch(case.model)
    return case.model, stock, case.inputs["input_ids"]


def calls(model, ids):
    model(ids)
    with counting() as counts:
        model(ids)
    return counts["kernel"], counts["stock"]


def state(model):
    return [(type(module), sorted(vars(module))) for module in model.modules()]


def test_only_this_instance_changes():
    model, stock, ids = patched()
    assert calls(model, ids) == (model.config.num_hidden_layers, 0)
    assert calls(stock, ids) == (0, model.config.num_hidden_layers)


def test_unpatch_restores_every_module_and_bit():
    model, stock, ids = patched("qwen2_vl")
    assert state(model) != state(stock)
    rw.unpatch(model)
    assert state(model) == state(stock)
    assert torch.equal(model(ids).logits, stock(ids).logits)


def test_patching_again_returns_the_report():
    model = build("llama").model
    report = rw.patch(model)
    assert rw.patch(model) is report
    assert rw.patch(model.model) is report
    assert "apply_rotary_pos_emb: on the kernel, half pairing" in str(report)
    assert report.difference < 1e-5


def test_a_copy_is_patched_and_unpatched_by_itself():
    model, stock, ids = patched()
    twin = copy.deepcopy(model)
    for weight in twin.parameters():
        weight.data.mul_(1.5)
    assert calls(twin, ids)[1] == 0
    assert_same(model(ids).logits, stock(ids).logits)
    assert not torch.allclose(twin(ids).logits, model(ids).logits)
    rw.unpatch(twin)
    assert calls(twin, ids)[0] == calls(model, ids)[1] == 0


@pytest.mark.parametrize(("family", "length"), [("llama", None), ("llama", 12), ("qwen2_vl", None), ("falcon", 12)])
def test_it_can_be_pickled_whole(family, length):
    model, stock, ids = patched(family, **{"alibi": True} if family == "falcon" else {})
    if length:
        rw.extend(model, length=64, trained_length=length)
    options = {"attention_mask": (torch.arange(ids.shape[1]) >= torch.tensor([[1], [0]])).long()[: len(ids)]}
    expected, file = model(ids, **options).logits, io.BytesIO()
    torch.save(model, file)
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(twin(ids, **options).logits, expected)
    assert calls(twin, ids) == calls(model, ids)
    rw.unpatch(twin)
    assert state(twin) == state(stock)


def test_a_patched_model_is_freed_without_the_collector():
    model, _, ids = patched()
    model(ids)
    gc.collect()
    weight = weakref.ref(model.model.layers[0].self_attn.q_proj.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_patch_leaves_training_flags_and_the_random_state():
    model = build("llama", attention_dropout=0.5).model.train()
    model.model.norm.eval()
    before = torch.get_rng_state()
    rw.patch(model)
    assert torch.equal(torch.get_rng_state(), before)
    assert [module for module in model.modules() if not module.training] == [model.model.norm]


@pytest.mark.parametrize("family", ["llama", "gptj", "deepseek_v3", "gemma3", "cohere"])
def test_logits_stay_when_positions_move_by_millions(family):
    model, _, ids = patched(family)
    positions = torch.arange(ids.shape[1])[None]
    assert_same(model(ids, position_ids=positions + 9_000_000).logits, model(ids, position_ids=positions).logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cast_first", [True, False])
def test_a_cast_does_not_reach_the_frequencies(dtype, cast_first):
    model = build("llama", head_dim=128, rope_parameters={"rope_type": "default", "rope_theta": 5e7}).model
    report = rw.patch(model.to(dtype) if cast_first else model)
    cos, _ = model.to(dtype).model.rotary_emb(torch.zeros(1), torch.tensor([[4095, 3_000_000]]))
    frequencies = 5e7 ** (torch.arange(64, dtype=torch.float64) / -64)
    expected = (torch.tensor([4095.0, 3e6])[:, None] * frequencies).cos()
    assert (cos[0, :, :64] - expected).abs().max() < 1e-7
    assert any("cast" in note for note in report.notes) == cast_first
    assert calls(model, torch.ones(1, 5, dtype=int))[1] == 0


def test_float64_and_autocast_keep_stock_dtypes():
    model, stock, ids = patched()
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = (each(ids, use_cache=True) for each in (model, stock))
    assert got.cache.layers[0].keys.dtype == expected.cache.layers[0].keys.dtype
    assert (got.logits - expected.logits).abs().max() < 0.05 * expected.logits.abs().max()
    assert_same(model.double()(ids).logits, stock.double()(ids).logits)
    assert calls(model, ids)[1] == 0


def test_a_model_on_the_meta_device_can_be_patched_before_loading():
    case = build("llama")
    with torch.device("meta"):
        model = type(case.model)(case.model.config).eval()
    rw.patch(model)
    model.to_empty(device="cpu").load_state_dict(case.model.state_dict())
    assert_same(model(**case.inputs).logits, case.output())


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=str)
def test_left_padded_rows_generate_as_they_do_alone(options):
    model, stock, ids = patched()
    mask = (torch.arange(ids.shape[1]) >= torch.tensor([[5], [0]])).long()
    options |= {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    together = model.generate(ids, attention_mask=mask, **options)
    assert torch.equal(together[0, 5:], stock.generate(ids[:1, 5:], **options)[0])
    assert torch.equal(together[1], stock.generate(ids[1:], **options)[0])


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_gradients_match_with_and_without_checkpointing(family, reentrant):
    model, stock, ids = patched(family)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, stock):
        each.train()(ids, labels=ids, use_cache=False).loss.backward()
    for got, expected in zip(model.parameters(), stock.parameters(), strict=True):
        if expected.grad is not None:
            assert_same(got.grad, expected.grad)


@pytest.mark.parametrize("patch_first", [True, False])
def test_lora_trains_as_on_stock(patch_first):
    case, gradients = build("llama"), []
    for model in (copy.deepcopy(case.model), case.model):
        if patch_first and gradients:
            rw.patch(model)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "k_proj"], task_type="CAUSAL_LM"))
        if gradients:
            rw.patch(model)
        model(**case.inputs, labels=case.inputs["input_ids"]).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    assert_same(*gradients)
    assert calls(model, case.inputs["input_ids"])[1] == 0


@pytest.mark.parametrize("hook_first", [True, False])
def test_accelerate_hooks_and_the_patch_come_and_go_in_any_order(hook_first):
    case = build("llama")
    model, ids = case.model, case.inputs["input_ids"]
    steps = [lambda: [add_hook_to_module(each, ModelHook()) for each in model.modules()], lambda: rw.patch(model)]
    for step in steps[:: 1 if hook_first else -1]:
        step()
    assert calls(model, ids)[1] == 0
    rw.unpatch(model)
    remove_hook_from_module(model, recurse=True)
    assert calls(model, ids)[0] == 0


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_whole_and_stays_exact(backend):
    model, stock, ids = patched(num_hidden_layers=1)
    torch.compiler.reset()
    far = torch.arange(ids.shape[1])[None] + 5_000_000
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend=backend)(ids, position_ids=far, use_cache=False)
        assert_same(compiled.logits, stock(ids).logits)


def test_it_exports():
    model, stock, ids = patched(num_hidden_layers=1)
    program = torch.export.export(model, (ids,), {"use_cache": False})
    assert_same(program.module()(ids, use_cache=False).logits, stock(ids).logits)


def test_stock_transformers_loads_its_checkpoint(tmp_path):
    model, stock, ids = patched()
    model.save_pretrained(tmp_path / "patched")
    stock.save_pretrained(tmp_path / "stock")
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "patched")
    assert_same(loaded(ids).logits, model(ids).logits)


def test_attentions_and_hidden_states_are_still_recorded():
    model, stock, ids = patched()
    for each in (model, stock):
        each.set_attn_implementation("eager")
    got, expected = (each(ids, output_attentions=True, output_hidden_states=True) for each in (model, stock))
    for pair in zip(got.attentions + got.hidden_states, expected.attentions + expected.hidden_states, strict=True):
        assert_same(*pair)


def test_numbers_decide_the_pairing_and_not_names(monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: torch.cat((x.chunk(2, -1)[1], -x.chunk(2, -1)[0]), -1))
    model, stock, ids = patched()
    assert "opposite sign" in str(rw.patch(model))
    assert calls(model, ids)[1] == 0
    assert_same(model(ids).logits, stock(ids).logits)


def test_a_function_that_is_no_rotation_is_left_and_reported(monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    model, stock, ids = patched()
    assert list(rw.patch(model).left) == ["apply_rotary_pos_emb"]
    assert calls(model, ids)[0] == 0
    assert_same(model(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("change", "on_kernel"),
    [
        (lambda cos, sin: (cos.flip(1), sin.flip(1)), True),
        (lambda cos, sin: (cos, sin.neg_()), True),
        (lambda cos, sin: (cos.flip(2), sin.roll(1, 2) * torch.arange(sin.shape[2])), False),
    ],
    ids=["reordered", "written to", "no longer in pairs"],
)
def test_tables_that_change_on_their_way_are_read_again(mode, change, on_kernel):
    model, stock, ids = patched()
    for each in (model, stock):
        each.model.rotary_emb.register_forward_hook(lambda module, args, tables: change(*tables))
    with mode():
        assert_same(model(ids).logits, stock(ids).logits)
        assert bool(calls(model, ids)[0]) == on_kernel


def test_a_patch_that_would_change_the_outputs_is_taken_back():
    model = build("llama").model

    def negate_unseen(module, args, tables):
        tables[1].data.neg_()

    model.model.rotary_emb.register_forward_hook(negate_unseen)
    before = state(model)
    with pytest.raises(rw.UnsupportedModel, match="would move"):
        rw.patch(model)
    assert state(model) == before


def test_frequencies_that_are_not_the_configs_are_refused():
    model = build("llama").model
    model.model.rotary_emb.inv_freq *= 0.999
    with pytest.raises(rw.UnsupportedModel, match="not those of its config"):
        rw.patch(model)


def test_finding_nothing_is_an_error():
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=50))
    with pytest.raises(rw.UnsupportedModel, match="GPT2Model has no rotary or ALiBi"):
        rw.patch(model)
    with pytest.raises(rw.UnsupportedModel, match="Linear holds no transformers model"):
        rw.patch(torch.nn.Linear(2, 2))


def test_bad_arguments_are_named():
    model = build("llama").model
    with pytest.raises(TypeError, match="model is a str"):
        rw.patch("gpt2")
    with pytest.raises(ValueError, match="length=0"):
        rw.patch(model, length=0)
    rw.patch(model.model)
    assert rw.patch(model) is rw.patch(model.model)
    rw.unpatch(model)
    assert calls(model, torch.ones(1, 2, dtype=int))[0] == 0
