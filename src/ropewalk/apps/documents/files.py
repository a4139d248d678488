"""Finds the files to read, and says in one line why one cannot be."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from tqdm.auto import tqdm

from ropewalk.apps.documents.formats.pdf_process import PdfProcess
from ropewalk.apps.documents.formats.text import read_markdown, read_text
from ropewalk.apps.documents.formats.word import read_word
from ropewalk.apps.documents.parts import MOST_TEXT, Passage, size
from ropewalk.apps.documents.passages import cut_passages

LARGEST_FILE = 200_000_000  # bytes
_LOCK = "~$"
_KINDS = (".pdf", ".docx", ".md", ".markdown", ".txt", ".text")


def read_files(paths: Iterable[str | os.PathLike[str]], notes: list[str], progress: bool | None) -> list[Passage]:
    """The passages of each file, in order. `notes` gets a line for whatever is left out."""
    found: dict[Path, Path] = {}
    for name in paths:
        for path in _find(Path(os.path.expanduser(name)), notes):
            found.setdefault(path.resolve(), path)
    if not found:
        raise ValueError(notes[0] if notes else "files is empty; name a file or a folder")
    passages, total = [], 0
    form = "{desc}{percentage:3.0f}%|{bar}| {elapsed}"
    is_hidden = None if progress is None else not progress
    with tqdm(total=len(found), disable=is_hidden, leave=False, bar_format=form) as bar, closing(PdfProcess()) as pdfs:
        for path in found.values():
            bar.set_description(f"reading {path.name}")
            remarks: list[str] = []
            try:
                read = _read(path, remarks, bar, pdfs)
                total += sum(size(passage.text) for passage in read)
                if total > MOST_TEXT:
                    raise ValueError(f"brings the text past the limit of {MOST_TEXT // 10**6} MB; name fewer files")
            except ValueError as error:
                raise ValueError(f"{path} {error}") from None
            notes += [f"{path}: {remark}" for remark in remarks]
            passages += read
    return passages


def _find(path: Path, notes: list[str]) -> Iterator[Path]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.name.startswith(_LOCK):  # which *.docx takes in
        notes.append(f"{path}: not read, being Word's mark of an open file")
        return
    if not path.is_dir():
        yield path
        return
    files = []
    for folder, folders, names in os.walk(path, onerror=_raise):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(folder, name) for name in names if not name.startswith((".", _LOCK))]
        files += [Path(folder, name) for name in folders if Path(folder, name).is_symlink()]
    known = {file for file in files if file.suffix.lower() in _KINDS}
    if not known:
        raise ValueError(f"{path} holds no file that ends in {', '.join(_KINDS)}")
    if others := sorted(str(file.relative_to(path)) for file in set(files) - known):
        listed = ", ".join(others[:5]) + f" and {len(others) - 5} more" * (len(others) > 5)
        notes.append(f"{path}: not read, being of other kinds: {listed}")
    yield from sorted(known)


def _raise(error: OSError) -> None:
    raise error


def _read(path: Path, notes: list[str], bar: tqdm, pdfs: PdfProcess) -> list[Passage]:
    kind = path.suffix.lower()
    if kind not in _KINDS:
        remedy = "save it as .docx" if kind in (".doc", ".rtf", ".odt") else f"use one of {', '.join(_KINDS)}"
        raise ValueError(f"is of an unknown kind; {remedy}")
    if not path.is_file():
        raise ValueError("is not a regular file")
    length, limit = path.stat().st_size, LARGEST_FILE if kind in (".pdf", ".docx") else MOST_TEXT
    if length > limit:
        raise ValueError(f"has {length / 1e6:,.1f} MB, past the limit of {limit // 10**6} MB; split it")
    path.open("rb").close()  # so that a file without permission is not called broken
    if not length:
        raise ValueError("is empty")
    if kind == ".pdf":
        blocks = pdfs.read(path, notes, bar.update)
    else:
        blocks = {".docx": read_word, ".md": read_markdown, ".markdown": read_markdown}.get(kind, read_text)(path)
        bar.update()
    if sum(size(block.text) for block in blocks) > MOST_TEXT:
        raise ValueError(f"holds text past the limit of {MOST_TEXT // 10**6} MB; split it")
    if not (passages := cut_passages(str(path), blocks)):
        raise ValueError("is empty")
    return passages
