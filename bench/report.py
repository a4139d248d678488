"""Checks outputs and prints tables."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch

from ropewalk._timing import compare, duration


def machine():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    packages = ("torch", "numba", "transformers", "onnxruntime", "rotary-embedding-torch")
    return (
        f"{name[1] if name else platform.processor()}, {torch.backends.cpu.get_cpu_capability()},"
        f" {torch.get_num_threads()} threads; " + ", ".join(f"{package} {version(package)}" for package in packages)
    )


def heading(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def agree(name, got, expected, tolerance):
    for one, other in zip(got, expected, strict=True):
        error = (torch.as_tensor(one).reshape(other.shape) - other).abs().max().item()
        if not error <= tolerance:
            raise SystemExit(f"{name} differs from ropewalk by {error:.2g}, more than {tolerance:.2g}")


def race(label, ours, peers, **options):
    """One row: our time, then each peer's time over ours. A peer of None cannot run the case."""
    times = compare({"": ours, **{name: call for name, call in peers.items() if call}}, **options)
    ratios = {name: seconds / times[""] for name, seconds in times.items()}
    cells = [f"{ratios[name]:.{2 if ratios[name] < 10 else 0}f}x" if name in times else "-" for name in peers]
    row(label, duration(times[""]), *cells)
