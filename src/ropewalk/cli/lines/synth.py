"""Draw training lines from a text and fonts, into a folder with a metadata.jsonl."""

import argparse
import sys

from ropewalk.cli.lines import _shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _shared.add_synthesis(parser, required=True)
    parser.add_argument("-o", "--output", required=True, type=_shared.path, metavar="DIR", help="a new folder")
    parser.add_argument("--count", type=int, default=1000, metavar="N", help="1,000 lines by default")
    parser.add_argument("--width", type=int, default=40, metavar="PIXELS", help="40 by default")


def run(options: argparse.Namespace, faults: _shared.Faults) -> None:
    from ropewalk.apps import lines

    synthesiser = lines.Synthesiser(_shared.read_texts(options.text), options.font)
    if synthesiser.missing:
        print(synthesiser.omissions(), file=sys.stderr)
    synthesiser.save(options.output, options.count, width=options.width, seed=options.seed)
    print(f"{options.count:,} lines are in {options.output}")
