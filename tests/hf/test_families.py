"""One family for each convention. `make census` covers them all."""

import pytest

import ropewalk as rw
from tests.families.census import examine

WHOLE = """
llama qwen3 mixtral gemma3 gemma3n phi phi3 gpt_neox gptj codegen cohere2 glm4 ernie4_5 olmo2 nanochat gpt_oss smollm3
deepseek_v2 deepseek_v3 modernbert qwen3_next qwen2_vl qwen2_5_vl qwen3_vl glm4v ernie4_5_vl_moe pixtral
""".split()  # noqa: SIM905


@pytest.mark.parametrize("family", WHOLE)
def test_every_rotation_is_on_the_kernel_and_nothing_changes(family):
    result = examine(family)
    assert result.kernel_calls > 0
    assert result.stock_calls == 0
    assert not result.report.left


def test_a_tower_that_cannot_be_patched_is_left_beside_one_that_can():
    result = examine("llama4")
    assert min(result.kernel_calls, result.stock_calls) > 0
    assert "Llama4VisionRotaryEmbedding" in result.report.left


def test_pairs_whose_members_follow_different_axes_stay_off_the_kernel():
    result = examine("hunyuan_vl")
    assert result.kernel_calls == 0
    assert "apply_rotary_pos_emb" in result.report.left


def test_a_family_with_nothing_to_patch_is_declined():
    with pytest.raises(rw.UnsupportedModel, match="makes no tables"):
        examine("dinov3_vit")
