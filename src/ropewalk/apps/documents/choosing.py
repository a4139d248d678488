"""Chooses what a model reads of documents that do not fit in its context."""

from bisect import bisect
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from ropewalk.apps.documents.library import SOURCES, Documents, Found, take_turns
from ropewalk.apps.documents.parts import Passage
from ropewalk.apps.documents.passages import write_out

Chosen = dict[int, Passage]  # by their places in the documents


class Chooser:
    def __init__(self, documents: Documents, encode: Callable[[str], list[int]]) -> None:
        self._documents, self._encode = documents, encode

    def encode(self, chosen: Chosen, most: int) -> list[int]:
        """In document order. Stops soon after `most` tokens, as a whole novel would take seconds."""
        texts = write_out(sorted(chosen.items()), name_files=len(self._documents.files) > 1)
        ids: list[int] = []
        while len(ids) <= most and (text := "".join(islice(texts, 32))):
            ids += self._encode(text)
        return ids

    def choose(self, found: Found, room: int, passage_tokens: int, notes: list[str]) -> Chosen:
        """Within `room` tokens: the named parts, which share it by turns, then `passage_tokens` of the best matches."""
        passages, matches = self._documents.passages, found.matches
        named = take_turns([part.passages for part in found.parts])
        if not named and not matches:
            notes.append("no passage shares a word with the question, so an even sample of them was read")
            matches = sorted(range(len(passages)), key=lambda index: index * 0.618_034 % 1)  # any first few are spread

        def whole(indices: list[int]) -> Chosen:
            return {index: passages[index] for index in indices}

        needed = whole([part.passages[0] for part in found.parts] or matches[:1])
        if len(self.encode(needed, room)) > room:
            notes.append("only sentences fit, not whole passages; --context allows more")
            quote, best = self._documents.index.quote, needed if named else whole(matches[:SOURCES])
            chosen = self._add(
                {}, {at: replace(each, text=quote(each, found.terms)) for at, each in best.items()}, room
            )
        else:
            chosen = self._add({}, whole(named), room)
            allowance = min(room, len(self.encode(chosen, room)) + passage_tokens)
            chosen = self._add(chosen, whole(matches[: 1 if named else SOURCES]), room)
            chosen = self._add(chosen, whole(matches), allowance)
        for name, indices in found.parts:
            if (read := len(chosen.keys() & indices)) < len(indices):
                notes.append(f"only {read} of the {len(indices)} passages of {name} fit; --context allows more")
        return chosen

    def _add(self, chosen: Chosen, wanted: Chosen, room: int) -> Chosen:
        """`chosen`, and as many of the first of `wanted` as keep it within `room` tokens."""
        new = [item for item in wanted.items() if item[0] not in chosen][: max(room, 0)]

        def with_first(count: int) -> Chosen:
            return chosen | dict(new[:count])

        counts = range(1, len(new) + 1)
        return with_first(bisect(counts, room, key=lambda count: len(self.encode(with_first(count), room))))
