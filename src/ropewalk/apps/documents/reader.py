"""`Reader`: a model and documents, ready for questions."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import ropewalk as rw
from ropewalk import hf
from ropewalk._checks import whole
from ropewalk.apps.documents.choosing import Chooser
from ropewalk.apps.documents.generation import Prefix, write_answer
from ropewalk.apps.documents.library import Documents, Files, Source
from ropewalk.apps.documents.prompts import Prompts

PASSAGE_TOKENS = 256
ANSWER_TOKENS = 256
_ESCAPED = (0x85, 0x2028, 0x2029, *range(0xD800, 0xE000))  # other line ends, and bytes of names that are not UTF-8


@dataclass(frozen=True)
class Reading:
    """How much of the documents the model was given."""

    passages: int
    of_passages: int
    tokens: int
    share: float  # of the characters

    def __str__(self) -> str:
        if self.share == 1:
            return f"Read everything: {self.tokens:,} tokens."
        share = f"{self.share:.1%}" if self.share >= 0.001 else "under 0.1%"
        return f"Read {self.passages:,} of {self.of_passages:,} passages: {self.tokens:,} tokens, {share} of the text."


@dataclass(frozen=True)
class Answer:
    question: str
    answer: str
    sources: list[Source]  # best first
    read: Reading
    notes: list[str]  # what was left out, cut short or not found

    def to_json(self) -> str:
        """On one line."""
        line = json.dumps(asdict(self), ensure_ascii=False)
        return line.translate({code: f"\\u{code:04x}" for code in _ESCAPED})


class Reader:
    """Answers questions about `files`, one at a time and each on its own.

    Args:
        model: a hub id, a folder, or a `(model, tokenizer)` pair as `ropewalk.hf.load` returns.
        files: a file or folder, several, or `Documents`.
        context: the most tokens that the model is to hold, the answer's included; by default its trained length.
            More than that calls `rw.extend` on it. Documents that fit are read whole, once.
        passage_tokens: how many tokens of search results it reads when they do not; never fewer than three passages.
            Parts that a question names may fill the context.
        answer_tokens: where an answer is stopped; by default 256, or a quarter of a short context.
        device, dtype: as for `ropewalk.hf.load`.
        progress: show bars on standard error.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | tuple[Any, Any],
        files: Files | Documents,
        *,
        context: int | None = None,
        passage_tokens: int = PASSAGE_TOKENS,
        answer_tokens: int | None = None,
        device: str | None = None,
        dtype: str | None = None,
        progress: bool = False,
    ) -> None:
        context = None if context is None else whole("context", context)
        self.passage_tokens, self._progress = whole("passage_tokens", passage_tokens), progress
        self.documents = files if isinstance(files, Documents) else Documents(files, progress=progress)
        self._model, self._tokenizer = _load(model, device, dtype)
        self.context = _set_context(self._model, context)
        if answer_tokens is None:
            answer_tokens = max(min(ANSWER_TOKENS, self.context // 4), 1)
        self.answer_tokens = whole("answer_tokens", answer_tokens)
        self._prompts = Prompts(self._tokenizer)
        stated = self._model.generation_config.eos_token_id
        self._ends = {*(stated if isinstance(stated, list) else [stated]), self._tokenizer.eos_token_id}
        self._chooser = Chooser(self.documents, self._prompts.encode)
        self._everything = self._chooser.encode(dict(enumerate(self.documents.passages)), self.context)
        self._prefix: tuple[list[int], Prefix] | None = None

    def ask(self, question: str, *, on_text: Callable[[str], object] | None = None) -> Answer:
        """`on_text` gets the answer piece by piece, as it is written."""
        found, passages = self.documents.find(question), self.documents.passages
        notes, closing = [*self.documents.notes, *found.notes], self._prompts.closing(question)
        room = self.context - len(self._prompts.opening) - len(closing) - self.answer_tokens
        if len(self._everything) <= room:
            chosen, ids = dict(enumerate(passages)), self._everything
        elif chosen := self._chooser.choose(found, room, self.passage_tokens, notes):
            ids = self._chooser.encode(chosen, room)
        else:
            raise ValueError(
                f"context={self.context} leaves {max(room, 0)} tokens for the documents, after the question and"
                f" {self.answer_tokens} for the answer; raise it, or shorten those"
            )
        with self._read(ids).continue_from(closing) as tokens:
            text, has_ended = write_answer(tokens, self._tokenizer, self._ends, self.answer_tokens, on_text)
        if not has_ended:
            notes.append(f"the answer was stopped at {self.answer_tokens} tokens; --answer-tokens allows more")
        share = sum(len(each.text) for each in chosen.values()) / sum(len(each.text) for each in passages)
        sources = self.documents.cite(found, among=chosen, answer=text)
        return Answer(question, text, sources, Reading(len(chosen), len(passages), len(ids), share), notes)

    def _read(self, ids: list[int]) -> Prefix:
        if self._prefix is None or self._prefix[0] != ids:
            self._prefix = None  # frees its cache first
            try:
                self._prefix = ids, Prefix(self._model, self._prompts.opening + ids, self._progress)
            except MemoryError as error:
                raise MemoryError(f"{error} (a --context under {len(ids)} reads passages instead)".strip()) from None
        return self._prefix[1]


def _load(source: str | os.PathLike[str] | tuple[Any, Any], device: str | None, dtype: str | None) -> tuple[Any, Any]:
    if not isinstance(source, str | os.PathLike | tuple):
        raise TypeError(f"model is a {type(source).__name__}; pass a hub id, a folder or a (model, tokenizer) pair")
    if isinstance(source, tuple) and (device or dtype):
        raise ValueError(f"device={device!r} and dtype={dtype!r} are for loading; move a loaded model yourself")
    model, tokenizer = source if isinstance(source, tuple) else hf.load(source, device=device, dtype=dtype)
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"model is a {type(model).__name__}; use a decoder-only language model")
    if tokenizer is None:
        raise ValueError("the model has no tokenizer; save one beside it")
    if not isinstance(source, tuple):
        with suppress(rw.UnsupportedModel):  # such as one with learned positions, which answers as it is
            rw.patch(model)
    return model, tokenizer


def _set_context(model: Any, context: int | None) -> int:
    try:
        trained = hf.read_trained_length(model)
    except rw.UnsupportedModel:
        trained = context or 0
    is_assumed = model.config.model_type == "bloom" and not getattr(model.config, "seq_length", None)
    if context is None and (is_assumed or not trained):
        raise ValueError(f"the config of {type(model).__name__} states no trained length; pass --context")
    if context and context > trained:
        rw.extend(model, length=context)
    return context or trained
