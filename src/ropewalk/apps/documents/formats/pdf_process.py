"""Reads PDFs in a process that is watched. PDFium has no limits, and 2 kB of PDF can keep it busy for hours."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ropewalk.apps.documents.parts import Block

MOST_MEMORY = 2_000_000_000  # bytes
MOST_SECONDS = 30  # of processor time for a file, and one more for each page read

# multiprocessing would run the user's script again. This imports from the parent's path, and leaves Ctrl-C to it.
_PROGRAM = f"""import sys; sys.path[:] = sys.argv[1:]
import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)
from {__name__} import serve; serve()"""
_OVER_MEMORY, _OVER_TIME = 71, 72  # exit statuses


class PdfProcess:
    """It starts with the first PDF, and serves all until it is closed."""

    _child: subprocess.Popen[bytes] | None = None

    def read(self, path: Path, notes: list[str], advance: Callable[[float], object]) -> list[Block]:
        command = [sys.executable, "-c", _PROGRAM, *sys.path]
        child = self._child = self._child or subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert child.stdin is not None
        assert child.stdout is not None
        with suppress(BrokenPipeError):  # its status tells more
            os.write(child.stdin.fileno(), f"{json.dumps([str(path), MOST_MEMORY, MOST_SECONDS])}\n".encode())
        while (line := child.stdout.readline()).endswith(b"\n"):
            match json.loads(line):
                case {"share": share}:
                    advance(share)
                case {"error": cause}:
                    raise ValueError(cause)
                case {"blocks": blocks, "notes": remarks}:
                    notes += remarks
                    return [Block(**block) for block in blocks]
        causes = {
            _OVER_MEMORY: f"takes memory past the limit of {MOST_MEMORY / 1e9:g} GB",
            _OVER_TIME: f"takes time past the limit of {MOST_SECONDS} s and a second a page",
        }
        cause = causes.get(child.wait(), f"ended its reader with status {child.returncode}")
        raise ValueError(f"{cause}; print it to a new PDF, or leave out its drawings")

    def close(self) -> None:
        if self._child:
            with self._child:
                self._child.kill()


def serve() -> None:
    """Answers each line of standard input with lines of JSON."""
    from ropewalk.apps.documents.formats.pdf import read_pdf

    memory = deadline = float("inf")

    def send(**message: Any) -> None:
        try:
            print(json.dumps(message), flush=True)
        except OSError:  # the parent is gone
            os._exit(1)

    def advance(share: float) -> None:
        nonlocal deadline
        deadline += 1
        send(share=share)

    def watch(process: psutil.Process) -> None:
        while process.memory_info().rss <= memory:
            if time.process_time() > deadline:
                os._exit(_OVER_TIME)
            time.sleep(0.02)
        os._exit(_OVER_MEMORY)

    threading.Thread(target=watch, args=[psutil.Process()], daemon=True).start()
    for path, memory, seconds in map(json.loads, sys.stdin):  # noqa: B007
        notes: list[str] = []
        deadline = time.process_time() + seconds
        try:
            send(blocks=list(map(vars, read_pdf(Path(path), notes, advance))), notes=notes)
        except ValueError as error:
            send(error=str(error))
        except MemoryError:
            send(error="takes more memory than there is")
