"""Reads the numbers of headings, and finds the headings that a file does not mark as such."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise

from ropewalk.apps.documents.numbering import CHINESE, DOTTED, NUMBER, ROMAN, kind_of, read_number, words_for
from ropewalk.apps.documents.parts import HAN, Block, Heading, one_line, size, squash

_KINDS = ("part", "chapter", "appendix", "section")
_LABELS = (
    re.compile(rf"(?P<word>{words_for(*_KINDS)})(?:\.?\s+|\.|(?=\d))(?P<number>{NUMBER})"),
    re.compile(rf"第\s*(?P<number>\d{{1,4}}|{CHINESE})\s*(?P<word>{words_for(*_KINDS, chinese=True)})"),
    re.compile(rf"(?P<word>{words_for('appendix', chinese=True)}|卷)\s*(?P<number>{NUMBER})"),
    re.compile(rf"(?P<number>{DOTTED})(?=[.)、．:]?(?:\s|$|[{HAN}]))(?![年月日])"),
    re.compile(
        rf"(?P<number>{ROMAN}(?=[.:]\s|\.?$| [-–—])|(?=[IVX]{{2}}){ROMAN}(?= [A-Z])|[A-Z](?=\.\s)|{CHINESE}(?=、))"
    ),
)
_WORD = re.compile(words_for("part", "chapter", "appendix"))
_UNNUMBERED = re.compile(
    r"(?i:preface|foreword|prologue|epilogue|afterword|introduction|conclusions?|abstract|(?:table of )?contents"
    r"|references|bibliography|glossary|appendix|acknowledge?ments)\.?|序言?|前言|引言|楔子|尾[声聲]|[后後][记記]|目[录錄]"
)
_PAGE_NUMBER = re.compile(r"(?<=\S)(?:\s?(?P<leader>[.…·](?: ?[.…·]){3,}) ?|\s+)(?:\d{1,4}|[ivx]{1,5})$")
_LAST = re.compile(r"[\divx]")  # of a page number; a quick test before the slow one
_LONGEST_TITLE = 130  # bytes
_LONGEST_MARKED = 300  # characters; more is a paragraph in a heading's style, or with a rule under it
_FOUND_LEVELS = {"part": 100, "chapter": 101, "appendix": 101, "section": 102}  # below any that a file marks
_LOWEST = 200


def read_heading(title: str, level: int = 0) -> Heading:
    """
    >>> heading = read_heading("CHAPTER XIV: The Ford")
    >>> heading.kind, heading.number, heading.name
    ('chapter', '14', 'The Ford')
    """
    title = one_line(title)
    if not (label := _label(title)):
        return Heading(title, level, None, None, title)
    kind = kind_of(label.groupdict().get("word") or "section")
    return Heading(title, level, kind, read_number(label["number"]), title[label.end() :].lstrip(" .)、．:：-–—"))


def is_parent(outer: Heading, inner: Heading) -> bool:
    """Numbers decide where both have them, since fonts and styles are often applied carelessly."""
    if outer.number and inner.number and "." in inner.number:
        if inner.number.startswith(f"{outer.number}."):
            return True
        if "." in outer.number or (outer.number.isdigit() and outer.level >= _FOUND_LEVELS["section"]):
            return False
    return outer.level < inner.level


def starts_with_label(line: str) -> bool:
    return _label(line.strip()) is not None


def is_title(text: str) -> bool:
    """Whether it is short, and does not end as a sentence or a piece of one does."""
    text = one_line(text)
    return size(text) <= _LONGEST_TITLE and not re.search(r"[,;:，；：。．]$|[a-z][.!?][\"'”’]?$|——$", text[-3:])


def is_labelled_title(text: str) -> bool:
    """Such as "Chapter 3. The Ford.", but not "Chapter 3 tells of the ford."."""
    label = _label(text := one_line(text))
    if not label or not label.groupdict().get("word"):
        return False
    rest = text[label.end() :]
    if re.match(f"[{HAN}]", rest):
        return len(rest) <= 12 and rest.isalnum()
    is_set_off = re.match(r"\s?[.:\-–—]", rest) and size(text) <= _LONGEST_TITLE
    return bool(is_set_off or is_title(text)) and not re.match(r"\s?[a-z,(]", rest)


def find_headings(blocks: list[Block]) -> list[Block]:
    """The same text, with a level on each block that reads as a heading, and tables of contents marked."""
    blocks = [replace(block, level=block.level if len(block.text) < _LONGEST_MARKED else None) for block in blocks]
    blocks = list(_join_numbers(blocks))
    _mark_contents(blocks)
    _mark_listed(blocks)
    marked = sum(block.level is not None for block in blocks)
    plain = [block for block in blocks if not (block.level or block.is_table or block.is_code or block.is_contents)]
    clauses = _clauses(blocks, plain, few_marked=marked < 3)
    for block in plain:
        text = one_line(block.text)
        if is_labelled_title(text) or (marked < 3 and _UNNUMBERED.fullmatch(text)):
            block.level = _level(read_heading(text))
    numerals = [block for block in plain if re.fullmatch(rf"{ROMAN}\.?", block.text.strip())]
    if len(numerals) > 1:
        has_chapters = any(block.level and read_heading(block.text).kind == "chapter" for block in blocks)
        for block in numerals:
            block.level = _FOUND_LEVELS["section" if has_chapters else "chapter"]
    if not clauses and not any(block.level and starts_with_label(block.text) for block in blocks) and marked < 3:
        for block, following in pairwise(plain):
            if not block.level and _is_capitals(block.text) and not is_title(following.text):
                block.level = _LOWEST
    return list(_join_names([part for block in blocks for part in _split_clause(block, id(block) in clauses)]))


def _label(text: str) -> re.Match[str] | None:
    for pattern in _LABELS:
        if match := pattern.match(text):
            return match
    return None


def _level(heading: Heading) -> int:
    return _FOUND_LEVELS[heading.kind or "chapter"] + (heading.number or "").count(".")


def _is_capitals(text: str) -> bool:
    return text.isupper() and is_title(text) and text.strip()[0].isalpha()


def _mark_contents(blocks: list[Block]) -> None:
    titles = {squash(block.text) for block in blocks if len(block.text) < 300}
    for block in blocks:
        lines = [one_line(line) for line in block.text.splitlines()] if len(block.text) < 20_000 else []
        ends = [(line, _PAGE_NUMBER.search(line)) for line in lines if len(line) < 300 and _LAST.match(line[-1:])]
        entries = [line for line, end in ends if end and (end["leader"] or _names_heading(line[: end.start()], titles))]
        if 2 * len(entries) > len(lines) and not block.level:
            block.is_contents = True


def _names_heading(entry: str, titles: set[str]) -> bool:
    name = squash(read_heading(entry).name)
    return bool(name) and name not in _KINDS and (squash(entry) in titles or name in titles)


def _mark_listed(blocks: list[Block]) -> None:
    """Contents without page numbers: titles with no text between them, whose numbers come again later."""
    keys = [_listed_as(block) for block in blocks]
    last = {key: index for index, key in enumerate(keys)}
    is_entry = [bool(key) and last[key] > index and not blocks[index].level for index, key in enumerate(keys)]
    for is_run, indices in groupby(range(len(blocks)), is_entry.__getitem__):
        run = list(indices)
        if is_run and keys[run[-1]] in (keys[index] for index in run[:-1]):
            run.pop()  # the first heading itself, in a file of several works
        ranks = [(key[0], key[1].count(".")) for index in run if (key := keys[index])]
        if is_run and any(one == other for one, other in pairwise(ranks)):  # not a chapter and its first section
            for index in run:
                blocks[index].is_contents = True


def _listed_as(block: Block) -> tuple[str | None, str, str] | None:
    """The kind and number of a title, or of the first of several; and its name, if it could be an item of a list."""
    lines = block.text.strip().split("\n")
    if block.is_table or block.is_code or not (heading := read_heading(lines[0][:200])).number:
        return None
    is_listing = sum(map(starts_with_label, lines)) > max(len(lines) // 2, 1)
    if not (block.level or is_listing or is_title(block.text) or is_labelled_title(block.text)):
        return None
    is_item = heading.kind == "section" and "." not in heading.number
    return heading.kind, heading.number, squash(heading.name) if is_item else ""


def _clauses(blocks: list[Block], plain: list[Block], few_marked: bool) -> set[int]:
    """The ids of paragraphs that start with a section's number, and not with a quantity or a list's number."""
    is_plain, numbered, found = set(map(id, plain)), [], set()
    for index, block in enumerate(blocks):
        if (block.level or id(block) in is_plain) and (heading := read_heading(block.text[:200])).number:
            numbered.append((index, heading, heading.number.split(".")))
    numbered = [each for each in numbered if blocks[each[0]].level or not _is_quantity(each[1])]
    for place, (index, heading, number) in enumerate(numbered):
        block, after = blocks[index], numbered[place + 1 : place + 2]
        if block.level or heading.kind != "section":
            continue
        before = [other for _, _, other in numbered[max(place - 20, 0) : place]]
        later = [other for _, _, other in numbered[place + 1 : place + 20]]
        in_sequence = any(_follows(other, number) for other in before) or any(
            _follows(number, other) for other in later
        )
        has_body = not after or after[0][0] > index + 1
        has_children = bool(after) and after[0][2][:-1] == number
        stands_alone = few_marked and has_body and bool(heading.name) and is_title(block.text)
        is_article = bool(re.match(rf"第\S+?[条條]\s|(?i:article|section|§) ?{DOTTED}\.? [A-Z]", heading.title))
        is_listed = place > 0 and numbered[place - 1][0] == index - 1 and len(before[-1]) == 1
        stands_alone = stands_alone and not is_listed
        if in_sequence and (len(number) > 1 or has_children or stands_alone or is_article):
            found.add(id(block))
    return found


def _is_quantity(heading: Heading) -> bool:
    """Such as "3.5 million", but not "3.5. sudo" or "3.5.1 sudo"."""
    return bool(re.match("[a-z%]", heading.name)) and not re.match(r"\d+\.\d+\.", heading.title)


def _follows(earlier: list[str], later: list[str]) -> bool:
    """4.2 is followed by 4.2.1, 4.3, 4.3.1 or 5."""
    for depth, (one, other) in enumerate(zip([*earlier, "0"], later, strict=False)):
        if one != other:
            is_next = one.isdigit() and other.isdigit() and int(other) == int(one) + 1
            return is_next and set(later[depth + 1 :]) <= {"0", "1"}
    return False


def _split_clause(block: Block, is_clause: bool) -> list[Block]:
    """A numbered paragraph becomes a heading, or else its text under its number."""
    if not is_clause or block.level:
        return [block]
    first, _, rest = (text := block.text.strip()).partition("\n")
    level, label = _level(read_heading(first)), _label(text)
    if label and not (is_title(first) and (not rest or size(first) < 50) and not re.match(r"\s*[a-z]", rest)):
        first, rest = label[0], text[label.end() :].lstrip(".)、．: \t")
    return [Block(first, block.page, level), *([Block(rest, block.page)] if rest.strip() else [])]


def _join_numbers(blocks: list[Block]) -> Iterator[Block]:
    """ "CHAPTER" on one line and "ONE" on the next, as Sphinx and many books set them."""
    word = ""
    for block, following in pairwise([*blocks, Block("")]):
        if _WORD.fullmatch(block.text.strip()) and not word and re.fullmatch(NUMBER, following.text.strip()):
            word = block.text.strip()
        else:
            yield replace(block, text=f"{word} {block.text.strip()}") if word else block
            word = ""


def _join_names(blocks: list[Block]) -> Iterator[Block]:
    """A number on one line and its name on the next are one heading."""
    is_used = False
    for index, block in enumerate(blocks):
        if is_used:
            is_used = False
            continue
        if block.level and index + 2 < len(blocks) and not read_heading(block.text).name:
            name, body = blocks[index + 1 : index + 3]
            is_short = size(name.text) < 60 and name.text.strip()[0].isalpha() and name.text.strip()[-1].isalnum()
            is_name = name.text.isupper() or is_short or name.level
            is_its_text = body.level and not (name.level and name.level <= block.level)
            if is_name and is_title(name.text) and not (starts_with_label(name.text) or name.is_table or is_its_text):
                number = block.text.strip()
                stop = "." if re.fullmatch(ROMAN, number) else ""  # or "I Return" would not read as a number
                block, is_used = replace(block, text=f"{number}{stop} {name.text.strip()}"), True
        yield block
