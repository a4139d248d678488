"""Finds lines: in image folders with a `metadata.jsonl`, and in PAGE XML."""

import io
import json
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ropewalk.apps._pictures import read_image
from ropewalk.apps.lines.config import LONGEST_TEXT
from ropewalk.apps.lines.line import Line, OnError, refuse, written
from ropewalk.apps.lines.pages import Page

METADATA = "metadata.jsonl"
_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".jp2", ".avif", ".pbm", ".pgm", ".ppm")
_LARGEST_METADATA = 2_000_000_000  # bytes; four million lines take a quarter of that


def transcribed(sources: Iterable[str | os.PathLike[str]], on_error: OnError = refuse) -> list[Line]:
    """The lines of folders, `.jsonl` files and `.xml` files. Each bad row or page is told to `on_error`."""
    files = dict.fromkeys(file for source in sources for file in _listings(Path(os.path.expanduser(source))))
    lines = []
    for file in files:
        try:
            found = list(Page(file).lines() if is_page(file) else _rows(file, on_error))
        except (ValueError, OSError) as error:
            on_error(f"{file}: {getattr(error, 'strerror', None) or error}")
            continue
        for line in found:
            if not line.text:
                on_error(f"{line.name}: it has no text")
            elif len(line.text) > LONGEST_TEXT:
                on_error(f"{line.name}: it has {len(line.text):,} characters, and a line may have {LONGEST_TEXT}")
            else:
                lines.append(line)
    return lines


def readable(name: str, on_error: OnError) -> list[str]:
    """A file's name as it is; for a folder, its pages, or else its images."""
    if not name or not os.path.isdir(folder := Path(os.path.expanduser(name))):
        return [name]
    files = _pages_in(folder) or [file for file in _visible(folder) if file.suffix.lower() in _PICTURES]
    if not files:
        on_error(f"{name}: the folder has no images and no PAGE XML files")
    return list(map(str, files))


def is_page(path: Path) -> bool:
    return path.suffix.lower() == ".xml"


def require_empty(folder: Path) -> None:
    if any(not path.name.startswith(".") for path in folder.iterdir()):
        raise ValueError(f"{folder} is not empty; name a new folder")


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.is_file())


def _pages_in(folder: Path) -> list[Path]:
    """Exports keep their pages in the folder or in `page` below it, beside listings that are not pages."""
    files = [file for place in (folder, folder / "page") if place.is_dir() for file in _visible(place)]
    return [file for file in files if is_page(file) and file.stem.lower() not in ("mets", "metadata", "doc")]


def _listings(source: Path) -> list[Path]:
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist")
    if source.is_dir():
        if found := [source / METADATA] if (source / METADATA).is_file() else _pages_in(source):
            return found
        raise ValueError(f"{source} has neither a {METADATA} nor PAGE XML files")
    if source.suffix.lower() not in (".jsonl", ".xml"):
        raise ValueError(f"{source} is not a folder, a .jsonl file or a PAGE XML file")
    return [source]


def _rows(path: Path, on_error: OnError) -> Iterator[Line]:
    if path.stat().st_size > _LARGEST_METADATA:
        raise ValueError(f"it is over {_LARGEST_METADATA // 10**9} GB; split it")
    is_empty = True
    for number, row in enumerate(_decoded(path), 1):
        if row := row.strip().strip("\ufeff\x1a"):
            is_empty = False
            try:
                yield _line(path.parent, json.loads(row, strict=False))
            except (json.JSONDecodeError, RecursionError) as error:
                on_error(f"{path}, row {number}: it is not one JSON object ({getattr(error, 'msg', 'too deep')})")
            except ValueError as error:
                on_error(f"{path}, row {number}: {error}")
    if is_empty:
        raise ValueError("it is empty")


def _decoded(path: Path) -> Iterator[str]:
    try:
        with open(path, "rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as rows:
            yield from rows
    except UnicodeError:
        raise ValueError("it is not in UTF-8; save it so") from None


def _line(folder: Path, row: Any) -> Line:
    for key in ("file_name", "text"):
        if not isinstance(row, dict) or not isinstance(row.get(key), str):
            raise ValueError(f'it needs "{key}", as a string')
    if (double := row.get("double_column")) not in (None, True, False):
        raise ValueError(f'its "double_column" is {json.dumps(double)[:40]}, and must be true or false')
    file = folder / row["file_name"].strip().replace("\\", "/")
    return Line(str(file), partial(read_image, file), written(row["text"]), None if double is None else bool(double))
