"""Train a model on transcribed lines, on lines drawn as it goes, or on both. Repeat the command to resume it."""

import argparse
import os
from dataclasses import asdict

from ropewalk.cli import add_device_argument
from ropewalk.cli.lines import _shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="*", metavar="DATA", help="folders with a metadata.jsonl, or PAGE XML files or their folders")
    add("-o", "--output", required=True, metavar="DIR", help="a new folder for the model")
    _shared.add_synthesis(parser, required=False)
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--from", dest="start", metavar="DIR", help="the model to go on from; by default, the shipped one"
    )
    start.add_argument("--new", metavar="SIZES", help="start from scratch: small, large, or a JSON file of sizes")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=float, metavar="N", help="how long to train; 30 by default")
    length.add_argument("--steps", type=int, metavar="N", help="train for this many steps instead")
    add(
        "--validation",
        action="extend",
        nargs="+",
        metavar="DATA",
        help="lines to check on; by default, some pages of DATA",
    )
    add("--batch-size", type=int, metavar="N", help="lines in each process's batch; 12 by default")
    add("--learning-rate", type=float, metavar="RATE", help="0.002 by default, or 0.005 from scratch")
    add("--save-every", type=float, metavar="SECONDS", help="the time between checkpoints; 180 by default")
    add_device_argument(parser)
    add("--json", action="store_true", help="print the outcome as JSON")


def run(options: argparse.Namespace, faults: _shared.Faults) -> None:
    from ropewalk.apps import lines

    names = ("minutes", "steps", "batch_size", "learning_rate", "seed", "save_every")
    progress = lines.train(
        options.output,
        recipe=lines.Recipe(**{name: value for name in names if (value := getattr(options, name)) is not None}),
        start=options.start if options.new is None else lines.Config.named(options.new),
        lines=lines.transcribed(options.data, faults),
        validation=options.validation and lines.transcribed(options.validation, faults),
        text=_shared.read_texts(options.text),
        fonts=options.font,
        device=options.device,
        on_error=faults,
    )
    if os.environ.get("RANK", "0") == "0":
        outcome = f"the model in {options.output} has {progress.error_rate:.1%} error on the validation lines"
        print(_shared.as_json({"model": options.output, **asdict(progress)}) if options.json else outcome)
