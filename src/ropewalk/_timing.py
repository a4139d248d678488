"""Side-by-side timing, for the commands and the benchmarks."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def compare(calls: Mapping[str, Callable[[], object]], rounds: int = 5, block: float = 0.03) -> dict[str, float]:
    """Median seconds for each call. They take turns in blocks, so that the machine's drift falls on all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    repeats = {}
    for name, call in calls.items():
        call()
        repeats[name] = max(1, int(block / _seconds(call, 1)))
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(block)  # the last call's threads spin for a while before they sleep
            _seconds(call, repeats[name] // 4)
            samples[name].append(_seconds(call, repeats[name]) / repeats[name])
    return {name: statistics.median(values) for name, values in samples.items()}


def _seconds(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def duration(seconds: float) -> str:
    """Three figures and a unit.

    >>> duration(0.00001234), duration(12.34)
    ('12.3 us', '12.3 s')
    """
    for unit, size in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:.0f} s"
