"""How well SmolLM2 answers XQuAD's questions, by what it is given to read."""

import json
import os
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

import ropewalk as rw
from bench.documents import xquad
from bench.report import heading, row
from ropewalk.apps.documents import Reader
from ropewalk.apps.documents.generation import Prefix, write_answer
from ropewalk.apps.documents.parts import Passage
from ropewalk.apps.documents.prompts import Prompts
from ropewalk.apps.documents.search import Index, terms

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWER_TOKENS = 16
_CHUNK = 1000  # characters
_QUESTION_TOKENS = 100


def _answer_after(prefix, prompts, tokenizer, question):
    with prefix.continue_from(prompts.closing(question)) as tokens:
        return write_answer(tokens, tokenizer, {tokenizer.eos_token_id}, ANSWER_TOKENS)[0]


def cut_at_window(loaded, path):
    (model, tokenizer), prompts = loaded, Prompts(loaded[1])
    room = ANSWER_TOKENS + _QUESTION_TOKENS
    ids = (prompts.opening + prompts.encode(path.read_text("utf-8")))[: model.config.max_position_embeddings - room]
    return partial(_answer_after, Prefix(model, ids + prompts.encode("\n\n")), prompts, tokenizer)


def top_four_chunks(loaded, path):
    (model, tokenizer), prompts, text = loaded, Prompts(loaded[1]), path.read_text("utf-8")
    chunks = [text[start : start + _CHUNK] for start in range(0, len(text), _CHUNK)]
    index = Index([Passage("", None, (), chunk) for chunk in chunks])

    def answer(question):
        best = "".join(f"{chunks[place]}\n\n" for place in np.argsort(-index.scores(terms(question)))[:4])
        return _answer_after(Prefix(model, prompts.opening + prompts.encode(best)), prompts, tokenizer, question)

    return answer


def ropewalk_ask(loaded, path, **options):
    reader = Reader(loaded, path, answer_tokens=ANSWER_TOKENS, **options)

    def answer(question):
        found = reader.ask(question)
        assert (found.read.share == 1) == ("context" in options)
        return found.answer

    return answer


READINGS = {
    "cut at the window": cut_at_window,
    "top four chunks": top_four_chunks,
    "whole document": partial(ropewalk_ask, context=24_576),
    "default": ropewalk_ask,
    **{f"{size} tokens": partial(ropewalk_ask, passage_tokens=size) for size in (256, 1024)},
}


def collect(loaded, half, name, count):
    """The answers to the first `count` questions. With ROPEWALK_ANSWERS set, they are kept there, and resumed."""
    questions = xquad.questions("en", half)[:count]
    with tempfile.TemporaryDirectory() as folder:
        kept = Path(os.environ.get("ROPEWALK_ANSWERS", folder), f"{half}-{name}.jsonl".replace(" ", "-"))
        answers = list(map(json.loads, kept.read_text().splitlines())) if kept.exists() else []
        if left := questions[len(answers) :]:
            rw.patch(loaded[0])
            answer = READINGS[name](loaded, xquad.write_document(folder, "en", half))
            with kept.open("a") as file:
                for question in left:
                    answers.append(answer(question.text))
                    print(json.dumps(answers[-1]), file=file, flush=True)
            rw.unpatch(loaded[0])
    return [(answer, question.answer) for answer, question in zip(answers, questions, strict=False)]


def table(loaded, half, names, count):
    heading(f"Answers to {count} questions, {half} half", "reading", "F1", "over the first row", "holds the answer")
    first = None
    for name in names:
        pairs = collect(loaded, half, name, count)
        scores = [100 * xquad.f1(*pair) for pair in pairs]
        first = first or fmean(scores)
        held = fmean(xquad.contains(*pair) for pair in pairs)
        row(
            name,
            f"{fmean(scores):.1f} ± {stdev(scores) / count**0.5:.1f}",
            f"{fmean(scores) / first:.2f}x",
            f"{held:.0%}",
        )
