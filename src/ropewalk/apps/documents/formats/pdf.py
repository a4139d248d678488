"""PDF: lines and their fonts from PDFium, in the order they are drawn."""

import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from ctypes import c_int, create_string_buffer
from itertools import repeat
from pathlib import Path
from statistics import mode
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from ropewalk.apps.documents.formats.pdf_tables import RULE, Box, find_tables
from ropewalk.apps.documents.formats.typesetting import BREAK, Line, find_blocks, join_lines
from ropewalk.apps.documents.parts import MOST_TEXT, Block, table_text

MOST_PAGES = 5000
_LONGEST_STAMP = 60  # characters, such as a scanner's name and a page number
_TURNS = [(1, 0, 0, 1), (0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0)]  # that set upright text turned clockwise

# Or Python prints its warnings on bookmarks that go in circles, which it passes over.
logging.getLogger("pypdfium2").addHandler(logging.NullHandler())


def read_pdf(path: Path, notes: list[str], advance: Callable[[float], object]) -> list[Block]:
    try:
        with closing(pdfium.PdfDocument(path)) as document:
            if len(document) > MOST_PAGES:
                raise ValueError(f"has {len(document):,} pages, past the limit of {MOST_PAGES:,}; split it")
            pages, scans, characters = [], [], 0
            for number, page in enumerate(document, 1):
                with closing(page):
                    text = page.get_textpage()
                    characters += text.count_chars()
                    if characters > MOST_TEXT:
                        raise ValueError(f"holds text past the limit of {MOST_TEXT // 10**6} MB; split it")
                    pages.append(_read_page(page, text, number))
                    if _is_scan(page, pages[-1]):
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


def _read_page(page: Any, text: Any, number: int) -> list[Line]:
    turn = _turn(text)
    upright, back = pdfium.PdfMatrix(*_TURNS[turn]), pdfium.PdfMatrix(*_TURNS[-turn])

    def box_of(index: int) -> Box:
        return upright.on_rect(*text.get_charbox(index, loose=True))

    def cell(box: Box | None) -> str:
        return join_lines(_clean(text.get_text_bounded(*back.on_rect(*box))).splitlines()) if box else ""

    lines = list(_lines(text, number, upright.on_rect(*page.get_bbox()), box_of))
    for (left, bottom, right, top), rows in find_tables(page, upright) if lines else ():
        inside = [bottom < line.middle < top and left - RULE < line.left < right for line in lines]
        cells = [list(map(cell, row)) for row in rows] if any(inside) else []
        if sum(map(any, cells)) > 1:
            first = inside.index(True)
            lines[first] = lines[first]._replace(text=table_text(cells), is_table=True, is_margin=False)
            lines = [line for index, line in enumerate(lines) if index == first or not inside[index]]
    return lines


def _is_scan(page: Any, lines: list[Line]) -> bool:
    if not lines:
        return any(page.get_objects())
    is_stamped = sum(len(line.text) for line in lines) <= _LONGEST_STAMP
    boxes = (image.get_bounds() for image in (page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]) if is_stamped else ()))
    return any((right - left) * (top - bottom) > math.prod(page.get_size()) / 2 for left, bottom, right, top in boxes)


def _turn(text: Any) -> int:
    """By how many right angles most of the text is drawn turned, as it is on a landscape page of a portrait file."""
    count = text.count_chars()
    angles = (raw.FPDFText_GetCharAngle(text, index) for index in range(0, count, count // 20 + 1))
    return mode([*(round(angle / (math.pi / 2)) % 4 for angle in angles if angle >= 0), 0])


def _clean(text: str) -> str:
    """PDFium marks a hyphen at the end of a line; symbol fonts put their bullets in the private range."""
    text = re.sub("[\x02\ufffe](?:\r\n)?", BREAK, text)
    text = re.sub(r" ?\.(?: ?\.){4,} ?", " .... ", text)  # the dots of a table of contents cost many tokens
    return re.sub("[\0-\x08\u200b]", "", re.sub("[\uf000-\uf0ff]", "•", text))


def _lines(text: Any, number: int, box: Box, box_of: Callable[[int], Box]) -> Iterator[Line]:
    # By index, as get_text_range may leave characters out, and then no longer agrees with the other calls.
    codes = map(raw.FPDFText_GetUnicode, repeat(text.raw), range(text.count_chars()))
    characters = "".join(chr(code) if code < 0x110000 else "\ufffd" for code in codes)
    characters = re.sub("\r\n", lambda end: _line_end(end, box_of), characters)
    for match in re.finditer(r"[^\s\0](?:[^\r\n]*\S)?", characters):
        whole = match[0].encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if not (content := _clean(whole).strip()):
            continue
        letters = [match.start() + each.start() for each in re.finditer(r"\w", match[0])] or [match.start()]
        fonts = [_font(text, index) for index in (letters[0], letters[len(letters) // 2], letters[-1])]
        left, bottom, _, top = box_of(match.start())
        _, last_bottom, right, last_top = box_of(match.end() - 1)
        middle, size = (bottom + top) / 2, sorted(size for size, _ in fonts)[1]
        is_margin = not 0.1 < (middle - box[1]) / max(box[3] - box[1], 1) < 0.9
        is_bold = all(is_bold for _, is_bold in fonts)
        yield Line(content, number, size, is_bold, left, right, middle, (last_bottom + last_top) / 2, is_margin)


def _line_end(end: re.Match[str], box_of: Callable[[int], Box]) -> str:
    """On a page that it takes for vertical writing, PDFium ends a line after each letter. Keeps the length."""
    if not 0 < end.start() < len(end.string) - 2:
        return end[0]
    (_, bottom, right, top), (left, lower, _, upper) = box_of(end.start() - 1), box_of(end.end())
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
    return round(2 * size) / 2 if size < 1e6 else 0, bool(re.search(rb"(?i)bold|black|-medi|cmbx", name.value))
