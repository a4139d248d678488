"""Find the objects that a phrase describes, with Falcon Perception."""

import argparse

from ropewalk.cli import _falcon


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _falcon.add_object_arguments(parser)


def run(options: argparse.Namespace) -> None:
    _falcon.run(options, "dedup", "query")
