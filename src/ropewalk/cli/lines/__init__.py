"""Transcribe vertical lines of historical Chinese, and train models that do."""

import argparse

from ropewalk.cli.lines import read, score, synth, train
from ropewalk.cli.lines._shared import Faults

ACTIONS = {"synth": synth, "train": train, "read": read, "score": score}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, module in ACTIONS.items():
        module.add_arguments(actions.add_parser(name, help=module.__doc__, description=module.__doc__))


def run(options: argparse.Namespace) -> None:
    options.command = f"lines {options.action}"
    ACTIONS[options.action].run(options, faults := Faults(options.command))
    if faults.count and options.action != "train":  # a run that passed over a bad row has still made its model
        raise SystemExit(1)
