"""Find and outline the objects that a phrase describes, with Falcon Perception."""

import argparse

from ropewalk.cli import _falcon


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _falcon.add_object_arguments(parser)
    parser.add_argument(
        "--nms",
        type=float,
        nargs="?",
        const=0.5,
        metavar="IOU",
        help="drop masks that overlap a larger one by more than this; 0.5 without a number",
    )
    parser.add_argument(
        "--mask-detail",
        type=int,
        choices=(1, 2, 4, 8, 16),
        help="mask pixels along a patch's side; 8 by default, 16 for crowded scenes",
    )
    parser.add_argument("--mask-threshold", type=float, metavar="P", help="a pixel is on above this; 0.3 by default")


def run(options: argparse.Namespace) -> None:
    _falcon.run(options, "dedup", "query", "nms", "mask_detail", "mask_threshold")
