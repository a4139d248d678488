"""Answer questions from PDF, Word, Markdown and text files, with the place cited."""

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from ropewalk.cli import add_model_arguments

if TYPE_CHECKING:
    from ropewalk.apps.documents import Answer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("files", nargs="+", metavar="FILE", help=".pdf, .docx, .md or .txt, or a folder of them")
    parser.add_argument(
        "-q", "--question", action="append", help="may be repeated; without it, each line of standard input is one"
    )
    parser.add_argument(
        "--context",
        type=int,
        metavar="N",
        help="tokens that the model holds; its trained length by default, and more extends it",
    )
    parser.add_argument(
        "--passage-tokens",
        type=int,
        metavar="N",
        help="how much to read of files that do not fit; 256 by default, and at least three passages",
    )
    parser.add_argument("--answer-tokens", type=int, metavar="N", help="where an answer is stopped; 256 by default")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each question")


def run(options: argparse.Namespace) -> None:
    sizes = {name: getattr(options, name) for name in ("context", "passage_tokens", "answer_tokens")}
    sizes = {name: value for name, value in sizes.items() if value is not None}
    for name, value in sizes.items():
        if value < 1:
            raise ValueError(f"--{name.replace('_', '-')} {value} must be at least 1")
    if not all(map(str.strip, options.question or ())):
        raise ValueError("-q is empty; ask something")

    from ropewalk.apps import documents

    files = documents.Documents(options.files, progress=None)
    reader = documents.Reader(options.model, files, device=options.device, dtype=options.dtype, progress=True, **sizes)
    print(f"Found {len(files.passages):,} passages in {len(files.files):,} file(s).", file=sys.stderr)
    for note in files.notes:
        print(f"Note: {note}", file=sys.stderr)
    is_typed = not options.question and sys.stdin.isatty()
    for question in options.question or _typed_questions(is_typed):
        if not (options.json or is_typed or len(options.question or ()) == 1):
            _show(f"> {question}\n")
        try:
            answer = reader.ask(question, on_text=None if options.json else _show)
        except (ValueError, KeyboardInterrupt) as error:
            if not is_typed:
                raise
            print(f"\n{error}", file=sys.stderr)  # minutes of reading are not thrown away with one question
            continue
        if options.json:
            print(answer.to_json(), flush=True)
        else:
            _show(_footer(answer, [note for note in answer.notes if note not in files.notes]))


def _typed_questions(is_typed: bool) -> Iterator[str]:
    if is_typed:
        print("Ask a question. Ctrl-C stops an answer, and Ctrl-D ends.", file=sys.stderr)
    elif isinstance(sys.stdin, io.TextIOWrapper):  # which Windows would read in its code page
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape", newline=None)
    with suppress(EOFError):
        while True:
            print("> " * is_typed, end="", file=sys.stderr, flush=True)
            if question := input().strip("\ufeff").strip():
                yield question


def _footer(answer: "Answer", notes: list[str]) -> str:
    lines = ["\n", "Sources:" if answer.sources else "Sources: none found."]
    for number, source in enumerate(answer.sources, 1):
        place = ", ".join(filter(None, (source.file, f"page {source.page}" if source.page else None, source.heading)))
        lines += [f"{number}. {place}", f'   "{" ".join(source.quote.split())}"']
    return "\n".join([*lines, str(answer.read), *(f"Note: {note}" for note in notes), "\n"])


def _show(text: str) -> None:
    """Without control characters, with which a document could rewrite the terminal."""
    print(text.translate(dict.fromkeys([*range(9), *range(11, 32), *range(127, 160)])), end="", flush=True)
