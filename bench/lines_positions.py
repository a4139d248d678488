"""The same short training of a line model with MRoPE and with 1D positions. Needs Debian's fonts-cns11643-kai."""

import os
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from bench.report import heading, row
from bench.resources import numbers
from ropewalk.apps import lines

FONT = "/usr/share/fonts/truetype/cns11643/TW-Kai-98_1.ttf"
# With few characters and one font, minutes are enough for the decoder to learn its way through a line.
CHARACTERS, STEPS, STEM = 400, 800, (16, 48, 96)

_TRAIN = """
from pathlib import Path
from ropewalk.apps.lines import *
text = Path({text!r}).read_text("utf-8")
train({output!r}, text=text, fonts=[{font!r}], start={config!r}, recipe=Recipe(steps={steps}), device="cpu")
"""


def lines_positions():
    if not os.environ.get("ROPEWALK_DATA"):
        return print("\nThe lines_positions section needs ROPEWALK_DATA.")
    text = "".join((Path(os.environ["ROPEWALK_DATA"]) / "data/classical-chinese.txt").read_text("utf-8").split())
    common = dict(Counter(text).most_common(CHARACTERS))
    text = "".join(filter(common.__contains__, text))
    with tempfile.TemporaryDirectory() as folder:
        Path(text_file := f"{folder}/text.txt").write_text(text, "utf-8")
        lines.Synthesiser(text, [FONT]).save(f"{folder}/test", 1000, seed=1)

        def train(positions):
            config = replace(lines.PRESETS["small"], stem=STEM, positions=positions)
            program = _TRAIN.format(
                output=f"{folder}/{positions}", text=text_file, font=FONT, config=config, steps=STEPS
            )
            numbers(program, OMP_NUM_THREADS="1")
            return positions

        heading("Character error on new synthetic lines", "positions", "all", "single column", "double column")
        for positions in list(ThreadPoolExecutor().map(train, ("mrope", "1d"))):
            score = lines.Score(lines.load(f"{folder}/{positions}").read_lines(lines.transcribed([f"{folder}/test"])))
            row(positions, *(f"{each['error_rate']:.1%}" for each in score.rates().values()))
