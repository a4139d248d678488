"""Recovers paragraphs and headings from lines on pages."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from ropewalk.apps.documents.headings import is_title, read_heading, starts_with_label
from ropewalk.apps.documents.parts import HAN, Block, size, squash

BREAK = "\xad"  # a hyphen at the end of a line, which may or may not belong to the word
_WIDE = re.compile(f"[{HAN}\u3000-\u303f\uff00-\uffef]")
_BULLETS = "•●○■▪◦—–*-"
_ITEM = re.compile(rf"[{_BULLETS}]|o |\(?\w{{1,3}}\) |\d+\. |\d+(?:\.\d+)+\.?(?: [^a-z]|$)")
_ENDS_IN_PAGE = re.compile(r"\.{4,} ?\w{1,4}$")
_LONGEST_HEADING = 250  # bytes


class Line(NamedTuple):
    text: str
    page: int
    size: float
    is_bold: bool
    left: float
    right: float
    middle: float  # its height above the foot of the page
    end_middle: float  # lower, if a hyphenated word has carried it on to the next line
    is_margin: bool
    is_table: bool = False


def join_lines(lines: Iterable[str]) -> str:
    pieces = [""]
    for line in filter(None, map(str.strip, lines)):
        end = pieces[-1][-2:]
        is_tight = not end or (_WIDE.match(end[-1]) and _WIDE.match(line)) or re.search(rf"\w[-{BREAK}]$", end)
        pieces.append(line if is_tight else f" {line}")
    return "".join(pieces)


def find_blocks(pages: list[list[Line]], bookmarks: set[tuple[int, str]]) -> list[Block]:
    """A heading is larger than the body, or bookmarked, or bold and alone. Larger ones rank higher."""
    lines = _without_running_heads(pages)
    if not lines:
        return []
    sizes: Counter[float] = Counter()
    for line in lines:
        sizes[line.size] += len(line.text)
    body = sizes.most_common(1)[0][0]
    marked = {(page, squash(title)) for page, title in bookmarks}
    groups = _paragraphs(lines, body, marked)
    blocks = [
        Block(join_lines(each.text for each in group), group[0].page, is_table=group[0].is_table) for group in groups
    ]
    _mend_words(blocks)
    titles = {
        index: group[0]
        for index, (group, block) in enumerate(zip(groups, blocks, strict=True))
        if not block.is_table and size(block.text) < _LONGEST_HEADING and len(squash(block.text)) > 1
        if not _ENDS_IN_PAGE.search(block.text) and block.text[0] not in _BULLETS
    }
    found = {
        index: line
        for index, line in titles.items()
        if (line.size >= body + 1 and not blocks[index].text.endswith(("。", ":", "：", ",")))
        or (line.page, squash(blocks[index].text)) in marked
    }
    if len(found) < 3:
        found |= {index: line for index, line in titles.items() if line.is_bold and is_title(blocks[index].text)}
    ranks = sorted({line.size for line in found.values()}, reverse=True)
    # A title, or a cover's line, is no part's heading: it comes first, in a size that is hardly used again.
    uses = Counter(line.size for line in found.values() if line.page > 1)
    total = uses.total()
    for index, line in found.items():
        is_cover = line.page == 1 and total > 3 and uses[line.size] <= total // 20
        if not is_cover or starts_with_label(line.text):
            blocks[index].level = 1 + ranks.index(line.size)
    # A running head that names the current chapter would start it again on each page.
    names = {_name(block.text) for block in blocks if block.level} - {""}
    heads = {index for index, line in titles.items() if line.is_margin and _name(blocks[index].text) in names}
    return [block for index, block in enumerate(blocks) if block.level or index not in heads]


def _name(title: str) -> str:
    return squash(re.sub(r"\d", "", read_heading(title).name))


def _mend_words(blocks: list[Block]) -> None:
    """The document's other words tell "man-agement" from "key-value"."""
    words = {word for block in blocks for word in re.findall(rf"[\w{BREAK}-]+", block.text.lower())}

    def mend(match: re.Match[str]) -> str:
        start, end = match[1].lower(), match[2].lower()
        is_compound = f"{start}-{end}" in words or (start + end not in words and {start, end} <= words)
        return match[1] + "-" * (is_compound or not (start.isalpha() and match[2][0].islower())) + match[2]

    for block in (block for block in blocks if BREAK in block.text):
        block.text = re.sub(rf"\b(\w+){BREAK}(\w+)", mend, block.text).replace(BREAK, "-")


def _without_running_heads(pages: list[list[Line]]) -> list[Line]:
    """Leave out what repeats in the margins, page numbers apart. It stays once, where it first appears."""

    def key(line: Line) -> tuple[str, float]:
        return squash(re.sub(r"\d+|\b[ivx]+\b", "", line.text)), line.size

    counts = Counter(each for page in pages for each in {key(line) for line in page if line.is_margin})
    kept, seen = [], set()
    for line in (line for page in pages for line in page):
        is_heading = starts_with_label(line.text) and key(line)[0] and not line.text[0].isdigit()  # "Chapter 3"
        repeats = line.is_margin and counts[key(line)] >= 3
        mark = line.text if is_heading else key(line)
        if not repeats or (key(line)[0] and mark not in seen):
            kept.append(line)
        if repeats:
            seen.add(mark)
    return kept


def _paragraphs(lines: list[Line], body: float, bookmarks: set[tuple[int, str]]) -> list[list[Line]]:
    steps = [one.end_middle - other.middle for one, other in pairwise(lines) if one.size == other.size == body]
    steps = sorted(step for step in steps if 0.8 * body < step < 3 * body)
    leading = (median_low(steps[: len(steps) // 2 + 1]) if steps else 1.2 * body) / max(body, 1)
    groups, right = [[lines[0]]], lines[0].right
    for last, line in pairwise(lines):
        step, is_large = last.end_middle - line.middle, line.size >= body + 1
        right = max(right, line.right)
        width = right - min(last.left, line.left)
        is_short = (
            (last.right - last.left < 0.7 * width or last.text[-1] == "；") and not is_large and step > 0.5 * line.size
        )
        differs = last.page != line.page or abs(last.size - line.size) >= 1 or last.is_table or line.is_table
        is_apart = not -0.5 * line.size < step < line.size * (2.6 if is_large else 1.2 * leading)
        is_marked = any((each.page, squash(each.text)) in bookmarks for each in (last, line))
        after_stop = is_large or last.text[-1] in ".:。：" or last.text[-1].isdigit()
        starts = (
            _ITEM.match(line.text) or _ENDS_IN_PAGE.search(last.text) or (after_stop and starts_with_label(line.text))
        )
        if differs or is_apart or is_short or is_marked or starts or last.is_bold != line.is_bold:
            groups.append([])
            right = line.right
        groups[-1].append(line)
    return groups
