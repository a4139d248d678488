"""PDF: lines and their fonts from PDFium, in the order they are drawn, and ruled tables from pdfplumber."""

import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from ctypes import c_int, create_string_buffer
from pathlib import Path
from typing import Any

import pdfplumber
import pypdfium2 as pdfium
from pdfplumber.utils.exceptions import MalformedPDFException, PdfminerException
from pypdfium2 import raw

from ropewalk.apps.documents.formats.typesetting import BREAK, Line, find_blocks, join_lines
from ropewalk.apps.documents.parts import MOST_TEXT, Block, table_text

MOST_PAGES = 5000
_RULE = 3  # points; anything thicker is a fill
_MOST_PATHS = 3000  # a page with more is a drawing, in which a search for tables would take minutes

# Or Python prints its warnings on fonts and colours, which do not matter to rules.
logging.getLogger("pdfminer").addHandler(logging.NullHandler())


def read_pdf(path: Path, notes: list[str], advance: Callable[[float], object]) -> list[Block]:
    try:
        with ExitStack() as stack:
            document = stack.enter_context(closing(pdfium.PdfDocument(path)))
            if len(document) > MOST_PAGES:
                raise ValueError(f"has {len(document):,} pages, past the limit of {MOST_PAGES:,}; split it")
            pages, scans, characters = [], [], 0
            for number, page in enumerate(document, 1):
                with closing(page):
                    text = page.get_textpage()
                    characters += text.count_chars()
                    if characters > MOST_TEXT:
                        raise ValueError(f"holds text past the limit of {MOST_TEXT // 10**6} MB; split it")
                    pages.append(_read_page(path, page, text, number, notes))
                    if not pages[-1] and any(page.get_objects()):
                        scans.append(number)
                advance(1 / len(document))
            bookmarks = [(mark.get_dest(), mark.get_title()) for mark in document.get_toc()]
            titles = {((place.get_index() or 0) + 1, title) for place, title in bookmarks if place}
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise ValueError("is encrypted; save a copy without the password") from None
        raise ValueError("is broken, or not a PDF") from None
    if scans and not any(pages):
        raise ValueError("holds only images; run OCR on it first")
    if scans:
        notes.append(f"not read, being only images: page {', '.join(map(str, scans))}")
    return find_blocks(pages, titles)


def _read_page(path: Path, page: Any, text: Any, number: int, notes: list[str]) -> list[Line]:
    lines = list(_lines(text, number, page.get_bbox()))
    try:
        tables = _tables(path, page, number) if lines and _has_rules(page) else []
    except (PdfminerException, MalformedPDFException):
        notes.append(f"tables on page {number} were read as plain lines")
        return lines
    for (left, bottom, right, top), rows in tables:
        inside = [line for line in lines if bottom < line.middle < top and left - _RULE < line.left < right]
        cells = [
            [join_lines(_clean(text.get_text_bounded(*box)).splitlines()) if box else "" for box in row] for row in rows
        ]
        if inside and sum(any(row) for row in cells) > 1:
            table = inside[0]._replace(text=table_text(cells), is_table=True, is_margin=False)
            lines = [table if line is inside[0] else line for line in lines if line is inside[0] or line not in inside]
    return lines


def _clean(text: str) -> str:
    """PDFium marks a hyphen at the end of a line; symbol fonts put their bullets in the private range."""
    text = re.sub("[\x02\ufffe](?:\r\n)?", BREAK, text)
    text = re.sub(r" ?\.(?: ?\.){4,} ?", " .... ", text)  # the dots of a table of contents cost many tokens
    return re.sub("[\0-\x08\u200b]", "", re.sub("[\uf000-\uf0ff]", "•", text))


def _lines(text: Any, number: int, box: tuple[float, ...]) -> Iterator[Line]:
    # By index, as get_text_range may leave characters out, and then no longer agrees with the other calls.
    codes = (raw.FPDFText_GetUnicode(text, index) for index in range(text.count_chars()))
    characters = "".join(chr(code) if code < 0x110000 else "\ufffd" for code in codes)
    for match in re.finditer(r"[^\s\0](?:[^\r\n]*\S)?", re.sub("\r\n", lambda end: _line_end(text, end), characters)):
        whole = match[0].encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if not (content := _clean(whole).strip()):
            continue
        letters = [match.start() + each.start() for each in re.finditer(r"\w", match[0])] or [match.start()]
        fonts = [_font(text, index) for index in (letters[0], letters[len(letters) // 2], letters[-1])]
        left, bottom, _, top = text.get_charbox(match.start(), loose=True)
        _, last_bottom, right, last_top = text.get_charbox(match.end() - 1, loose=True)
        middle, size = (bottom + top) / 2, sorted(size for size, _ in fonts)[1]
        is_margin = not 0.1 < (middle - box[1]) / max(box[3] - box[1], 1) < 0.9
        is_bold = all(is_bold for _, is_bold in fonts)
        yield Line(content, number, size, is_bold, left, right, middle, (last_bottom + last_top) / 2, is_margin)


def _line_end(text: Any, end: re.Match[str]) -> str:
    """On a page that it takes for vertical writing, PDFium ends a line after each letter. Keeps the length."""
    if not 0 < end.start() < len(end.string) - 2:
        return end[0]
    (_, bottom, right, top), (left, lower, _, upper) = (
        text.get_charbox(i, loose=True) for i in (end.start() - 1, end.end())
    )
    gap, height = left - right, top - bottom
    if abs(lower + upper - bottom - top) > height / 2 or gap < -height / 2:
        return end[0]
    return " \0" if gap > height / 8 else "\0\0"


def _font(text: Any, index: int) -> tuple[float, bool]:
    """The size as shown, to half a point, and whether it is bold."""
    matrix, name = raw.FS_MATRIX(), create_string_buffer(256)
    raw.FPDFText_GetMatrix(text, index, matrix)
    raw.FPDFText_GetFontInfo(text, index, name, len(name), c_int())
    size = abs(raw.FPDFText_GetFontSize(text, index)) * math.hypot(matrix.c, matrix.d)
    return round(2 * size) / 2, bool(re.search(rb"(?i)bold|black|-medi|cmbx", name.value))


def _has_rules(page: Any) -> bool:
    """pdfplumber takes thirty times as long as PDFium over a page, so it sees only those that may have a table."""
    paths, upright = list(page.get_objects([raw.FPDF_PAGEOBJ_PATH])), 0
    for path in paths if len(paths) < _MOST_PATHS else ():
        left, bottom, right, top = path.get_bounds()
        is_stroked = c_int()
        raw.FPDFPath_GetDrawMode(path, c_int(), is_stroked)
        if top - bottom > 2 * _RULE and (is_stroked.value or right - left < _RULE):
            upright += max(raw.FPDFPath_CountSegments(path) // 4, 1)
    return upright > 1


def _tables(path: Path, page: Any, number: int) -> list[tuple[Any, list[list[Any]]]]:
    """The box of each, and of each of its cells, in PDFium's coordinates."""

    def is_rule(item: dict[str, Any]) -> bool:
        return item["object_type"] != "char" and (item.get("stroke") or min(item["width"], item["height"]) < _RULE)

    with pdfplumber.open(path, pages=[number]) as document:
        if not document.pages or page.get_rotation():
            return []
        height = document.pages[0].height
        found = document.pages[0].filter(is_rule).find_tables()

    def flip(box: Any) -> Any:
        return box and (box[0], height - box[3], box[2], height - box[1])

    return [
        (flip(table.bbox), [list(map(flip, row.cells)) for row in table.rows])
        for table in found
        if len(table.columns) > 1
    ]
