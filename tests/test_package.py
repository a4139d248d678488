"""What importing the package loads, and what it says when an extra is missing."""

import ast
import re
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import ropewalk as rw
from ropewalk.cli import COMMANDS

SOURCE = Path(rw.__file__).parent


def run(program, *hidden):
    """In a new interpreter, where the packages `hidden` are not installed."""
    program = f"import sys; sys.modules.update(dict.fromkeys({hidden})); {program}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def imports(files):
    return {
        f"{getattr(node, 'module', None)}.{alias.name}".removeprefix("None.")
        for file in files
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }


def test_the_core_imports_neither_hf_nor_apps_nor_commands():
    outer = (SOURCE / "hf", SOURCE / "apps", SOURCE / "cli", SOURCE / "__main__.py")
    core = [file for file in SOURCE.rglob("*.py") if not any(map(file.is_relative_to, outer))]
    core.remove(SOURCE / "__init__.py")  # which names them for type checkers
    imported = imports(core)
    assert "torch" in imported
    assert not [
        name for name in imported if name.startswith(("ropewalk.hf", "ropewalk.apps", "ropewalk.cli", "transformers"))
    ]


def test_whatever_the_source_imports_is_declared_for_users():
    def name(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    text = (Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8")
    project = pytest.importorskip("tomllib").loads(text)["project"]
    extras = [each for extra, listed in project["optional-dependencies"].items() if extra != "dev" for each in listed]
    declared = {*map(name, project["dependencies"] + extras), "llvmlite"}  # whose release Numba chooses
    packages = {each.split(".")[0] for each in imports(SOURCE.rglob("*.py"))} - {*sys.stdlib_module_names, "ropewalk"}
    providers = packages_distributions()
    assert "numba" in packages
    assert not [package for package in packages if declared.isdisjoint(map(name, providers.get(package, [package])))]


def test_the_core_runs_and_shows_its_help_without_any_extra():
    program = "from ropewalk import *; import torch; print(rope(2)(torch.ones(1, 1, 1, 2), [0]).sum().item())"
    output = run(f"{program}; import ropewalk; help(ropewalk)", "transformers", "triton", "mlx", "matplotlib").stdout
    assert output.startswith("2.0\n")
    assert "alibi_attention(" in output


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS), ["lines", "train"]], ids=str)
def test_help_answers_without_torch(command):
    result = run(f"from ropewalk.cli import main; main({[*command, '--help']})", "torch", "transformers")
    assert result.stdout.startswith("usage: ropewalk")


@pytest.mark.parametrize(
    ("command", "package", "extra"),
    [
        ("check model", "transformers", "hf"),
        ("inspect model", "transformers", "hf"),
        ("inspect model --plot a.png", "matplotlib", "plot"),
        ("measure model --length 9 --text test_package.py", "transformers", "hf"),
        ("ask model a.txt -q why", "bm25s", "documents"),
        ("ocr model a.png", "PIL", "vision"),
        ("lines read a.png", "PIL", "lines"),
    ],
)
def test_a_missing_extra_is_one_line_with_the_remedy(command, package, extra, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)
    program = f"from ropewalk.cli import main; sys.exit(main({command.split()}))"
    result = run(program, package, "huggingface_hub", "tqdm")
    assert result.returncode == 1
    assert re.fullmatch(rf"ropewalk [a-z ]+: this needs {package}: pip install 'ropewalk\[{extra}\]'\n", result.stderr)
