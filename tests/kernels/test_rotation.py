"""Every backend gives the definition's values."""

import copy
import math

import pytest
import torch

import ropewalk as rw

from .oracle import DTYPES, PAIRINGS, assert_exact, each_kernel, random_case, rotated, several
from .stress import KIND, stress

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_shape_and_strides(backend, dtype, pairing):
    first = 100 * DTYPES.index(dtype)
    for seed in range(first, first + (6 if backend == "triton" else 50)):
        case = random_case(seed, dtype, pairing)
        phases, before = case.rope.phases(case.positions), [base.clone() for base in case.bases]
        outputs = several(phases.rotate(*case.tensors, token_dim=case.token_dim))
        assert all(map(torch.equal, case.bases, before))
        for x, out, wanted in zip(case.tensors, outputs, before, strict=True):
            assert out.dtype is dtype
            assert_exact(case.canonical(out), case.definition(x).rotate(case.canonical(x)), backend)
            wanted.as_strided(x.shape, x.stride(), x.storage_offset()).copy_(out)
        returned = several(phases.rotate_(*case.tensors, token_dim=case.token_dim))
        assert all(out is x for out, x in zip(returned, case.tensors, strict=True))
        assert all(map(torch.equal, case.bases, before)), f"seed {seed}: in place differs, or wrote outside its view"


def test_expanded_and_overlapping_views_at_any_positions(backend):
    count = 4 if backend == "triton" else 100
    assert stress(backend, (kind * KIND + seed for kind in range(4) for seed in range(count))) < 2 * count


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_exact_at_far_positions_under_cast_and_autocast(pairing):
    positions = torch.cat((torch.tensor([0, 257, 131_071, 10_000_000]), torch.randint(10_000_000, (60,))))
    q, rope = torch.randn(1, 2, 64, 128), rw.rope(128, pairing=pairing)
    expected = rotated(rope, q, positions)
    with torch.autocast(q.device.type, torch.bfloat16):
        out = rope.bfloat16()(q, positions)
    assert out.dtype is torch.float32
    assert_exact(out, expected)


def test_matches_transformers():
    from transformers import LlamaConfig
    from transformers.models.llama import modeling_llama as llama

    q, k = (torch.randn(2, 11, heads, 64).transpose(1, 2) for heads in (9, 3))
    positions = torch.arange(22).view(2, 11)
    tables = llama.LlamaRotaryEmbedding(LlamaConfig(head_dim=64))(q, positions)
    expected = llama.apply_rotary_pos_emb(q, k, *tables)
    torch.testing.assert_close(rw.rope(64)(q, k, positions), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_rounded_once_for_every_value(backend, dtype, pairing):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    if backend == "triton" and x.is_cpu and dtype is torch.bfloat16:
        pytest.skip("Triton's interpreter truncates to bfloat16 where a GPU rounds")
    x = x[:: 17 if backend == "triton" else 1][: 3840 if backend == "triton" else None].reshape(1, -1, 1, 32)
    # Times 1.5 is exact in float32, and a tie for half the values; it also overflows and meets the subnormals.
    x = torch.stack((x, torch.zeros_like(x)), -1 if pairing == "adjacent" else -2).flatten(-2)
    rope = rw.Rotary(torch.zeros(32, 1), amplitude=1.5, pairing=pairing)
    got, expected = rope(x, [0]), rope(x.float(), [0]).to(dtype)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got[x.isfinite() & (x != 0)], (1.5 * x.float()).to(dtype)[x.isfinite() & (x != 0)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_nan_in_the_table_reaches_its_token_alone(dtype):
    phases, x = rw.rope(64).phases(torch.arange(4), dtype=dtype), torch.randn(1, 2, 4, 64).to(dtype)
    for half in phases.cos_sin():
        half[0, 1] = torch.tensor(-1, dtype=torch.int32).view(torch.float32)  # rounding must not carry out of these
        half[0, 2] = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)
    out = phases.rotate(x)
    assert out[:, :, 1:3].isnan().all()
    assert out[:, :, ::3].isfinite().all()


def test_channels_that_pass_through_keep_their_bits():
    x = torch.tensor([math.nan, -0.0, 1.0, 2.0, math.inf]).view(1, 1, 1, 5)
    out = rw.rope(5, rotary_dim=2, rotary_offset=2)(x, [3])
    assert torch.equal(out.view(torch.int32)[..., [0, 1, 4]], x.view(torch.int32)[..., [0, 1, 4]])


def test_a_slice_of_channels_beside_a_dense_key():
    whole, k, rope, positions = torch.randn(4, 8, 192), torch.randn(4, 1, 64), rw.rope(64), torch.arange(4)
    before = whole.clone()
    expected = rope(whole[..., 128:].contiguous(), k, positions, token_dim=0)
    rope.phases(positions).rotate_(whole[..., 128:], k, token_dim=0)
    assert torch.equal(whole, torch.cat((before[..., :128], expected[0]), -1))
    assert torch.equal(k, expected[1])


def test_slices_of_one_projection_turn_in_place():
    fused, rope, positions = torch.randn(2, 5, 6, 8).transpose(1, 2), rw.rope(8), torch.arange(5)
    expected = torch.cat((rotated(rope, fused[:, :5], positions), fused[:, 5:].cpu()), 1)
    rope.phases(positions).rotate_(fused[:, :4], fused[:, 4:5])
    assert_exact(fused, expected)


def test_expanded_inputs_and_batches_that_differ():
    q, k = torch.randn(1, 1, 3, 1).expand(2, 4, 3, 8), torch.randn(5, 2, 3, 8)
    rope, positions = rw.rope(8), torch.arange(3)
    for x, out in zip((q, k), rope(q, k, positions), strict=True):
        assert_exact(out, rotated(rope, x, positions))


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (2, 0, 3, 8), (2, 2, 0, 8)])
def test_empty_tensors(shape):
    rope, positions = rw.Rotary(torch.ones(4, 1), learnable=True), torch.arange(shape[2])
    q, k = torch.empty(shape), torch.randn(2, 2, shape[2], 8)
    new_q, new_k = rope(q, k, positions)
    assert new_q.shape == shape
    assert torch.equal(new_k, rope(k, positions))
    assert not torch.autograd.grad(new_q.sum(), rope.frequencies)[0].any()


@pytest.mark.parametrize("far_dim", [0, 1, 2, 3])
@pytest.mark.parametrize("backend", each_kernel, indirect=True)
def test_offsets_past_32_bits(backend, far_dim):
    # Every stride fits 32 bits and the last offset does not. Only the few pages that are touched get memory.
    shape, strides = (3, 3, 3, 4), [36, 12, 4, 1]
    strides[far_dim] = 2**30 + 128
    x, values = torch.empty_strided(shape, strides, dtype=torch.float16), torch.randn(shape).half()
    phases = rw.rope(4).phases(torch.arange(3))
    expected = phases.rotate(values)
    assert torch.equal(phases.rotate(x.copy_(values)), expected)
    assert torch.equal(phases.rotate_(x), expected)


@pytest.mark.parametrize("backend", each_kernel, indirect=True)
def test_outputs_are_laid_out_like_their_inputs(backend):
    q, k = torch.randn(2, 5, 3, 8).transpose(1, 2), torch.randn(2, 3, 5, 8)
    assert [out.stride() for out in rw.rope(8)(q, k, torch.arange(5))] == [q.stride(), k.stride()]


def test_tensors_whose_memory_is_not_their_values():
    class Tagged(torch.Tensor):
        pass

    x, rope, positions = torch.randn(1, 2, 3, 8), rw.rope(8), torch.arange(3)
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    assert_exact(rope(negated, positions), rotated(rope, -x, positions))
    tagged = rope(x.as_subclass(Tagged), positions)
    assert type(tagged) is Tagged
    assert_exact(tagged.as_subclass(torch.Tensor), rotated(rope, x, positions))
    assert rope(x.to("meta"), positions.to("meta")).shape == x.shape


def test_phases_serve_every_dtype_and_can_be_copied(backend):
    rope, positions = rw.rope(8), torch.tensor([5, 70_000])
    for made_for in (torch.float32, torch.float64):
        phases = copy.deepcopy(rope.phases(positions, dtype=made_for))
        for dtype in DTYPES:
            x = torch.randn(1, 2, 2, 8).to(dtype)
            assert_exact(phases.rotate(x), rotated(rope, x, positions), backend)
