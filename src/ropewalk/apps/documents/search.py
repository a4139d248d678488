"""Ranks passages for a question with BM25, and picks the sentence to quote."""

import re
import unicodedata
from collections.abc import Sequence

import bm25s
import numpy as np
import Stemmer
from bm25s.stopwords import STOPWORDS_EN_PLUS
from numpy.typing import NDArray
from opencc import OpenCC

from ropewalk.apps.documents.parts import HAN, Passage, sentences

_WORD = re.compile(rf"([{HAN}]+)|(\d+(?:\.\d+)+|[^\W_{HAN}]+)")
_STOP_WORDS = frozenset(STOPWORDS_EN_PLUS) - {"won", "don"}
_SIMPLIFIER = OpenCC("t2s")
_LONGEST_QUOTE = 300  # bytes
_CONTENTS_WEIGHT = 0.3  # a table of contents has every subject's words, and says nothing about them


def terms(text: str) -> list[str]:
    """Stems of words; for Chinese, which has no spaces, each character and each pair, simplified.

    >>> terms("The replicas of 副本")
    ['副', '本', '副本', 'replica']
    """
    found, words = [], []
    text = text if text.isascii() else _SIMPLIFIER.convert(text.encode(errors="replace").decode())
    for han, word in _WORD.findall(re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).casefold()):
        if han:
            found += [*han, *map(str.__add__, han, han[1:])]
        elif word not in _STOP_WORDS:
            words.append(word)
    return found + Stemmer.Stemmer("english", 0).stemWords(words)


class Index:
    def __init__(self, passages: Sequence[Passage]) -> None:
        self._vocabulary: dict[str, int] = {"": 0}
        texts = (
            " ".join([*(heading.name for heading in each.headings[-2:]), each.columns, each.text]) for each in passages
        )
        numbered = [
            [self._vocabulary.setdefault(term, len(self._vocabulary)) for term in terms(text)] or [0] for text in texts
        ]
        self._bm25 = bm25s.BM25(k1=0.9, b=0.6)
        self._bm25.index((numbered, self._vocabulary), show_progress=False)
        self._weights = np.array([_CONTENTS_WEIGHT if passage.is_contents else 1 for passage in passages])

    def scores(self, wanted: Sequence[str]) -> NDArray[np.float64]:
        """For each passage; 0 where it has none of these terms."""
        known = [term for term in dict.fromkeys(wanted) if term in self._vocabulary]
        return self._weights * (self._bm25.get_scores(known) if known else 0)

    def quote(self, passage: Passage, wanted: Sequence[str], answer: str = "") -> str:
        """The sentence or row with the rarest of the question's terms, and of the answer's at half the weight."""
        weights = dict.fromkeys(terms(answer), 0.5) | dict.fromkeys(wanted, 1.0)
        present = weights.keys() & set(terms(passage.text))
        weights = {term: weights[term] * float(self.scores([term]).max()) for term in sorted(present)}
        runs = re.split(r"\n\n|\n(?=\| )", passage.text)
        quotes = [piece.strip() for run in runs for piece in sentences(run, _LONGEST_QUOTE) if piece.strip()]

        def worth(quote: str) -> tuple[float, bool]:
            own = set(terms(quote))
            return sum(weight for term, weight in weights.items() if term in own), len(own) > 3

        return max(quotes, key=worth)
