"""Pins what ropewalk assumes of each private name of PyTorch's."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from ropewalk import _torch_private as private


def test_empty_strided_cpu():
    with torch.device("meta"):
        x = private.empty_strided_cpu((2, 3), (1, 2), torch.bfloat16)
    assert (x.shape, x.stride(), x.dtype, x.device.type) == ((2, 3), (1, 2), torch.bfloat16, "cpu")


def test_increment_version_reaches_the_base_and_passes_over_inference_tensors():
    saved = torch.ones(2, requires_grad=True).exp()
    with torch.inference_mode():
        untracked = torch.ones(2)
    private.increment_version((saved.detach()[:1], untracked))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_direct_apply_records_a_backward():
    class Seven(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x + 1), staticmethod(lambda ctx, gradient: 7 * gradient)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(private.direct_apply(Seven)(x), x)[0] == 7


def test_version_counts_writes_through_any_view():
    x = torch.ones(2)
    before = private.version(x)
    x[:1].neg_()
    assert private.version(x) == before + 1


def test_cpu_attention_returns_the_log_sum_exp_and_takes_that_of_a_longer_row():
    q, k, v, gradient = (torch.randn(1, 1, 3, 8, requires_grad=True) for _ in range(4))
    scores = q @ k.mT
    out, lse = private.cpu_attention(q, k, v, scale=1.0)
    torch.testing.assert_close((out, lse), (scores.softmax(3) @ v, scores.logsumexp(3)))
    of_part = private.cpu_attention_backward(gradient, q, k[:, :, :2], v[:, :, :2], out, lse, 0.0, False, scale=1.0)
    torch.testing.assert_close(of_part[1], torch.autograd.grad(scores.softmax(3) @ v, k, gradient)[0][:, :, :2])


def test_matcher_tells_apart_all_that_a_plan_depends_on():
    x = torch.ones(4, 6)[:, ::2]
    matches, values = private.matcher(x), torch.complex(x, x)
    assert all(map(matches, (x, torch.zeros(5, 6)[1:, 1::2], values.imag)))
    shapes = (x[:3], x[:, :2], x[None], x.contiguous(), x.as_strided((4, 3), (6, 1)))
    kinds = (x.view(torch.int32), torch.empty_strided((4, 3), (6, 2), device="meta"), values.conj().imag)
    assert not any(map(matches, (*shapes, *kinds, x.detach().requires_grad_(), torch.nn.Parameter(x, False))))


def test_ordinary_keys():
    def ordinary(x):
        return private.dispatch_keys(x).raw_repr() in private.ORDINARY_KEYS

    x = torch.ones(2, 2)
    with torch.inference_mode():
        assert all(map(ordinary, (x, x.T, x.clone(), torch.nn.Parameter(x))))
    assert not any(map(ordinary, (x.to_sparse(), x.to("meta"), x.cfloat().conj().imag)))
    assert not torch.vmap(lambda row: torch.tensor(ordinary(row)))(x).any()


def test_the_keys_of_a_cuda_tensor():
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        keys = private.dispatch_keys(torch.empty(1, device="cuda"))
    key = torch._C.DispatchKey
    assert keys.remove(key.Python).remove(key.PythonTLSSnapshot).raw_repr() in private.ORDINARY_KEYS


def test_a_dispatch_mode_watches_but_does_not_transform():
    with FlopCounterMode(display=False):
        assert (private.dispatch_modes(), private.watched(), private.transform_active()) == (1, True, False)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_transform_active():
    seen = []

    def look(x):
        seen.append((private.watched(), private.transform_active()))
        return x.sum()

    calls = [look, torch.vmap(look), torch.func.grad(look)]
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        calls.append(lambda x: torch.jit.trace(look, x, check_trace=False))
    for call in calls:
        call(torch.ones(2))
    with forward_ad.dual_level():
        look(torch.ones(2))
    assert seen == [(False, False), *[(True, True)] * len(calls)]


def test_is_exporting_tells_export_from_compile():
    class Look(torch.nn.Module):
        def forward(self, x):
            return x + private.is_exporting()

    x = torch.zeros(())
    exported = [torch.export.export(Look(), (x,), strict=strict).module() for strict in (False, True)]
    assert [look(x) for look in (Look(), torch.compile(Look(), backend="eager"), *exported)] == [0, 0, 1, 1]


def test_backward_is_traced_with_tracing_tensors():
    from functorch.compile import aot_function, nop

    seen = []
    aot_function(lambda x: seen.append(type(x)) or x.sin(), nop)(torch.ones(2, requires_grad=True))
    assert seen
    assert set(seen) <= set(private.TRACING_TENSORS)


def test_the_cuda_kernels_take_and_return_what_is_assumed():
    def names(op):
        schema = op.default._schema
        return [" ".join(each.name for each in side) + " " for side in (schema.arguments, schema.returns)]

    flash, efficient = names(private.cuda_flash_attention), names(private.cuda_attention)
    assert flash[0].startswith("query key value dropout_p is_causal ")
    assert flash[1].startswith("output logsumexp ")
    assert efficient[0].startswith("query key value attn_bias compute_log_sumexp dropout_p is_causal ")
    assert efficient[1].startswith("output log_sumexp ")
    assert names(private.cuda_attention_backward)[0].startswith(
        "grad_out_ query key value attn_bias out logsumexp philox_seed philox_offset dropout_p"
        " grad_input_mask is_causal "
    )
