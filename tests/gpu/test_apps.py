from random import Random

import numpy as np
import pytest

from ropewalk.apps import lines, perception
from tests.lines.makers import TINY, make_font, make_text
from tests.lines.test_reading import EXAMPLE, EXAMPLE_TEXT
from tests.perception import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::ropewalk.apps.perception.TokenLimitWarning")


def falcon(folder, variant, **options):
    folder = checkpoints.make(folder, variant)
    models = perception.load(folder, device="cpu"), perception.load(folder, device="cuda", **options)
    return [(model, model.encode(checkpoints.picture(100, 61), min_size=16, max_size=112)) for model in models]


def test_falcon_segments_as_on_the_cpu(tmp_path):
    expected, got = (model.segment(image, "red car", max_tokens=13) for model, image in falcon(tmp_path, "perception"))
    assert got.tokens == expected.tokens
    assert got.objects
    for one, other in zip(got.objects, expected.objects, strict=True):
        np.testing.assert_allclose(one.box, other.box, atol=1e-5)
        assert (one.mask != other.mask).mean() < 0.005


@pytest.mark.parametrize(("dtype", "count"), [("float32", 110), ("bfloat16", 1)])
def test_falcon_reads_as_on_the_cpu(tmp_path, dtype, count):
    expected, got = (model.ocr(image, max_tokens=110) for model, image in falcon(tmp_path, "ocr", dtype=dtype))
    assert got.tokens[:count] == expected.tokens[:count]


def test_the_shipped_model_reads_a_line():
    assert [each.text for each in lines.load(device="cuda").read([EXAMPLE] * 3)] == [EXAMPLE_TEXT] * 3


def test_a_new_model_learns_lines_by_heart(tmp_path):
    synthesiser = lines.Synthesiser(make_text(), [make_font(tmp_path / "crosses.ttf")])
    drawn = [synthesiser.line(40, 80, Random(seed)) for seed in range(4)]
    known = [lines.Line("", each.image.copy, each.text) for each in drawn]
    recipe = lines.Recipe(steps=250, batch_size=3, learning_rate=0.01)
    lines.train(tmp_path / "model", lines=known, validation=known, start=TINY, recipe=recipe, device="cuda")
    assert lines.Score(lines.load(tmp_path / "model", device="cpu").read_lines(known)).error_rate < 0.2
