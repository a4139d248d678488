import numpy as np
import pytest

from ropewalk.apps.perception.masks import Mask, suppress


def decode_rle(rle):
    """As COCO's own reader does it."""
    runs, number, shift = [], 0, 0
    for character in rle["counts"]:
        group = ord(character) - 48
        number, shift = number | (group & 31) << shift, shift + 5
        if not group & 32:
            number -= 1 << shift if group & 16 else 0
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(rle["size"], order="F")


@pytest.mark.parametrize("seed", range(4))
def test_run_lengths_hold_the_pixels_and_give_their_overlap(seed):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 90, 2)
    arrays = [random.random(shape) < share for share in (0, 0.002, 0.5, 0.998, 1)]
    for array in arrays:
        mask = Mask.from_array(array)
        assert np.array_equal(decode_rle(mask.rle()), array)
        assert np.array_equal(mask, array)
        assert mask.area == array.sum()
        on = np.flatnonzero(array.any(0))
        assert np.array_equal(mask.strip(), array[:, on[0] : on[-1] + 1] if len(on) else array[:, :0])
        assert list(mask.columns[:1]) == list(on[:1])
        for other in arrays:
            assert mask.iou(Mask.from_array(other)) == (array & other).sum() / max((array | other).sum(), 1)


def test_suppression_keeps_the_larger_of_two_and_every_empty_mask():
    spans = [(0, 6), (0, 10), (0, 0), (0, 5), (0, 0), (8, 12)]
    masks = [Mask.from_array(np.array([[start <= n < stop for n in range(12)]])) for start, stop in spans]
    assert suppress(masks, 0.5) == [1, 3, 5, 2, 4]


def test_masks_of_different_images_are_not_compared():
    with pytest.raises(ValueError, match="differ in size"):
        Mask.from_array(np.ones((2, 3))).iou(Mask.from_array(np.ones((3, 2))))
