"""Every private name of transformers' that ropewalk uses. tests/hf/test_transformers_names.py pins them."""

from typing import Any

# The method of a generating model that works out a request's positions, and with them its `rope_deltas`.
PREPARE_POSITIONS = "_prepare_position_ids_for_generation"

# The attribute of a config by which each attention layer looks up its function.
ATTENTION_NAME = "_attn_implementation"


def attention_name(config: Any) -> str:
    return getattr(config, ATTENTION_NAME)
