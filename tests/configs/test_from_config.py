"""Spellings, options and refusals."""

import copy
import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, LlamaConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import ropewalk as rw
from tests.rotary.oracle import error, plain

LLAMA = {"model_type": "llama", "head_dim": 128}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}


def llama(**changes):
    return rw.from_config(LLAMA | changes)


def test_every_kind_of_source_gives_the_same_encoding(tmp_path):
    values = LLAMA | {"rope_theta": 5e5, "rope_scaling": YARN, "max_position_embeddings": 131_072}
    (tmp_path / "config.json").write_text(json.dumps(values))
    before, native = copy.deepcopy(values), AutoConfig.from_pretrained(tmp_path)
    remote = type("Remote", (PreTrainedConfig,), {"model_type": "internlm2", "__module__": "transformers_modules.x"})
    sources = [values, tmp_path, str(tmp_path / "config.json"), native, native.to_dict()]
    sources += [{"model_type": "llava", "text_config": values}, remote(max_position_embeddings=8, head_dim=128)]
    sources[-1].rope_parameters = native.rope_parameters
    assert {repr(rw.from_config(each)) for each in sources} == {
        repr(rw.rope(128, theta=5e5, scaling=rw.YaRN(4.0, 2**15)))
    }
    assert values == before


def test_a_hub_id_is_downloaded_as_json_only(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"auto_map": {"AutoConfig": "code.Config"}}))
    (tmp_path / "code.py").write_text("raise SystemExit('remote code ran')")
    monkeypatch.setattr("ropewalk._hub.hf_hub_download", lambda name, file: tmp_path / file)
    assert rw.from_config("some/model").head_dim == rw.from_config(tmp_path).head_dim == 128


@pytest.mark.parametrize("model_type", ["llama", "phi"])
def test_partial_rotary_factor(model_type):
    rope = llama(model_type=model_type, head_dim=8, partial_rotary_factor=0.5)
    turned = rope(torch.arange(1.0, 9).view(1, 1, 1, 8), [1]).flatten().tolist()
    assert turned == pytest.approx([-1.9841, 1.9599, 2.4624, 4.0198, 5, 6, 7, 8], abs=1e-4)


@pytest.mark.parametrize("limit", [32_768, 65_536])
def test_an_explicit_yarn_factor_beats_the_lengths(limit):
    rope = llama(rope_scaling=YARN, max_position_embeddings=limit)
    assert (rope.scaling.factor, rope.amplitude) == pytest.approx((4, 1.138629))
    assert llama(rope_scaling=YARN | {"factor": None}, max_position_embeddings=limit).scaling.factor == limit / 32_768


def test_yarn_attention_factor():
    assert llama(rope_scaling=YARN | {"factor": 64.0, "attention_factor": 1.0}).amplitude == 1
    assert llama(rope_scaling=YARN | {"factor": 64.0}).amplitude == pytest.approx(1.415888)


@pytest.mark.parametrize(("option", "expected"), [({"truncate": False}, 1.29319e-4), ({}, 2.27948e-4)])
def test_yarn_truncate_in_flat_and_per_layer_blocks(option, expected):
    block = {
        "rope_type": "yarn",
        "rope_theta": 150_000,
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
    } | option
    per_layer = {"full_attention": block, "sliding_attention": block}
    for model_type, parameters in (("llama", block), ("gemma3_text", per_layer)):
        rope = llama(model_type=model_type, head_dim=64, rope_parameters=parameters)
        assert rope.frequencies[17, 0].item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "base", [{"rope_theta": 5e5}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}]
)
def test_the_base_is_found_in_both_spellings_and_survives_an_override(base):
    assert llama(**base).frequencies[1, 0].item() == pytest.approx(0.814617)
    assert llama(**base, rope_scaling=None).theta == 5e5
    scaled = llama(**base, rope_scaling=YARN)
    assert (scaled.theta, scaled.scaling) == (5e5, rw.YaRN(4, 32_768))


def test_bases_that_transformers_drops():
    assert rw.from_config({"model_type": "olmo3", "rope_theta": 123.0}).theta == 123
    assert rw.from_config({"model_type": "dbrx", "attn_config": {"rope_theta": 5e5}}).theta == 5e5


def test_hunyuans_alpha_is_a_fixed_base():
    rope = llama(model_type="hunyuan_v1_dense", rope_scaling={"type": "dynamic", "factor": 1.0, "alpha": 1000.0})
    assert error(rope.frequencies, plain(128, 1e4 * 1000 ** (128 / 126))) < 1e-14


def test_phimoe_has_an_amplitude_for_each_regime():
    block = {"type": "longrope", "short_factor": [1.0] * 64, "long_factor": [2.0] * 64, "short_mscale": 1.1}
    rope = llama(model_type="phimoe", rope_scaling=block | {"long_mscale": 1.3, "original_max_position_embeddings": 8})
    assert [(each.amplitude, each.frequencies[0, 0]) for each in map(rope.at_length, (8, 9))] == [(1.1, 1), (1.3, 0.5)]


def test_layers_that_differ_are_listed_or_chosen():
    config = {"model_type": "smollm3", "num_hidden_layers": 5, "rope_theta": 100.0}
    with pytest.raises(ValueError, match=re.escape("(0-2, 4: head_dim 128, theta 100; 3: no rotation); pass layer=")):
        rw.from_config(config)
    assert [rw.from_config(config, layer=layer) is None for layer in (2, 3)] == [False, True]
    for layer in (5, -1):
        with pytest.raises(ValueError, match=f"layer={layer}"):
            rw.from_config(config, layer=layer)


def _blocks(pairs):
    factor, weight, original = st.floats(1, 64), st.floats(0.5, 2), st.integers(256, 8192)
    divisors, extended = (
        st.lists(factor, min_size=pairs, max_size=pairs),
        {"original_max_position_embeddings": original},
    )
    yarn = {"beta_fast": st.floats(8, 64), "beta_slow": weight, "truncate": st.booleans(), "attention_factor": weight}
    kinds = {
        "linear": ({"factor": factor}, {}),
        "dynamic": ({"factor": factor}, {}),
        "proportional": ({"partial_rotary_factor": st.sampled_from([0.25, 0.3, 1.0])}, {"factor": factor}),
        "yarn": ({"factor": factor, **extended}, {"mscale": weight, "mscale_all_dim": weight, **yarn}),
        "llama3": ({"factor": factor, "low_freq_factor": weight, "high_freq_factor": st.floats(3, 8), **extended}, {}),
        "longrope": (
            {"short_factor": divisors, "long_factor": divisors, **extended},
            {"factor": factor, "attention_factor": weight},
        ),
    }
    return {kind: st.fixed_dictionaries(needed, optional=optional) for kind, (needed, optional) in kinds.items()}


@pytest.mark.parametrize("kind", ROPE_INIT_FUNCTIONS)
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(data=st.data(), pairs=st.integers(2, 32), theta=st.floats(100, 1e7), length=st.integers(1, 40_000))
def test_every_scaling_and_option_equals_transformers(kind, data, pairs, theta, length):
    block = data.draw(_blocks(pairs)[kind]) | {"rope_type": kind, "rope_theta": theta}
    config = LlamaConfig(head_dim=2 * pairs, num_hidden_layers=1, max_position_embeddings=16_384, rope_parameters=block)
    (frequencies, amplitude), rope = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length), rw.from_config(config)
    torch.testing.assert_close(rope.at_length(length).frequencies[:, 0].float(), frequencies, rtol=2e-5, atol=0)
    assert (rope.at_length(length).amplitude, rope.score_scale) == pytest.approx((amplitude, 1))


REFUSALS = {
    "model_type=None": {"head_dim": 128, "rope_theta": 1e4},
    "model_type='llamaish' is unknown": LLAMA | {"model_type": "llamaish"},
    "model_type='bert' is not among": {"model_type": "bert"},
    "model_type='clip_text_model' is not among": {"model_type": "clip"},
    "model_type='falcon' uses ALiBi": {"model_type": "falcon", "alibi": True},
    "model_type='marian' uses a sinusoidal table": {"model_type": "marian"},
    "learns its frequencies": {"model_type": "mistral_large4"},
    "rope_type='magic' is unknown": LLAMA | {"rope_scaling": {"type": "magic", "factor": 2.0}},
    "rope_type='axial' is for a vision": LLAMA | {"rope_scaling": {"type": "axial"}},
    "rope_scaling='yarn' must be a dict": LLAMA | {"rope_scaling": "yarn"},
    "factor": LLAMA | {"rope_scaling": {"type": "linear"}},
    "gives a factor but no rope_type": LLAMA | {"rope_scaling": {"factor": 2.0}},
    "has no rope_theta": LLAMA | {"rope_parameters": {"rope_theta": None}},
    "rope_theta=-1": LLAMA | {"rope_theta": -1},
    "transformers rejects this llama config": LLAMA | {"hidden_size": "wide"},
    "rotates 25 of 128": LLAMA | {"partial_rotary_factor": 0.2},
    "rotates 256 of 128": LLAMA | {"partial_rotary_factor": 2.0},
    "mrope_section=[1, 2, 3]": {"model_type": "qwen2_vl_text", "rope_parameters": {"mrope_section": [1, 2, 3]}},
    "mrope_section=[16, 24, 24] is set": LLAMA | {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}},
    "not this model's layer types": LLAMA | {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}},
    "which layer type": LLAMA | {"rope_parameters": {"full_attention": {}}, "rope_scaling": YARN},
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_refusals_say_why(reason):
    with pytest.raises(ValueError, match=re.escape(reason)):
        rw.from_config(REFUSALS[reason])


def test_a_model_is_not_a_config():
    with pytest.raises(TypeError, match="config is a Linear"):
        rw.from_config(torch.nn.Linear(1, 1))
