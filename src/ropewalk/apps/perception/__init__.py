"""Falcon Perception and Falcon OCR, wherever PyTorch runs."""

from ropewalk._errors import require

for _package in ("PIL", "safetensors", "tokenizers", "huggingface_hub", "tqdm"):
    require(_package, "vision")

from ropewalk.apps._pictures import read_image  # noqa: E402
from ropewalk.apps.perception.drawing import draw  # noqa: E402
from ropewalk.apps.perception.masks import Mask  # noqa: E402
from ropewalk.apps.perception.model import EncodedImage, Falcon, load  # noqa: E402
from ropewalk.apps.perception.results import Answer, BatchError, Instance, TokenLimitWarning  # noqa: E402

__all__ = [
    "Answer",
    "BatchError",
    "EncodedImage",
    "Falcon",
    "Instance",
    "Mask",
    "TokenLimitWarning",
    "draw",
    "load",
    "read_image",
]
