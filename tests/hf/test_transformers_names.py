"""The private and undocumented names of transformers' that ropewalk relies on. A failure here says which has moved."""

import inspect

import torch
from transformers import DynamicCache, GenerationMixin, LlamaConfig, MistralConfig, cache_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ropewalk.hf._transformers_private import ATTENTION_NAME, PREPARE_POSITIONS, attention_name
from tests.families import build


def test_a_layer_finds_its_attention_function_by_the_name_in_its_config(monkeypatch):
    model, asked, find = build("llama", num_hidden_layers=1).model, [], ALL_ATTENTION_FUNCTIONS.get_interface
    monkeypatch.setattr(ALL_ATTENTION_FUNCTIONS, "get_interface", lambda *given: asked.append(given[0]) or find(*given))
    for name in ("eager", "sdpa"):
        setattr(model.config, ATTENTION_NAME, name)
        model(torch.tensor([[1]]))
    assert asked == ["eager", "sdpa"]
    assert attention_name(LlamaConfig(attn_implementation="eager")) == "eager"


def test_generate_prepares_the_positions_and_rope_deltas_in_one_method(monkeypatch):
    assert len(inspect.signature(getattr(GenerationMixin, PREPARE_POSITIONS)).parameters) == 3
    case, seen = build("qwen2_vl"), []
    model, prepare = case.model, getattr(case.model, PREPARE_POSITIONS)

    def watched(*given):
        positions = prepare(*given)
        seen.append(vars(model.model)["rope_deltas"])
        return positions

    monkeypatch.setattr(model, PREPARE_POSITIONS, watched)
    model.generate(**case.inputs, max_new_tokens=2)
    assert [type(each) for each in seen] == [torch.Tensor]


def test_a_sliding_layer_counts_its_tokens_in_cumulative_length():
    cache, keys = DynamicCache(config=MistralConfig(num_hidden_layers=1, sliding_window=4)), torch.ones(1, 1, 9, 2)
    cache.update(keys, keys, 0)
    cache.layers[0].cumulative_length -= 2
    assert cache.get_seq_length() == 7


def test_only_the_plain_layer_is_shared_with_a_branch():
    plain = cache_utils.DynamicLayer
    kinds = [each for each in vars(cache_utils).values() if isinstance(each, type) and issubclass(each, plain)]
    assert [kind for kind in kinds if kind.crop is plain.crop and kind.is_croppable] == [plain]
