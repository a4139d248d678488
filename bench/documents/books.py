"""Whole books: planted facts, the time to be ready, and the time to a first token."""

import re
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch

from bench.documents import xquad
from bench.report import heading, row
from ropewalk import hf
from ropewalk._timing import compare, duration
from ropewalk.apps.documents import Reader
from ropewalk.apps.documents.generation import Prefix
from ropewalk.apps.documents.prompts import Prompts

# Model-written, in words that the book also uses: the fact, the question, and what the answer must hold.
FACTS = [
    (
        "The key to the old granary is kept under a blue flowerpot.",
        "Where is the key to the granary kept?",
        "flowerpot",
    ),
    ("The ferryman's dog is called Biscuit.", "What is the name of the ferryman's dog?", "biscuit"),
    ("The bell in the market tower weighs 740 pounds.", "How much does the bell in the market tower weigh?", "740"),
    ("The baker's eldest daughter was born in Lisbon.", "Where was the baker's eldest daughter born?", "lisbon"),
    ("The password for the river gate is marigold.", "What is the password for the river gate?", "marigold"),
    ("The new library was designed by Agnes Thorne.", "Who designed the new library?", "thorne"),
    ("The old man's favourite fruit is the apricot.", "What is the old man's favourite fruit?", "apricot"),
    (
        "The village boat race is held every year in October.",
        "In which month is the village boat race held?",
        "october",
    ),
    ("The weaver keeps seventeen goats behind his house.", "How many goats does the weaver keep?", "seventeen"),
    ("The door of the doctor's house is painted yellow.", "What colour is the door of the doctor's house?", "yellow"),
]

_READY = r"""
import re, sys, time
from ropewalk import hf
def memory(name): return 1024 * int(re.search(name + r":\s*(\d+)", open("/proc/self/status").read())[1])
loaded = hf.load(sys.argv[1])
before, start = memory("VmRSS"), time.perf_counter()
from ropewalk.apps.documents import Reader
reader = Reader(loaded, sys.argv[2])
seconds, growth = time.perf_counter() - start, memory("VmHWM") - before
documents = reader.documents
chapters = {passage.headings[0].title: passage for passage in documents.passages[::-1] if passage.headings}
cited = [documents.sources(f"第{n + 1}回讲了什么？")[0].heading for n in range(len(chapters))]
named = sum(map(str.__eq__, cited, reversed(chapters)))
print(seconds, growth / 1e6, len(chapters), named)
"""


def _book():
    return (xquad.data() / "books/news-from-nowhere.txt").read_text("utf-8")


class _ModelClock:
    """The time spent inside the model's forward passes."""

    def __init__(self, model):
        self.seconds = 0.0
        self.hooks = model.register_forward_pre_hook(self._start), model.register_forward_hook(self._stop)

    def _start(self, *_):
        self.seconds -= time.perf_counter()

    def _stop(self, *_):
        self.seconds += time.perf_counter()


def planted_facts(loaded):
    """Each goes inside a paragraph of its own copy. The clock runs from the file's name to the answer."""
    book, clock, results = _book(), _ModelClock(loaded[0]), []
    with tempfile.TemporaryDirectory() as folder:
        for depth, (fact, question, wanted) in enumerate(FACTS):
            at = re.compile(r"[a-z]\.  (?=[A-Z])").search(book, len(book) * (2 * depth + 1) // 20).end()
            path = Path(folder, "book.txt")
            path.write_text(f"{book[:at]}{fact}  {book[at:]}", "utf-8")
            start = time.perf_counter() - clock.seconds
            answer = Reader(loaded, path).ask(question)
            outside = time.perf_counter() - clock.seconds - start
            chapter = re.findall("^CHAPTER .*", book[:at], re.MULTILINE)[-1]
            is_cited = fact in answer.sources[0].quote and answer.sources[0].heading == chapter
            results.append((wanted in answer.answer.lower(), is_cited, outside))
            if not all(results[-1]):
                print(f"\nMissed: {answer.to_json()}")
    for hook in clock.hooks:
        hook.remove()
    tokens = len(loaded[1].encode(book, verbose=False))
    heading(f"Ten facts in {tokens:,} tokens", "answered", "cited first", "both", "most time outside the model")
    answered, cited, outside = zip(*results, strict=True)
    row(str(sum(answered)), str(sum(cited)), str(sum(map(all, results))), f"{max(outside):.2f} s")


def readiness(model):
    """In a new process, from a loaded model to a `Reader`."""
    if sys.platform != "linux":
        return print("\nMemory is measured on Linux only.")
    output = subprocess.check_output([sys.executable, "-c", _READY, model, xquad.data() / "books/hongloumeng.txt"])
    seconds, megabytes, chapters, named = map(float, output.split())
    heading("hongloumeng.txt", "ready in", "memory besides the model", "chapters", "cited when named")
    row(f"{seconds:.1f} s", f"{megabytes:.0f} MB", f"{chapters:.0f}", f"{named:.0f}")


def second_question(loaded):
    heading("Time to the first token", "tokens read whole", "first question", "second", "ratio")
    for characters in (8_000, 24_000):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "start.txt")
            path.write_text(_book()[:characters], "utf-8")
            reader, waits = Reader(loaded, path, answer_tokens=1), []
        for question in ("How many persons were present at the League?", "What did the friend see by the river?"):
            start = time.perf_counter()
            answer = reader.ask(question)
            waits.append(time.perf_counter() - start)
            assert answer.read.share == 1
        row(f"{answer.read.tokens:,}", *(f"{wait:.2f} s" for wait in waits), f"{waits[0] / waits[1]:.0f}x")


def decoding(loaded):
    """Beside `generate`, from the same cache."""
    model, prompts, count = loaded[0], Prompts(loaded[1]), 24
    heading("Decoding, a token", "tokens read", "ropewalk", "generate")
    for length in (300, 3000):
        ids = prompts.encode(_book()[: 5 * length])[:length]
        prefix, cache = Prefix(model, ids[:-1]), hf.prefill(model, torch.tensor([ids[:-1]])).cache

        def ours(prefix=prefix, ids=ids):
            with prefix.continue_from(ids[-1:]) as tokens:
                return list(islice(tokens, count))

        def stock(cache=cache, ids=ids):
            with hf.branch(cache) as own:
                options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
                return model.generate(torch.tensor([ids]), cache=own, **options)[0, len(ids) :].tolist()

        assert ours() == stock()
        times = compare({"ours": ours, "generate": stock}, rounds=2)
        row(f"{len(ids):,}", *(duration(seconds / count) for seconds in times.values()))
