"""Requests with images and video do not disturb each other."""

import copy

import pytest
import torch

import ropewalk as rw
from tests.families import build
from tests.families.census import assert_same

QWEN = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
EACH = pytest.mark.parametrize("family", [*QWEN, "glm4v"])
TEXT = torch.arange(10, 19)[None]


def pair(family):
    case = build(family)
    case.model.requires_grad_(False)
    fresh = copy.deepcopy(case.model)
    rw.patch(case.model)
    return case.model, fresh, case.inputs


@EACH
def test_a_text_request_after_generating_with_images(family):
    model, fresh, inputs = pair(family)
    model.generate(**inputs, max_new_tokens=2)
    got, expected = (each(TEXT[:, 6:], cache=each(TEXT[:, :6]).cache).logits for each in (model, fresh))
    assert_same(got, expected)


@EACH
@pytest.mark.parametrize("reused", [False, True])
def test_a_text_request_in_an_empty_cache_of_its_own(family, reused):
    model, fresh, inputs = pair(family)
    cache = model(**inputs).cache
    cache.reset()
    cache = cache if reused else type(cache)()
    model(TEXT[:, :6], cache=cache)
    assert_same(model(TEXT[:, 6:], cache=cache).logits, fresh(TEXT).logits[:, 6:])


@EACH
def test_a_request_goes_on_after_another_has_started(family):
    model, fresh, inputs = pair(family)
    token = torch.tensor([[11], [12]])
    expected = fresh(token, cache=fresh(**inputs).cache).logits
    cache = model(**inputs).cache
    model.generate(TEXT, max_new_tokens=2)
    assert_same(model(token, cache=cache).logits, expected)


@EACH
def test_generation_goes_on_from_its_cache_after_another_request(family):
    model, fresh, inputs = pair(family)
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    logits = []
    for each in (model, fresh):
        first = each.generate(**inputs, **options)
        if each is model:
            each.generate(TEXT, max_new_tokens=2)
        mask = torch.ones_like(first.sequences)
        logits.append(each.generate(first.sequences, attention_mask=mask, cache=first.cache, **options).logits[-1])
    assert_same(*logits)


@pytest.mark.parametrize("family", QWEN)  # stock GLM-4V raises when asked for beams over video
def test_beams_over_two_videos_in_one_prompt_start_from_the_prompts_logits(family):
    model, fresh, inputs = pair(family)
    # The two rows, with their items of different shapes, become one.
    inputs |= {name: inputs[name].view(1, -1) for name in ("input_ids", "attention_mask", "mm_token_type_ids")}
    if family == "qwen2_5_vl":
        inputs["second_per_grid_ts"] = torch.tensor([0.75, 2.0])
    beams = model.generate(**inputs, num_beams=2, max_new_tokens=2, return_dict_in_generate=True, output_logits=True)
    assert_same(beams.logits[0], fresh(**inputs).logits[:, -1].expand(2, -1))
