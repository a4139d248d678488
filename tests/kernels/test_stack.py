"""The rotation under torch.compile, torch.export and ONNX."""

import pytest
import torch
from torch.export import Dim

import ropewalk as rw
from ropewalk.kernels import op

from .oracle import assert_exact, each_kernel, rotated


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", each_kernel, indirect=True)
def test_opcheck(backend):
    q, k = torch.randn(2, 3, 4, 11).transpose(1, 2).requires_grad_(), torch.randn(2, 2, 3, 22)[..., ::2]
    table = torch.randn(1, 3, 2, 8, requires_grad=True)
    results = torch.library.opcheck(op.rotate, ([q, k.requires_grad_()], table, backend, True, 2, 11, None, False))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["numba"], indirect=True)
def test_inductor_compiles_training_at_any_length(backend):
    rope = rw.Rotary(torch.randn(2, 4, 2, dtype=torch.float64), learnable=True)

    def layer(fused, positions):
        q, k = rope(*(2 * fused).transpose(1, 2).split((4, 2), 1), positions)
        return q.sin() * k.repeat_interleave(2, 1)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (11, "fail_on_recompile")):
        inputs = torch.randn(3, tokens, 6, 8, requires_grad=True), torch.randn(tokens, 2)
        with torch.compiler.set_stance(stance):
            outputs = compiled(*inputs), layer(*inputs)
        gradients = [torch.autograd.grad(out.sum(), (inputs[0], rope.frequencies)) for out in outputs]
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_length_dependent_scaling_compiles_whole(backend):
    scaling = rw.LongRoPE(short_factor=[1.0] * 4, long_factor=[4.0] * 4, original_length=8, factor=4)
    rope = rw.rope(8, scaling=scaling)
    compiled = torch.compile(lambda q, at: rope.at_length(q.shape[2])(q, at), fullgraph=True, backend="aot_eager")
    for tokens in (8, 9, 7):
        q, positions = torch.randn(1, 2, tokens, 8), torch.arange(tokens) + 1_000_000
        assert_exact(compiled(q, positions), rotated(rope.at_length(tokens), q, positions))


def test_ready_phases_compile_to_one_op_and_turn_in_place(backend):
    graphs = []

    def record(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    rope, fused, positions = rw.rope(8), torch.randn(1, 6, 3, 8), torch.arange(3)
    expected = rotated(rope, fused, positions)
    turn = torch.compile(lambda phases, x: phases.rotate_(x[:, :4], x[:, 4:]), fullgraph=True, backend=record)
    turn(rope.phases(positions), fused)
    assert_exact(fused, expected)
    assert [graph.count("ropewalk.rotate.default") for graph in graphs] == [backend != "reference"]


def test_vmap_compiles():
    x, rope, positions = torch.randn(4, 1, 2, 3, 8), rw.rope(8), torch.arange(12).view(4, 3)
    out = torch.compile(torch.vmap(lambda x, at: rope(x, at)), fullgraph=True, backend="aot_eager")(x, positions)
    assert_exact(out[:, 0], rotated(rope, x[:, 0], positions))


class Encoder(torch.nn.Module):
    def __init__(self, rope):
        super().__init__()
        self.rope = rope

    def forward(self, q, k, positions):
        return self.rope(q, k, positions)


def _image(rows, cols, dim=8):
    return torch.randn(2, 4, rows * cols, dim), torch.randn(2, 2, rows * cols, dim), rw.grid(rows, cols)


def _assert_definition(outputs, rope, inputs):
    for out, x in zip(outputs, inputs[:2], strict=True):
        assert_exact(torch.as_tensor(out), rotated(rope, x, inputs[2]))


ANY_TOKENS = ({2: Dim.DYNAMIC}, {2: Dim.DYNAMIC}, {0: Dim.DYNAMIC})


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_needs_only_pytorch(strict):
    rope, larger = rw.Rotary(torch.randn(2, 3, 2), head_dim=8, pairing="adjacent"), _image(4, 5)
    program = torch.export.export(Encoder(rope), _image(2, 3), dynamic_shapes=ANY_TOKENS, strict=strict)
    assert not any("ropewalk" in str(node.target) for node in program.graph.nodes)
    _assert_definition(program.module()(*larger), rope, larger)


@pytest.mark.parametrize("pairing", ["half", "adjacent"])
def test_onnx_runs_on_another_grid_and_stays_exact(pairing):
    onnxruntime = pytest.importorskip("onnxruntime")
    rope = rw.axial(8, pairing=pairing)
    program = torch.onnx.export(Encoder(rope).eval(), _image(2, 3), dynamic_shapes=ANY_TOKENS, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])
    for q, k, positions in (_image(2, 3), _image(4, 5)):
        inputs = q, k, positions * 1_000_003
        feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
        _assert_definition(session.run(None, feed), rope, inputs)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_tracers_see_the_rotation(backend):
    from torch.fx.experimental.proxy_tensor import make_fx

    rope, other = rw.axial(8), _image(3, 2)
    _assert_definition(make_fx(Encoder(rope))(*_image(2, 3))(*other), rope, other)
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        _assert_definition(torch.jit.trace(Encoder(rope), _image(2, 3))(*other), rope, other)
