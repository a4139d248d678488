"""Read the text of pages, with Falcon OCR."""

import argparse

from ropewalk.cli import _falcon


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _falcon.add_image_arguments(parser, min_size=64, max_tokens=4096)
    parser.add_argument("--kind", default="text", help="what a crop holds, such as table or formula; text by default")


def run(options: argparse.Namespace) -> None:
    _falcon.run(options, "kind")
