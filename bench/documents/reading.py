"""Reading and indexing each kind of file, at one size and ten times that, beside a library's plain text and bm25s."""

import tempfile
import time
from html import escape
from pathlib import Path

import bm25s
import docx
import pdfplumber
import Stemmer
from markdown_it import MarkdownIt

from bench.documents import xquad
from bench.report import heading, row
from ropewalk._timing import duration
from ropewalk.apps.documents import Documents
from ropewalk.apps.documents.parts import one_line
from tests.documents.makers import write_pdf

CHARACTERS = 100_000
FACT = "The kettle holds forty litres."


def _write(path, paragraphs):
    if path.name == "tables.pdf":  # the same words, five to a cell
        words = " ".join(paragraphs[:-1]).split()
        cells = [" ".join(words[start : start + 5]) for start in range(0, len(words), 5)]
        rows = [cells[start : start + 3] for start in range(0, len(cells) - 3, 3)]
        write_pdf(path, [*(rows[start : start + 30] for start in range(0, len(rows), 30)), FACT])
    elif path.suffix == ".pdf":
        write_pdf(path, list(map(escape, paragraphs)))
    elif path.suffix == ".docx":
        document = docx.Document()
        for text in paragraphs:
            document.add_paragraph(text)
        document.save(path)
    else:
        path.write_text("\n\n".join(paragraphs), "utf-8")


def _peer(path):
    """Pages or paragraphs, with no headings and no bounds."""
    if path.suffix == ".pdf":
        with pdfplumber.open(path) as document:
            texts = [f"{page.extract_text()} {page.extract_tables()}" for page in document.pages]
    elif path.suffix == ".docx":
        texts = [each.text for each in docx.Document(path).paragraphs]
    elif path.suffix == ".md":
        texts = [token.content for token in MarkdownIt().parse(path.read_text("utf-8")) if token.content]
    else:
        texts = path.read_text("utf-8").split("\n\n")
    words = bm25s.tokenize(texts, stemmer=Stemmer.Stemmer("english"), show_progress=False)
    bm25s.BM25().index(words, show_progress=False)
    return texts


def _timed(read, path):
    start = time.perf_counter()
    return read(path), time.perf_counter() - start


def table():
    book = (xquad.data() / "books/katrine.txt").read_text("utf-8") * 3
    heading("Reading and indexing", "file", f"{CHARACTERS:,} characters", "ten times that", "peer, on the first")
    with tempfile.TemporaryDirectory() as folder:
        for path in (Path(folder, name) for name in ("a.txt", "a.md", "a.docx", "a.pdf", "tables.pdf")):
            times = []
            for length in (10 * CHARACTERS, CHARACTERS):
                _write(path, [*map(one_line, book[:length].split("\n\n")), FACT])
                documents, seconds = _timed(Documents, path)
                assert FACT in documents.sources("How many litres does the kettle hold?")[0].quote
                times.insert(0, seconds)
            texts, seconds = _timed(_peer, path)
            assert FACT in texts[-1]
            row(path.name, *map(duration, (*times, seconds)))
