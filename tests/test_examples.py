"""The examples learn their tasks. Each also checks its own compiled and exported models."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def output(capsys, monkeypatch):
    def run(name):
        monkeypatch.syspath_prepend(EXAMPLES)
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("name", "learnt"),
    [
        ("decoder.py", "generated [7, 1, 4, 7, 1, 4, 7, 1, 4]"),
        ("vit.py", "100% right"),
        ("vision_language.py", "the bright quarter is at the bottom left"),
    ],
)
def test_a_model_learns_compiles_and_exports(output, name, learnt):
    assert output(name) == f"{learnt}\ncompiled and exported\n"


def test_a_decoder_moved_to_alibi_reads_further(output):
    _, rope_far, alibi_near, alibi_far = map(float, re.findall(r"\d+\.\d+", output("to_alibi.py")))
    assert alibi_near < 0.2
    assert alibi_far < rope_far / 2
