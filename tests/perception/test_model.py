"""The Python interface on checkpoints made here, against the plain version in float64."""

import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, processors

from ropewalk.apps import perception
from ropewalk.apps.perception import heads, layers
from ropewalk.apps.perception.checkpoint import Checkpoint
from ropewalk.apps.perception.config import Config
from ropewalk.apps.perception.decoding import Reply
from ropewalk.apps.perception.masks import suppress
from tests.perception.checkpoints import SPECIAL, VARIANTS, finding, picture, plain_model, reading

pytestmark = pytest.mark.filterwarnings("ignore::ropewalk.apps.perception.TokenLimitWarning")
SMALL = {"min_size": 32, "max_size": 96}
QUERIES = ["red car", "a rather longer query, für 猫", "x"]


def close(got, expected, tolerance=1e-4):
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("variant", "tensors", "numbers"),
    [("perception", 231, 632_372_288), ("300m", 123, 316_869_216), ("ocr", 115, 269_944_416)],
)
def test_a_config_without_sizes_describes_the_published_checkpoint(variant, tensors, numbers):
    shapes = Config.from_dict(VARIANTS[variant]).shapes()
    assert (len(shapes), sum(np.prod(shape) for shape in shapes.values())) == (tensors, numbers)


@pytest.mark.parametrize(
    ("size", "canvas", "detail"),
    [((100, 61), 112, 8), ((48, 96), 96, 16), ((160, 32), 160, 2), ((64, 64), 64, 4), ((70, 90), 96, 1)],
)
def test_segmenting_equals_the_plain_version(folders, models, size, canvas, detail):
    model, (plain, encode) = models["perception"], plain_model(folders["perception"])
    image = model.encode(picture(*size), min_size=16, max_size=canvas)
    answer = model.segment(image, "red car", max_tokens=13, mask_detail=detail, dedup=0.1, mask_threshold=0.4)
    hidden = plain.prefill(image._pixels, encode(finding("red car")))
    tokens, boxes, vectors = plain.generate(hidden[-1], 13, dedup=0.1)
    assert answer.tokens == tokens
    close(torch.tensor([each.box for each in answer.objects]), torch.tensor(boxes), 1e-6)
    features = plain.features(hidden, image._pixels, canvas, detail)
    close(image._features[detail].permute(2, 0, 1), features)
    logits = torch.einsum("kc,chw->khw", torch.stack(vectors), features)
    masks = torch.nn.functional.interpolate(logits[None], size[::-1], mode="bilinear")[0].sigmoid() > 0.4
    assert 0 < masks.float().mean() < 1
    assert (np.array([each.mask for each in answer.objects]) != masks.numpy()).sum() <= 2


@pytest.mark.parametrize(
    ("size", "kind", "limit"), [((96, 40), "text", 110), ((560, 512), "table", 3), ((208, 16), "title", 3)]
)
def test_reading_equals_the_plain_version(folders, models, spy, size, kind, limit):
    """An answer that outgrows its cache, more patches than are multiplied at a time, and a lone row of patches."""
    model, (plain, encode) = models["ocr"], plain_model(folders["ocr"])
    image, steps = model.encode(picture(*size), min_size=16), spy(model._transformer, "logits")
    answer = model.ocr(image, kind=kind, max_tokens=limit)
    assert len(answer.tokens) == limit
    hidden = plain.prefill(image._pixels, encode(reading(kind)) + answer.tokens[:-1])[-limit:]
    close(torch.cat([logits for _, logits in steps]), hidden @ plain.w["output.weight"].T)


def test_a_long_query_and_a_tokenizer_that_adds_a_first_token(folders, tmp_path, spy):
    folder, query = shutil.copytree(folders["perception"], tmp_path / "model"), "long " * 70
    tokenizer, begin = Tokenizer.from_file(str(folder / "tokenizer.json")), SPECIAL.index("begin")
    tokenizer.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", begin)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "<|begin|>"}}))
    model, (plain, encode) = perception.load(folder, device="cpu"), plain_model(folder)
    image, steps = model.encode(picture(80, 48), **SMALL), spy(model._transformer, "logits")
    model.detect(image, [query, "x"], max_tokens=1)
    for text, got in zip([query, "x"], steps[0][0][0], strict=True):
        hidden = plain.prefill(image._pixels, encode(finding(text)), before=[begin])
        close(got, hidden[-1])
    close(image._cache.hidden.flatten(0, 1), hidden[plain.patches])


def test_batches_equal_single_runs(models):
    model, images = models["perception"], [picture(96, 64, 1), picture(50, 90, 2), picture(64, 64, 3)]
    options = SMALL | {"max_tokens": 20}
    singles = [model.segment(image, query, **options) for image in images for query in QUERIES]
    assert len({len(answer.tokens) for answer in singles}) > 1  # so rows leave the batch at different times
    for batch_size in (1, 2):
        batch = model.segment(images, QUERIES, batch_size=batch_size, **options)
        assert [answer.records() for answer in batch] == [answer.records() for answer in singles]
    texts = [answer.text for answer in models["ocr"].ocr(iter(images), batch_size=3, **options)]
    assert texts == [models["ocr"].ocr(image, **options).text for image in images]
    assert len(set(texts)) > 1


def test_queries_share_the_prefill_and_the_features(models, spy):
    model, queries = models["perception"], [f"thing {n}" for n in range(18)]
    prefills, upsamplings = spy(model._transformer, "read_image"), spy(model._upsampler, "_guides")
    answers = model.segment(picture(64, 64), queries, max_tokens=4, **SMALL)
    assert [(answer.query, len(answer.objects)) for answer in answers] == [(query, 1) for query in queries]
    assert (len(prefills), len(upsamplings)) == (1, 1)
    image = model.encode(picture(64, 64), **SMALL)
    model.detect(image, "a", max_tokens=4)
    assert (len(prefills), len(upsamplings)) == (2, 1)
    again = [model.segment(image, query, max_tokens=4) for query in (queries[17], queries[0])]
    assert (len(prefills), len(upsamplings)) == (2, 2)
    assert [answer.records() for answer in again] == [answers[17].records(), answers[0].records()]


def test_a_bad_image_in_a_list_costs_no_other_its_answer(models, tmp_path):
    images = [picture(64, 64), tmp_path / "absent.png", picture(64, 8), picture(80, 64)]
    with pytest.raises(
        perception.BatchError, match=r"image 1: .*absent.png: No such file.*image 2: .*under 16"
    ) as caught:
        models["ocr"].ocr(images, max_tokens=3, batch_size=2)
    error = pickle.loads(pickle.dumps(caught.value))  # as a pool of processes does
    assert list(error.errors) == [1, 2]
    assert error.answers == models["ocr"].ocr(images[::3], max_tokens=3)


def test_the_token_limit_is_reported_and_a_box_keeps_its_empty_mask(models):
    with pytest.warns(perception.TokenLimitWarning, match="'car' was cut off at the limit of 3 tokens"):
        answer = models["perception"].segment(picture(70, 50), "car", max_tokens=3, **SMALL)
    (record,) = answer.records()
    assert (answer.truncated, record["area"], record["segmentation"]["size"]) == (True, 0, [50, 70])


def test_no_answer_outgrows_the_model(folders, tmp_path):
    folder = shutil.copytree(folders["ocr"], tmp_path / "model")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"max_seq_len": 40})
    )
    model = perception.load(folder, device="cpu")
    answer = model.ocr(picture(64, 64))
    assert (answer.truncated, len(answer.tokens)) == (True, 40 - 5 - 16 - len(model._vocabulary.read_prompt("text")))
    with pytest.raises(ValueError, match="the model holds 40"):
        model.ocr(picture(128, 128))


def test_nms_drops_a_box_with_its_mask(models):
    model = models["perception"]
    image = model.encode(picture(96, 64, 1), **SMALL)
    every, some = (model.segment(image, "red car", max_tokens=19, nms=nms).records() for nms in (None, 0.5))
    masks = [each.mask for each in model.segment(image, "red car", max_tokens=19).objects]
    assert some == [every[index] for index in sorted(suppress(masks, 0.5))]
    assert 0 < len(some) < len(every)


@pytest.mark.parametrize("flagged", [True, False])
def test_special_tokens_in_a_query_stay_text(folders, tmp_path, flagged):
    file = shutil.copytree(folders["300m"], tmp_path / "model") / "tokenizer.json"
    file.write_text(file.read_text("utf-8").replace('"special": true', f'"special": {json.dumps(flagged)}'), "utf-8")
    vocabulary, query = perception.load(file.parent)._vocabulary, "<|image|>a<|REF_SEG|><|end_of_text|>"
    prompt = vocabulary.find_prompt(query)
    assert [SPECIAL[token] for token in prompt if token < len(SPECIAL)] == ["end_of_image", "start_of_query", "REF_SEG"]
    assert vocabulary.decode(prompt[1:]) == finding(query)


def test_duplicate_centres_give_way_unless_all_ten_are_taken():
    logits = -torch.arange(128.0).expand(2, -1)
    assert heads.choose_centre(logits, [(0, 0)], 0) == (0, 0)
    assert heads.choose_centre(logits, [(0, 0.5)], 0.01) == (0, 0)
    assert heads.choose_centre(logits, [(0, 0)], 2 / 128) == (2 / 128, 2 / 128)
    assert heads.choose_centre(logits, [(0, 0)], 9.5 / 128) == (0, 0)


def test_a_box_is_complete_once_a_centre_and_a_size_have_come_in_any_order():
    reply = Reply(None, [], 9)
    for head, value in [("size", (1, 2)), ("coord", (3, 4)), ("coord", (0, 0)), ("coord", (5, 6)), ("size", (7, 8))]:
        reply.add_value(head, value)
    assert reply.boxes == [(3, 4, 2, 1), (5, 6, 8, 7)]


@pytest.mark.parametrize("rows", [1, 3, 20, 65])
@pytest.mark.parametrize("outputs", [7, 10, 96])
def test_products_of_few_rows(rows, outputs):
    x, weight = torch.randn(rows + outputs, 24, generator=torch.Generator().manual_seed(0)).split([rows, outputs])
    close(layers.linear(x, weight), x.double() @ weight.double().T)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.15), (torch.float16, 0.02)])
def test_half_precision_stays_near(folders, models, spy, dtype, tolerance):
    states = []
    for model in (models["perception"], perception.load(folders["perception"], device="cpu", dtype=dtype)):
        steps = spy(model._transformer, "logits")
        answers = model.segment(picture(64, 80), QUERIES, max_tokens=4, **SMALL)
        assert [len(answer.objects) for answer in answers] == [1, 1, 1]
        states.append(steps[1][0][0])
    assert states[1].element_size() == 2
    close(*states, tolerance)


def test_no_tensor_is_left_behind_on_the_cpu(folders):
    """The meta device stands in for an accelerator: it computes nothing, but refuses tensors from elsewhere."""
    model = perception.Falcon(Checkpoint(folders["perception"]), torch.device("meta"), torch.bfloat16, False)
    image, transformer = model.encode(picture(64, 64), min_size=32, max_size=64), model._transformer
    _, texts = transformer.read_prompts([image._cache] * 2, [[1, 2, 3], [4]])
    texts.keep([1])
    hidden = transformer.read_text(model._heads.embed("size", (0.5, 0.5))[None].bfloat16(), texts)
    mask = model._upsampler(image._cache.hidden, image._pixels, 64, 8) @ model._heads.mask_vector(hidden)
    assert (mask.device.type, mask.shape) == ("meta", (32, 32))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_size": 100}, ValueError, "max_size=100 must be a multiple of 16, such as 112"),
        ({"max_size": 4096}, ValueError, "max_size=4096 must be at most 2048 for masks"),
        ({"max_size": 32}, ValueError, "max_size=32 must be at least 64 for masks"),
        ({"min_size": 2000}, ValueError, "min_size=2000 must be at most max_size=1024"),
        ({"max_tokens": 0}, ValueError, "max_tokens=0 must be at least 1"),
        ({"batch_size": 1.5}, TypeError, "batch_size=1.5 must be a whole number"),
        ({"nms": True}, TypeError, "nms=True must be a number"),
        ({"dedup": float("nan")}, ValueError, "dedup=nan must lie between 0 and 1"),
        ({"mask_threshold": 1}, ValueError, "mask_threshold=1 must lie between"),
        ({"mask_detail": 3}, ValueError, "mask_detail=3 must be 1, 2, 4, 8 or 16"),
        ({"temperature": 1}, TypeError, "segment has no option temperature"),
        ({"query": " "}, ValueError, "query=' ' is empty"),
        ({"query": [3]}, TypeError, "query=3 must be a string"),
        ({"query": "\udcff"}, ValueError, "not valid Unicode"),
        ({"image": np.zeros((64, 64, 3))}, TypeError, "image is a ndarray"),
    ],
)
def test_bad_arguments_are_named(models, options, error, message):
    with pytest.raises(error, match=message):
        models["perception"].segment(**{"image": picture(64, 64), "query": "car"} | options)


def test_an_encoded_image_keeps_its_model_and_its_sizes(models):
    image = models["300m"].encode(picture(64, 64), **SMALL)
    with pytest.raises(ValueError, match="another model"):
        models["perception"].detect(image, "car")
    with pytest.raises(ValueError, match="already encoded"):
        models["300m"].detect(image, "car", max_size=64)
    with pytest.raises(ValueError, match="has no masks"):
        models["300m"].segment(image, "car")


def test_drawing_tints_the_mask_outlines_the_box_and_leaves_the_rest():
    paper, array = Image.new("RGB", (200, 100), "white"), np.zeros((100, 200), bool)
    array[60:70, 120:140] = True
    found = perception.Instance.from_box((0.7, 0.7, 0.4, 0.4), paper.size, perception.Mask.from_array(array))
    answer = perception.Answer(None, "thing", [found], None, False, [])
    drawn = perception.draw(paper, answer)
    assert drawn.getpixel((130, 65))[1] < drawn.getpixel((170, 80))[1] == 255
    assert drawn.getpixel((100, 80))[1] < 60
    assert drawn.crop((0, 0, 95, 100)).getcolors() == [(9500, (255, 255, 255))]
    assert len(paper.getcolors()) == 1
    with pytest.raises(ValueError, match="answers for this image"):
        perception.draw(picture(64, 64), answer)


def test_the_manuals_examples_run(folders, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "falcon.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    for name, variant in (("Perception", "perception"), ("OCR", "ocr")):
        shutil.copytree(folders[variant], f"tiiuae/Falcon-{name}")
    for name in ("street.jpg", "page.png"):
        picture(96, 64, 1).save(name)
    monkeypatch.setattr("ropewalk.apps.perception.options.Options.token_limit", 7)
    monkeypatch.setattr("ropewalk.apps.perception.options.Options.sizes", (32, 96))
    exec("".join(re.findall(r"^```python\n(.*?)^```", page, re.S | re.M)), {})
    assert Image.open("cars.png").size == (96, 64)
