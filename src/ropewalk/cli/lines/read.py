"""Read line images, or every line of pages in PAGE XML."""

import argparse
import os
import sys
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from ropewalk.cli.lines import _shared

if TYPE_CHECKING:
    from ropewalk.apps.lines import Line, Page, Reader, Reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="IMAGE", help="line images, PAGE XML files, or folders of either")
    _shared.add_model(parser)
    add("--json", action="store_true", help="print one JSON list")
    add(
        "-o",
        "--output",
        type=_shared.path,
        metavar="DIR",
        help="for the copies of pages; by default, `read` beside each",
    )
    add("--overwrite", action="store_true", help="replace copies that are already there")


def run(options: argparse.Namespace, faults: _shared.Faults) -> None:
    from ropewalk.apps import lines
    from ropewalk.apps.lines.sources import is_page, readable

    files = [file for name in options.files for file in readable(name, faults)]
    copies = _copies([file for file in files if is_page(Path(file))], options)
    reader, count = lines.load(options.model, device=options.device), 0
    readings = _read(reader, files, copies, options, faults)
    named = copies or files != options.files or len(files) > 1
    try:
        for line, reading in (
            readings if sys.stdout.isatty() else _shared.counted(readings, None if copies else len(files))
        ):
            if options.json:
                record = {"file": line.file, "text": reading.text, "confidence": round(reading.confidence, 4)}
                record |= {"line": line.id} if line.id else {}
                print((",\n " if count else "[") + _shared.as_json(record), end="")
            else:
                print(f"{line.name}\t{reading.text}" if named else reading.text)
            count += 1
    finally:
        if options.json:  # after an interruption too
            print("]" if count else "[]")


def _copies(pages: list[str], options: argparse.Namespace) -> dict[str, Path]:
    """Where each page's copy goes. No copy replaces another, or a page that is being read."""
    if not pages and (options.output or options.overwrite):
        raise ValueError("--output and --overwrite are for PAGE XML; for images, redirect the standard output")
    copies = {page: (options.output or _shared.path(page).parent / "read") / Path(page).name for page in pages}
    taken = {os.path.realpath(_shared.path(page)).casefold() for page in pages}
    for page, copy in copies.items():
        if (place := os.path.realpath(copy).casefold()) in taken:
            raise ValueError(f"the copy of {page} would replace {copy}, a page or another's copy; change --output")
        taken.add(place)
    return copies


def _read(
    reader: "Reader", files: list[str], copies: dict[str, Path], options: argparse.Namespace, faults: _shared.Faults
) -> "Iterator[tuple[Line, Reading]]":
    """Lines are batched across pages, as one page has too few to be quick."""
    pages: dict[str, Page] = {}
    results = reader.read_lines(_lines(files, copies, pages, options.overwrite, faults), faults)
    for (file, is_page), group in groupby(results, lambda result: (result[0].file, result[0].id is not None)):
        readings = list(group)
        if is_page:
            try:
                pages.pop(file).save(copies[file], {line.id or "": reading for line, reading in readings})
                print(f"{file}: its copy with the text is {copies[file]}", file=sys.stderr)
            except OSError as error:
                faults(f"{file}: {error}")
        yield from readings


def _lines(
    files: list[str], copies: dict[str, Path], pages: "dict[str, Page]", overwrite: bool, faults: _shared.Faults
) -> "Iterator[Line]":
    """Each page that opens is put in `pages`. One that is named twice is read once."""
    from ropewalk.apps._pictures import read_image
    from ropewalk.apps.lines import Line, Page

    unread = set(copies)
    for file in files:
        if file not in copies:
            yield Line(file, partial(read_image, file))
        elif file in unread:
            unread.remove(file)
            try:
                if copies[file].exists() and not overwrite:  # it may have been corrected since
                    raise ValueError(f"its copy {copies[file]} is already there; pass --overwrite to replace it")
                if not (lines := list((page := Page(file)).lines())):
                    raise ValueError("it has no lines (TextLine); mark them in an editor first")
            except (ValueError, OSError) as error:
                faults(f"{file}: {getattr(error, 'strerror', None) or error}")
            else:
                pages[file] = page
                yield from lines
