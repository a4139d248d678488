"""What the interpreter cannot show: that the kernels compile for real GPUs, into what code, and how they launch."""

import json
import re

import pytest
import torch

import ropewalk as rw
from ropewalk.kernels.geometry import Turn

from .oracle import Definition, assert_exact, run_python

pytest.importorskip("triton")
CAPABILITIES = ("80", "90")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.fixture(scope="module")
def report():
    return json.loads(run_python("-m", "tests.kernels.compile_for_gpu", *CAPABILITIES, TRITON_INTERPRET=None))


def accesses(ptx):
    """The widths in bits of a kernel's global loads, and of its stores."""
    found = {"ld": set(), "st": set()}
    for kind, lanes, bits in re.findall(r"\b(ld|st)\.global(?:\.[A-Za-z][\w:]+?)*?(?:\.v(\d))?\.[bfus](\d+)\s", ptx):
        found[kind].add(int(lanes or 1) * int(bits))
    return found


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("case", ["bfloat16", "float32 dense", "float16 partial", "per head with gradient"])
def test_dense_input_moves_128_bits_at_a_time(report, capability, case):
    by_name = report[capability]["launches"][case]
    launches = by_name["rotate"] + by_name.get("table_gradient", [])
    assert len(launches) == (3 if "gradient" in case else 1)  # q and k share one launch
    for launch in launches:
        ptx = report[capability]["ptx"][launch["kernel"]]
        assert f".target sm_{capability}" in ptx
        assert accesses(ptx) == {"ld": {128}, "st": {128}}
    assert ".shared" not in report[capability]["ptx"][launches[0]["kernel"]].replace(".extern .shared", "")


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_odd_strides_compile_to_narrow_accesses(report, capability):
    (launch,) = report[capability]["launches"]["odd"]["rotate"]
    assert accesses(report[capability]["ptx"][launch["kernel"]])["st"] == {64}


def test_bfloat16_is_rounded_to_nearest(report):
    (launch,) = report["90"]["launches"]["bfloat16"]["rotate"]
    assert set(re.findall(r"cvt\.(\w+)\.bf16(?:x2)?\.f32", report["90"]["ptx"][launch["kernel"]])) == {"rn"}


@pytest.mark.parametrize("name", ["rotate", "table"])
def test_a_new_length_compiles_nothing(report, name):
    first, others = (report["90"]["launches"][case][name] for case in ("bfloat16", "other lengths"))
    assert [each["kernel"] for each in others] == [first[0]["kernel"]] * 3


def test_alibi_compiles_within_the_smallest_shared_memory(report):
    assert list(report["80"]["launches"]["alibi"]) == ["extremes", "forward", "query_gradient", "key_gradient"]


def test_a_repeated_call_launches_directly_with_the_same_arguments(report):
    first, second, misaligned = report["90"]["launches"]["in place twice, then misaligned"]["rotate"]
    assert (first["direct"], second["direct"], misaligned["direct"]) == (False, True, False)
    assert (second["kernel"], second["call"]) == (first["kernel"], first["call"])
    assert 16 in accesses(report["90"]["ptx"][misaligned["kernel"]])["ld"]


def test_cpu_tensors_are_refused_without_the_interpreter(report):
    assert "q is on cpu" in report["refusal"]


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_many_programs_and_a_batch_that_shares_them(backend, monkeypatch):
    from ropewalk.kernels.gpu import rotation

    monkeypatch.setattr(rotation, "_ENOUGH_PROGRAMS", 4)  # so that each sums several rows of the batch
    rope, positions = rw.Rotary(torch.randn(2, 64, 1, dtype=torch.float64), learnable=True), torch.randn(7)
    q, gradient = torch.randn(2, 3, 4, 7, 128)
    definition, (out, other) = Definition(rope, positions, 4), rope(q, gradient, positions)
    assert_exact(other, definition.rotate(gradient))
    out.backward(gradient)
    assert_exact(out, definition.rotate(q))
    torch.testing.assert_close(
        rope.frequencies.grad.cpu(), definition.frequency_gradient(q, gradient), rtol=0, atol=1e-4
    )


def test_cuda_tensors_default_to_triton_and_nothing_is_read_on_the_host():
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode

    backends = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            backends.extend(arguments[2:3] if function is torch.ops.ropewalk.rotate.default else ())
            return function(*arguments, **options or {})

    with FakeTensorMode(), Watch():  # whose tensors have no values to read
        table, q = torch.empty(1, 3, 1, 8, device="cuda"), torch.empty(1, 2, 3, 8, device="cuda")
        rw.Phases(table, Turn(False, 0, 8, None)).rotate(q, q)
    assert backends == ["triton"]


@needs_gpu
def test_a_cuda_graph_captures_tables_and_rotation():
    rope, q, positions = rw.rope(128).cuda(), torch.randn(1, 8, 4, 128).cuda(), torch.arange(4).cuda()
    rope(q, positions)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = rope(q, positions)
    positions += 1000
    graph.replay()
    assert_exact(out, Definition(rope, positions, 8).rotate(q))
