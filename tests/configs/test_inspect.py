"""`ropewalk inspect`."""

import json
import math

import numpy as np
import pytest

from ropewalk.cli import main
from ropewalk.hf.configs.explain import explain
from ropewalk.hf.configs.plot import draw, mean_score

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 1024}
LLAMA = {"model_type": "llama", "head_dim": 8, "max_position_embeddings": 4096}
QWEN = {"model_type": "qwen3_vl_text", "head_dim": 24}


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(config, *options):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return main(["inspect", str(tmp_path), *map(str, options)]), *capsys.readouterr()

    return run


def test_plain_words(inspect):
    # The wavelengths are 6, 63, 628 and 6,283 tokens.
    status, out, err = inspect(
        LLAMA | {"model_type": "smollm3", "num_hidden_layers": 5, "rope_theta": 1e4, "rope_scaling": YARN}
    )
    assert (status, err) == (0, "")
    assert out.splitlines() == [
        "smollm3, 5 layers",
        "",
        "Layers 0-2, 4",
        "  scheme      RoPE on all 8 channels",
        "  pairing     half: channel i with i + 4",
        "  base        10,000",
        "  scaling     YaRN, factor 4; of the pairs, 1 unchanged, 3 slowed 1.33 to 4 times",
        "  amplitude   q and k are each multiplied by 1.1386",
        "  length      1,024 tokens before scaling, 4,096 with it",
        "  slow pairs  1 of 4 never complete a turn within 1,024 tokens; once scaled, 1 within 4,096",
        "",
        "Layer 3",
        "  no rotation",
        "",
        "Contradictions",
        "  none found",
    ]


def test_json_and_plot(inspect, tmp_path):
    config = QWEN | {"rope_parameters": {"mrope_section": [6, 3, 3], "rope_theta": 1e4}}
    status, out, _ = inspect(config, "--json", "--plot", tmp_path / "plot.png")
    (encoding,) = json.loads(out)["encodings"]
    assert (status, encoding["axis_of_pair"]) == (0, [0, 1, 2] * 3 + [0] * 3)
    assert encoding["frequencies"] == pytest.approx([1e4 ** (-k / 12) for k in range(12)])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    lines = {line.get_label(): line for line in draw(json.loads(out)).axes[0].lines}
    assert lines["follows h"].get_xdata().tolist() == [1, 4, 7]


def test_the_plot_shows_wavelengths_before_and_after_scaling():
    before, after, *_ = draw(explain(LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.0}})).axes[0].lines
    assert before.get_ydata() == pytest.approx([math.tau * 10**k for k in range(4)])
    assert after.get_ydata() == pytest.approx(2 * before.get_ydata())


def test_the_score_is_the_mean_over_nearby_distances():
    frequencies, nearby = [1.0, 0.03, 0.0], np.linspace(45, 55, 10_001)
    expected = np.cos(nearby[:, None] * frequencies).mean()
    assert mean_score(frequencies, np.array([0.0, 50.0])) == pytest.approx([1, expected], abs=1e-4)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "bloom"}, "bloom uses ALiBi"),
        ({"model_type": "nanochat"}, "turning backwards"),
        ({"model_type": "gemma4_text"}, "192 that never turn"),
        ({"model_type": "deepseek_v3"}, "channels 128-191 of 192"),
        ({"model_type": "recurrent_gemma"}, "not stated"),
        ({"model_type": "qwen2_vl"}, "chunked: of the pairs, 16 follow t, 24 follow h, 24 follow w"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "at 8,192 tokens"),
    ],
)
def test_other_kinds_of_model(inspect, config, words):
    assert words in inspect(config)[1]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rope_theta": 5.0, "rope_parameters": {"rope_theta": 7.0}}, "rope_theta is 5.0 at the top level and 7.0"),
        ({"rope_parameters": YARN | {"factor": 2.0}, "rope_scaling": YARN}, "factor is 4.0 in rope_scaling and 2.0"),
        ({"rope_scaling": YARN | {"type": "linear"}}, "rope_type is 'yarn' and type is 'linear'"),
        ({"rope_scaling": YARN | {"factor": 8.0}}, "is 8,192, but max_position_embeddings is 4,096"),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, "mscale has no effect"),
        ({"rope_scaling": YARN | {"mscale": 0.7, "attention_factor": 1.0}}, "both set YaRN's amplitude"),
        ({"rope_scaling": YARN | {"rope_type": "dynamic"}}, f"{ORIGINAL}: no effect"),
        ({"rotary_dim": 4}, "rotary_dim is 4, but the model rotates 8"),
        ({"partial_rotary_factor": 0.5}, "llama model cannot rotate a part"),
        (QWEN | {"rope_parameters": {"mrope_section": [2, 5, 5]}}, "interleaving gives t, h and w [4, 4, 4]"),
        (QWEN | {"rope_parameters": {"mrope_interleaved": False}}, "always interleaved"),
    ],
)
def test_contradictions(changes, words):
    (found,) = explain(LLAMA | changes)["contradictions"]
    assert words in found


@pytest.mark.parametrize(
    ("config", "plot", "words"),
    [
        ("{broken", None, "not valid JSON"),
        ({"model_type": "unheard_of"}, None, "no remote code"),
        (LLAMA | {"hidden_size": "wide"}, None, "hidden_size"),
        (LLAMA, "plot.txt", "must end in .png"),
        (LLAMA, "config.json/plot.svg", "cannot be written"),
        ({"model_type": "granite_swa", "num_hidden_layers": 17, "layer_rope_theta": [*range(2, 19)]}, "a.png", "16"),
        ({"model_type": "mpt"}, "plot.png", "nothing to plot"),
    ],
)
def test_a_mistake_gets_one_line(inspect, tmp_path, config, plot, words):
    status, out, err = inspect(config, *(["--plot", tmp_path / plot] if plot else []))
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert words in err
