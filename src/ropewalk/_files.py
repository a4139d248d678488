"""Writes files whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in an error, as that of a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{path} cannot be written: {error.strerror or error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write. Whatever is at `path` stays there until all of that one is on the disk."""
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        with writing(path):
            yield path
        return
    target = Path(os.path.realpath(path))  # a link stays a link
    # A folder, since safetensors adds a temporary file of its own. What a kill leaves goes with the next write.
    scratch = target.with_name(f".{target.name}.partial")
    try:
        with writing(path):
            scratch.mkdir(parents=True, exist_ok=True)
            (partial := scratch / target.name).unlink(missing_ok=True)
            partial.touch()
            mode = (target if target.exists() else partial).stat().st_mode
            yield partial
            with open(partial, "r+b") as file:
                os.fsync(file.fileno())
            partial.chmod(mode)  # safetensors would leave it to its owner alone
            os.replace(partial, target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)
