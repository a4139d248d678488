"""Measure how many tokens a model can really use: perplexity and recall by length, for each extension method."""

import argparse
import os
from pathlib import Path

from ropewalk._files import write_whole
from ropewalk.cli import add_model_arguments
from ropewalk.cli._plots import check_plot, save_plot

_MOST_CHARACTERS = 64  # to a token; the rest of a large file is never read


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--length", type=int, required=True, metavar="N", help="the most tokens to try")
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="UTF-8 prose of N tokens or more")
    parser.add_argument(
        "--method",
        nargs="+",
        action="extend",
        choices=("none", "grouped", "yarn", "ntk", "linear"),
        help="all by default; none is always measured",
    )
    parser.add_argument("--keys", type=int, default=10, metavar="K", help="pass keys at each length; 10 by default")
    parser.add_argument("--reread", action="store_true", help="read the text after each key again; much slower")
    parser.add_argument("--trained-length", type=int, metavar="N", help="where the config misstates it")
    parser.add_argument("--save", type=Path, metavar="FILE", help="keep the results here as they come, and resume")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them, as .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> None:
    _check_outputs(options)
    text = _read_text(options.text, max(options.length, 1))

    from ropewalk import hf
    from ropewalk.hf.long.measuring import Measurement

    model, tokenizer = hf.load(options.model, device=options.device, dtype=options.dtype)
    if tokenizer is None:
        raise ValueError(f"{options.model} has no tokenizer; save one beside the model")
    chosen = {name: getattr(options, name) for name in ("length", "keys", "reread", "trained_length")}
    measurement = Measurement(model, tokenizer, text, methods=options.method, **chosen)
    findings = measurement.findings
    if options.save and options.save.exists():
        findings.resume(options.save)

    def save() -> None:
        if options.save:
            write_whole(options.save, findings.to_json().encode())

    try:
        measurement.run(progress=True, on_change=save)
    finally:
        print(findings.to_json() if options.json else f"{findings.table()}\n\n{findings.verdict()}", flush=True)
        if options.plot:
            from ropewalk.hf.long.plot import draw

            save_plot(draw(findings), options.plot)


def _check_outputs(options: argparse.Namespace) -> None:
    """Refuse now what could not be written at the end."""
    check_plot(options.plot)
    for path in filter(None, (options.plot, options.save)):
        needed = (path.parent, path) if path.exists() else (path.parent,)  # it is replaced from beside it
        if path.is_dir() or not path.parent.is_dir() or not all(os.access(each, os.W_OK) for each in needed):
            raise ValueError(f"{path} cannot be written; name a file in a folder that exists")


def _read_text(path: Path, tokens: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(min(_MOST_CHARACTERS * tokens, 2**31))
    except UnicodeDecodeError:
        raise ValueError(f"--text {path} is not UTF-8 text; convert it") from None
    if "\0" in text:
        raise ValueError(f"--text {path} is not UTF-8 text: it holds NUL bytes, as UTF-16 does; convert it")
    return text
