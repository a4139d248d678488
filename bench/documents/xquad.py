"""XQuAD as documents and questions. Articles at even places are for tuning, and the others for reporting."""

import json
import os
import random
import re
import string
from collections import Counter
from pathlib import Path
from typing import NamedTuple

HALVES = {"tuning": slice(0, None, 2), "report": slice(1, None, 2), "all": slice(None)}


class Question(NamedTuple):
    text: str
    answer: str
    paragraph: str


def data():
    return Path(os.environ["ROPEWALK_DATA"], "data")


def _articles(language, half):
    return json.loads((data() / f"qa/xquad.{language}.json").read_bytes())["data"][HALVES[half]]


def write_document(folder, language, half):
    """Only the paragraphs: titles would give the subject away."""
    path = Path(folder, f"xquad-{language}-{half}.txt")
    paragraphs = [each["context"] for article in _articles(language, half) for each in article["paragraphs"]]
    path.write_text("\n\n".join(paragraphs), encoding="utf-8")
    return path


def questions(language, half):
    """In a fixed random order, so that the first hundred are a fair sample."""
    found = [
        Question(each["question"], each["answers"][0]["text"], paragraph["context"])
        for article in _articles(language, half)
        for paragraph in article["paragraphs"]
        for each in paragraph["qas"]
    ]
    random.Random(0).shuffle(found)
    return found


def _words(text):
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))).split()


def f1(answer, right):
    """SQuAD's: the overlap of words, without case, punctuation and articles."""
    got, wanted = _words(answer), _words(right)
    return 2 * (Counter(got) & Counter(wanted)).total() / max(len(got) + len(wanted), 1)


def contains(answer, right):
    return f" {' '.join(_words(right))} " in f" {' '.join(_words(answer))} "
