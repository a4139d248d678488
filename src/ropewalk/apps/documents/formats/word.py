"""Word: paragraphs, tables and notes, as they are shown with tracked changes accepted."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lxml import etree

from ropewalk.apps.documents.formats.word_lists import Lists
from ropewalk.apps.documents.formats.word_package import Refusal, W, first, read_parts, select
from ropewalk.apps.documents.headings import is_title
from ropewalk.apps.documents.parts import Block, table_text

_ON = "[not(@w:val='0' or @w:val='false')]"
# w:rt is the pronunciation that is printed over Chinese characters.
_SHOWN = (
    "[not(ancestor::w:del or ancestor::w:moveFrom or ancestor::mc:Fallback or ancestor::w:rt"
    f" or parent::w:r/*[1]/w:vanish{_ON})]"
)
_PLAIN_RUNS = f".//w:r[normalize-space(w:t)][not(w:rPr/w:b{_ON})]"
_PIECES = (
    "descendant::*[self::w:t or self::m:t or self::w:footnoteReference or self::w:endnoteReference or self::w:p"
    f" or parent::w:r and (self::w:tab or self::w:br or self::w:cr or self::w:noBreakHyphen)]{_SHOWN}"
)
_BREAKS = f"descendant::*[self::w:t or self::w:lastRenderedPageBreak or self::w:br[@w:type='page']]{_SHOWN}"
_MARKS = {f"{W}tab": "\t", f"{W}br": "\n", f"{W}cr": "\n", f"{W}noBreakHyphen": "-"}
_SETTINGS = {name: f"w:pPr//w:{name}[not(ancestor::w:pPrChange)]/@w:val" for name in ("outlineLvl", "numId", "ilvl")}
_DEEPEST_STYLE = 20  # of styles based on one another, which may go in a circle


def read_word(path: Path) -> list[Block]:
    try:
        reader = _WordReader(read_parts(path))
        blocks = reader.read()
    except Refusal:
        raise
    except (
        *(zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError, etree.LxmlError),
        *(ValueError, LookupError, AttributeError, TypeError, RecursionError),
    ):
        raise ValueError("is broken, or not a Word document") from None
    if reader.has("altChunk"):
        raise ValueError("holds text that Word converts only on opening; open it in Word, and save it again")
    if not any(block.text.strip() for block in blocks) and (reader.has("drawing") or reader.has("pict")):
        raise ValueError("holds only images; run OCR on it first")
    return blocks


def _children(element: Any, *tags: str) -> Iterator[Any]:
    """Also those inside content controls and other wrappers."""
    for child in element.iterchildren(*(W + tag for tag in (*tags, "sdt", "sdtContent", "customXml", "ins"))):
        if child.tag.removeprefix(W) in tags:
            yield child
        else:
            yield from _children(child, *tags)


def _own_settings(element: Any) -> dict[str, str]:
    return {name: value for name, path in _SETTINGS.items() for value in select(element, path)}


def _read_styles(part: Any) -> dict[str, dict[str, str]]:
    """The name and the settings of each, with those of the styles that it is based on."""
    styles = {style.get(f"{W}styleId"): style for style in select(part, "w:style[@w:styleId]")}
    own = {key: (_own_settings(style), first(style, "w:basedOn/@w:val")) for key, style in styles.items()}

    def inherited(key: str, depth: int = 0) -> dict[str, str]:
        return inherited(own[key][1], depth + 1) | own[key][0] if key in own and depth < _DEEPEST_STYLE else {}

    return {key: inherited(key) | {"name": first(each, "w:name/@w:val", "").lower()} for key, each in styles.items()}


class _WordReader:
    def __init__(self, parts: dict[str, Any]) -> None:
        self._body = select(parts["officeDocument"], "w:body")[0]
        self._styles, self._lists = _read_styles(parts.get("styles")), Lists(parts.get("numbering"))
        self._notes = {
            (f"{note.tag}Reference", note.get(f"{W}id")): note
            for name in ("footnotes", "endnotes")
            for note in parts.get(name, ())
        }
        self._stated_pages = select(parts.get("extended-properties"), "*[local-name()='Pages']/text()")
        self._page, self._after_break = 1, False

    def has(self, tag: str) -> bool:
        return self._body.find(f".//{W}{tag}") is not None

    def read(self) -> list[Block]:
        blocks, bold = [], []
        for element in _children(self._body, "p", "tbl"):
            notes: list[Any] = []
            if element.tag == f"{W}p":
                blocks.append(self._paragraph(element, notes))
                if blocks[-1].text and is_title(blocks[-1].text) and not select(element, _PLAIN_RUNS):
                    bold.append(blocks[-1])
            else:
                blocks += self._table(element, notes)
            blocks += [Block(f"Note: {self._text(note, []).strip()}", self._page) for note in notes]
        if len(bold) > 1 and not any(block.level for block in blocks):  # headings made by hand
            for block in bold:
                block.level = 1
        # Word records where it last broke the pages, but not all of them, and other programs record none.
        if self._stated_pages != [str(self._page)] or not self.has("lastRenderedPageBreak"):
            for block in blocks:
                block.page = None
        return blocks

    def _paragraph(self, element: Any, notes: list[Any]) -> Block:
        settings = self._styles.get(first(element, "w:pPr/w:pStyle/@w:val"), {}) | _own_settings(element)
        name, outline = settings.get("name", ""), settings.get("outlineLvl", "9")
        named = re.fullmatch(r"heading (\d)", name)
        level = int(named[1]) if named else int(outline) + 1 if outline != "9" else None
        text, label = self._text(element, notes).strip(), ""
        if "numId" in settings and not select(element, "w:pPr/w:rPr/*[self::w:del or self::w:moveFrom]"):
            label = self._lists.count(int(settings["numId"]), int(settings.get("ilvl", 0)))
        text = f"{label} {text}".strip() if text else ""
        return Block(text, self._turn_pages(element), level, is_contents=name[:3] == "toc")

    def _table(self, element: Any, notes: list[Any]) -> list[Block]:
        pages: dict[int, list[list[str]]] = {}
        for row in _children(element, "tr"):
            cells, start = [], self._page
            firsts, lasts = [], []
            for cell in _children(row, "tc"):
                self._page = start  # each cell of a row that spans two pages records the same break
                parts = [
                    [self._paragraph(child, notes)] if child.tag == f"{W}p" else self._table(child, notes)
                    for child in _children(cell, "p", "tbl")
                ]
                blocks = [block for part in parts for block in part]
                cells.append(" ".join(block.text for block in blocks))
                cells += [""] * (min(int(first(cell, "w:tcPr/w:gridSpan/@w:val", 1)), 63) - 1)
                firsts.append(blocks[0].page or start if blocks else start)
                lasts.append(self._page)
            self._page = max(lasts, default=start)
            pages.setdefault(max(firsts, default=start), []).append(cells)
        return [Block(table_text(rows), page, is_table=True) for page, rows in pages.items()]

    def _text(self, element: Any, notes: list[Any]) -> str:
        pieces = []
        for piece in select(element, _PIECES):
            if (note := self._notes.pop((piece.tag, piece.get(f"{W}id")), None)) is not None:
                notes.append(note)
            pieces.append("\n" if piece.tag == f"{W}p" else _MARKS.get(piece.tag, piece.text or ""))
        return "".join(pieces)

    def _turn_pages(self, element: Any) -> int:
        """The page on which its text starts."""
        start = None
        for mark in select(element, _BREAKS):
            if mark.tag == f"{W}t":
                start = start or self._page
            elif mark.tag == f"{W}br" or not self._after_break:  # a typed break is recorded again after it
                self._page += 1
            self._after_break = mark.tag == f"{W}br"
        return start or self._page
