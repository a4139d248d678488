"""A damaged config gets a finite report or a short message, and quickly."""

import copy
import dis
import json
import math
import os
import random
from pathlib import Path

import pytest

import ropewalk as rw
from ropewalk.hf.configs.explain import explain, in_words

ORIGINAL = "original_max_position_embeddings"
SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 4, "max_position_embeddings": 128}
LLAMA = SIZES | {"model_type": "llama"}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32, "beta_fast": 16, "mscale": 1.0, "mscale_all_dim": 0.7}
SEEDS = [
    LLAMA | {"rope_parameters": YARN | {"rope_theta": 1e4}},
    LLAMA | {"rope_scaling": {"type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    SIZES | {"model_type": "deepseek_v3", "qk_rope_head_dim": 8, "rope_scaling": YARN},
    LLAMA | {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, ORIGINAL: 32}},
    {"model_type": "qwen2_vl", "text_config": SIZES | {"rope_parameters": {"mrope_section": [2, 3, 3]}}},
    {"model_type": "gemma3", "text_config": SIZES | {"model_type": "gemma3_text", "sliding_window_pattern": 2}},
    {"model_type": "internvl_chat", "llm_config": LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}},
    {"model_type": "gptj", "n_layer": 2, "rotary_dim": 8, "n_positions": 64},
]
NUMBERS = [0, -1, 1, 3, 0.5, 4096.0, 1e-320, 1e308, 10**6, 10**9, 10**30, 10**400, math.nan, math.inf]
OTHERS = [None, True, False, "", "8", "yarn", [], [1], [[1]], [None], {}, {"a": {}}, {"__float__": []}]
KEYS = f"""head_dim partial_rotary_factor rope_theta rope_scaling rope_parameters {ORIGINAL} layer_types text_config
llm_config per_layer_config num_labels attention_factor truncate factor mrope_section rope_type alpha
""".split()
CASES = int(os.environ.get("ROPEWALK_FUZZ", 400))


def containers(value):
    if isinstance(value, dict | list) and value:
        yield value
        for each in value.values() if isinstance(value, dict) else value:
            yield from containers(each)


def damaged(config, draw):
    config = copy.deepcopy(config)
    for _ in range(draw.choice((1, 1, 2))):
        part = draw.choice(list(containers(config)))
        key = draw.randrange(len(part)) if isinstance(part, list) else draw.choice(draw.choice((list(part), KEYS)))
        part[key] = copy.deepcopy(draw.choice(NUMBERS + OTHERS))
        if draw.random() < 0.1:
            del part[key]
    return config


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("published", [False, True])
def test_damaged_configs(published):
    seeds, draw, messages = SEEDS, random.Random(0), []
    if published:
        if not os.environ.get("ROPEWALK_DATA"):
            pytest.skip("ROPEWALK_DATA, the folder of reference data, is not set")
        paths = sorted(Path(os.environ["ROPEWALK_DATA"], "reference", "configs").glob("*.json"))
        seeds = [json.loads(path.read_text()) for path in paths]
    for _ in range(CASES):
        config = damaged(draw.choice(seeds), draw)
        try:
            report = explain(config)
        except (ValueError, TypeError) as error:
            messages.append((error, config))
        else:
            json.dumps(report, allow_nan=False)
            in_words(report)
    assert CASES / 10 < len(messages) < CASES * 0.9
    for error, config in messages:
        assert len(str(error)) < 1000, config
        assert is_deliberate(error), (error, config)


def is_deliberate(error):
    trace = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    frame = trace.tb_frame
    is_raise = dis.opname[frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and frame.f_globals["__name__"].startswith("ropewalk")


def nested(depth):
    return {"inner": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": YARN | {"truncate": "false"}}, "truncate='false'"),
        ({"rope_scaling": YARN | {"factor": 1e-320}}, "factor=1e-320"),
        ({"num_hidden_layers": 10_001}, "limit of 10,000"),
        ({"num_labels": 10**9}, "num_labels"),
        ({"head_dim": 65_538}, "limit of 65,536"),
        ({"max_position_embeddings": -1}, "max_position_embeddings=-1"),
        ({"padding": [None] * 10**6}, "1,000,000 values"),
        (nested(600), "32 levels"),
    ],
)
def test_limits(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rw.from_config(LLAMA | changes)
