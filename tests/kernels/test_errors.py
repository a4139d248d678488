"""Every backend refuses the same calls in the same words, and no call takes a kernel outside a tensor."""

import math

import pytest
import torch

import ropewalk as rw
from ropewalk.kernels import op

from .oracle import each_kernel


def ones(*shape, **options):
    return torch.ones(shape or (2, 4, 3, 8), **options)


@pytest.mark.parametrize("method", ["rotate", "rotate_"])
@pytest.mark.parametrize(
    ("arguments", "token_dim", "error", "words"),
    [
        (lambda: [ones(2, 4, 3, 6)], None, ValueError, r"q has shape \[2, 4, 3, 6\].*head_dim=8"),
        (lambda: [ones(), ones(2, 4, 3, 10)], None, ValueError, r"k has shape \[2, 4, 3, 10\].*head_dim=8"),
        (lambda: [ones(2, 4, 5, 8)], None, ValueError, "5 tokens in dimension 2, but positions has 3"),
        (lambda: [ones(3, 4, 3, 8)], None, ValueError, "positions has a batch of 2"),
        (lambda: [ones(), ones(2, 1, 3, 8)], None, ValueError, "k has shape.*over 2 heads.*expand k"),
        (lambda: [ones(3, 4, 8)], None, ValueError, "token_dim=0"),
        (lambda: [ones(8)], 0, ValueError, r"q has shape \[8\]"),
        (lambda: [ones()], 3, ValueError, "token_dim=3.*use 1 or 2"),
        (lambda: [ones()], "1", TypeError, "token_dim='1'"),
        (lambda: [ones()], [1], TypeError, r"token_dim=\[1\]"),
        (lambda: [ones(dtype=torch.int32)], None, TypeError, "q has dtype torch.int32; cast"),
        (lambda: [ones(), ones().half()], None, TypeError, "k has dtype torch.float16 and q torch.float32"),
        (lambda: [ones(), ones(device="meta")], None, ValueError, "k is on meta"),
        (lambda: [ones().to_sparse()], None, TypeError, "q is sparse or nested"),
        (lambda: [ones(), [1.0]], None, TypeError, "Tensor and list"),
    ],
)
def test_bad_arguments(backend, method, arguments, token_dim, error, words):
    call = getattr(rw.Rotary(torch.ones(2, 4, 1)).phases(torch.ones(2, 3)), method)
    with pytest.raises(error, match=words):
        call(*arguments(), token_dim=token_dim)


@pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state)")
def test_a_good_call_does_not_excuse_a_bad_one(backend):
    phases = rw.rope(8).phases(torch.arange(3))
    phases.rotate(ones(), ones())
    with pytest.raises(ValueError, match="k has shape"):
        phases.rotate(ones(), ones()[:, :, :2])  # the same strides and storage
    nested = [torch.nested.as_nested_tensor(list(ones()), layout=layout) for layout in (torch.strided, torch.jagged)]
    for without_strides in (*nested, ones().to_sparse_csr()):
        for arguments in ((ones(), without_strides), (without_strides, ones())):
            with pytest.raises(TypeError, match="is sparse or nested"):
                phases.rotate(*arguments)


def test_in_place_refuses_elements_that_are_reachable_twice(backend):
    phases, x, other = rw.rope(8).phases(torch.arange(3)), ones(), ones()
    phases.rotate_(x[:, :2], other[:, 1:3])  # the same layout as below, but apart
    before = x.clone()
    with pytest.raises(ValueError, match="q and k share memory"):
        phases.rotate_(x[:, :2], x[:, 1:3])
    with pytest.raises(ValueError, match="q and k share memory"):
        phases.rotate_(x, x)
    with pytest.raises(ValueError, match="may overlap itself"):
        phases.rotate_(x[:1].expand(2, -1, -1, -1))
    assert torch.equal(x, before)


def test_in_place_refuses_an_inference_tensor_outside_that_mode(backend):
    phases, ordinary = rw.rope(8).phases(torch.arange(3)), ones()
    with torch.inference_mode():
        x = phases.rotate_(ones())
        phases.rotate_(ordinary)
    with pytest.raises(ValueError, match="inference mode"):
        phases.rotate_(x)


@pytest.mark.parametrize("backend", each_kernel, indirect=True)
def test_freed_storage_is_not_read(backend):
    rope, x = rw.Rotary(torch.ones(4, 1), learnable=True), ones()
    out = rope(x, torch.arange(3))
    x.untyped_storage().resize_(16)  # as FSDP and offloading do
    with pytest.raises(ValueError, match="storage freed or shrunk"):
        rope(x, torch.arange(3))
    with pytest.raises(ValueError, match="storage freed or shrunk"):
        out.sum().backward()


@pytest.mark.parametrize("backend", each_kernel, indirect=True)
def test_the_op_checks_its_own_arguments(backend):
    good = {"tensors": [ones(), ones()], "table": ones(1, 3, 1, 8), "backend": backend, "adjacent": False}
    good |= {"offset": 0, "head_dim": 8, "token_dim": None, "inverse": False}
    op.rotate(**good)
    for change, words in [
        ({"tensors": [ones(), ones(), ones(1, 1, 3, 8)]}, "3 entries"),
        ({"tensors": []}, "0 entries"),
        ({"table": ones(1, 3, 1, 10)}, "outside head_dim"),
        ({"table": ones(3, 8)}, "table has shape"),
        ({"table": ones(1, 3, 1, 1).expand(-1, -1, -1, 8)}, "table has strides"),
        ({"table": ones(1, 3, 1, 8).half()}, "table has dtype"),
        ({"offset": -2}, "offset=-2"),
        ({"backend": "fortran"}, "backend='fortran'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            op.rotate(**good | change)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_position_that_is_not_finite(backend, value):
    rope, positions = rw.rope(8), torch.tensor([0.0, value, 2.0])
    if positions.is_cpu:
        with pytest.raises(ValueError, match=f"positions holds {value}"):
            rope(ones(), positions)
    out = torch.vmap(lambda each: rope(ones(), each))(positions[None])[0]  # where no value can be read
    assert out.isnan().movedim(2, 0).flatten(1).float().mean(1).tolist() == [0, 1, 0]


def test_an_unknown_backend():
    with pytest.raises(ValueError, match=r"backend='cuda' is unknown.*'triton'"), rw.backend("cuda"):
        pass
