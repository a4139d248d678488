"""`ropewalk ask` on the samples under ROPEWALK_DATA."""

import os

import ropewalk as rw
from bench.documents import answers, books, places, reading
from ropewalk import hf


def _load():
    if "ROPEWALK_DATA" not in os.environ:
        raise SystemExit("set ROPEWALK_DATA to the folder that holds data/qa, data/books and data/documents")
    return hf.load(answers.MODEL)


def documents():
    """Finding the place, and answering. About 40 minutes on one core."""
    loaded = _load()
    places.paragraphs()
    places.embeddings()
    places.sections()
    answers.table(loaded, "tuning", ["256 tokens", "1024 tokens"], 30)
    answers.table(loaded, "report", ["cut at the window", "top four chunks", "whole document", "default"], 100)


def documents_speed():
    """What needs a quiet machine."""
    loaded = _load()
    rw.patch(loaded[0])
    reading.table()
    books.readiness(answers.MODEL)
    books.planted_facts(loaded)
    books.second_question(loaded)
    books.decoding(loaded)
