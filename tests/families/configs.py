"""Shrink a default config, and its sub-configs, by rules on attribute names."""

import copy
import dataclasses
import functools
import re

from transformers import AutoConfig, PreTrainedConfig

VOCAB = 256
# Special tokens are renumbered from here up, clear of the ordinary tokens in the inputs.
FIRST_SPECIAL = 200
# Every tower gets the same width, so projections between towers fit without further rules.
WIDTH = 128
HEADS = 4
# A partial factor of 0.25 still leaves 8 rotated channels.
HEAD_DIM = 32
LAYERS = 4

_DEPTH = r"num_hidden_layers|num_layers|n_layers?|depth"
_SPECIAL = r".*(token_ids?|token_index|_id)"
_LAYER_INDICES = r".*_indexes|intermediate_layers_indices|cross_attention_layers"

# The first pattern that matches a whole name gives the upper limit of that integer attribute.
_LIMITS = {
    r"(.*_)?vocab_size(_per_layer_input)?|.*codebook_size|num_embeddings|encoder_hash_byte_group_vocab": VOCAB,
    r"hidden_size_per_layer_input|.*_rank|hc_lowrank|base_channels|.*conv_channels": 32,
    r"qk_(rope|nope)_head_dim|rotary_dim": 16,
    r"mamba_(d_state|chunk_size)|ssm_state_size": 16,
    r"mamba_(n|num)_heads|num_filters": 8,
    r"mamba_d_ssm": 2 * WIDTH,
    # An indexer has an effect only if it must leave tokens out. With few heads its scores tie at zero.
    r"index_topk|indexer_budget": 8,
    r"index_kpool": 2,
    r"index(er)?_n_heads": 16,
    r"(.*_)?(head_dim|dim_head)|kv_channels|query_pre_attn_scalar|mamba_d_head": HEAD_DIM,
    r"(.*_)?(num_key_value_heads|num_kv_heads|num_query_groups)|linear_num_key_heads": 2,
    r"(.*_)?heads|n_head": HEADS,
    r"(.*_)?(hidden|intermediate|embedding)_size(_mlp|_global)?|(.*_)?(hidden|embed|embedding|ffn|mlp)_dim": WIDTH,
    r"(projection|share_expert|condition|codebook|output|adapter_in|adapter_out|projector_(in|out)put)_dim": WIDTH,
    r"d_model|n_embd|lru_width|upsample_groups|(adapter_)?input_size|vector_quantization_hidden_dimension": WIDTH,
    r"(.*_)?num_experts_per_tok(en)?|moe_(k|top_?k)": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num|num_codebooks|num_quantizers": 4,
    r"n_groups?|topk_group|first_k_dense_replace|num_res_blocks": 1,
    _DEPTH: LAYERS,
    r".*_num_(hidden_)?layers|.*coder_layers|resampler_depth|num_global_layers|num_blocks": 2,
}


@functools.cache
def _limit(name):
    return next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name)), None)


def _depth(values):
    return next((value for name, value in values.items() if re.fullmatch(_DEPTH, name) and value), None)


def _renumber(token, specials):
    if isinstance(token, (list, tuple)):
        return type(token)(_renumber(each, specials) for each in token)
    if type(token) is not int or token < 10:
        return token
    return specials.setdefault(token, FIRST_SPECIAL + len(specials))


def _fit_layers(original, values, depth):
    """Cut the per-layer lists to `depth`, keeping one layer of every kind if there is room."""
    old = _depth(original)
    lists = {name: value for name, value in original.items() if isinstance(value, (list, tuple)) and value}
    per_layer = {name: value for name, value in lists.items() if len(value) == old}
    # A list that counts up, such as the source layer of each layer's keys, does not tell kinds apart.
    patterns = [value for value in per_layer.values() if len(set(map(repr, value))) <= 4]
    kinds = [repr([value[i] for value in patterns]) for i in range(old)]
    firsts = [i for i in range(old) if kinds[i] not in kinds[:i]][:depth]
    others = [i % old for i in range(old + depth) if i not in firsts]
    kept = sorted(firsts + others[: depth - len(firsts)])
    for name, value in lists.items():
        if name in per_layer:
            values[name] = type(value)(value[i] for i in kept)
        elif re.fullmatch(_LAYER_INDICES, name):
            values[name] = type(value)(range(1, depth, 2))


def _fit_heads(original, values, settings):
    """Keep the relations between head sizes and counts that the default has."""
    final = values | settings
    heads, head_dim = original.get("num_attention_heads"), original.get("head_dim")
    # Grouped queries only where the default has them: some attention classes cannot repeat keys.
    if heads and original.get("num_key_value_heads") == heads:
        values["num_key_value_heads"] = final["num_attention_heads"]
    if head_dim and head_dim == original.get("qk_rope_head_dim"):
        values["head_dim"] = final["qk_rope_head_dim"]
    elif head_dim and type(heads) is int and head_dim * heads == original.get("hidden_size"):
        values["head_dim"] = final["hidden_size"] // final["num_attention_heads"]


def _fit_rope(values, extra):
    """Add `extra` to each block of rope parameters, and scale MRoPE sections to the number of rotated pairs."""
    parameters = values["rope_parameters"]
    for block in [each for each in parameters.values() if isinstance(each, dict)] or [parameters]:
        block.update(extra | block)
        if sections := block.get("mrope_section"):
            head_dim = values.get("qk_rope_head_dim") or values.get("head_dim")
            head_dim = head_dim or values["hidden_size"] // values["num_attention_heads"]
            pairs = int(head_dim * block.get("partial_rotary_factor", 1.0)) // 2
            fitted = [max(1, round(size * pairs / sum(sections))) for size in sections]
            # The remainder goes to the odd one out, so that sections which were equal stay equal.
            fitted[-1 if sections[0] == sections[1] else 0] += pairs - sum(fitted)
            block["mrope_section"] = fitted


def _sub_config(default, name, settings):
    if "model_type" in settings:
        return AutoConfig.for_model(settings.pop("model_type"))
    return getattr(default, name) or default.sub_configs[name]()


def shrink(default, settings, specials=None):
    """Return a tiny config like `default`.

    `settings` win over the rules. `rope` among them is added to the rope parameters. A dict under a sub-config's
    name holds that sub-config's settings; it switches an optional one on, and its `model_type` picks the class.
    """
    specials = {} if specials is None else specials
    stored = {field.name: default.attribute_map.get(field.name, field.name) for field in dataclasses.fields(default)}
    original = {name: vars(default)[key] for name, key in stored.items() if key in vars(default)}
    settings = {
        name if name in stored else default.attribute_map.get(name, name): copy.deepcopy(value)
        for name, value in settings.items()
    }
    rope = settings.pop("rope", {})

    values = {}
    for name, value in original.items():
        if isinstance(value, PreTrainedConfig) or (name in default.sub_configs and name in settings):
            own = settings.pop(name, {})
            values[name] = shrink(_sub_config(default, name, own), own, specials)
        elif re.fullmatch(_SPECIAL, name):
            values[name] = _renumber(value, specials)
        elif type(value) is int and _limit(name):
            values[name] = min(value, _limit(name))
        else:
            values[name] = copy.deepcopy(value)

    _fit_heads(original, values, settings)
    if _depth(original):
        _fit_layers(original, values, _depth(values | settings))
    values |= settings
    if values.get("rope_parameters"):
        _fit_rope(values, rope)
    return type(default)(**values)
