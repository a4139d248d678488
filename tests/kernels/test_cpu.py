"""What only the CPU kernel has: tiles, threads, compiled code on disk, and CPUs that differ."""

import ctypes
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ropewalk as rw
from ropewalk.kernels.cpu import rotation, runtime

from .oracle import Definition, assert_exact, rotated, run_python


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_cpu_defaults_to_the_kernel_and_does_not_hide_its_failure(monkeypatch):
    phases = rw.rope(8).phases([1])
    monkeypatch.setattr(runtime, "_parallel_for", lambda *arguments: 1)
    with pytest.raises(RuntimeError, match="failed to run the kernel"):
        phases.rotate(torch.ones(1, 1, 1, 8))


@pytest.mark.parametrize(
    ("dtype", "pairing", "dense"),
    [(torch.float32, "half", True), (torch.bfloat16, "adjacent", True), (torch.bfloat16, "half", False)],
)
def test_large_inputs_give_the_same_bits_on_any_number_of_threads(threads, monkeypatch, dtype, pairing, dense):
    monkeypatch.setattr(rotation, "_TILE_BYTES", 1 << 14)  # four tiles and a rest
    settings = {"head_dim": 67, "rotary_offset": 2, "pairing": pairing, "learnable": True}
    rope, positions = rw.Rotary(torch.randn(2, 29, 1, dtype=torch.float64), **settings), torch.randn(301)
    q, gradient = torch.randn(2, 3, 301, 4, 67).to(dtype).transpose(2, 3)
    q = (q.contiguous() if dense else q).requires_grad_()
    definition, results = Definition(rope, positions, 4), []
    for count in (1, 3):
        threads(count)
        out = rope(q, positions)
        results.append((out, *torch.autograd.grad(out, (q, rope.frequencies), gradient)))
        assert_exact(out, definition.rotate(q))
        assert_exact(results[-1][1], definition.rotate(gradient, backwards=True))
        torch.testing.assert_close(results[-1][2], definition.frequency_gradient(q, gradient), rtol=0, atol=1e-4)
    assert all(map(torch.equal, results[0][:2], results[1][:2]))
    assert torch.equal(rope(q[:1, :, -1:], positions[-1:]), out[:1, :, -1:])  # decoding agrees with prefill


def _large():
    return rw.rope(64), torch.randn(1, 8, 2100, 64), torch.arange(2100)  # enough for huge pages


def test_the_work_goes_to_as_many_threads_as_torch_is_set_to(threads, monkeypatch):
    rope, q, positions = _large()
    phases, real, seen = rope.phases(positions), runtime._parallel_for, set()
    spy = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(lambda *arguments: seen.add(threading.get_native_id()))
    monkeypatch.setattr(runtime, "_parallel_for", lambda begin, end, grain, _, job: real(begin, end, grain, spy, job))
    for count in (1, 3, 2):
        threads(count)
        seen.clear()
        phases.rotate(q)
        assert len(seen) == count


def test_python_threads_call_at_once_each_with_its_own_backend(threads):
    threads(2)
    rope, q, positions = _large()
    expected = rope(q, positions)
    with rw.backend("triton"), ThreadPoolExecutor(4) as pool:
        outputs = pool.map(lambda start: rope(q[:, :, start:], positions[start:]), range(24))
        assert all(torch.equal(out, expected[:, :, start:]) for start, out in enumerate(outputs))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_loader_rotates_after_its_parent_has(threads):
    threads(2)
    rope, q, positions = _large()
    expected = rope(q, positions)
    options = {"num_workers": 1, "multiprocessing_context": multiprocessing.get_context("fork"), "timeout": 300}
    (out,) = torch.utils.data.DataLoader([q[0]], collate_fn=lambda rows: rope(rows[0][None], positions), **options)
    assert torch.equal(out, expected)
    assert_exact(out, rotated(rope, q, positions))


_EVERY_FLOAT16 = """
import torch, ropewalk as rw
x = torch.arange(-2**15, 2**15).short().view(torch.float16).view(1, -1, 1, 32)
x = torch.cat((x, torch.zeros_like(x)), -1)
for amplitude in (1.5, 0.7, 2.0**-9):
    phases = rw.Rotary(torch.zeros(32, 1), amplitude=amplitude).phases([0])
    with rw.backend("reference"):
        expected = phases.rotate(x)
    torch.testing.assert_close(phases.rotate(x), expected, rtol=0, atol=0, equal_nan=True)
"""


def test_a_cpu_without_float16_compiles_its_own_code_beside_a_filled_cache(tmp_path):
    def files_used(action, **cpu):
        log = run_python("-c", _EVERY_FLOAT16, NUMBA_CACHE_DIR=tmp_path, NUMBA_DEBUG_CACHE=1, **cpu)
        return {line.split("'")[1] for line in log.splitlines() if f"data {action}" in line}

    native = files_used("saved", NUMBA_CPU_NAME=None)
    generic = files_used("saved", NUMBA_CPU_NAME="generic")
    assert len(native) == len(generic) == 2  # the table's worker and the rotation's
    assert not {name.split(".py")[0] for name in native} & {name.split(".py")[0] for name in generic}
    assert files_used("loaded", NUMBA_CPU_NAME=None) == native


def test_neither_an_earlier_release_nor_a_damaged_cache_is_run(tmp_path, monkeypatch):
    from numba.core.caching import IndexDataCacheFile

    def full(*arguments):
        raise OSError("No space left on device")

    def result(release):
        source = tmp_path / "worker.py"
        source.write_text(f"def write(begin, end, job):\n    job[0] = {release}\n")
        names, job = {"__name__": __name__}, ctypes.c_int64()
        exec(compile(source.read_text(), source, "exec"), names)
        runtime.run(runtime.compile_worker(names["write"], "write"), runtime.grain(1, 1), ctypes.byref(job))
        return job.value

    assert result(1) == 1
    with monkeypatch.context() as disk:  # which fills up between the index and the code
        disk.setattr(IndexDataCacheFile, "_save_data", full)
        assert result(22) == 22
    assert result(22) == 22
    for code in tmp_path.rglob("*.nbc"):
        code.write_bytes(b"")
    assert result(22) == 22


def test_a_cache_that_cannot_be_written_is_done_without(monkeypatch):
    from numba.core.caching import FunctionCache

    def full(*arguments):
        raise OSError("No space left on device")

    def double(begin, end, job):
        if begin == 0:
            job[0] *= 2

    monkeypatch.setattr(FunctionCache, "save_overload", full)
    job = (21).to_bytes(8, sys.byteorder)
    runtime.run(runtime.compile_worker(double, "double"), runtime.grain(1, 1), job)
    assert int.from_bytes(job, sys.byteorder) == 42
