"""Bad arguments are named, with their value."""

import re

import pytest
import torch

import ropewalk as rw

IDS = torch.tensor([[0, 1, 1, 1, 1, 0, 1, 1]])


def batch(ids=IDS, **changes):
    arguments = {"scheme": "qwen2-vl", "image_token_id": 1, "image_grids": [(2, 2), (1, 2)]}
    return rw.batch_layout(ids, **arguments | changes)


VALUES = {
    "scheme='qwen' is unknown": lambda: rw.layout([], scheme="qwen"),
    "scheme='text' has no place for images": lambda: batch(scheme="text"),
    "stride=2 has no meaning": lambda: rw.layout([rw.Video(2, 1, 1, stride=2)], scheme="qwen2-vl"),
    "needs each video's stride": lambda: rw.layout([rw.Video(2, 1, 1)], scheme="qwen2.5-vl"),
    "tokens=-1": lambda: rw.Text(-1),
    "cols=0": lambda: rw.Image(1, 0),
    "stride=0": lambda: rw.Video(1, 1, 1, stride=0),
    "length=-2": lambda: rw.packed_layout([1, -2]),
    "n=-1": lambda: rw.packed_layout([1]).next(-1),
    "rows=0": lambda: rw.grid(0, 1),
    "input_ids has 6 image tokens, but image_grids describes 4": lambda: batch(image_grids=[(2, 2)]),
    "input_ids has 6 image tokens, but image_grids describes 0": lambda: batch(image_grids=None),
    "a run of 2 image tokens where image_grids describes 4": lambda: batch(image_grids=[(1, 2), (2, 2)]),
    "merge=2 does not divide": lambda: batch(merge=2),
    "image_grids holds 2": lambda: batch(image_grids=[2, 3]),
    "image_grids=0": lambda: batch(image_grids=[(0, 3)]),
    "image_grids needs image_token_id": lambda: batch(image_token_id=None),
    "are both 1": lambda: batch(video_token_id=1),
    "video_strides has 1 entries and video_grids 0": lambda: batch(video_strides=[2.0]),
    "without the cls, register and end-of-image tokens": lambda: batch(scheme="falcon"),
    "input_ids has shape [8]": lambda: batch(IDS[0]),
    "attention_mask has shape [1, 2]": lambda: batch(attention_mask=torch.ones(1, 2)),
    "attention_mask holds values besides 0 and 1": lambda: batch(attention_mask=IDS + 1),
}
TYPES = {
    "rows=2.0": lambda: rw.Image(2.0, 1),
    "segments=5": lambda: rw.layout(5, scheme="text"),
    "segments=Text(tokens=5)": lambda: rw.layout(rw.Text(5), scheme="text"),
    "segments holds 'a'": lambda: rw.layout(["a"], scheme="text"),
    "sequences=3": lambda: rw.packed_layout(3),
    "sequences holds the lone segment": lambda: rw.packed_layout([rw.Text(1)]),
    "input_ids is torch.float32": lambda: batch(IDS.float()),
    "attention_mask is a list": lambda: batch(attention_mask=[[1] * 8]),
    "image_token_id='<image>'": lambda: batch(image_token_id="<image>"),
    "video_strides=2.0": lambda: batch(video_strides=2.0),
}


@pytest.mark.parametrize("message", VALUES | TYPES)
def test_the_error_names_the_argument(message):
    with pytest.raises(ValueError if message in VALUES else TypeError, match=re.escape(message)):
        (VALUES | TYPES)[message]()
