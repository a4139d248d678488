"""Published configs, against values measured on transformers' own models."""

import json
import os
from pathlib import Path

import pytest
import torch

import ropewalk as rw
from ropewalk.hf.configs.explain import explain, in_words
from ropewalk.hf.configs.layers import read_groups
from ropewalk.hf.configs.sources import text_config

if not os.environ.get("ROPEWALK_DATA"):
    pytest.skip("ROPEWALK_DATA, the folder of reference data, is not set", allow_module_level=True)
FOLDER = Path(os.environ["ROPEWALK_DATA"], "reference", "configs")
NAMES = sorted(path.name for path in FOLDER.glob("*.json"))
EXPECTED = {path.name: json.loads(path.read_text()) for path in (FOLDER / "expected").glob("*.json")}
ROTARY = [name for name in NAMES if EXPECTED.get(name, {}).get("kind") == "rope"]
# The one config without measured values that has an answer: InternLM2 rotates as Llama does.
REFUSED = [name for name in NAMES if name not in ROTARY and name != "internlm2-7b.json"]


def assert_frequencies(rope, expected, axis_of_pair):
    frequencies = torch.tensor(expected["inv_freq"], dtype=torch.float64)[:, None]
    follows = torch.eye(rope.axes)[axis_of_pair] if axis_of_pair else torch.ones(1)
    torch.testing.assert_close(rope.frequencies, frequencies * follows, rtol=2e-6, atol=0)
    assert rope.amplitude == pytest.approx(expected["attention_factor"])


@pytest.mark.parametrize("name", ROTARY)
def test_every_layer_equals_the_measured_values(name):
    expected, groups = EXPECTED[name], read_groups(text_config(FOLDER / name))
    assert [n for group in groups if not group.rope for n in group.layers] == expected.get("layers_without_rope", [])
    for group in groups:
        rope = rw.from_config(FOLDER / name, layer=group.layers[-1])
        assert repr(rope) == repr(group.rope)
        labels = {expected["layer_rope"][n] if "layer_rope" in expected else "all" for n in group.layers}
        for entry in [expected["rope"][label] for label in labels if rope]:
            for key in ("head_dim", "rotary_dim", "rotary_offset", "pairing"):
                assert getattr(rope, key) == entry[key]
            assert rope.score_scale == pytest.approx(entry.get("softmax_scale_multiplier", 1))
            assert_frequencies(rope.at_length(1), entry, entry.get("axis_of_pair"))
            assert rope.needs_length == ("at_2x" in entry)
            if rope.needs_length:
                assert_frequencies(rope.at_length(entry["at_2x"]["seq_len"]), entry["at_2x"], None)
    assert in_words(explain(json.loads((FOLDER / name).read_text()))).endswith("none found")


@pytest.mark.parametrize("name", REFUSED)
def test_the_others_are_refused_with_the_reason(name):
    reason = {"alibi": "uses ALiBi", "sinusoidal": "sinusoidal", None: "remote code"}[
        EXPECTED.get(name, {}).get("kind")
    ]
    with pytest.raises(ValueError, match=reason):
        rw.from_config(FOLDER / name)


def test_internlm2():
    assert repr(rw.from_config(FOLDER / "internlm2-7b.json")) == repr(rw.rope(128, theta=1e6))
