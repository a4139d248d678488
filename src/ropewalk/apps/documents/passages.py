"""Cuts a document into passages, and writes passages out for a model."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ropewalk.apps.documents.headings import find_headings, is_parent, read_heading
from ropewalk.apps.documents.parts import Block, Heading, Passage, sentences, size

_SHORTEST, _LONGEST = 300, 1000  # bytes


def cut_passages(file: str, blocks: list[Block]) -> list[Passage]:
    passages: list[Passage] = []
    path: tuple[Heading, ...] = ()
    bare: Passage | None = None  # stands for a heading that turns out to have nothing under it
    for block in find_headings([block for block in blocks if block.text.strip()]):
        if block.level:
            heading = read_heading(block.text, block.level)
            while path and not is_parent(path[-1], heading):
                path = path[:-1]
            if bare and bare.headings != path:
                passages.append(bare)
            path = (*path, heading)
            bare = Passage(file, block.page, path, heading.title)
            continue
        bare = None
        for columns, text in _pieces(block):
            new = Passage(file, block.page, path, text, columns, block.is_contents)
            last = passages[-1] if passages else None
            same_place = last and not columns and replace(last, text=text, columns="") == new
            if last and same_place and size(last.text) < _SHORTEST and size(last.text + text) < _LONGEST:
                passages[-1] = replace(last, text=f"{last.text}\n\n{text}")
            else:
                passages.append(new)
    return [*passages, bare] if bare else passages


def _pieces(block: Block) -> Iterator[tuple[str, str]]:
    """Of about equal size, cut between sentences or rows; each with the first row of its table, if it lacks that."""
    rows = block.text.splitlines(keepends=True) if block.is_table else [block.text]
    total = size(block.text)
    wanted, piece, columns = total / -(-total // _LONGEST), "", ""
    for unit in (unit for row in rows for unit in ([row] if size(row) <= _LONGEST else sentences(row, _LONGEST))):
        if piece.strip() and size(piece) + size(unit) / 2 > wanted:
            yield columns, piece.strip()
            piece, columns = "", rows[0].strip() if block.is_table and size(rows[0]) < _SHORTEST else ""
        piece += unit
    if piece.strip():
        yield columns, piece.strip()


def write_out(numbered: Iterable[tuple[int, Passage]], name_files: bool) -> Iterator[str]:
    """Each passage, after the file, page and headings that it does not share with the one before."""
    before, last = -2, Passage("", None, (), "")
    for index, passage in numbered:
        lines = [f"File: {passage.file}"] if name_files and passage.file != last.file else []
        if passage.page and (passage.file, passage.page) != (last.file, last.page):
            lines.append(f"[page {passage.page}]")
        for depth, heading in enumerate(passage.headings, 1):
            if heading not in last.headings:
                lines.append(f"{'#' * depth} {heading.title}")
        if index != before + 1:
            lines += [passage.columns] if passage.columns else [] if lines or before < 0 else ["[...]"]
        is_bare = passage.headings and passage.text == passage.headings[-1].title
        yield "\n".join(lines if is_bare else [*lines, passage.text]) + "\n\n"
        before, last = index, passage
