"""The `--plot` option."""

from pathlib import Path
from typing import Any

from ropewalk._errors import require
from ropewalk._files import replacing


def check_plot(path: Path | None) -> None:
    if path:
        require("matplotlib", "plot")
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot {path} must end in .png, .svg or .pdf")


def save_plot(figure: Any, path: Path) -> None:
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())
