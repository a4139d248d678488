"""The `ropewalk` command. Each subcommand's file has `add_arguments` and `run`, and imports torch only in `run`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Any

from ropewalk._errors import UnsupportedModel, is_out_of_memory
from ropewalk.cli._interrupts import interruptible

COMMANDS = ("check", "inspect", "measure", "ask", "detect", "segment", "ocr", "lines")


class _Parser(argparse.ArgumentParser):
    """Takes files on both sides of an option, which argparse does only on request, and not through sub-commands."""

    _is_ordinary = False

    def add_subparsers(self, **options: Any) -> Any:
        self._is_ordinary = True
        return super().add_subparsers(**options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Older Pythons' intermixed parser calls this again, and loses a leading `--`.
        if self._is_ordinary or "--" in (args or ()):
            return super().parse_known_args(args, namespace)
        self._is_ordinary = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._is_ordinary = False


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="ropewalk", description="Exact, fast positions for transformers.")
    parser.add_argument("--version", action="version", version=version("ropewalk"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"ropewalk.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a redirected one on Windows would lose most of Unicode
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        with interruptible():
            options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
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
    finally:
        _settle_output()
    return 0


def _settle_output() -> None:
    """After a closed pipe or a full disk, the flush at exit would fail again, and print a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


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
