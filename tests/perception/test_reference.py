"""Outputs of the makers' own code on tiny checkpoints."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import ropewalk as rw
from ropewalk.apps import perception
from ropewalk.apps.perception.images import resized_sizes
from ropewalk.apps.perception.masks import Mask, suppress
from tests.perception.checkpoints import plain_model
from tests.perception.test_masks import decode_rle

ROOT = Path(os.environ.get("ROPEWALK_DATA", "")) / "reference" / "falcon"
pytestmark = pytest.mark.skipif("ROPEWALK_DATA" not in os.environ, reason="ROPEWALK_DATA is not set")
FINDING = ["perception-1", "perception-2", "perception-3"]
CASES = [*FINDING, "ocr-1", "ocr-2", "ocr-3"]
STATES, LOGITS, MASK_LOGITS = 1e-4, 1e-3, 5e-3


def start(name):
    case = json.loads((ROOT / name / "case.json").read_text())
    model = perception.load(ROOT / case["checkpoint"], device="cpu")
    image = model.encode(ROOT / name / "image.png", min_size=case["min_size"], max_size=case["max_size"])
    return case, load_file(ROOT / name / "tensors.safetensors"), model, image


def close(got, expected, tolerance):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0, check_dtype=False)


def boxes(listed):
    return [(box["x"], box["y"], box["w"], box["h"]) for box in listed]


def test_the_resize_table():
    table = json.loads((ROOT / "resize_table.json").read_text())
    assert len(table) == 16
    for row in table:
        arguments = (*row["image_hw"], row["min_size"], row["max_size"])
        if row["processed_hw"] is None:
            with pytest.raises(ValueError, match="under 16 pixels"):
                resized_sizes(*arguments)
        else:
            assert resized_sizes(*arguments) == (tuple(row["stage1_hw"]), tuple(row["processed_hw"]))


@pytest.mark.parametrize("name", CASES)
def test_pixels_prompt_tokens_and_logits(name, spy):
    case, expected, model, image = start(name)
    steps = spy(model._transformer, "logits")
    if case["task"] == "ocr":
        answer, prompt = model.ocr(image, max_tokens=50), model._vocabulary.read_prompt("text")
        assert answer.text == case["text"]
    else:
        answer, prompt = model.detect(image, case["query"], max_tokens=50), model._vocabulary.find_prompt(case["query"])
    assert torch.equal(image._pixels, expected["pixels"])
    grid = rw.Image(*(side // 16 for side in case["processed_hw"]))
    ids = expected["input_ids"].tolist()
    assert (model._vocabulary.image_start, prompt) == (ids[:5], ids[5 + grid.rows * grid.cols :])
    positions = torch.cat([expected["pos_t"][:, None], expected["pos_hw"]], 1)
    close(model._transformer.layout(grid, prompt).positions, positions, 1e-6)
    assert answer.tokens == case["tokens"]
    assert not answer.truncated
    close(steps[0][0][0][0], expected["prefill_hidden"][-1], STATES)
    close(torch.cat([logits for _, logits in steps]), expected["step_logits"], LOGITS)


@pytest.mark.parametrize("name", FINDING)
def test_boxes_features_and_masks(name, spy):
    case, expected, model, image = start(name)
    bins, vectors = spy(model._heads, "bins"), spy(model._heads, "mask_vector")
    objects = model.segment(image, case["query"]).objects
    assert [each.box for each in objects] == boxes(case["boxes"])
    for head in ("coord", "size"):
        close(torch.stack([logits for given, logits in bins if given[0] == head]), expected[f"{head}_logits"], LOGITS)
    vectors, hidden = torch.stack([vector for _, vector in vectors]), image._cache.hidden
    close(vectors, expected["seg_embeds"], STATES)
    close(hidden.flatten(0, 1), expected["prefill_hidden"][5 : 5 + hidden[..., 0].numel()], STATES)
    close(model._upsampler.cell_features(hidden, case["max_size"]).permute(2, 0, 1), expected["lr_features"], STATES)

    served = dict(zip(case["mask_object_index"], case["serving_masks_rle"], strict=True))
    for index, each in enumerate(objects):
        mask = decode_rle(served[index]) if index in served else np.zeros(case["image_hw"], bool)
        assert (np.asarray(each.mask) != mask).sum() <= 2

    model.segment(image, case["query"], mask_detail=16)
    for ratio, key in ((8, "hr8_features_sub"), (16, "hr_features_sub")):
        close(image._features[ratio][::5, ::5].permute(2, 0, 1), expected[key], STATES)
    close((image._features[16] @ vectors.T).permute(2, 0, 1), expected["mask_logits"], MASK_LOGITS)

    repeated = model.detect(image, case["query"], dedup=0, max_tokens=100)
    assert repeated.tokens == case["no_dedup"]["tokens"]
    assert [each.box for each in repeated.objects] == boxes(case["no_dedup"]["boxes"])


@pytest.mark.parametrize("name", FINDING)
def test_run_lengths_and_suppression(name):
    case = json.loads((ROOT / name / "case.json").read_text())
    masks = [Mask.from_array(mask.numpy()) for mask in load_file(ROOT / name / "tensors.safetensors")["masks"]]
    assert [masks[index].rle() for index in case["mask_object_index"]] == case["masks_rle"]
    assert [index for index in suppress(masks, 0.5) if masks[index].area] == case["nms_keep"]


def test_the_variant_without_masks_gives_the_same_boxes(tmp_path):
    case = json.loads((ROOT / "perception-2" / "case.json").read_text())
    source = ROOT / case["checkpoint"]
    for name in ("tokenizer.json", "special_tokens_map.json"):
        shutil.copyfile(source / name, tmp_path / name)
    settings = json.loads((source / "config.json").read_text()) | {"do_segmentation": False}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    weights = load_file(source / "model.safetensors")
    kept = {name: weights[name] for name in weights if not name.startswith(("itok_", "proj_segm", "conv_segm"))}
    save_file(kept, tmp_path / "model.safetensors")
    image = Image.open(ROOT / "perception-2" / "image.png")
    answer = perception.load(tmp_path, device="cpu").detect(image, case["query"], min_size=64, max_size=160)
    assert [each.box for each in answer.objects] == boxes(case["boxes"])


@pytest.mark.parametrize("name", ["perception-2", "ocr-2"])
def test_the_plain_version_is_right_too(name):
    case, expected, _, _ = start(name)
    plain, encode = plain_model(ROOT / case["checkpoint"], torch.float32)
    hidden = plain.prefill(expected["pixels"], encode(case["prompt"].removeprefix("<|image|>")))
    close(hidden, expected["prefill_hidden"], STATES)
    assert plain.generate(hidden[-1], 50)[0] == case["tokens"]
    if case["task"] != "ocr":
        features = plain.features(hidden, expected["pixels"], case["max_size"], 8)
        close(features[:, ::5, ::5], expected["hr8_features_sub"], STATES)
