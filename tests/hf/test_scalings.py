"""Scaled models under `patch`, above all those whose frequencies follow the length."""

import copy

import pytest
import torch

import ropewalk as rw
from tests.families import build
from tests.families.census import assert_same

ORIGINAL = "original_max_position_embeddings"
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
LONGROPE = {"rope_type": "longrope", ORIGINAL: 8, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
FOLLOWING = pytest.mark.parametrize("scaling", [DYNAMIC, LONGROPE], ids=["dynamic", "longrope"])
IDS = torch.randint(10, 30, (2, 16), generator=torch.Generator().manual_seed(0))


def scaled(scaling, family="llama", **settings):
    settings = {"head_dim": 8, "max_position_embeddings": 8 if scaling is DYNAMIC else 32} | settings
    return build(family, rope_parameters={"rope_theta": 10_000.0} | scaling, **settings).model


def frequencies(model, length):
    cos, sin = model.model.rotary_emb(torch.zeros(1).double(), torch.arange(length)[None])
    return torch.atan2(sin, cos)[0, 1, :4]


def in_steps(model, ids, sizes, mask=None, cache=None):
    """The last logits, after feeding `ids` through a cache in pieces."""
    mask, end = torch.ones_like(ids) if mask is None else mask, 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    for size in sizes:
        piece, end = slice(end, end + size), end + size
        output = model(ids[:, piece], attention_mask=mask[:, :end], position_ids=positions[:, piece], cache=cache)
        cache = output.cache
    return output.logits[:, -1]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 8},
        {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64, "truncate": False, "attention_factor": 1.5},
        {"rope_type": "llama3", "factor": 8.0, ORIGINAL: 64, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "proportional", "partial_rotary_factor": 0.5},
        DYNAMIC,
        LONGROPE,
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_one_pass_equals_stock(scaling):
    model = scaled(scaling)
    expected = [copy.deepcopy(model)(IDS[:, :length]).logits for length in (16, 8, 9)]
    rw.patch(model)
    for logits in expected:
        assert_same(model(IDS[:, : logits.shape[1]]).logits, logits)


def test_the_old_spelling_of_the_base_is_kept():
    model = build("llama", head_dim=128, rope_parameters=None, rope_theta=500_000.0).model
    rw.patch(model)
    assert frequencies(model, 2)[1] == pytest.approx(0.814617, abs=1e-6)


def test_dynamic_ntk_forgets_earlier_calls():
    model = scaled(DYNAMIC)
    model(IDS)
    rw.patch(model)
    bases = [frequencies(model, length)[1].item() ** -4 for length in (8, 9, 16, 8, 4)]
    assert bases == pytest.approx([10_000, 13_465.2, 43_267.5, 10_000, 10_000], abs=0.1)


def test_longrope_switches_after_the_original_length():
    model = scaled(LONGROPE)
    rw.patch(model)
    assert [frequencies(model, length)[0] for length in (8, 9)] == pytest.approx([1, 0.25])


@FOLLOWING
@pytest.mark.parametrize("sizes", [[8] + [1] * 8, [4] * 4, [10, 6]], ids=str)
def test_a_fixed_length_makes_any_chunking_equal_one_pass(scaling, sizes):
    model = scaled(scaling)
    expected = model(IDS).logits[:, -1]
    assert rw.patch(model, length=16).length == 16
    assert_same(in_steps(model, IDS, sizes), expected)


@FOLLOWING
def test_the_length_can_change_between_requests(scaling):
    model = scaled(scaling)
    expected = {length: copy.deepcopy(model)(IDS[:, :length]).logits[:, -1] for length in (6, 16)}
    rw.patch(model)
    for length, logits in expected.items():
        rw.patch(model, length=length)
        assert_same(in_steps(model, IDS, [2] * (length // 2)), logits)


# With one layer, keys do not depend on earlier frequencies, so turning them must equal a full recompute.
@FOLLOWING
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 11}),
        ("deepseek_v3", {"qk_rope_head_dim": 8}),
        ("cohere", {}),
        ("nanochat", {}),
    ],
)
def test_cached_keys_follow_the_queries(scaling, family, settings):
    model = scaled(scaling, family, num_hidden_layers=1, **settings)
    expected, sizes = copy.deepcopy(model)(IDS).logits[:, -1], [6, 1, 1, 1, 3, 1, 1, 1, 1]
    assert (in_steps(copy.deepcopy(model), IDS, sizes) - expected).abs().max() > 1e-3 * expected.abs().max()
    rw.patch(model)
    assert_same(in_steps(model, IDS, sizes), expected)


@FOLLOWING
def test_each_row_follows_its_own_length_across_holes(scaling):
    model, mask = scaled(scaling, num_hidden_layers=1), torch.ones_like(IDS)
    mask[0, :6] = mask[0, 8:11] = mask[1, 3:5] = 0
    expected = torch.cat([copy.deepcopy(model)(IDS[row][mask[row] == 1][None]).logits[:, -1] for row in (0, 1)])
    rw.patch(model)
    assert_same(in_steps(model, IDS, [7, 5, 1, 1, 1, 1], mask), expected)


@FOLLOWING
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_generation_past_the_original_length_equals_recomputing(scaling, options):
    model = scaled(scaling, num_hidden_layers=1)
    rw.patch(model)
    scored = {"min_new_tokens": 10, "max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True}
    cached = model.generate(IDS[:, :5], **scored, **options)
    recomputed = model.generate(IDS[:, :5], **scored, use_cache=False, num_beams=options.get("num_beams", 1))
    assert_same(torch.stack(cached.logits), torch.stack(recomputed.logits))


@FOLLOWING
@pytest.mark.parametrize("change", ["cropped", "copied", "selected", "filled by stock"])
def test_a_cache_may_be_changed_between_calls(scaling, change):
    model = scaled(scaling, num_hidden_layers=1)
    ids = torch.cat((IDS, IDS[:1].flip(1)))
    expected, cache = copy.deepcopy(model)(ids).logits[:, -1], copy.deepcopy(model)(ids[:, :7]).cache
    rw.patch(model)
    if change != "filled by stock":
        cache = model(ids[:, :7], position_ids=torch.arange(7).repeat(3, 1)).cache
    rows = torch.tensor([2, 0] if change == "selected" else [0, 1, 2])
    if change == "cropped":
        model(ids[:, :5], cache=cache)
        cache.crop(-5)
    cache.batch_select_indices(rows)
    logits = model(ids[rows, 7:], cache=copy.deepcopy(cache) if change == "copied" else cache).logits
    assert_same(logits[:, -1], expected[rows])


@FOLLOWING
def test_both_regimes_compile_whole(scaling):
    model = scaled(scaling, num_hidden_layers=1)
    rw.patch(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager", dynamic=True)
    for length in (8, 9):
        assert_same(compiled(IDS[:, :length]).logits, model(IDS[:, :length]).logits)


def test_keys_that_cannot_be_turned_again_need_a_length():
    model = scaled(DYNAMIC, "hunyuan_v1_dense")  # which normalises its keys after the rotation
    with pytest.raises(rw.UnsupportedModel, match="more than a turn; pass length=n"):
        rw.patch(model)
    expected = model(IDS).logits[:, -1]
    rw.patch(model, length=16)
    assert_same(in_steps(model, IDS, [4] * 4), expected)


def test_tables_copied_to_other_devices_need_a_length_past_the_original_one():
    model = scaled(DYNAMIC)
    model.model.rotary_emb.register_forward_hook(lambda module, args, tables: tuple(each.clone() for each in tables))
    expected = [copy.deepcopy(model)(IDS[:, :length]).logits[:, -1] for length in (8, 16)]
    rw.patch(model)
    assert_same(in_steps(model, IDS, [7, 1]), expected[0])
    for sizes in ([7, 1, 1], [4, 12]):
        with pytest.raises(ValueError, match="length=n"):
            in_steps(model, IDS, sizes)
    rw.patch(model, length=16)
    assert_same(in_steps(model, IDS, [4] * 4), expected[1])


def test_settings_that_the_model_was_built_without_are_reported():
    model = scaled({"rope_type": "default", "partial_rotary_factor": 0.5})
    model.config.rope_parameters |= {"rope_type": "linear", "factor": 2.0}
    expected, notes = model(IDS).logits, rw.patch(model).notes
    assert "without the config's linear scaling" in notes[0]
    assert "partial_rotary_factor" in notes[1]
    assert_same(model(IDS).logits, expected)


def test_a_model_without_weights_needs_a_length():
    with pytest.raises(rw.UnsupportedModel, match="pass length=n"):
        rw.patch(scaled(LONGROPE).to("meta"))


def test_phimoe_gets_its_long_factors():
    model = scaled(LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.2}, "phimoe")
    assert frequencies(model, 9)[0] == pytest.approx(1)
    assert "long_factor" in str(rw.patch(model))
    assert frequencies(model, 9)[0] == pytest.approx(0.25)


def test_yarn_truncate_counts_for_single_layer_types():
    yarn = {"rope_type": "yarn", "rope_theta": 150_000.0, "factor": 32.0, ORIGINAL: 4096, "truncate": False}
    blocks = {"full_attention": yarn, "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0}}
    model = build("olmo3", head_dim=64, rope_parameters=blocks).model
    assert "truncate" in str(rw.patch(model))
    cos, sin = model.model.rotary_emb(torch.zeros(1), torch.tensor([[1]]), "full_attention")
    assert torch.atan2(sin, cos)[0, 0, 17] == pytest.approx(1.29319e-4, rel=1e-5)


@FOLLOWING
def test_prefill_in_chunks_equals_one_pass_and_refuses_a_stock_model_that_would_not(scaling):
    model, mask = scaled(scaling), (torch.arange(16) >= torch.tensor([[9], [0]])).long()
    expected = [copy.deepcopy(model)(ids).logits[0, -1] for ids in (IDS[:1, 9:], IDS[1:])]
    rw.hf.prefill(model, IDS[:, :8], chunk=3)
    with pytest.raises(ValueError, match=r"past 8 .* rw\.patch"):
        rw.hf.prefill(model, IDS, chunk=3)
    rw.patch(model)
    assert_same(rw.hf.prefill(model, IDS[1:], chunk=3).logits[0], expected[1])
    assert_same(rw.hf.prefill(model, IDS, attention_mask=mask, chunk=3).logits, torch.stack(expected))
    assert_same(model(IDS[:1, 9:]).logits[0, -1], expected[0])
