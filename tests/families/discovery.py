"""Find the model folders of the installed transformers that apply a rotary embedding."""

import functools
import importlib.util
import re
from pathlib import Path

# A call, not a definition: five folders define apply_rotary_pos_emb and never use it.
_ROTARY_CALL = re.compile(r"(?<!def )\b_?(?:apply_\w*(?:rotary|rope)\w*|rotate_queries_or_keys)\(")


@functools.cache
def _scan():
    models = Path(importlib.util.find_spec("transformers").origin).parent / "models"
    files = models.glob("*/modeling_*.py")
    return sorted({file.parent.name for file in files if _ROTARY_CALL.search(file.read_text(encoding="utf-8"))})


def rotary_families():
    """Return the sorted names of the folders whose own modeling file calls a rotary function or method."""
    return list(_scan())
