import random
from functools import partial

import pytest
import torch

from ropewalk.attention import _flash, _plain, _tiles, _windows
from ropewalk.attention.alibi import alibi_attention, alibi_slopes

from .dense import alibi, assert_same, distances, tensors, with_gradients


@pytest.fixture
def small_tiles(monkeypatch):
    """Brings every kind of tile, and every limit on one, within reach of short inputs."""
    for name, value in {"BLOCK": 16, "_SMALL_BLOCK": 4, "_KEY_ROWS": 200, "_SCORES": 3000}.items():
        monkeypatch.setattr(_tiles, name, value)
    monkeypatch.setattr(_windows, "_ELEMENTS", 4000)


def random_mask(draw, batch, keys):
    mask = torch.ones(batch, keys, dtype=torch.bool)
    for row in mask:
        low, high = sorted(draw.randint(0, keys) for _ in range(2))
        kind = draw.choice(["none", "left", "right", "both", "hole", "scattered", "sparse", "all"])
        row[:low] &= kind not in ("left", "both")
        row[high:] &= kind not in ("right", "both")
        row[low:high] &= kind != "hole"
        row &= torch.rand(keys) >= {"scattered": 0.3, "sparse": 0.97, "all": 1}.get(kind, 0)
    return mask


@pytest.mark.usefixtures("small_tiles")
def test_random_cases_match_float64_with_gradients():
    draw = random.Random(0)
    for seed in range(100):
        torch.manual_seed(seed)
        batch, key_heads, group = (draw.randint(1, 3) for _ in range(3))
        keys = draw.choice([0, 1, 9, 64, 131, 200, 200])
        queries = draw.choice([keys, keys, keys, 0, 1, 5, 70])
        inputs = tensors(batch, key_heads * group, key_heads, queries, keys, 8, draw.choice([8, 8, 5]), seed=seed)
        if draw.random() < 0.3:
            inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]
        slopes = torch.tensor([draw.choice([0, 0.01, 0.3, 0.7, 3.1, 40]) for _ in range(key_heads * group)])
        options = {
            "causal": draw.random() < 0.5,
            "key_mask": draw.choice([None, random_mask(draw, batch, keys)]),
            "scale": draw.choice([None, 0.2]),
            "slopes": slopes,
        }
        got, expected = (with_gradients(partial(f, **options), *inputs) for f in (alibi_attention, alibi))
        assert_same(got, expected)


def test_slopes_for_any_head_count():
    assert alibi_slopes(6).tolist() == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]
    assert alibi_slopes(1).tolist() == [1 / 256]
    assert alibi_slopes(2, max_bias=16).tolist() == [2**-8, 2**-16]
    bloom = pytest.importorskip("transformers.models.bloom.modeling_bloom")
    for heads in range(1, 130):
        theirs = bloom.build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
        torch.testing.assert_close(alibi_slopes(heads), theirs, atol=0, rtol=1e-5)


def test_a_rank_gets_its_share_of_the_whole_model_s_slopes():
    assert alibi_slopes(8, rank=0, world_size=2).tolist() == [1 / 2, 1 / 4, 1 / 8, 1 / 16]
    assert alibi_slopes(8, rank=1, world_size=2).tolist() == [1 / 32, 1 / 64, 1 / 128, 1 / 256]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("queries", [1, 40])
def test_half_precision_tells_the_nearest_keys_apart_far_into_a_sequence(dtype, queries):
    k = torch.zeros(1, 1, 8192, 4, dtype=dtype)
    v = k.clone()
    v[0, 0, -4:] = torch.eye(4)
    weights = alibi_attention(k[:, :, :queries], k, v, slopes=[0.5])[0, 0, -1].double()
    assert_same([(weights / weights[-1]).log()], [torch.tensor([-1.5, -1, -0.5, 0])], 0.01)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.float32, 5e-6), (torch.float16, 5e-3), (torch.bfloat16, 4e-2)],
)
@pytest.mark.parametrize("causal", [True, False])
def test_default_slopes_and_tiles_in_every_dtype(dtype, tolerance, causal):
    inputs = tensors(1, 6, 2, 600, 1100, dtype=dtype)
    got = with_gradients(partial(alibi_attention, causal=causal), *inputs)
    assert {x.dtype for x in got} == {dtype}
    assert_same(got, with_gradients(partial(alibi, slopes=alibi_slopes(6), causal=causal), *inputs), tolerance)


def loud_key(q, k, v):
    q[..., 0], k[:, :, 150, 0] = 4, 80


def loud_query(q, k, v):
    q[:, :, 300] = 30 * k[:, :, 200]


def huge_value(q, k, v):
    v[:, :, 150] = 1e25


def repelling_neighbours(q, k, v):
    q[..., 0], k[:, :, 200:, 0] = 8, -30


def crowd_of_far_keys(q, k, v):
    """Makes Cauchy-Schwarz an equality."""
    q[:], k[:], v[:] = 0, 0, 1
    q[..., 0], k[:, :, :200, 0], k[:, :, 200:, 0], v[:, :, :200] = 8**0.5, 20, -20, -1


def silent_values(q, k, v):
    v[:, :, 200:], v[:, :, :200] = 0, 1e20


SPOILERS = [loud_key, loud_query, huge_value, repelling_neighbours, crowd_of_far_keys, silent_values]


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("spoil", SPOILERS)
def test_far_keys_that_matter_are_kept(spoil, holes, causal):
    inputs, slopes = tensors(1, 3, 3, 400, 400), torch.tensor([0.5, 1, 128])
    spoil(*inputs)
    key_mask = (torch.arange(400) % 7 != 0)[None] if holes else None
    got = alibi_attention(*inputs, slopes=slopes, causal=causal, key_mask=key_mask)
    size = alibi(*inputs[:2], inputs[2].abs(), slopes, causal, key_mask).amax(3, keepdim=True)
    assert ((got - alibi(*inputs, slopes, causal, key_mask)).abs() <= 4e-5 * size + 1e-12).all()


@pytest.mark.parametrize("causal", [True, False])
def test_what_lies_beyond_the_reach_weighs_less_than_one_rounding_error(causal):
    draw, slopes, worst = random.Random(0), torch.tensor([0.25, 0.6, 2, 900]), 0
    for seed in range(20):
        torch.manual_seed(seed)
        q, k, v = tensors(1, 4, 4, 400, 400, draw.choice([1, 8]), seed=seed)
        draw.choice([loud_key, loud_query, repelling_neighbours, crowd_of_far_keys, lambda q, k, v: q.zero_()])(q, k, v)
        visible = random_mask(draw, 1, 400)[0]
        visible[draw.randrange(400)] = True
        anchor = _windows.anchors(400, 400, visible, causal, q.device)
        reach = _windows.reaches(q, k, v, slopes, visible, anchor, causal, 8**-0.5)
        weights = alibi(q, k, torch.eye(400)[None, None], slopes, causal, visible[None], 8**-0.5)
        beyond = distances(400, 400).abs() - (torch.arange(400) - anchor).abs()[:, None] > reach[:, None, None]
        worst = max(worst, (weights * beyond).sum(3).max())
    assert 2**-30 < worst <= 2**-24


@pytest.mark.parametrize("padding", [slice(0), slice(2000), slice(-2000, None), slice(1000, 3000)])
def test_work_grows_in_proportion_and_no_large_bias_is_built(monkeypatch, padding):
    scores, stored = [], []

    def kernel(q, k, v, bias, *options):
        scores[-1] += q[..., 0].numel() * k.shape[2]
        stored.append(bias.untyped_storage().nbytes())
        return q, q[..., 0]

    monkeypatch.setattr(_flash, "forward", kernel)
    for count in (30_000, 120_000):
        q, k, v = tensors(1, 2, 2, count, count)
        key_mask = torch.ones(1, count, dtype=torch.bool)
        key_mask[:, padding] = False
        scores.append(0)
        alibi_attention(q, k + 100, v, slopes=[1 / 2, 1 / 64], key_mask=key_mask)  # what keys share costs nothing
    assert scores[1] < 4.5 * scores[0] < 4.5 * 30_000 * 3500
    assert max(stored) < 8e6


@pytest.mark.parametrize("queries", [4, 40])
def test_queries_deep_in_padding_stay_exact(queries):
    inputs, slopes = tensors(1, 2, 2, queries, 9000), torch.tensor([0.7, 0.3])
    key_mask = (torch.arange(9000) < 50).long()[None]
    got = alibi_attention(*inputs, slopes=slopes, key_mask=key_mask)
    assert_same([got], [alibi(*inputs, slopes, key_mask=key_mask)], 1e-6)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("queries", [3, 150])
def test_slopes_can_be_learned(causal, queries):
    inputs = *tensors(2, 4, 2, queries, 150), torch.tensor([0.05, 0.9, 3, 0])
    options = {"causal": causal, "key_mask": torch.arange(150) < torch.tensor([[150], [120]])}
    got = with_gradients(lambda q, k, v, slopes: alibi_attention(q, k, v, slopes=slopes, **options), *inputs)
    assert_same(got, with_gradients(partial(alibi, **options), *inputs), 1e-4)


@pytest.mark.usefixtures("small_tiles")
def test_devices_without_a_kernel(monkeypatch):
    monkeypatch.setattr(_flash, "forward", _plain.forward)
    monkeypatch.setattr(_flash, "backward", _plain.backward)
    inputs = tensors(2, 4, 2, 150, 150)
    options = {"slopes": torch.tensor([0.1, 1, 2, 3]), "key_mask": torch.arange(150) >= torch.tensor([[0], [40]])}
    assert_same(*(with_gradients(partial(f, **options), *inputs) for f in (alibi_attention, alibi)))


def test_short_calls_share_no_state():
    inputs = tensors(1, 5, 5, 6, 9)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert alibi_attention(*inputs).dtype == torch.bfloat16
    slopes = alibi_slopes(5)
    assert_same(with_gradients(alibi_attention, *inputs), with_gradients(partial(alibi, slopes=slopes), *inputs))
    for _ in range(2):
        assert_same([alibi_attention(*inputs, slopes=slopes.mul_(3))], [alibi(*inputs, slopes)])


@pytest.mark.parametrize("count", [12, 300])
def test_compiles_as_one_graph(count):
    inputs, slopes = tensors(2, 4, 2, count, count), alibi_slopes(4)
    key_mask = torch.arange(count) >= torch.tensor([[0], [5]])
    compiled = torch.compile(alibi_attention, fullgraph=True, backend="aot_eager", dynamic=False)
    expected = with_gradients(partial(alibi, slopes=slopes, key_mask=key_mask), *inputs)
    assert_same(with_gradients(partial(compiled, key_mask=key_mask), *inputs), expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("count", [12, 300])
def test_per_sample_gradients(count):
    inputs = tensors(2, 2, 2, count, count)
    got = torch.vmap(torch.func.grad(lambda *row: alibi_attention(*row).square().sum()))(*(x[:, None] for x in inputs))
    expected = torch.func.grad(lambda *rows: alibi(*rows, alibi_slopes(2)).square().sum())(*inputs)
    assert_same([got[:, 0]], [expected])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"slopes": [1.0]}, ValueError, r"slopes has shape \(1,\)"),
        ({"slopes": torch.tensor([-1.0, 1])}, ValueError, "at least 0"),
        ({"slopes": [torch.nan, 1]}, ValueError, "finite"),
        ({"slopes": 0.5}, TypeError, "slopes=0.5"),
        ({"key_mask": torch.zeros(1, 5)}, TypeError, "key_mask is torch.float32"),
        ({"key_mask": torch.ones(1, 3, dtype=torch.bool)}, ValueError, r"\[1, 5\]"),
        ({"causal": None}, TypeError, "causal=None"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        alibi_attention(*tensors(1, 2, 2, 3, 5), **options)


@pytest.mark.parametrize("options", [{"heads": 0}, {"rank": 1}, {"world_size": 3}, {"max_bias": -1}])
def test_bad_arguments_of_slopes_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        alibi_slopes(**{"heads": 8, **options})
