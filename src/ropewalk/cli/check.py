"""Patch a model, and show its accuracy and speed before and after."""

import argparse
import json
import sys
from typing import Any

from ropewalk.cli import add_model_arguments

_PROMPT = "In one sentence, why is the sky blue?"
_WRITTEN, _PREFILLED = 40, 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with times in seconds")


def run(options: argparse.Namespace) -> None:
    import torch

    from ropewalk import hf
    from ropewalk.hf.comparing import Comparison

    model, tokenizer = hf.load(options.model, device=options.device, dtype=options.dtype)
    comparison = Comparison(model)
    print("Generating and timing ...", file=sys.stderr)
    texts = dict(zip(("stock", "patched"), comparison.texts(tokenizer, _PROMPT, _WRITTEN), strict=False))
    rows, report = list(comparison.rows(_PREFILLED)), comparison.report
    setting = f"{str(model.dtype).removeprefix('torch.')} on {model.device}"
    if model.device.type == "cpu":
        setting += f" ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
    if options.json:
        result = {"model": options.model, "setting": setting, "report": vars(report), "texts": texts}
        print(json.dumps(result | {"rows": [row._asdict() for row in rows]}, indent=2))
        return
    print(f"{options.model}, {setting}\n\n{report}\n")
    if texts:
        print(*(f"{name:8} {text!r}" for name, text in {"prompt": _PROMPT, **texts}.items()), "", sep="\n")
    for cells in (("", "stock", "patched", "speed-up"), *map(_cells, rows)):
        print("{:40}{:>10}{:>10}{:>10}".format(*cells).rstrip())


def _cells(row: Any) -> tuple[str, str, str, str]:
    from ropewalk._timing import duration

    if row.seconds:
        return row.measure, duration(row.stock), duration(row.patched), f"{row.stock / row.patched:.2f}x"
    return row.measure, "-" if row.stock is None else f"{row.stock:.1e}", f"{row.patched:.1e}", ""
