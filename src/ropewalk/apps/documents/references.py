"""Finds the sections, chapters, appendices and pages that a question names."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from ropewalk.apps.documents.numbering import CHINESE, DOTTED, NUMBER, ORDINAL, kind_of, read_number, words_for
from ropewalk.apps.documents.parts import HAN, Heading, Passage, one_line, squash

_KINDS = ("part", "chapter", "appendix", "section", "page")
_WORD, _HAN_WORD = words_for(*_KINDS), words_for(*_KINDS, chinese=True)
# Spaces in a question are single, lists are bounded, and no text matches in two ways; so matching takes linear time.
_RANGE = r" ?(?:[-–—~至到]|\b(?:to|through)\b) ?"
_AND = r"(?:(?: ?, ?| ?\b)(?:and|or) | ?[,&、和与與及或] ?| ?\b(?:with|versus|vs\.?) )"
_MORE = "{0,99}"
_DECIMAL = r"(?<!\d)(?<!\d\.)\d{1,4}(?:\.\d{1,3}){1,9}"
_SMALL = r"(?:[a-z]|[ivx]{2,5})(?![A-Za-z'.]\w|[A-Za-z])"  # as in "appendix b"
_ITEM = rf"(?:{NUMBER}|{_SMALL})"
_HAN_ITEM = rf"(?:{DOTTED}|{CHINESE})"
_PLACE = f"(?:{ORDINAL}|last|final)"
_JOIN = f"(?:{_RANGE}|{_AND})"
_HAN_LEADING = f"{words_for('appendix', chinese=True)}|章[节節]|[条條]款|卷"
_BEFORE_BARE = r"(?i:does|do|in|of|to|and|with|from|under|between|explain|compare|summari[sz]e)"
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        # sections 3 to 5
        rf"(?<![A-Za-z])(?P<word>{_WORD})(?P<plural>[sS])?(?:\.?\s+|\.|(?<![A-Za-z])|(?=\d))"
        rf"(?P<numbers>{_ITEM})(?P<more>(?:{_JOIN}{NUMBER}){_MORE})",
        # the first and last chapters
        rf"\b(?P<numbers>{_PLACE}(?:{_JOIN}{_PLACE}){{0,9}}) (?P<word>{_WORD})s?\b",
        rf"第\s*(?P<numbers>{_HAN_ITEM}(?:{_JOIN}(?:第 ?)?{_HAN_ITEM}){_MORE})\s*(?P<word>{_HAN_WORD})",
        rf"(?P<word>{_HAN_LEADING})\s*(?P<numbers>{_ITEM}(?:{_AND}{_ITEM}){_MORE})",
        rf"(?P<numbers>最[后後]一?|{_DECIMAL})\s*(?P<word>{_HAN_WORD})",
        # a bare 4.2, but not "version 4.2" or "4.2 million"
        rf"(?:^|(?<=[{HAN},])(?<!版本)|\b{_BEFORE_BARE} )\s*(?P<numbers>{_DECIMAL})"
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
        self._numbered: dict[str | None, dict[str, list[Heading]]] = {}  # by kind and number
        self._under: dict[str, list[Heading]] = {}  # 4.2.1 is under 4 and under 4.2
        self._titled: dict[str, list[Heading]] = {}
        for heading in self.headings:
            self._titled.setdefault(heading.name, []).append(heading)
            if number := heading.number:
                numbers = self._numbered.setdefault(heading.kind, {})
                numbers.setdefault(number, []).append(heading)
                numbers |= {} if "." in number else {"last": [heading]}
                for dot in re.finditer(r"\.", number) if heading.kind == "section" else ():
                    self._under.setdefault(number[: dot.start()], []).append(heading)

    def numbered(self, kind: str, number: str) -> list[Part]:
        if kind == "page":
            number = list(self.pages)[-1] if number == "last" and self.pages else number
            return [Part(f"page {number}", self.pages[number])] if number in self.pages else []
        # People call a section a chapter, and a chapter a section, where the document has only the one.
        others = {"chapter": "section", "section": "chapter"}
        found = self._numbered.get(kind if kind in self._numbered else others.get(kind), {}).get(number)
        if found:
            top = min(heading.level for heading in found)
            return [Part(heading.title, self.headings[heading]) for heading in found if heading.level == top]
        has_sections = kind in others or (kind == "appendix" and number[0].isalpha())
        children = [index for each in self._under.get(number, ()) if has_sections for index in self.headings[each]]
        return [Part(f"{kind} {number}", sorted(set(children)))] if children else []

    def titled(self, question: str) -> list[Part]:
        """Those whose name is in quotation marks, or beside a word such as "section"."""
        found, letters = [], squash(question)
        for title, headings in self._titled.items():
            if not squash(title) or squash(title) not in letters:
                continue
            name = r"[\W_]*".join(map(re.escape, re.findall(rf"[{HAN}]|[^\W_{HAN}]+", title)))
            word = r"\b(?:(?:sub)?sections?|chapters?|appendix|heading|clause|under)"
            pattern = (
                rf"{word}(?: (?:on|about|called|titled|entitled|named))?(?: the)?\W+{name}(?![a-z])"
                rf"|(?<![a-z]){name}\W*(?:{word}(?<!under)|(?:的|[这這]?一|[这這])?(?:章|小?[节節]|部分))"
                rf"|[\"'“‘「《]{name}\W?[\"'”’」》]"
            )
            if squash(title).strip("s") in ("preface", "introduction", "conclusion", "epilogue", "appendix"):
                pattern += rf"|\bthe {name}(?! (?:of|to)\b)"
            if match := re.search(pattern, question, re.IGNORECASE):
                found.append((match.span(), headings))
        return [
            Part(heading.title, self.headings[heading])
            for (start, stop), headings in found
            if not any(left <= start and stop <= right and right - left > stop - start for (left, right), _ in found)
            for heading in headings
        ]


def find_named(question: str, outlines: Sequence[Outline]) -> Named:
    rest = one_line(unicodedata.normalize("NFKC", question))
    outlines, rest = _named_files(rest, outlines)
    named: dict[tuple[str, str], list[Part]] = {}
    missing = []
    for pattern in _PATTERNS:
        for match in list(pattern.finditer(rest)):
            word = match.groupdict().get("word")
            kind, is_reference = kind_of(word or "section"), False
            for number, is_certain in _numbers(match):
                if (found := named.get((kind, number))) is None:
                    found = named[kind, number] = [part for each in outlines for part in each.numbered(kind, number)]
                if not found and word and is_certain:
                    missing.append(f"page {number}" if kind == "page" else f"heading for {kind} {number}")
                is_reference = is_reference or bool(found)
            if is_reference:
                rest = rest[: match.start()] + " " * len(match[0]) + rest[match.end() :]
    groups = [*filter(None, named.values()), *([part] for outline in outlines for part in outline.titled(rest))]
    return Named(_narrow(groups), list(dict.fromkeys(missing)), rest if groups else question)


def _named_files(question: str, outlines: Sequence[Outline]) -> tuple[Sequence[Outline], str]:
    """The files that the question names, in full or by two words of a longer name; or else all."""
    named, rest, asked = [], question, question.casefold()
    for outline in outlines if len(outlines) > 1 else ():
        path = Path(unicodedata.normalize("NFKC", outline.file))  # macOS keeps accents apart from their letters
        own = re.findall(r"[^\W_]+", path.stem)
        # Only the words that are there, as a whole pattern for each of a thousand files would take seconds.
        words = [f"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])" for word in own if word.casefold() in asked]
        forms = [re.escape(path.name) if path.name.casefold() in asked else "(?!)"]
        if 0 < len(words) == len(own) and len(path.stem) > 3:
            forms.append(r"[\W_]+".join(words))
        if len(own) > 2:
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
    holders: dict[int, set[int]] = {}  # for each passage, the groups that it is in
    for place, group in enumerate(groups):
        for index in (index for part in group for index in part.passages):
            holders.setdefault(index, set()).add(place)
    narrowed, used = list(groups), set()
    for place, group in enumerate(groups):
        outers = [set.intersection(*(holders[index] for index in part.passages)) for part in group]
        kept = list(zip(group, outers, strict=True))
        for outer in sorted(set.union(*outers)) if place not in used else ():
            inside = [each for each in kept if outer in each[1]]
            if 0 < len(inside) < len(kept):
                kept = inside
                used.add(outer)
        narrowed[place] = [part for part, _ in kept]
    return [group for place, group in enumerate(narrowed) if place not in used]
