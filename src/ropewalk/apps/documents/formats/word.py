"""Word: paragraphs, tables and notes, with the numbers that Word shows but does not store."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import docx
from docx.opc.exceptions import OpcError
from docx.oxml import parse_xml
from docx.oxml.ns import nsmap, qn
from lxml import etree

from ropewalk.apps.documents.headings import is_title
from ropewalk.apps.documents.numbering import write_number
from ropewalk.apps.documents.parts import Block, table_text

LARGEST_UNPACKED = 300_000_000  # bytes
LARGEST_MARKUP = 50_000_000  # bytes; parsed, it takes over ten times as much
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # holds encrypted documents, and those of Word 2003
_SPACES = {"w": nsmap["w"], "m": nsmap["m"], "mc": "http://schemas.openxmlformats.org/markup-compatibility/2006"}
_SHOWN = "[not(ancestor::w:del or ancestor::w:moveFrom or ancestor::mc:Fallback)]"
_PLAIN_RUNS = ".//w:r[normalize-space(w:t)][not(w:rPr/w:b[not(@w:val='0' or @w:val='false')])]"
_MARKS = {qn("w:tab"): "\t", qn("w:br"): "\n", qn("w:cr"): "\n", qn("w:noBreakHyphen"): "-"}


@lru_cache
def _query(path: str) -> Any:
    return etree.XPath(path, namespaces=_SPACES)


_PIECES = _query(
    ".//*[self::w:t or self::m:t or self::w:footnoteReference or self::w:endnoteReference or self::w:p"
    f" or parent::w:r and (self::w:tab or self::w:br or self::w:cr or self::w:noBreakHyphen)]{_SHOWN}"
)
_BREAKS = _query(f".//*[self::w:t or self::w:lastRenderedPageBreak or self::w:br[@w:type='page']]{_SHOWN}")


def read_word(path: Path) -> list[Block]:
    with path.open("rb") as file:
        if file.read(4) == _COMPOUND_FILE:
            raise ValueError("is encrypted, or in the old .doc format; save it as .docx without a password")
    try:
        _check_sizes(path)
        try:
            reader = _WordReader(docx.Document(str(path)))
            blocks = reader.read()
        except (ValueError, KeyError, AttributeError, TypeError, OpcError, etree.LxmlError) as error:
            raise zipfile.BadZipFile from error
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RecursionError, OSError):
        raise ValueError("is broken, or not a Word document") from None
    if not any(block.text.strip() for block in blocks) and _values(reader.body, ".//w:drawing | .//w:pict"):
        raise ValueError("holds only images; run OCR on it first")
    return blocks


def _check_sizes(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if any(member.flag_bits & 1 for member in members):
            raise ValueError("is encrypted; save a copy without the password")
        markup = [member for member in members if not re.match("word/(media|embeddings|fonts)/", member.filename)]
        for chosen, limit, what in ((members, LARGEST_UNPACKED, ""), (markup, LARGEST_MARKUP, " of markup")):
            if (total := sum(member.file_size for member in chosen)) > limit:
                raise ValueError(f"unpacks to {total / 1e6:,.0f} MB{what}, past the limit of {limit // 10**6} MB")
        # Reads in small pieces, so a member that understates its size fails here, before it is unpacked at once.
        if archive.testzip():
            raise zipfile.BadZipFile


def _values(element: Any, path: str) -> list[Any]:
    return [] if element is None else _query(path)(element)


def _children(element: Any, *tags: str) -> Iterator[Any]:
    """Also those inside content controls and other wrappers."""
    for child in element:
        if child.tag in map(qn, tags):
            yield child
        elif child.tag in map(qn, ("w:sdt", "w:sdtContent", "w:customXml", "w:ins")):
            yield from _children(child, *tags)


class _WordReader:
    def __init__(self, document: Any) -> None:
        self.body = document.element.body
        self._styles = {style.get(qn("w:styleId")): style for style in _values(document.styles.element, "w:style")}
        parts = {
            name: parse_xml(link.target_part.blob)
            for link in (*document.part.rels.values(), *document.part.package.rels.values())
            if (name := link.reltype.rpartition("/")[2])
            in ("numbering", "footnotes", "endnotes", "extended-properties")
        }
        self._numbering = parts.get("numbering")
        self._notes = {
            (f"{note.tag}Reference", note.get(qn("w:id"))): note
            for name in ("footnotes", "endnotes")
            for note in parts.get(name, ())
        }
        self._stated_pages = _values(parts.get("extended-properties"), "*[local-name()='Pages']/text()")
        self._counts: dict[str, dict[int, int]] = {}
        self._started: set[tuple[str, int]] = set()
        self._page, self._after_break = 1, False

    def read(self) -> list[Block]:
        blocks, bold = [], []
        for element in _children(self.body, "w:p", "w:tbl"):
            notes: list[Any] = []
            if element.tag == qn("w:p"):
                blocks.append(self._paragraph(element, notes))
                if blocks[-1].text and is_title(blocks[-1].text) and not _values(element, _PLAIN_RUNS):
                    bold.append(blocks[-1])
            else:
                blocks += self._table(element, notes)
            blocks += [Block(f"Note: {self._text(note, []).strip()}", self._page) for note in notes]
        if len(bold) > 1 and not any(block.level for block in blocks):  # headings made by hand
            for block in bold:
                block.level = 1
        # Word records where it last broke the pages, but not all of them, and other programs record none.
        if self._stated_pages != [str(self._page)] or not _values(self.body, ".//w:lastRenderedPageBreak"):
            for block in blocks:
                block.page = None
        return blocks

    def _paragraph(self, element: Any, notes: list[Any]) -> Block:
        styles = self._inherited(element)
        name = next(iter(_values(styles[1], "w:name/@w:val")), "").lower() if styles[1:] else ""
        named, outline = re.fullmatch(r"heading (\d)", name), self._setting(styles, "w:outlineLvl")
        level = int(named[1]) if named else int(outline) + 1 if outline not in (None, "9") else None
        text = self._text(element, notes).strip()
        label = self._label(styles)
        text = f"{label} {text}".strip() if text else ""
        return Block(text, self._turn_pages(element), level if len(text) < 300 else None, is_contents=name[:3] == "toc")

    def _table(self, element: Any, notes: list[Any]) -> list[Block]:
        pages: dict[int, list[list[str]]] = {}
        for row in _children(element, "w:tr"):
            cells, start = [], self._page
            firsts, lasts = [], []
            for cell in _children(row, "w:tc"):
                self._page = start  # each cell of a row that spans two pages records the same break
                parts = [
                    [self._paragraph(child, notes)] if child.tag == qn("w:p") else self._table(child, notes)
                    for child in _children(cell, "w:p", "w:tbl")
                ]
                blocks = [block for part in parts for block in part]
                cells.append(" ".join(block.text for block in blocks))
                cells += [""] * (min(int(next(iter(_values(cell, "w:tcPr/w:gridSpan/@w:val")), 1)), 63) - 1)
                firsts.append(blocks[0].page or start if blocks else start)
                lasts.append(self._page)
            self._page = max(lasts, default=start)
            pages.setdefault(max(firsts, default=start), []).append(cells)
        return [Block(table_text(rows), page, is_table=True) for page, rows in pages.items()]

    def _text(self, element: Any, notes: list[Any]) -> str:
        pieces = []
        for piece in _PIECES(element):
            if (note := self._notes.get((piece.tag, piece.get(qn("w:id"))))) is not None:
                notes.append(note)
            pieces.append("\n" if piece.tag == qn("w:p") else _MARKS.get(piece.tag, piece.text or ""))
        return "".join(pieces)

    def _turn_pages(self, element: Any) -> int:
        """The page on which its text starts."""
        first = None
        for mark in _BREAKS(element):
            if mark.tag == qn("w:t"):
                first = first or self._page
            elif mark.tag == qn("w:br") or not self._after_break:  # a typed break is recorded again after it
                self._page += 1
            self._after_break = mark.tag == qn("w:br")
        return first or self._page

    def _inherited(self, paragraph: Any) -> list[Any]:
        """The paragraph, its style, and those that the style is based on."""
        chain, names = [paragraph], _values(paragraph, "w:pPr/w:pStyle/@w:val")
        while names and (style := self._styles.get(names[0])) is not None and style not in chain:
            chain.append(style)
            names = _values(style, "w:basedOn/@w:val")
        return chain

    @staticmethod
    def _setting(chain: list[Any], path: str) -> Any:
        return next((value for element in chain for value in _values(element, f"w:pPr/{path}/@w:val")), None)

    def _label(self, chain: list[Any]) -> str:
        """Count this paragraph in its list, and return its number or bullet."""
        number, depth = (
            int(self._setting(chain, "w:numPr/w:numId") or 0),
            int(self._setting(chain, "w:numPr/w:ilvl") or 0),
        )
        own = f"w:num[@w:numId={number}]"
        if not number or not (shared := _values(self._numbering, f"{own}/w:abstractNumId/@w:val")):
            return ""

        def setting(level: int, name: str, default: str) -> str:
            homes = (f"{own}/w:lvlOverride", f"w:abstractNum[@w:abstractNumId={int(shared[0])}]")
            found = (_values(self._numbering, f"{home}/w:lvl[@w:ilvl={level}]/w:{name}/@w:val") for home in homes)
            return next(filter(None, found), [default])[0]

        if setting(depth, "numFmt", "decimal") == "bullet":
            return "-"
        counts = self._counts.setdefault(shared[0], {})
        restart = _values(self._numbering, f"{own}/w:lvlOverride[@w:ilvl={depth}]/w:startOverride/@w:val")
        if restart and (own, depth) not in self._started:
            counts[depth] = int(restart[0])
        else:
            counts[depth] = counts[depth] + 1 if depth in counts else int(setting(depth, "start", "1"))
        self._started.add((own, depth))
        for deeper in [level for level in counts if level > depth]:
            del counts[deeper]
        is_legal = _values(
            self._numbering, f"w:abstractNum[@w:abstractNumId={int(shared[0])}]/w:lvl[@w:ilvl={depth}]/w:isLgl"
        )

        def shown(match: re.Match[str]) -> str:
            level = int(match[1]) - 1
            count = counts.setdefault(level, int(setting(level, "start", "1")))
            return write_number(min(count, 9999), "decimal" if is_legal else setting(level, "numFmt", "decimal"))

        return re.sub(r"%(\d)", shown, setting(depth, "lvlText", ""))
