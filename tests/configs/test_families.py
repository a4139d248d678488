"""One family of each kind in the table, measured on a tiny model. `python -m tests.configs.census` does them all."""

import pytest

from ropewalk.hf.configs.families import FAMILIES, Family

from .census import VARIANTS, tiny_model
from .measure import check

NAMES = """llama gpt_neox gptj nanochat deepseek_v3 deepseek_v4 minicpm3 gemma4 cohere2 qwen3_next qwen2_vl qwen3_5
ernie4_5_vl_moe phimoe ministral3""".split()  # noqa: SIM905
OPTIONS = [case for case in VARIANTS if case[0] in ("deepseek_v3", "granite_swa", "molmo2", "exaone4")]


@pytest.mark.parametrize(("name", "overrides"), [*[(name, {}) for name in NAMES], *OPTIONS])
def test_from_config_turns_queries_as_the_model_does(name, overrides):
    check(tiny_model(name, **overrides))


@pytest.mark.parametrize(
    "wrong", [Family("adjacent"), Family(backwards=True), Family(fraction=0.5), Family(rotates=lambda _, layer: layer)]
)
def test_the_measurement_notices_a_wrong_entry(wrong, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", wrong)
    with pytest.raises(AssertionError, match="layer 0 differs"):
        check(tiny_model("llama"))
