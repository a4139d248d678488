"""Plain text and Markdown. Blocks are slices of the file, so a quotation can be searched for in it."""

import re
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

from ropewalk.apps._texts import decode
from ropewalk.apps.documents.headings import is_labelled_title, is_title, starts_with_label
from ropewalk.apps.documents.parts import MOST_LINES, Block, size

_ENDS_SENTENCE = re.compile(r"[.!?:;。．！？：；][\"'”’」』)]*\s*$")
_UNDERLINE = re.compile(r"\s*(={3,}|-{3,})\s*")
_WIDEST_WRAP = 200  # bytes; a longer line is a whole paragraph
_LONGEST_HEADING = 2000  # characters, with its links and markup


def read_text(path: Path) -> list[Block]:
    pages = _decode(path).split("\f")
    return [
        _block(paragraph, number if len(pages) > 1 else None)
        for number, page in enumerate(pages, 1)
        for run in re.split(r"\n\s*\n", page)
        for paragraph in _paragraphs(run.strip("\n").split("\n"))
    ]


def read_markdown(path: Path) -> list[Block]:
    text = _decode(path)
    front = re.match(
        r"--- *\n(?:#.*\n)*[\w-]+:(?s:.*?)\n(?:---|\.\.\.) *\n", text
    )  # or its last line would be a heading
    blocks, text = ([Block(front[0], is_code=True)], text[front.end() :]) if front else ([], text)
    parser, lines, done = MarkdownIt().enable("table"), text.split("\n"), 0
    parser.block.parse(text, parser, {}, tokens := _Outermost())
    for index, token in enumerate(tokens):
        if token.level or not token.map:
            continue
        start, stop = token.map
        blocks.append(Block("\n".join(lines[done:start])))  # definitions of links and footnotes have no token
        source, done = "\n".join(lines[start:stop]), stop
        if token.type == "heading_open" and len(source) < _LONGEST_HEADING:
            words = parser.parseInline(tokens[index + 1].content)[0].children or []
            title = "".join(
                word.content or " " * (word.type == "softbreak") for word in words if word.type != "html_inline"
            )
            blocks.append(Block(title, level=int(token.tag[1])))
        elif token.type != "hr":
            blocks.append(Block(source, is_table=token.type == "table_open", is_code=token.tag == "code"))
    return [*blocks, Block("\n".join(lines[done:]))]


class _Outermost(list[Token]):
    """Drops the tokens inside lists, quotations and tables, which would take a thousand times the file's size."""

    def append(self, token: Token) -> None:
        if not token.level or self[-1].type == "heading_open":
            super().append(token)


def _decode(path: Path) -> str:
    text = decode(path)
    if text.count("\n") + text.count("\f") > MOST_LINES:
        raise ValueError(f"has lines past the limit of {MOST_LINES:,}; split it")
    return text


def _paragraphs(lines: list[str]) -> list[str]:
    """Split lines with no blank one between them where a heading, a clause or an unwrapped paragraph starts."""
    groups, was_title = [[lines[0]]], is_labelled_title(lines[0])
    for line in lines[1:]:
        last = groups[-1][-1]
        ended = was_title or _ENDS_SENTENCE.search(last[-20:]) or (len(groups[-1]) == 1 and is_title(last))
        was_underline = len(groups[-1]) == 2 and _UNDERLINE.fullmatch(last)
        is_own = (was_title and not line.isupper()) or was_underline or last.startswith("#") or line.startswith("#")
        starts = is_own or (ended and (starts_with_label(line) or size(last) > _WIDEST_WRAP))
        if starts and not _UNDERLINE.fullmatch(line):
            groups.append([])
        groups[-1].append(line)
        was_title = len(groups[-1]) == 1 and is_labelled_title(line)
    return ["\n".join(group) for group in groups]


def _block(text: str, page: int | None) -> Block:
    if (marked := re.fullmatch(r"(#{1,6}) (.+)", text)) and is_title(marked[2]):
        return Block(marked[2], page, len(marked[1]))
    if (marked := re.fullmatch(rf"(.+)\n{_UNDERLINE.pattern}", text)) and is_title(marked[1]):
        return Block(marked[1], page, 1 if "=" in marked[2] else 2)
    return Block(text, page, is_table=all(line.lstrip().startswith("|") for line in text.split("\n")))
