import random
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ropewalk.attention import _flash, _tiles, _windowed
from ropewalk.attention.alibi import alibi_attention, alibi_slopes

from .dense import alibi, assert_same, tensors, with_gradients


@pytest.fixture
def small_tiles(monkeypatch):
    """Brings every kind of tile, and every limit on one, within reach of short inputs."""
    for name, value in {"BLOCK": 16, "_SMALL_BLOCK": 4, "_KEY_ROWS": 200, "_SCORES": 3000}.items():
        monkeypatch.setattr(_tiles, name, value)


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
    for seed in range(120):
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
