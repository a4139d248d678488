"""Finds the sections, chapters, appendices and pages that a question names."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from ropewalk.apps.documents.numbering import CHINESE, DOTTED, NUMBER, ORDINAL, kind_of, read_number, words_for
from ropewalk.apps.documents.parts import HAN, Heading, Passage, squash

_KINDS = ("part", "chapter", "appendix", "section", "page")
_WORD, _HAN_WORD = words_for(*_KINDS), words_for(*_KINDS, chinese=True)
_RANGE = r"\s*(?:[-–—~至到]|\b(?:to|through)\b)\s*"
_AND = r"\s*(?:,\s*(?:and |or )?|[&、和与與及或]|\b(?:and|or|with|versus|vs\.?) )\s*"
_SMALL = r"(?:[a-z]|[ivx]{2,5})(?![A-Za-z'.]\w|[A-Za-z])"  # as in "appendix b"
_ITEM = rf"(?:{NUMBER}|{_SMALL})"
_HAN_ITEM = rf"(?:{DOTTED}|{CHINESE})"
_JOIN = f"(?:{_RANGE}|{_AND})"
_HAN_LEADING = f"{words_for('appendix', chinese=True)}|章[节節]|[条條]款|卷"
_BEFORE_BARE = r"(?i:does|do|in|of|to|and|with|from|under|between|explain|compare|summari[sz]e)"
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        # sections 3 to 5
        rf"(?<![A-Za-z])(?P<word>{_WORD})(?P<plural>[sS])?(?:\.?\s+|\.|(?<![A-Za-z])|(?=\d))"
        rf"(?P<numbers>{_ITEM})(?P<more>(?:{_JOIN}{NUMBER})*)",
        # the first and last chapters
        rf"\b(?P<numbers>(?:(?:{ORDINAL}|last|final){_JOIN}?)+) (?P<word>{_WORD})s?\b",
        rf"第\s*(?P<numbers>{_HAN_ITEM}(?:{_JOIN}第?\s*{_HAN_ITEM})*)\s*(?P<word>{_HAN_WORD})",
        rf"(?P<word>{_HAN_LEADING})\s*(?P<numbers>{_ITEM}(?:{_AND}{_ITEM})*)",
        rf"(?P<numbers>最[后後]一?|\d+(?:\.\d+)+)\s*(?P<word>{_HAN_WORD})",
        # a bare 4.2, but not "version 4.2" or "4.2 million"
        rf"(?:^|(?<=[{HAN},])(?<!版本)|\b{_BEFORE_BARE} )\s*(?P<numbers>\d+(?:\.\d+)+)"
        r"(?!\.?\d|\s*(?:%|[倍万亿元版]|[mb]illion|percent|times))",
    )
]
_NUMBERS = re.compile(rf"(?P<range>{_RANGE})|{_AND}|(?P<last>last|final|最[后後]一?)|(?P<number>{ORDINAL}|{_ITEM})")


class Part(NamedTuple):
    name: str
    passages: list[int]


class Named(NamedTuple):
    groups: list[list[Part]]  # for each name, every part that has it
    missing: list[str]  # named, but in none of the documents
    rest: str  # the question without the parts and files that it names


class Outline:
    """The passages under each heading and on each page of one file."""

    def __init__(self, file: str, passages: Sequence[Passage], indices: Sequence[int]) -> None:
        self.file, self.passages = file, indices
        self.headings: dict[Heading, list[int]] = {}
        self.pages: dict[str, list[int]] = {}
        for index in indices:
            for heading in passages[index].headings:
                self.headings.setdefault(heading, []).append(index)
            if passages[index].page:
                self.pages.setdefault(str(passages[index].page), []).append(index)

    def numbered(self, kind: str, number: str) -> list[Part]:
        if kind == "page":
            number = list(self.pages)[-1] if number == "last" and self.pages else number
            return [Part(f"page {number}", self.pages[number])] if number in self.pages else []
        # People call a section a chapter, and a chapter a section, where the document has only the one.
        kinds = {heading.kind for heading in self.headings}
        others = {"chapter": "section", "section": "chapter"}
        own = kind if kind in kinds else others.get(kind, kind)
        headings = [heading for heading in self.headings if heading.kind == own and heading.number]
        if number == "last":
            found = [heading for heading in headings if "." not in str(heading.number)][-1:]
        else:
            found = [heading for heading in headings if heading.number == number]
        if found:
            top = min(heading.level for heading in found)
            return [Part(heading.title, self.headings[heading]) for heading in found if heading.level == top]
        children = [
            index
            for heading, indices in self.headings.items()
            if heading.kind == "section" and str(heading.number).startswith(f"{number}.")
            if kind in others or (kind == "appendix" and number[0].isalpha())
            for index in indices
        ]
        return [Part(f"{kind} {number}", sorted(set(children)))] if children else []

    def titled(self, question: str) -> list[Part]:
        """Those whose name is in quotation marks, or beside a word such as "section"."""
        found, letters = [], squash(question)
        for heading in self.headings:
            if not squash(heading.name) or squash(heading.name) not in letters:
                continue
            name = r"[\W_]*".join(map(re.escape, re.findall(rf"[{HAN}]|[^\W_{HAN}]+", heading.name)))
            word = r"\b(?:(?:sub)?sections?|chapters?|appendix|heading|clause|under)"
            pattern = (
                rf"{word}(?: (?:on|about|called|titled|entitled|named))?(?: the)?\W+{name}(?![a-z])"
                rf"|(?<![a-z]){name}\W*(?:{word}(?<!under)|(?:的|[这這]?一|[这這])?(?:章|小?[节節]|部分))"
                rf"|[\"'“‘「《]{name}\W?[\"'”’」》]"
            )
            if squash(heading.name).strip("s") in ("preface", "introduction", "conclusion", "epilogue", "appendix"):
                pattern += rf"|\bthe {name}(?! (?:of|to)\b)"
            if match := re.search(pattern, question, re.IGNORECASE):
                found.append((match.span(), heading))
        return [
            Part(heading.title, self.headings[heading])
            for (start, stop), heading in found
            if not any(left <= start and stop <= right and right - left > stop - start for (left, right), _ in found)
        ]


def find_named(question: str, outlines: Sequence[Outline]) -> Named:
    rest = unicodedata.normalize("NFKC", question)
    outlines, rest = _named_files(rest, outlines)
    groups, missing = [], []
    for pattern in _PATTERNS:
        for match in list(pattern.finditer(rest)):
            word = match.groupdict().get("word")
            kind, is_reference = kind_of(word or "section"), False
            for number, is_certain in _numbers(match):
                found = [part for outline in outlines for part in outline.numbered(kind, number)]
                groups += [found] if found else []
                if not found and word and is_certain:
                    missing.append(f"page {number}" if kind == "page" else f"heading for {kind} {number}")
                is_reference = is_reference or bool(found)
            if is_reference:
                rest = rest[: match.start()] + " " * len(match[0]) + rest[match.end() :]
    groups += [[part] for outline in outlines for part in outline.titled(rest)]
    return Named(_narrow(groups), missing, rest if groups else question)


def _named_files(question: str, outlines: Sequence[Outline]) -> tuple[Sequence[Outline], str]:
    """The files that the question names, in full or by two words of a longer name; or else all."""
    named, rest = [], question
    for outline in outlines if len(outlines) > 1 else ():
        path = Path(outline.file)
        words = [f"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])" for word in re.findall(r"[^\W_]+", path.stem)]
        forms = [re.escape(path.name), *([r"[\W_]+".join(words)] if len(path.stem) > 3 else [])]
        if len(words) > 2:
            forms += [rf"(?:the|of|in) {one}[\W_]+{other}" for one, other in combinations(words, 2)]
        pattern = re.compile(f"(?<![a-z0-9])(?:{'|'.join(forms)})", re.IGNORECASE)
        if pattern.search(question):
            named.append(outline)
            rest = pattern.sub(" ", rest)
    return named or outlines, rest


def _numbers(match: re.Match[str]) -> Iterator[tuple[str, bool]]:
    """Each number, with ranges filled in, and whether it is surely one: the "a" of "the part a user sees" is not."""
    groups = match.groupdict()
    last, in_range = "", False
    for item in _NUMBERS.finditer(groups["numbers"] + (groups.get("more") or "")):
        if item["last"]:
            yield "last", False
        elif text := item["number"]:
            number = read_number(text)
            if (
                last
                and groups.get("more")
                and not groups["plural"]
                and text[0].isdigit() != groups["numbers"][0].isdigit()
            ):
                return  # as in "section 2 and I wonder"
            yield from ((each, False) for each in (_between(last, number) if in_range else ()))
            yield number, not re.fullmatch(f"a|I|i|one|{ORDINAL}", text)
            last = number
        in_range = bool(item["range"])


def _between(first: str, last: str) -> list[str]:
    (stem, dot, start), (other_stem, _, stop) = first.rpartition("."), last.rpartition(".")
    if stem == other_stem and start.isdigit() and stop.isdigit():
        return [f"{stem}{dot}{value}" for value in range(int(start) + 1, int(stop))]
    are_letters = len(first + last) == 2 and (first + last).isalpha()
    return list(map(chr, range(ord(first) + 1, ord(last)))) if are_letters else []


def _narrow(groups: list[list[Part]]) -> list[list[Part]]:
    """In "chapter 1 of part 2", the part only says which chapter 1 is meant."""
    for inner in (group for group in groups if len(group) > 1):
        for outer in (group for group in groups if group is not inner):
            within = {index for part in outer for index in part.passages}
            inside = [part for part in inner if within.issuperset(part.passages)]
            if 0 < len(inside) < len(inner):
                return _narrow([inside if group is inner else group for group in groups if group is not outer])
    return groups
