import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import ropewalk as rw
from tests.families import build

from .census import LENGTH, TRAINED, assert_same, check_grouped, check_rescaled, distance, logits, tokens
from .oracle import distances_and_gains, weights

LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}


def small(kind="llama", **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    if kind not in ("bloom", "mpt", "falcon", "gpt2"):
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 32, "max_position_embeddings": TRAINED}
    settings = sizes | {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None} | copy.deepcopy(changes)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings)).eval()
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    return model


@pytest.fixture
def model():
    extended = small()
    rw.extend(extended, length=LENGTH)
    return extended


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("falcon", {}),
        ("cohere", {}),
        ("nanochat", {}),
        ("deepseek_v3", {}),
        ("gemma2", {"layer_types": ["full_attention"], "attn_logit_softcapping": 1.0}),
        ("gpt_oss", {"layer_types": ["full_attention"]}),
    ],
)
def test_one_layer_follows_the_definition_on_stocks_own_rotation(family, settings, monkeypatch):
    model, ids = build(family, num_hidden_layers=1, **settings).model, tokens(LENGTH)
    distances, gains = distances_and_gains(LENGTH, TRAINED)

    def last_row(module, q, k, v, mask, scaling=None, softcap=None, s_aux=None, **_):
        k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q[:, :, -1:].double() @ k.mT * (scaling or q.shape[3] ** -0.5)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        return (weights(scores, gains[-1:], s_aux) @ v).float().transpose(1, 2).repeat(1, LENGTH, 1, 1), None

    with monkeypatch.context() as replaced:
        replaced.setattr(ALL_ATTENTION_FUNCTIONS, "get_interface", lambda *_: last_row)
        expected = logits(model, ids, position_ids=(LENGTH - distances[-1:]).long())
    rw.extend(model, length=LENGTH, trained_length=TRAINED)
    assert_same(logits(model, ids)[:, -1], expected[:, -1])


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "smollm3", "lfm2"])
def test_grouping_keeps_short_results_and_depends_only_on_earlier_tokens(family):
    assert check_grouped(build(family).model)


def test_a_stock_table_of_positions_is_no_limit():
    short, roomy = (build("gptj", n_positions=rows).model for rows in (TRAINED, LENGTH))
    rw.extend(short, length=LENGTH)
    rw.extend(roomy, length=LENGTH, trained_length=TRAINED)
    assert_same(logits(short, tokens(LENGTH)), logits(roomy, tokens(LENGTH)))


@pytest.mark.parametrize("rope", [None, {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}, LONGROPE])
def test_within_the_trained_length_nothing_changes(rope):
    model = small(rope_parameters=rope and rope | {"original_max_position_embeddings": 8, "factor": 2.0})
    inputs = [tokens(6), tokens(TRAINED)]
    stock = [logits(model, ids) for ids in inputs]
    rw.extend(model, length=LENGTH)
    for ids, expected in zip(inputs, stock, strict=True):
        assert_same(logits(model, ids), expected)
    longer = logits(model, torch.cat((inputs[1], tokens(20)), 1))
    assert_same(longer[:, :TRAINED], stock[1])


@pytest.mark.parametrize(
    "settings",
    [
        {"kind": "mistral", "sliding_window": 8},
        {"kind": "cohere2", "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    ],
)
def test_sliding_layers_and_layers_without_rotation_are_left_alone(settings):
    assert not check_grouped(small(**settings))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_padding_anywhere_and_packing_give_each_row_its_own_result(model, implementation):
    model.set_attn_implementation(implementation)
    ids, mask = tokens(LENGTH + 4, 4), torch.ones(4, LENGTH + 4, dtype=torch.long)
    mask[0, :4] = mask[1, -9:] = mask[2, 7:12] = mask[2, 30:33] = mask[3, :45] = 0
    together = logits(model, ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    unnumbered = logits(model, ids[:2], attention_mask=mask[:2])
    for index, real in enumerate(mask.bool()):
        alone = logits(model, ids[index, real][None])[0]
        assert_same(together[index, real], alone)
        if index < 2:
            assert_same(unnumbered[index, real], alone)
    parts = [tokens(count) for count in (30, 1, 1, 40)]
    positions = torch.cat([torch.arange(part.shape[1]) for part in parts])[None]
    packed = logits(model, torch.cat(parts, 1), position_ids=positions, use_cache=False)
    assert_same(packed, torch.cat([logits(model, part) for part in parts], 1))


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"prefill_chunk_size": 7}])
@pytest.mark.parametrize("prompt", [12, 25])
def test_generate_on_a_padded_batch_agrees_with_one_pass(model, options, prompt):
    ids, mask = tokens(prompt, 2), torch.ones(2, prompt, dtype=torch.long)
    mask[0, :3] = 0
    outputs = {"output_logits": True, "return_dict_in_generate": True}
    result = model.generate(ids, attention_mask=mask, max_new_tokens=12, do_sample=False, **outputs, **options)
    for row, padding in enumerate((3, 0)):
        alone = logits(model, result.sequences[row : row + 1, padding:-1])
        assert_same(torch.stack(result.logits, 1)[row], alone[0, -12:])


def test_the_result_does_not_depend_on_the_limit_and_copies_are_independent(model):
    ids, other = tokens(LENGTH), copy.deepcopy(model)
    expected = logits(model, ids)
    rw.unpatch(model)
    assert torch.equal(logits(model, ids), logits(small(), ids))
    assert torch.equal(logits(other, ids), expected)
    rw.extend(other, length=100 * LENGTH, method="yarn")
    assert "from 16" in str(rw.extend(other, length=100 * LENGTH))
    assert torch.equal(logits(other, ids), expected)


@pytest.mark.parametrize("method", ["grouped", "yarn"])
def test_a_model_that_shares_the_config_is_untouched(method):
    model = small()
    twin, before = type(model)(model.config), model.config.to_dict()
    rw.extend(model, length=LENGTH, method=method)
    assert model.config.max_position_embeddings == LENGTH
    assert twin.config.to_dict() == before
    rw.unpatch(model)
    assert model.config is twin.config


def test_it_trains_with_checkpointing_and_compiles(model):
    ids, weight = tokens(LENGTH), model.model.layers[0].self_attn.k_proj.weight
    expected = torch.autograd.grad(model(ids, labels=ids).loss, weight)
    short = torch.compile(model, backend="eager", fullgraph=True)
    assert_same(logits(short, ids[:, :8]), logits(model, ids[:, :8]))
    with pytest.raises(ValueError, match="length=48"):
        logits(torch.compile(model, backend="eager"), tokens(LENGTH + 1))
    model.train().gradient_checkpointing_enable()
    model(ids, labels=ids).loss.backward()
    torch.testing.assert_close((weight.grad,), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes(model, dtype):
    cast = small().to(dtype)
    rw.extend(cast, length=LENGTH)
    assert distance(logits(cast, tokens(LENGTH)), logits(model, tokens(LENGTH))) < 1e-5 + 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("method", "scaling"), [("yarn", rw.YaRN(3, TRAINED)), ("ntk", rw.NTK(3)), ("linear", rw.Linear(3))]
)
def test_a_rescaled_model_loads_in_stock_transformers(method, scaling, tmp_path):
    model = small()
    rw.extend(model, length=LENGTH, method=method)
    model.save_pretrained(tmp_path)
    loaded, expected = AutoModelForCausalLM.from_pretrained(tmp_path), rw.rope(16, scaling=scaling)
    torch.testing.assert_close(loaded.model.rotary_emb.inv_freq, expected.frequencies[:, 0].float())
    assert loaded.config.max_position_embeddings == LENGTH
    assert_same(logits(model, tokens(LENGTH)), logits(loaded, tokens(LENGTH)))


def test_rescaling_builds_on_a_scaling_and_spares_sliding_layers_that_have_their_own():
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8, "mscale_all_dim": 1.0}
    check_rescaled(build("deepseek_v3", rope_parameters=yarn | {"rope_theta": 1e4, "mscale": 1.0}).model, "yarn")
    check_rescaled(small(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}), "ntk")
    check_rescaled(small("mixtral", num_local_experts=2), "yarn")
    model = build("gemma3").model
    before = copy.deepcopy(model.config.text_config.rope_parameters)
    rw.extend(model, length=LENGTH, method="linear", trained_length=TRAINED)
    after = model.config.text_config.rope_parameters
    assert after["sliding_attention"] == before["sliding_attention"]
    assert after["full_attention"]["factor"] == 3 * before["full_attention"].get("factor", 1)


@pytest.mark.parametrize("settings", [{"kind": "bloom"}, {"kind": "mpt"}, {"kind": "falcon", "alibi": True}])
def test_an_alibi_model_gets_its_limit_lifted(settings):
    ids = tokens(LENGTH)
    model = small(**settings, **({"max_seq_len": TRAINED} if settings["kind"] == "mpt" else {}))
    roomy = small(**settings)
    rw.patch(roomy)
    with pytest.raises(ValueError, match="ALiBi model has none"):
        rw.extend(model, length=LENGTH, method="yarn")
    rw.extend(model, length=LENGTH)
    assert_same(logits(model, ids), logits(roomy, ids))
    with pytest.raises(ValueError, match="length=48"):
        logits(model, tokens(LENGTH + 1))


@pytest.mark.parametrize("method", ["grouped", "yarn"])
def test_going_past_the_length_is_an_error(method):
    model = small()
    rw.extend(model, length=LENGTH, method=method)
    full = rw.hf.prefill(model, tokens(LENGTH)).cache
    for call in (
        lambda: model(tokens(LENGTH + 1)),
        lambda: model.model(None, None, None, None, torch.zeros(1, LENGTH + 1, 64)),
        lambda: model(tokens(1), cache=full),
        lambda: model(tokens(2), position_ids=torch.tensor([[LENGTH - 1, LENGTH]])),
        lambda: model.generate(tokens(LENGTH - 1), max_new_tokens=3),
        lambda: model.generate(tokens(LENGTH - 1), max_new_tokens=3, cache_implementation="static"),
    ):
        with pytest.raises(ValueError, match=r"49 tokens .* length=48"):
            call()
    assert full.get_seq_length() == LENGTH


def test_a_grouped_model_is_not_saved_as_a_stock_one(model, tmp_path):
    for part in (model, model.model):
        with pytest.raises(ValueError, match=r"rw\.unpatch"):
            part.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    rw.unpatch(model)
    model.save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).max_position_embeddings == TRAINED


def test_what_grouping_cannot_honour_is_an_error(model):
    ids, causal = tokens(30), torch.ones(1, 1, 30, 30, dtype=torch.bool).tril()
    prefix, window = causal.clone(), causal.triu(-20)
    prefix[..., 20:24, 20:24] = True
    biased = torch.rand(30, 30).where(causal, -torch.inf)
    for mask in (prefix, window, biased, torch.ones_like(causal), causal.expand(1, 4, -1, -1)):
        with pytest.raises(ValueError, match="attention_mask"):
            model(ids, attention_mask=mask)
    for positions in (torch.arange(30) // 2, torch.arange(30) + 5 * (torch.arange(30) > 9)):
        with pytest.raises(ValueError, match="position_ids must rise"):
            model(ids, position_ids=positions[None])
    with pytest.raises(ValueError, match="output_attentions"):
        model(ids, output_attentions=True)
    model.train().model.layers[0].self_attn.attention_dropout = 0.1
    with pytest.raises(ValueError, match=r"dropout=0\.1"):
        model(ids)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"length": TRAINED}, ValueError, "within the model's trained length"),
        ({"length": 40.0}, TypeError, "length=40.0"),
        ({"length": 40, "method": "rope"}, ValueError, "method='rope'"),
        ({"length": 40, "trained_length": 0}, ValueError, "trained_length=0"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        rw.extend(small(), **arguments)


@pytest.mark.parametrize(
    ("make", "method", "reason"),
    [
        (lambda: small("gpt2"), "grouped", "no rotary or ALiBi"),
        (lambda: small("hunyuan_v1_dense", head_dim=16), "grouped", "more than a turn"),
        (lambda: small("mistral", sliding_window=30), "grouped", "sliding window of 30"),
        (lambda: small(is_causal=False), "grouped", "not plain causal"),
        (lambda: small("phi3"), "yarn", "would not reproduce"),
        (lambda: small(rope_parameters=LONGROPE), "ntk", "on top of 'longrope'"),
    ],
)
def test_a_refused_model_is_as_it_was(make, method, reason):
    model = make()
    logits(model, tokens(4))  # some stock modules gain attributes as they first run
    before = [(type(module), set(vars(module))) for module in model.modules()], model.config.to_dict()
    with pytest.raises(rw.UnsupportedModel, match=reason):
        rw.extend(model, length=LENGTH, method=method, trained_length=TRAINED)
    assert ([(type(module), set(vars(module))) for module in model.modules()], model.config.to_dict()) == before


def test_a_refusal_keeps_an_earlier_extension():
    model = small("phi3")
    rw.extend(model, length=LENGTH)
    expected = logits(model, tokens(LENGTH))
    with pytest.raises(rw.UnsupportedModel):
        rw.extend(model, length=LENGTH, method="yarn")
    assert torch.equal(logits(model, tokens(LENGTH)), expected)
