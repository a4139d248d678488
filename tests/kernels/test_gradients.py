"""Every backend gives the definition's gradients, under all of autograd's modes."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import ropewalk as rw

from .oracle import DTYPES, PAIRINGS, Definition, assert_exact, each_kernel, random_case, rotated, several

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_shape_and_strides(backend, dtype, pairing):
    first = 1000 + 100 * DTYPES.index(dtype)
    for seed in range(first, first + (3 if backend == "triton" else 25)):
        case = random_case(seed, dtype, pairing, learnable=True)
        inputs = [x.requires_grad_() for x in case.tensors]
        gradients = [torch.randn(x.shape).to(dtype) if seed % 2 else torch.randn_like(x) for x in inputs]
        outputs = several(case.rope.phases(case.positions).rotate(*inputs, token_dim=case.token_dim))
        *of_inputs, of_frequencies = torch.autograd.grad(outputs, [*inputs, case.rope.frequencies], gradients)
        expected = 0
        for x, gradient, got in zip(inputs, map(case.canonical, gradients), of_inputs, strict=True):
            assert_exact(case.canonical(got), case.definition(x).rotate(gradient, backwards=True), backend)
            expected += case.definition(x).frequency_gradient(case.canonical(x), gradient)
        atol = 1e-8 if dtype is torch.float64 else 3e-3  # of values in the thousands
        torch.testing.assert_close(of_frequencies.cpu(), expected, rtol=0, atol=atol)


def _small(pairing, dtype=torch.float64):
    """A rotation as a function of q, k, positions and frequencies, and values for those."""
    rope = rw.Rotary(torch.ones(2, 2, 2), head_dim=5, pairing=pairing, amplitude=1.1, learnable=True)
    shapes = ((1, 2, 2, 5), (1, 2, 2, 5), (2, 2), (2, 2, 2))

    def rotation(q, k, positions, frequencies):
        return torch.func.functional_call(rope, {"frequencies": frequencies}, (q, k, positions))

    return rotation, [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_gradcheck(backend, pairing):
    options = {"fast_mode": backend == "triton", "check_batched_grad": True}
    assert torch.autograd.gradcheck(*_small(pairing), check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(*_small(pairing), check_fwd_over_rev=True, **options | {"fast_mode": True})


def test_float32_has_the_first_and_second_derivatives_of_float64():
    rotation, inputs = _small("half")

    def derivatives(*inputs):
        loss = sum(out.pow(3).sum() for out in rotation(*inputs))
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return first + torch.autograd.grad(sum(each.sin().sum() for each in first), inputs)

    single = derivatives(*(x.detach().float().requires_grad_() for x in inputs))
    torch.testing.assert_close(single, derivatives(*inputs), check_dtype=False, rtol=1e-3, atol=1e-3)


def test_a_gradient_with_zero_strides_and_an_unused_output():
    q, k = (torch.randn(2, 2, 3, 8, requires_grad=True) for _ in "qk")
    rope, positions = rw.Rotary(torch.randn(4, 1), learnable=True), torch.arange(3)
    rope(q, k, positions)[1].sum().backward()
    definition, ones = Definition(rope, positions, 2), torch.ones_like(k)
    assert q.grad is None
    assert_exact(k.grad, definition.rotate(ones, backwards=True))
    torch.testing.assert_close(rope.frequencies.grad.cpu(), definition.frequency_gradient(k, ones)[0].float())


def test_only_outputs_of_differentiable_inputs_need_a_gradient():
    q, k = torch.randn(1, 1, 1, 8, requires_grad=True), torch.randn(1, 1, 1, 8)
    assert [out.requires_grad for out in rw.rope(8)(q, k, [1])] == [True, False]
    with torch.no_grad():
        assert not rw.rope(8)(q, [1]).requires_grad


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_inputs_survive_with_and_without_checkpointing(reentrant):
    a, rope, positions = torch.randn(1, 2, 3, 8, requires_grad=True), rw.rope(8), torch.arange(3)
    q = a.exp()
    out = rope(q, positions) if reentrant is None else checkpoint(rope, q, positions, use_reentrant=reentrant)
    (out.sum() + q.sum()).backward()
    assert torch.equal(q, a.exp())
    expected = (Definition(rope, positions, 2).rotate(torch.ones_like(a), backwards=True) + 1) * q.detach().cpu()
    torch.testing.assert_close(a.grad.cpu(), expected.float())


@pytest.mark.parametrize("tracked", [False, True])
def test_autograd_hears_of_writes_in_place(tracked):
    q = torch.randn(1, 2, 3, 8, requires_grad=True).exp()  # which keeps q for its gradient
    rw.rope(8).phases(torch.arange(3)).rotate_(q if tracked else q.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        q.sum().backward()


@pytest.mark.parametrize("learnable", [False, True])
def test_in_place_has_the_gradients_of_out_of_place(learnable):
    a, weights = torch.randn(1, 4, 3, 8, requires_grad=True), torch.randn(1, 4, 3, 8)
    rope = rw.Rotary(torch.randn(4, 1), learnable=learnable)
    leaves, fused = [a, *rope.parameters()], a * 1
    rope.phases(torch.arange(3)).rotate_(fused[:, :3], fused[:, 3:])
    expected = torch.autograd.grad(rope(a, torch.arange(3)), leaves, weights)
    torch.testing.assert_close(torch.autograd.grad(fused, leaves, weights), expected)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        rope.phases(torch.arange(3)).rotate_(a)


@pytest.mark.parametrize("backend", each_kernel, indirect=True)
def test_fixed_frequencies_keep_only_the_table_for_backward(backend):
    q, saved = torch.randn(2, 4, 3, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x.detach(), lambda x: x):
        rw.rope(8)(q, torch.arange(3))
    assert saved == [(1, 3, 1, 8)]


def test_vmap_jvp_and_forward_mode():
    x, rope, positions = torch.randn(4, 1, 2, 3, 8), rw.rope(8), 9 * torch.randn(4, 3)
    assert_exact(torch.vmap(rope)(x, positions)[:, 0], rotated(rope, x[:, 0], positions))
    phases, expected = rope.phases(positions[0]), rotated(rope, x[1], positions[0])
    assert_exact(torch.vmap(phases.rotate_)(x.clone())[1], expected)
    assert_exact(torch.func.jvp(phases.rotate, (x[0],), (x[1],))[1], expected)
    with forward_ad.dual_level():
        assert_exact(forward_ad.unpack_dual(phases.rotate(forward_ad.make_dual(x[0], x[1]))).tangent, expected)
    per_sample = torch.vmap(torch.func.grad(lambda x: phases.rotate(x).square().sum()))(x)
    torch.testing.assert_close(per_sample, 2 * x)
