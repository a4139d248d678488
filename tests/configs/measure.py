"""Compares `from_config` with what a tiny model really does to its queries, layer by layer.

Attention is replaced by a recorder that returns zeros, so nothing but the rotation depends on the positions.
The queries of a run at position 1, shifted by our encoding, must then be those of a run at other positions.
"""

import contextlib
import copy
import inspect
import json
import re
from functools import partial
from unittest import mock

import torch
from transformers import AttentionInterface, PreTrainedModel

import ropewalk as rw
from ropewalk.hf.configs.layers import read_groups
from ropewalk.hf.configs.sources import text_config

TOKENS = 10
# Inputs besides the positions, where token ids alone will not do.
_INPUTS = {
    "csm": lambda config: {"inputs_embeds": torch.randn(1, TOKENS, config.hidden_size)},
    "kyutai_speech_to_text": lambda config: {"inputs_embeds": torch.randn(1, TOKENS, config.hidden_size)},
    "dia_decoder": lambda config: {"input_ids": torch.ones(1, TOKENS, config.num_channels, dtype=torch.int64)},
    "voxtral_realtime_text": lambda config: {"t_cond": torch.randn(1, config.hidden_size)},
    "idefics": lambda config: {
        "image_encoder_embeddings": torch.randn(1, 1, 2, config.vision_config.embed_dim),
        "image_attention_mask": torch.ones(1, TOKENS, 1, dtype=torch.bool),
    },
}
_NEVER_SCALED = ("cosmos3_edge_text", "ernie4_5_vl_moe_text", "recurrent_gemma")


def _rescaled(block, model_type, pairs):
    """With another base, and the most involved scaling that the model takes."""
    if any(isinstance(each, dict) for each in block.values()):
        return {k: _rescaled(each, model_type, pairs) if isinstance(each, dict) else each for k, each in block.items()}
    block = block | {"rope_theta": 777.0}
    if model_type in _NEVER_SCALED:
        return block
    block |= {"factor": 8.0, "original_max_position_embeddings": 4096, "attention_factor": None}
    if model_type in ("phi3", "phi4_multimodal", "phimoe"):
        factors = {"short_factor": [1.0 + k for k in range(pairs)], "long_factor": [9.0] * pairs}
        return block | factors | {"rope_type": "longrope", "short_mscale": 1.1, "long_mscale": 1.2}
    if block.get("rope_type") == "proportional":
        return block
    return block | {"rope_type": "yarn", "mscale": 1.5, "mscale_all_dim": 0.5}


def _decoder(model, config):
    """The innermost whole model that has this config."""
    found = [m for m in model.modules() if isinstance(m, PreTrainedModel) and type(m.config) is type(config)]
    found = [m for m in found if m.config is config] or found
    return [m for m in found if {"position_ids", "kwargs"} & set(inspect.signature(m.forward).parameters)][-1]


def _record(model, positions):
    """The layer, queries and softmax scale of each self-attention; and the amplitudes of the model's tables."""
    calls, amplitudes, names = [], set(), {part: name for name, part in model.named_modules()}

    def attend(module, query, key, value, *args, scaling=None, **kwargs):
        if not re.search("cross|encoder_attn|perceiver", names[module]):
            numbered = [int(part) for part in names[module].split(".") if part.isdigit()]
            layer = getattr(module, "layer_idx", None)
            calls.append((numbered[0] if layer is None else layer, query, scaling or 1))
        zeros = query.new_zeros(*query.shape[:3], value.shape[-1])
        return zeros if hasattr(module, "_attn") else zeros.transpose(1, 2).contiguous(), None

    def note_amplitude(module, arguments, tables):
        amplitudes.add(round((tables if torch.is_tensor(tables) else torch.hypot(*tables)).abs().max().item(), 4))

    with contextlib.ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(devices=[]):
        stack.enter_context(mock.patch.object(AttentionInterface, "get_interface", return_value=attend))
        for module in names:
            if type(module).__name__.endswith("RotaryEmbedding"):
                stack.enter_context(module.register_forward_hook(note_amplitude))
            if hasattr(module, "_attn"):  # from before there was an interface
                stack.enter_context(mock.patch.object(module, "_attn", partial(attend, module)))
        torch.manual_seed(0)
        inputs = _INPUTS.get(model.config.model_type, lambda _: {})(model.config)
        if "inputs_embeds" not in inputs:
            inputs.setdefault("input_ids", torch.arange(20, 20 + TOKENS)[None])
        if "encoder_hidden_states" in inspect.signature(model.forward).parameters and "Decoder" in type(model).__name__:
            width = getattr(model.config, "cross_hidden_size", model.config.hidden_size)
            inputs["encoder_hidden_states"] = torch.ones(1, 3, width)
        model(**inputs, position_ids=positions)
    return calls, amplitudes


def _predictions(rope, before, after, delta):
    if rope is None:  # such a layer may still scale each query by its position
        yield before * after.norm(dim=-1, keepdim=True) / before.norm(dim=-1, keepdim=True)
        return
    yield rope.shift(before, delta)
    if rope.rotary_offset and rope.pairing == "adjacent" and delta.dim() == 1:
        # DeepSeek's function reads adjacent pairs and writes them as halves.
        yield rw.Rotary(rope.frequencies, head_dim=rope.head_dim, rotary_offset=rope.rotary_offset)(before, delta)


def compare(model):
    """Assert that every layer agrees. Return each one's softmax scale without the encoding's `score_scale`."""
    config = text_config(model.config)
    groups, decoder = read_groups(config), _decoder(model, config)
    saved = read_groups(text_config(json.loads(model.config.to_json_string())))
    assert [(repr(each.rope), each.layers) for each in saved] == [(repr(each.rope), each.layers) for each in groups]
    ropes = dict(sorted((n, group.rope and group.rope.at_length(2000)) for group in groups for n in group.layers))
    for name, weight in decoder.named_parameters():
        if "norm" in name:  # some models weight the channels after turning them
            weight.data.fill_(1)
    axes = max(rope.axes if rope else 1 for rope in ropes.values())
    positions = torch.randint(1, 2000, (TOKENS, axes), generator=torch.Generator().manual_seed(0)).squeeze(-1)
    theirs = positions[None] if axes == 1 else positions.T[:, None]
    (still, amplitudes), (moved, _) = _record(decoder, torch.ones_like(theirs)), _record(decoder, theirs)
    layers = [call[0] for call in still]
    rotating = [layer for layer, rope in ropes.items() if rope]
    if config.model_type in ("hrm_text", "zamba2"):  # their layers share blocks, so calls can only be counted
        layers = rotating or list(ropes)[: len(layers)]
    assert layers
    assert set(rotating) <= set(layers) <= set(ropes), f"layers {layers} attend"
    scales = {}
    for layer, (_, before, scale), (_, after, _) in zip(layers, still, moved, strict=True):
        rope = ropes[layer]
        errors = [(each - after).abs().max() for each in _predictions(rope, before, after, positions - 1)]
        assert min(errors) < 1e-3 * after.abs().max(), f"layer {layer} differs"
        assert rope is None or round(rope.amplitude, 4) in amplitudes, f"layer {layer}: amplitudes are {amplitudes}"
        scales[layer] = scale / (rope.score_scale if rope else 1)
    return scales


def check(model):
    """Compare the model as it comes, and again with other rope parameters."""
    scales, changed = compare(model), copy.deepcopy(model.config)
    config = text_config(changed)
    rope = next((group.rope for group in read_groups(config) if group.rope), None)
    if rope and getattr(config, "rope_parameters", None):
        config.rope_parameters = _rescaled(config.rope_parameters, config.model_type, rope.pairs)
        if config.model_type == "dbrx":
            config.attn_config.rope_theta = config.rope_parameters["rope_theta"]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            torch.testing.assert_close(compare(type(model)(changed).eval()), scales)
