"""What importing the package loads, and what it says when an extra is missing."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import ropewalk as rw
from ropewalk.cli import COMMANDS

SOURCE = Path(rw.__file__).parent


def run(program, *hidden):
    """In a new interpreter, where the packages `hidden` are not installed."""
    program = f"import sys; sys.modules.update(dict.fromkeys({hidden})); {program}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_the_core_imports_neither_hf_nor_apps_nor_commands():
    outer = (SOURCE / "hf", SOURCE / "apps", SOURCE / "cli", SOURCE / "__main__.py")
    core = [file for file in SOURCE.rglob("*.py") if not any(map(file.is_relative_to, outer))]
    core.remove(SOURCE / "__init__.py")  # which names them for type checkers
    imported = {
        f"{getattr(node, 'module', None)}.{alias.name}".removeprefix("None.")
        for file in core
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    assert "torch" in imported
    assert not [
        name for name in imported if name.startswith(("ropewalk.hf", "ropewalk.apps", "ropewalk.cli", "transformers"))
    ]


def test_the_core_runs_without_any_extra():
    program = "from ropewalk import *; import torch; print(rope(2)(torch.ones(1, 1, 1, 2), [0]).sum().item())"
    assert run(program, "transformers", "triton", "mlx", "matplotlib").stdout == "2.0\n"


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS), ["lines", "train"]], ids=str)
def test_help_answers_without_torch(command):
    result = run(f"from ropewalk.cli import main; main({[*command, '--help']})", "torch", "transformers")
    assert result.stdout.startswith("usage: ropewalk")


@pytest.mark.parametrize("command", [["check"], ["inspect"], ["measure", "--length", "9", "--text", __file__]], ids=len)
def test_a_missing_extra_is_one_line_with_the_remedy(command):
    result = run(
        f"from ropewalk.cli import main; sys.exit(main({[*command, 'model']}))", "transformers", "huggingface_hub"
    )
    assert result.returncode == 1
    assert result.stderr == f"ropewalk {command[0]}: this needs transformers: pip install 'ropewalk[hf]'\n"


def test_lines_names_its_extra():
    result = run("from ropewalk.cli import main; sys.exit(main(['lines', 'read', 'a.png']))", "PIL", "tqdm")
    assert result.stderr == "ropewalk lines read: this needs PIL: pip install 'ropewalk[lines]'\n"
