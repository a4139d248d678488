"""What a document is made of."""

import re
from dataclasses import dataclass

MOST_TEXT = 20_000_000  # bytes, of all files together
MOST_LINES = 1_000_000  # of a text file, or paragraphs of a Word file
HAN = "\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_SENTENCE_END = re.compile(
    r"""(?<!\b[A-Z])(?<!\b[MD]r)(?<!\bMrs)(?<!\bSt)(?<!\bNo)(?<!\bvs)(?<!\.[a-z])(?<!^\d)[.!?]["'”’)\]]*\s+(?![a-z\s])"""
    r"""|[。！？][”’」』）]*\s*|．(?!\d)[”’」』）]*\s*|\n\s*\n|\n(?=\s*[-*•●|] )""",
    re.MULTILINE,
)


@dataclass
class Block:
    """A paragraph; a heading, if it has a level; or a table, with a row on each line."""

    text: str
    page: int | None = None
    level: int | None = None
    is_table: bool = False
    is_code: bool = False
    is_contents: bool = False


@dataclass(frozen=True, eq=False)
class Heading:
    title: str
    level: int
    kind: str | None  # "part", "chapter", "appendix" or "section", where it has a number
    number: str | None  # such as "4.2" or "A"; Roman and Chinese numerals become digits
    name: str  # the title without these


@dataclass(frozen=True)
class Passage:
    """A paragraph or so, on one page and under one heading."""

    file: str
    page: int | None
    headings: tuple[Heading, ...]  # outermost first
    text: str
    columns: str = ""  # the first row of a table that began in an earlier passage
    is_contents: bool = False


def size(text: str) -> int:
    """In UTF-8 bytes, by which English and Chinese that say as much are about as long."""
    return len(text.encode(errors="replace"))


def one_line(text: str) -> str:
    return " ".join(text.split())


def squash(text: str) -> str:
    """Only the letters and digits, to compare titles."""
    return re.sub(r"[\W_]+", "", text).casefold()


def table_text(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(map(one_line, row))} |" for row in rows if any(map(str.strip, row)))


def sentences(text: str, longest: int) -> list[str]:
    """Pieces that join to `text` again: sentences, cut further where one is over `longest` bytes.

    >>> sentences("Mr. Lee came. 他走了。Why?", 99)
    ['Mr. Lee came. ', '他走了。', 'Why?']
    """
    pieces, start = [], 0
    for stop in [*(match.end() for match in _SENTENCE_END.finditer(text)), len(text)]:
        while start < stop:
            piece = text[start : min(stop, start + longest)].encode()[:longest].decode(errors="ignore")
            if start + len(piece) < stop:
                half = len(piece) // 2
                cuts = (piece.rfind(mark, half) + len(mark) for mark in ("; ", "；", "\n", ", ", "，", " "))
                piece = piece[: next((cut for cut in cuts if cut > half), None)]
            pieces.append(piece)
            start += len(piece)
    return pieces
