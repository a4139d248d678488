"""`Documents`: files read and indexed. Finding the place needs no model."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby, zip_longest
from typing import NamedTuple

import numpy as np

from ropewalk.apps.documents.files import read_files
from ropewalk.apps.documents.parts import Passage
from ropewalk.apps.documents.references import Outline, Part, find_named
from ropewalk.apps.documents.search import Index, terms

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
SOURCES = 3

# Words of the asking, which say nothing of the subject.
_ASKING = re.compile(
    r"(?i)\b(?:says?|tell|summari[sz]e|summary|explain|describe[sd]?|discuss(?:es|ed)?|compare[sd]?|differ(?:s|ent|ences?)?"
    r"|mention(?:s|ed)?|according|happens?|cover(?:s|ed)?|contains?|please|(?:sub)?sections?|chapters?|documents?)\b"
    r"|[讲講说說写寫][了的]|是?[谁誰]|[为為是]?[什甚][么麼]|[请請][问問]|哪[些个個里裡一]?[章回节節]?|如何|怎[么麼样樣]|多少|[总總][结結]|概括|[内內]容|不同|[区區][别別]"
)


@dataclass(frozen=True)
class Source:
    file: str
    page: int | None
    heading: str | None  # with those above it, joined by " > "
    quote: str


class Found(NamedTuple):
    """Where to look for a question's answer. Passages are indices into `Documents.passages`, best first."""

    parts: list[Part]  # those that the question names
    matches: list[int]  # outside them
    terms: list[str]
    notes: list[str]


class Documents:
    """PDF, Word, Markdown and text files, and folders of them. `progress=None` shows a bar only on a terminal.

    Attributes:
        passages: all of the text, in order.
        notes: a line for each thing that was not read, such as a scanned page.
    """

    def __init__(self, files: Files, *, progress: bool | None = False) -> None:
        self.notes: list[str] = []
        self.passages = read_files([files] if isinstance(files, str | os.PathLike) else files, self.notes, progress)
        by_file = groupby(range(len(self.passages)), lambda index: self.passages[index].file)
        self._outlines = [Outline(file, self.passages, list(indices)) for file, indices in by_file]
        self.files = [outline.file for outline in self._outlines]
        self.index = Index(self.passages)

    def sources(self, question: str) -> list[Source]:
        """The places most likely to hold the answer, best first."""
        return self.cite(self.find(question))

    def find(self, question: str) -> Found:
        if not isinstance(question, str):
            raise TypeError(f"question={question!r} must be a string")
        if not question.strip():
            raise ValueError(f"question={question!r} is empty; ask something")
        parts, missing, rest = find_named(question, self._outlines)
        wanted = terms(_ASKING.sub(" ", rest)) or ([] if parts else terms(question))
        scores = self.index.scores(wanted)
        parts = [Part(name, sorted(indices, key=lambda index: -scores[index])) for name, indices in parts]
        parts.sort(key=lambda part: -scores[part.passages[0]])
        if parts:  # look elsewhere only for what they never mention, as in "how does 4.2 compare with Raft?"
            inside = [index for part in parts for index in part.passages]
            present = {term for term in wanted if self.index.scores([term])[inside].any()}
            # A pair of Chinese characters may be no word at all, so it counts only if both are absent too.
            absent = [term for term in wanted if len(term) > 1 and not present & {term, *term}]
            scores = self.index.scores(absent)
        matches = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)].tolist()
        return Found(parts, matches, wanted, [f"no {name} was found in the documents" for name in missing])

    def cite(self, found: Found, *, among: dict[int, Passage] | None = None, answer: str = "") -> list[Source]:
        """A source for each named part, and three if so many match. `answer` helps to pick their quotes."""
        read = dict(enumerate(self.passages)) if among is None else among
        named = take_turns([[index for index in part.passages if index in read] for part in found.parts])
        matches = [index for index in found.matches if index in read]
        best = named[: max(SOURCES, len(found.parts))] + matches[: 1 if named else SOURCES]
        return [
            Source(
                passage.file,
                passage.page,
                " > ".join(heading.title for heading in passage.headings) or None,
                self.index.quote(passage, found.terms, answer),
            )
            for passage in map(read.__getitem__, best)
        ]


def take_turns(lists: list[list[int]]) -> list[int]:
    """The first of each, then the second of each, without repeats."""
    return list(dict.fromkeys(index for turn in zip_longest(*lists) for index in turn if index is not None))
