"""A font, models and pages that the tests make for themselves."""

import json
import random
from pathlib import Path

import torch
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen

from ropewalk.apps.lines import Config, Stack
from ropewalk.apps.lines.model import Model

CHARACTERS = "天地玄黃宇宙洪荒日月盈𥼶"
BOXED, BLANK, ABSENT = "辰", "宿", "列"
TINY = Config(
    encoder=Stack(layers=1, width=32, heads=2, key_heads=2, head_dim=16, hidden=32, theta=100.0),
    decoder=Stack(layers=2, width=32, heads=4, key_heads=2, head_dim=12, hidden=48, theta=1e4),
    stem=(4, 8, 16),
    merge=2,
    cls=True,
    registers=1,
)
EXAMPLE = Path(__file__).parents[2] / "docs/images/line.png"
EXAMPLE_TEXT = "天地玄黃宇宙洪荒日"
NAMESPACE = "http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15"


def _glyph(*rectangles):
    pen = TTGlyphPen(None)
    for left, bottom, right, top in rectangles:
        pen.moveTo((left, bottom))
        for corner in ((left, top), (right, top), (right, bottom)):
            pen.lineTo(corner)
        pen.closePath()
    return pen.glyph()


def make_font(path, characters=CHARACTERS):
    """Each character is a cross, with strokes that spell its number. BOXED copies the missing-glyph box."""
    box = [(0, 0, 900, 900)]
    strokes = [(0, 0, 900, 110), (0, 790, 900, 900), (0, 0, 110, 900), (790, 0, 900, 900)]
    shapes = {".notdef": box, "boxed": box, "blank": []}
    for number, _ in enumerate(characters):
        chosen = [stroke for bit, stroke in enumerate(strokes) if number >> bit & 1]
        shapes[f"g{number}"] = [(0, 400, 900, 500), (400, 0, 500, 900), *chosen]
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(list(shapes))
    names = {ord(each): f"g{number}" for number, each in enumerate(characters)}
    builder.setupCharacterMap({ord(BOXED): "boxed", ord(BLANK): "blank"} | names)
    builder.setupGlyf({name: _glyph(*rectangles) for name, rectangles in shapes.items()})
    builder.setupHorizontalMetrics(dict.fromkeys(shapes, (1000, 0)))
    builder.setupHorizontalHeader(ascent=900, descent=0)
    builder.setupNameTable({"familyName": "Crosses", "styleName": "Regular"})
    builder.setupPost()
    builder.save(path)
    return path


def make_text(length=400):
    return "".join(random.Random(0).choices(CHARACTERS, k=length))


def make_model(config=TINY, characters=CHARACTERS):
    """With no weight left at the zero or one that it starts from, so that every part shows in the results."""
    torch.manual_seed(0)
    model = Model(config, characters).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (0.2 if weight.ndim == 1 else weight[0].numel() ** -0.5)
    return model


def rows(folder):
    return [json.loads(row) for row in (folder / "metadata.jsonl").read_text(encoding="utf-8").splitlines()]


def page_xml(lines, *, image="page.png", size=(400, 600), region_id="r", extra=""):
    """`lines` are the insides of TextLine elements, by their ids."""
    body = "".join(f'<TextLine id="{name}">{inside}</TextLine>' for name, inside in lines.items())
    return (
        f'<?xml version="1.0" encoding="UTF-8"?>\n<PcGts xmlns="{NAMESPACE}">'
        "<Metadata><Creator>test</Creator><Created>2020-01-01T00:00:00</Created></Metadata>"
        f'<Page imageFilename="{image}" imageWidth="{size[0]}" imageHeight="{size[1]}">{extra}'
        f'<TextRegion id="{region_id}"><Coords points="0,0 9,0 9,9"/>{body}</TextRegion></Page></PcGts>'
    )


def text_line(left, top, right, bottom, text=None):
    reading = "" if text is None else f"<TextEquiv><Unicode>{text}</Unicode></TextEquiv>"
    return f'<Coords points="{left},{top} {right},{top} {right},{bottom} {left},{bottom}"/>{reading}'
