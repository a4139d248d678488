"""Compiles workers and runs them on PyTorch's thread pool.

Numba's own pools would compete with PyTorch's for the cores, ignore `torch.set_num_threads`, and abort the process
after a fork or when two Python threads call at once. A worker is a C function `(begin, end, job)` that does its
share of `SHARES`, so PyTorch's stable `torch_parallel_for` can run it.
"""

import ctypes
import mmap
import pickle
import sys
import zlib
from collections.abc import Callable
from pathlib import Path

import torch

SHARES = 1 << 12
HUGE_PAGE = 1 << 21

_library = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
_parallel_for = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _library)).torch_parallel_for
_BEGIN, _END = ctypes.c_int64(0), ctypes.c_int64(SHARES)
_compiled: list[object] = []  # owns the machine code whose addresses are handed out


def _target() -> tuple[str, str, str]:
    """The triple, CPU and features that Numba compiles for."""
    from numba.core.registry import cpu_target

    return cpu_target.target_context.codegen().magic_tuple()


def converts_float16() -> bool:
    triple, _, features = _target()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features


def compile_worker(function: Callable[..., None], *variant: object) -> ctypes.c_void_p:
    """Compile a worker, or load it from Numba's disk cache."""
    from numba import __version__, cfunc, types

    # Symbols and cache files go by name, so variants of one closure need names of their own. So do CPUs: Numba
    # numbers their files in one index, and two machines that share a home folder can race for the same number.
    # So do releases: Numba writes the index first, and until the code follows, it points at the last release's.
    sources = b"".join(Path(file).read_bytes() for file in (__file__, function.__code__.co_filename))
    parts = (*variant, f"{zlib.crc32(sources + repr((__version__, _target())).encode()):x}")
    function.__name__ = function.__qualname__ = "_".join(map(str, parts)).replace("-", "minus")
    signature = types.void(types.int64, types.int64, types.CPointer(types.int64))
    try:
        worker = cfunc(signature, cache=True, error_model="numpy")(function)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):  # no folder, no room, or a damaged file
        worker = cfunc(signature, error_model="numpy")(function)
    _compiled.append(worker)
    return ctypes.c_void_p(worker.address)


def grain(work: int, least_per_thread: int) -> ctypes.c_int64:
    """The fewest shares that are worth waking a thread for."""
    return ctypes.c_int64(max(1, SHARES * least_per_thread // max(work, 1)))


def run(worker: ctypes.c_void_p, grain: ctypes.c_int64, job: bytes) -> None:
    if _parallel_for(_BEGIN, _END, grain, worker, job):
        raise RuntimeError("PyTorch's thread pool failed to run the kernel")


def ask_for_huge_pages(fresh: torch.Tensor) -> None:
    """Faulting in a large new tensor 4 KB at a time costs more than computing it. This is advice: it may fail."""
    if sys.platform == "linux" and fresh.nbytes >= 2 * HUGE_PAGE:
        skip = -fresh.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(fresh.data_ptr() + skip), ctypes.c_size_t(fresh.nbytes - skip)
        _libc.madvise(start, length, mmap.MADV_HUGEPAGE)


if sys.platform == "linux":
    _libc = ctypes.CDLL(None)
