"""What `detect`, `segment` and `ocr` share."""

import argparse
import json
import os
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ropewalk._errors import is_out_of_memory
from ropewalk._files import replacing
from ropewalk.cli import add_device_argument

if TYPE_CHECKING:
    from ropewalk.apps.perception import Answer

_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp")


def add_image_arguments(parser: argparse.ArgumentParser, min_size: int, max_tokens: int) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id such as tiiuae/Falcon-Perception, or a folder")
    add_device_argument(parser)
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="float32 by default"
    )
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    for flag, text in {
        "--min-size": f"smaller images are enlarged; {min_size} pixels by default",
        "--max-size": "larger images are reduced; 1024 pixels by default, and less is much quicker",
        "--max-tokens": f"the longest answer; {max_tokens} by default",
        "--batch-size": "images decoded together; 1 by default",
    }.items():
        parser.add_argument(flag, type=int, metavar="N", help=text)
    parser.add_argument("--json", action="store_true", help="print one JSON list")


def add_object_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--query", action="append", required=True, help="what to find; repeat it to ask more")
    add_image_arguments(parser, min_size=256, max_tokens=2048)
    parser.add_argument("--draw", metavar="PATH", help="draw the objects: a file for one image, or a folder")
    parser.add_argument(
        "--dedup", type=float, metavar="D", help="avoid centres this close, as a fraction of the image; 0.01 by default"
    )


def run(options: argparse.Namespace, *names: str) -> None:
    """`names` are the command's own options. Results come out image by image, and a bad image stops no other."""
    from ropewalk.apps import perception

    drawings = _drawing_paths(getattr(options, "draw", None), options.images)
    settings = {name: getattr(options, name) for name in ("min_size", "max_size", "max_tokens", "batch_size", *names)}
    dtype, task, step = options.dtype, options.command, max(options.batch_size or 1, 1)
    model = perception.load(options.model, device=options.device, dtype=dtype, task=task, progress=True)
    answered, failed, before = False, False, "["
    try:
        for first in range(0, len(options.images), step):
            files = options.images[first : first + step]
            answers, errors = _ask(getattr(model, task), files, settings)
            answered, failed = True, failed or bool(errors)
            for error in errors:
                _note(options, error)
            for answer in answers:
                for record in answer.records() if options.json else ():  # at once, so that a kill loses none
                    line, before = before + json.dumps(record), ",\n "
                    print(line, end="", flush=True)
                _show(answer, options)
            for file in files if drawings else ():
                if own := [answer for answer in answers if answer.file == file]:
                    with replacing(drawings[file]) as partial:
                        perception.draw(file, own).save(partial, compress_level=1)
    finally:
        if options.json and answered:  # after an interruption too
            print("[]" if before == "[" else "]")
    if failed:
        raise SystemExit(1)


def _ask(method: Any, files: list[str], settings: dict[str, Any]) -> "tuple[list[Answer], list[str]]":
    from ropewalk.apps.perception import BatchError, TokenLimitWarning

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TokenLimitWarning)  # _show reports it
            warnings.filterwarnings("ignore", module="PIL")  # about metadata, or just before an error
            return method(files, **settings), []
    except BatchError as error:
        return error.answers, [str(each) for each in error.errors.values()]
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise MemoryError("out of memory; lower --max-size or --batch-size") from None
        raise


def _show(answer: "Answer", options: argparse.Namespace) -> None:
    if answer.truncated:
        asked = "" if answer.text is not None else f" for {answer.query!r}"
        _note(options, f"{answer.file}: the answer{asked} was cut off at the limit of {len(answer.tokens)} tokens")
    elif not answer.objects and not answer.text:
        _note(options, f"{answer.file}: " + ("no text" if answer.text == "" else f"nothing matches {answer.query!r}"))
    if options.json:
        return
    if answer.text is not None:
        print(f"==> {answer.file} <==\n{answer.text}\n" if len(options.images) > 1 else answer.text)
    for each in answer.objects:
        numbers = [f"{number:.1f}" for number in each.bbox] + ([] if each.mask is None else [str(each.mask.area)])
        print(answer.file, " ".join(answer.query.split()), *numbers, sep="\t")
    sys.stdout.flush()


def _note(options: argparse.Namespace, message: str) -> None:
    print(f"ropewalk {options.command}: {' '.join(message.split())}", file=sys.stderr)


def _drawing_paths(target: str | None, files: list[str]) -> dict[str, Path]:
    """Where each image's drawing goes. A place that cannot be written is refused now, and not after the work."""
    if target is None:
        return {}
    path, files = Path(os.path.expanduser(target)), list(dict.fromkeys(files))
    if path.is_dir() or not path.suffix or target.endswith(("/", os.sep)):
        stems = [Path(file).stem for file in files]
        if max(Counter(stem.casefold() for stem in stems).values()) > 1:
            stems = [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]
        paths = {file: path / f"{stem}.png" for file, stem in zip(files, stems, strict=True)}
    elif len(files) > 1:
        raise ValueError(f"--draw {target} is one file, but there are {len(files)} images; name a folder")
    elif path.suffix.lower() not in _PICTURES:
        raise ValueError(f"--draw {target} must be a folder, or end in one of {', '.join(_PICTURES)}")
    else:
        paths = {files[0]: path}
    inputs = {_identity(Path(os.path.expanduser(file))) for file in files} - {None}
    for each in paths.values():
        if _identity(each) in inputs:
            raise ValueError(f"--draw {target} would overwrite the image {each}; name another place")
        nearest = next(place for place in (each, *each.absolute().parents) if place.exists())
        if nearest.is_dir() == (nearest == each) or not os.access(nearest, os.W_OK):
            raise ValueError(f"--draw cannot write {each}; name another place")
    return paths


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name of one file."""
    return (path.stat().st_dev, path.stat().st_ino) if os.path.exists(path) else None
