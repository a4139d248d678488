"""The `ropewalk` command. Each subcommand's file has `add_arguments` and `run`, and imports torch only in `run`."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from ropewalk._errors import UnsupportedModel, is_out_of_memory

COMMANDS = ("check", "inspect", "measure", "ask", "detect", "segment", "ocr", "lines")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ropewalk", description="Exact, fast positions for transformers.")
    parser.add_argument("--version", action="version", version=version("ropewalk"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"ropewalk.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, TypeError, OSError, ImportError, MemoryError, UnsupportedModel) as error:
        print(f"ropewalk {options.command}: {' '.join(str(error).split()) or type(error).__name__}", file=sys.stderr)
        return 1
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        print(f"ropewalk {options.command}: out of memory; use a smaller model, input or batch", file=sys.stderr)
        return 1
    return 0


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1; by default, the accelerator if there is one")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments of `ropewalk.hf.load`."""
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    add_device_argument(parser)
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="by default, the checkpoint's if the device computes in it natively, and otherwise float32",
    )
