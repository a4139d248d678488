"""Measure a model's character error rate on transcribed lines."""

import argparse

from ropewalk.cli.lines import _shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="folders with a metadata.jsonl, or PAGE XML files or their folders")
    _shared.add_model(parser)
    add("--html", type=_shared.path, metavar="FILE", help="write a page with the images beside their differences")
    add("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace, faults: _shared.Faults) -> None:
    from ropewalk._files import write_whole
    from ropewalk.apps import lines
    from ropewalk.apps.lines.report import html

    if options.html and options.html.suffix.lower() not in (".html", ".htm"):  # so that it cannot replace an input
        raise ValueError(f"--html {options.html} must end in .html")
    known = lines.transcribed(options.data, faults)
    readings = lines.load(options.model, device=options.device).read_lines(known, faults)
    score = lines.Score(_shared.counted(readings, len(known)))
    if options.json:
        print(
            _shared.as_json({"error_rate": score.error_rate, "rates": score.rates(), "confusions": score.confusions()})
        )
    else:
        print(f"{'':13} {'lines':>9} {'characters':>11} {'error':>7}")
        for name, each in score.rates().items():
            print(f"{name:13} {each['lines']:9,} {each['characters']:11,} {each['error_rate']:7.1%}")
        if score.error_rate:
            print("\nCommonest confusions, true and then read:")
        for each in score.confusions():
            print(f"{each['count']:6,}  {each['true'] or '(added)'}  {each['read'] or '(missed)'}")
    if options.html:
        write_whole(options.html, html(score).encode(errors="replace"))
