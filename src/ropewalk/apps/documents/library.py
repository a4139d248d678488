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
_COMPARING = re.compile(r"(?i)\b(?:compar|differ|contrast|versus|vs\b|relat|both|each)|比|不同|[区區][别別]|[异異]同")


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
        if re.search("[\0\ud800-\udfff]", question):
            raise ValueError(f"question={question[:80]!r} is not valid text; pass it as UTF-8")
        groups, missing, rest = find_named(question, self._outlines)
        notes = [f"no {name} was found in the documents" for name in missing]
        wanted = terms(_ASKING.sub(" ", rest)) or ([] if groups else terms(question))
        scores, is_comparison = self.index.scores(wanted), bool(_COMPARING.search(question))
        distinct: dict[tuple[int, ...], str] = {}
        for group in groups:
            # Among many files, each has its chapter 3. The question's other words say which is meant.
            least = max(scores[part.passages].max() for part in group) / 4 * (len(group) > 2 and not is_comparison)
            kept = [part for part in group if scores[part.passages].max() >= least]
            if len(kept) < len(group):
                notes.append(f"{len(group)} parts have that number; the {len(kept)} with the question's words count")
            distinct |= {tuple(part.passages): part.name for part in kept}
        parts = [Part(name, sorted(indices, key=lambda index: -scores[index])) for indices, name in distinct.items()]
        parts.sort(key=lambda part: -scores[part.passages[0]])
        if parts:
            scores = self.index.scores(self._sought_elsewhere(parts, wanted, is_comparison))
        return Found(parts, np.argsort(-scores, kind="stable")[: np.count_nonzero(scores)].tolist(), wanted, notes)

    def _sought_elsewhere(self, parts: list[Part], wanted: list[str], is_comparison: bool) -> list[str]:
        """What the parts never mention, if that is compared with them or is most of the question.

        Otherwise a model would credit section 4.2 with what another one says.
        """
        inside = [index for part in parts for index in part.passages]
        present = {term for term in wanted if self.index.scores([term])[inside].any()}
        # A pair of Chinese characters may be no word at all, so it counts only if both are absent too.
        absent = [term for term in wanted if len(term) > 1 and not present & {term, *term}]
        return absent if is_comparison or len(absent) > max(len(present), 1) else []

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
