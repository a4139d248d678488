"""Turns Ctrl-C, and the SIGTERM of a job's time limit, into a KeyboardInterrupt at a safe moment."""

import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def interruptible() -> Iterator[None]:
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN]
    previous = [signal.signal(number, _interrupt) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)


def _interrupt(number: int, frame: FrameType | None) -> None:
    if not any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in traceback.walk_stack(frame)):
        raise KeyboardInterrupt
    # An extension that is being imported, such as PyTorch, would swallow the exception or abort.
    later = threading.Timer(0.02, os.kill, [os.getpid(), number])
    later.daemon = True
    later.start()
