"""Layouts against a token-by-token walk, and against transformers."""

import functools

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import ropewalk as rw

from .prompts import SCHEMES, batch, prompts, seeded, walk

paddings = st.sampled_from(["left", "right", "amid"])


@pytest.mark.parametrize("scheme", SCHEMES)
@seeded
@given(data=st.data())
def test_one_prompt_and_its_decoding(scheme, data):
    segments = data.draw(prompts(scheme))
    lay, (ids, expected, following) = rw.layout(segments, scheme=scheme), walk([*segments, rw.Text(3)], scheme)
    assert_close(torch.cat((lay.positions, lay.next(2), lay.next(1, after=2))), expected)
    assert lay.delta.item() == following - len(ids)


@pytest.mark.parametrize("scheme", SCHEMES)
@seeded
@given(data=st.data(), padding=paddings, merge=st.integers(1, 2))
def test_padded_and_packed_rows_equal_their_solo_runs(scheme, data, padding, merge):
    rows = data.draw(st.lists(prompts(scheme), min_size=1, max_size=3))
    arguments, solo = batch(rows, scheme, padding, merge), [walk([*row, rw.Text(1)], scheme)[1] for row in rows]
    padded, packed = rw.batch_layout(**arguments, scheme=scheme), rw.packed_layout(rows, scheme=scheme)
    real = arguments["attention_mask"].bool()
    assert not padded.positions[~real].any()
    for lay, positions in ((padded, padded.positions[real]), (packed, packed.positions)):
        assert_close(positions, torch.cat([each[:-1] for each in solo]))
        assert_close(lay.next(1), torch.stack([each[-1:] for each in solo]))
        assert lay.boundaries.diff().tolist() == real.sum(1).tolist()


@functools.cache
def stock_model(name):
    with torch.device("meta"):
        model = getattr(transformers, f"{name}Model")
        return model(model.config_class(text_config={"num_hidden_layers": 1}, vision_config={"depth": 1}))


@pytest.mark.parametrize(
    ("scheme", "name"), [("qwen2-vl", "Qwen2VL"), ("qwen2.5-vl", "Qwen2_5_VL"), ("qwen3-vl", "Qwen3VL")]
)
@seeded
@given(data=st.data(), padding=paddings)
def test_qwen_schemes_equal_get_rope_index(scheme, name, data, padding):
    model, rows = stock_model(name), data.draw(st.lists(prompts(scheme, apart=True), min_size=1, max_size=3))
    arguments = batch(rows, scheme, padding, merge=2)
    if scheme == "qwen3-vl":  # its videos come as one grid, with a timestamp's text between the frames
        rows.append([rw.Text(2), rw.Video(1, 2, 3)] * 3)
        arguments = batch(rows, scheme, padding, merge=2)
        arguments["video_grids"] = torch.cat((arguments["video_grids"][:-3], torch.tensor([[3, 4, 6]])))
        arguments["video_strides"] = None
    per_second = getattr(model.config.vision_config, "tokens_per_second", 1)
    positions, deltas = model.get_rope_index(
        arguments["input_ids"],
        arguments["input_ids"],
        image_grid_thw=arguments["image_grids"],
        video_grid_thw=arguments["video_grids"],
        second_per_grid_ts=torch.tensor(arguments["video_strides"] or []) / per_second,
        attention_mask=arguments["attention_mask"],
    )
    lay = rw.batch_layout(**arguments, scheme=scheme)
    assert torch.equal(lay.positions, positions.permute(1, 2, 0))
    assert torch.equal(lay.delta, deltas[:, 0])


def test_a_second_image_is_placed_like_the_first():
    lay = rw.layout([rw.Text(2), rw.Image(2, 3), rw.Text(1), rw.Image(2, 2), rw.Text(1)], scheme="qwen2-vl")
    assert lay.positions.T.tolist() == [
        [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 6, 6, 6, 8],
        [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 6, 7, 7, 8],
        [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 7, 6, 7, 8],
    ]
    assert (lay.next_position.item(), lay.delta.item()) == (9, -5)


@pytest.mark.parametrize(("seconds", "times"), [(0.5, [0, 1, 2, 3]), (0.75, [0, 1, 3, 4]), (0.25, [0, 0, 1, 1])])
def test_video_time_is_rounded_after_the_multiplication(seconds, times):
    assert rw.layout([rw.Video(4, 1, 1, stride=2 * seconds)], scheme="qwen2.5-vl").positions[:, 0].tolist() == times


def test_a_stride_rounded_to_float32_still_reaches_its_whole_numbers():
    stride = torch.tensor(0.7).item()
    assert rw.layout([rw.Video(11, 1, 1, stride=stride)], scheme="qwen2.5-vl").positions[-1, 0] == 7


def test_packed_sequences_have_explicit_boundaries():
    lay = rw.packed_layout(torch.tensor([3, 1, 2]))
    assert (lay.positions.tolist(), lay.boundaries.tolist()) == ([0, 1, 2, 0, 0, 1], [0, 3, 4, 6])
    assert lay.boundaries.dtype is torch.int32
    # Positions that repeat and fall back are still one sequence.
    assert rw.layout([rw.Image(16, 16)], scheme="qwen2-vl").boundaries.tolist() == [0, 256]


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.bfloat16])
def test_left_padding_across_prefill_and_decoding(dtype):
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]])
    lay, rope = rw.batch_layout(mask, attention_mask=mask.to(dtype)), rw.rope(8)
    assert lay.positions.tolist() == [[0, 0, 0, 1, 2], [0, 1, 2, 3, 4], [0] * 5]
    assert (lay.next(1).tolist(), lay.delta.tolist()) == ([[3], [5], [0]], [0, 0, 0])
    x = torch.randn(3, 1, 6, 8, generator=torch.Generator().manual_seed(0))
    both = torch.cat((rope(x[:, :, :5], lay.positions), rope(x[:, :, 5:], lay.next(1))), 2)
    assert torch.equal(both[:1, :, 2:], rope(x[:1, :, 2:], torch.arange(4)))


def test_layouts_follow_the_default_device_and_batches_their_ids():
    ids = torch.ones(1, 2, dtype=torch.int64)
    with torch.device("meta"):
        assert rw.layout([rw.Image(2, 2)], scheme="falcon").next(1).is_meta
        assert rw.batch_layout(ids).next(1).tolist() == [[2]]


def test_grid_is_rows_then_columns():
    assert rw.grid(2, 3).T.tolist() == [[0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]]
    assert rw.grid(1, 2, cls=True).tolist() == [[0, 0], [1, 1], [1, 2]]
    assert rw.grid(1, 2, registers=2).tolist() == [[0, 1], [0, 2], [1, 1], [1, 2]]


def test_normalized_grid_keeps_the_aspect_and_puts_a_lone_row_at_the_negative_end():
    expected = [[0, 0], [0, 0], [-0.5, -2], [-0.5, -2 / 3], [-0.5, 2 / 3], [-0.5, 2]]
    assert_close(rw.grid(1, 4, cls=True, registers=1, normalized=True), torch.tensor(expected, dtype=torch.float64))
