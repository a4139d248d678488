"""`python -m tests.configs.census`: measures the whole table of model types on tiny models, and lists the refusals."""

import sys
import warnings

import transformers

from ropewalk.hf.configs.families import FAMILIES
from ropewalk.hf.configs.sources import text_config
from tests.families import build, rotary_families
from tests.families.configs import HEAD_DIM, shrink

from .measure import check

# Types with a config class of their own and another family's model.
BORROWERS = ("exaone", "internlm3", "iquestcoder", "param2moe", "sarvam_mla", "sarvam_moe")
SETTINGS = {
    "minimax": {"head_dim": HEAD_DIM},  # transformers' YaRN fails on None
    "mixtral": {"head_dim": HEAD_DIM},
    "moonshine_streaming": {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.75}},
}
_GLOBAL = {"sliding_window": None, "sliding_window_pattern": None, "layer_types": ["full_attention"] * 4}
# Every option by which the table's answer changes.
VARIANTS = [
    *[(family, {"rope_interleave": False}) for family in ("axk1", "deepseek_v3", "glm4_moe_lite", "mistral4", "youtu")],
    ("exaone4", _GLOBAL),
    ("cohere2_moe", {"mlp_layer_types": ["dense"] * 4, "prefix_dense_sliding_window_pattern": 1}),
    ("granite_swa", {"layer_rope_theta": [100.0, 0, 5000.0, 100.0]}),
    ("granitemoe_swa", {"layer_rope_theta": [0, 300.0, 5000.0, 0]}),
    ("muse_glimmer", {"layer_rope_theta": [100.0, 0, 5000.0, 100.0]}),
    ("molmo2", {"rope_scaling_layers": [1, 2]}),
    ("granitemoehybrid", {"position_embedding_type": "nope"}),
    ("olmo_hybrid", {"rope_parameters": {"rope_theta": None}}),
    ("zamba2", {"use_mem_rope": False}),
    ("smollm3", {"no_rope_layers": [0, 1, 1, 0]}),
    ("llama", {"head_dim": 48}),
]


def tiny_model(name, **overrides):
    if name in BORROWERS:
        return transformers.AutoModel.from_config(shrink(transformers.AutoConfig.for_model(name), overrides)).eval()
    return build(name, **SETTINGS.get(name, {}) | overrides).model


def main(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    cases = [*[(name, {}) for name in (*rotary_families(), *BORROWERS)], *VARIANTS]
    measured, agreeing, failures = set(), set(), 0
    for name, overrides in [case for case in cases if not names or case[0] in names]:
        model = tiny_model(name, **overrides)
        try:
            model_type = text_config(model.config).model_type
        except ValueError as refusal:
            print(f"refused {name}: {refusal}")
            continue
        try:
            check(model)
        except Exception as error:
            failures += 1
            print(f"WRONG {name} {overrides}: {error!r}")
        else:
            measured.add(model_type)
            agreeing.add(name)
    unmeasured = [] if names else sorted(set(FAMILIES) - measured)
    print(f"{len(measured)} model types agree, in {len(agreeing - set(BORROWERS))} families; not shown: {unmeasured}")
    return bool(failures or unmeasured)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
