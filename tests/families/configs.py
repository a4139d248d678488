"""Shrink a default config, and its sub-configs, by rules on attribute names."""

import copy
import dataclasses
import functools
import re

from transformers import PreTrainedConfig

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
_SPECIAL = re.compile(r".*(token_ids?|token_index|_id)")

# The first full match gives an upper limit for an integer attribute.
_LIMITS = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCAB,
    r"hidden_size_per_layer_input|.*_rank|hc_lowrank": 32,
    r"qk_(rope|nope)_head_dim|rotary_dim": 16,
    r"mamba_(d_state|chunk_size)|ssm_state_size": 16,
    r"mamba_(d_head|head_?dim)": 32,
    r"mamba_(n|num)_heads": 8,
    r"(.*_)?head_dim|kv_channels|query_pre_attn_scalar|(.*_)?dim_head": HEAD_DIM,
    r"(.*_)?(num_key_value_heads|num_kv_heads|num_query_groups)|linear_num_key_heads": 2,
    r"(.*_)?heads|n_head": HEADS,
    r"(.*_)?(hidden_size|intermediate_size|embed_dim|ffn_dim|mlp_dim)|intermediate_size_mlp": WIDTH,
    r"d_model|n_embd|embedding_(size|dim)|lru_width|projection_dim|share_expert_dim|hidden_dim": WIDTH,
    r"(.*_)?num_experts_per_tok(en)?|moe_(k|top_?k)": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"n_group|topk_group|num_expert_group|n_groups|first_k_dense_replace": 1,
    _DEPTH: LAYERS,
    r".*_num_(hidden_)?layers|.*coder_layers|resampler_depth": 2,
    r"max_position_embeddings": None,
}
_LIMITS = [(re.compile(pattern), limit) for pattern, limit in _LIMITS.items()]


@functools.cache
def _limit(name):
    return next((limit for pattern, limit in _LIMITS if pattern.fullmatch(name)), None)


def _depth(values):
    return next((value for name, value in values.items() if re.fullmatch(_DEPTH, name) and value), None)


def _kept_layers(per_layer, old, new):
    """Choose which of the default's layers stay, so that every kind of layer is among them if there is room."""
    kinds = [repr([values[i] for values in per_layer]) for i in range(old)]
    firsts = [i for i in range(old) if kinds[i] not in kinds[:i]][:new]
    others = [i % old for i in range(old + new) if i not in firsts]
    return sorted(firsts + others[: new - len(firsts)])


def _renumber(token, specials):
    if isinstance(token, (list, tuple)):
        return type(token)(_renumber(each, specials) for each in token)
    if type(token) is not int or token < 10:
        return token
    return specials.setdefault(token, FIRST_SPECIAL + len(specials))


def _fit_sections(values, sections):
    """Scale MRoPE sections, in proportion, to the number of rotated pairs."""
    head_dim = values.get("qk_rope_head_dim") or values.get("head_dim")
    head_dim = head_dim or values["hidden_size"] // values["num_attention_heads"]
    parameters = values["rope_parameters"]
    for block in [each for each in parameters.values() if isinstance(each, dict)] or [parameters]:
        wanted = block.get("mrope_section") or sections
        pairs = int(head_dim * block.get("partial_rotary_factor", 1.0)) // 2
        fitted = [max(1, round(size * pairs / sum(wanted))) for size in wanted]
        # The remainder goes to the time axis, the odd one out, so that height and width stay equal.
        time = -1 if wanted[0] == wanted[1] else 0
        fitted[time] += pairs - sum(fitted)
        block["mrope_section"] = fitted


def shrink(default, settings, specials=None):
    """Return a tiny config like `default`.

    `settings` win over the rules. A dict under a sub-config's name holds that sub-config's settings, and
    `mrope_section` gives sections at any scale, to be fitted to the head size.
    """
    specials = {} if specials is None else specials
    settings = dict(settings)
    sections = settings.pop("mrope_section", None)
    settings = {default.attribute_map.get(name, name): value for name, value in settings.items()}
    names = [field.name for field in dataclasses.fields(default) if field.name in vars(default)]
    original = {name: vars(default)[name] for name in names}

    values = {}
    for name, value in original.items():
        if isinstance(value, PreTrainedConfig) and isinstance(settings.get(name, {}), dict):
            values[name] = shrink(value, settings.pop(name, {}), specials)
        elif _SPECIAL.fullmatch(name):
            values[name] = _renumber(value, specials)
        elif type(value) is int and _limit(name):
            values[name] = min(value, _limit(name))
        else:
            values[name] = copy.deepcopy(value)

    # Grouped queries only where the default has them: some attention classes cannot repeat keys.
    heads = original.get("num_attention_heads")
    if heads and original.get("num_key_value_heads") == heads:
        values["num_key_value_heads"] = settings.get("num_attention_heads", values["num_attention_heads"])
    if "head_dim" in values and values["head_dim"] is not None and not values.get("qk_rope_head_dim"):
        values["head_dim"] = HEAD_DIM

    old, new = _depth(original), _depth(values | settings)
    per_layer = [name for name, value in original.items() if isinstance(value, (list, tuple)) and len(value) == old]
    if per_layer:
        kept = _kept_layers([original[name] for name in per_layer if len(set(map(repr, original[name]))) < 5], old, new)
        for name in per_layer:
            values[name] = type(original[name])(original[name][i] for i in kept)

    values |= copy.deepcopy(settings)
    if sections:
        _fit_sections(values, sections)
    return type(default)(**values)
