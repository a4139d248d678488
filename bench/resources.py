"""Memory and start-up, each measured in a new process."""

import os
import subprocess
import sys
import tempfile

from bench.report import heading, row

# getrusage would report the peak of the parent, which a new process inherits.
PEAK = r"""
import re
def peak(): return 1024 * int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])
"""
_MEMORY = """
import torch, ropewalk as rw
rope, tokens = rw.rope(128), 131_072
rope(torch.ones(1, 8, 64, 128), torch.arange(64))
q, k, positions = torch.ones(1, 8, tokens, 128), torch.ones(1, 2, tokens, 128), torch.arange(tokens)
before = peak()
outputs = rope(q, k, positions)
print((peak() - before) / 1e6, (q.nbytes + k.nbytes + tokens * 128 * 4) / 1e6)
"""

_STARTUP = """
import time, torch
start = time.perf_counter()
import ropewalk as rw
rope = rw.rope(64)
imported = time.perf_counter()
rope(torch.ones(1, 9, 512, 64), torch.ones(1, 3, 512, 64), torch.arange(512))
print(imported - start, time.perf_counter() - imported)
"""


def numbers(program, **environment):
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | environment, text=True)
    return [float(word) for word in output.split()]


def memory():
    if sys.platform != "linux":
        return print("\nMemory is measured on Linux only.")
    heading("Memory", "case", "peak growth", "outputs and one table")
    row("1 x 131,072, 8+2, 128, float32", *(f"{size:.0f} MB" for size in numbers(PEAK + _MEMORY)))


def startup():
    heading("Start-up", "disk cache", "import, after torch", "first call")
    with tempfile.TemporaryDirectory() as folder:
        for state in ("empty", "filled"):
            row(state, *(f"{seconds:.2f} s" for seconds in numbers(_STARTUP, NUMBA_CACHE_DIR=folder)))
