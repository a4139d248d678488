"""Explain and draw a model's positions, from its config alone."""

import argparse
import json
import logging
from pathlib import Path

from ropewalk._errors import require
from ropewalk.cli._plots import check_plot, save_plot


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id, a folder or a config file")
    parser.add_argument("--plot", metavar="FILE", type=Path, help="draw the encoding into a .png, .svg or .pdf file")
    parser.add_argument("--json", action="store_true", help="print JSON, with every pair's frequency")


def run(options: argparse.Namespace) -> None:
    check_plot(options.plot)
    require("transformers", "hf")
    from ropewalk._hub import read_config
    from ropewalk.hf.configs.explain import explain, in_words

    logging.getLogger("transformers").setLevel(logging.ERROR)  # its remarks on the config are in the report
    report = explain(read_config(options.model))
    if options.plot:
        from ropewalk.hf.configs.plot import draw

        save_plot(draw(report), options.plot)
    print(json.dumps(report) if options.json else in_words(report))
