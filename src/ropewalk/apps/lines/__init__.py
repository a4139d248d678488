"""Transcription of vertical lines of historical Chinese, in the manner of AnandaSky."""

from ropewalk._errors import require

for _package in "PIL safetensors rapidfuzz fontTools lxml charset_normalizer huggingface_hub filelock tqdm".split():  # noqa: SIM905
    require(_package, "lines")

from ropewalk.apps.lines.config import PRESETS, Config, Stack  # noqa: E402
from ropewalk.apps.lines.decoding import Reading  # noqa: E402
from ropewalk.apps.lines.line import Line  # noqa: E402
from ropewalk.apps.lines.pages import Page  # noqa: E402
from ropewalk.apps.lines.reader import Reader, load  # noqa: E402
from ropewalk.apps.lines.recipe import Recipe  # noqa: E402
from ropewalk.apps.lines.scoring import Score  # noqa: E402
from ropewalk.apps.lines.sources import transcribed  # noqa: E402
from ropewalk.apps.lines.synthesis import Synthesiser  # noqa: E402
from ropewalk.apps.lines.training import train  # noqa: E402

__all__ = [
    "PRESETS",
    "Config",
    "Line",
    "Page",
    "Reader",
    "Reading",
    "Recipe",
    "Score",
    "Stack",
    "Synthesiser",
    "load",
    "train",
    "transcribed",
]
