"""The `--plot` option."""

import io
from pathlib import Path
from typing import Any

from ropewalk._errors import require
from ropewalk._files import write_whole


def check_plot(path: Path | None) -> None:
    if path:
        require("matplotlib", "plot")
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot {path} must end in .png, .svg or .pdf")


def save_plot(figure: Any, path: Path) -> None:
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower())
    write_whole(path, content.getvalue())
