"""What the actions of `lines` share."""

import argparse
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ropewalk.cli import add_device_argument

_LARGEST_TEXT = 500_000_000  # bytes; a hundred times the text of the shipped model


class Faults:
    """Names each bad image or row as it is met, so that the rest go on."""

    def __init__(self, command: str) -> None:
        self.command, self.count = command, 0

    def __call__(self, message: str) -> None:
        from tqdm import tqdm

        self.count += 1
        if os.environ.get("LOCAL_RANK", "0") == "0":  # under torchrun, once for each machine
            tqdm.write(f"ropewalk {self.command}: {' '.join(message.split())}", sys.stderr)


def counted(lines: Iterable[Any], total: int | None) -> Iterable[Any]:
    from tqdm import tqdm

    return tqdm(lines, total=total, unit=" lines", disable=None, leave=False, delay=1)


def as_json(value: Any) -> str:
    """With Chinese as it is. Only the stray bytes of a file's name are escaped, as they are not UTF-8."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def path(name: str) -> Path:
    return Path(os.path.expanduser(name))


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", metavar="DIR", help="a folder that `lines train` wrote; by default, the shipped model"
    )
    add_device_argument(parser)


def add_synthesis(parser: argparse.ArgumentParser, required: bool) -> None:
    many = {"action": "extend", "nargs": "+", "type": path, "metavar": "FILE", "required": required, "default": []}
    parser.add_argument("--text", help="text files to draw lines from", **many)  # type: ignore[arg-type]
    parser.add_argument("--font", help="font files; one that is named twice is used twice as often", **many)  # type: ignore[arg-type]
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="0 by default")


def read_texts(files: list[Path]) -> str:
    from ropewalk.apps._texts import decode

    texts = []
    for file in files:
        try:
            if file.stat().st_size > _LARGEST_TEXT:
                raise ValueError(f"is over {_LARGEST_TEXT // 10**6} MB; use a part of it")
            if not (text := decode(file)).strip():
                raise ValueError("is empty")
        except ValueError as error:
            raise ValueError(f"{file} {error}") from None
        except OSError as error:
            raise OSError(f"{file}: {error.strerror}") from None
        texts.append(text)
    return "".join(texts)
