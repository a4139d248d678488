import json
import math
import shutil
from copy import deepcopy
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree
from PIL import Image, ImageDraw

from ropewalk.apps.lines import Page, Reading, transcribed
from ropewalk.apps.lines.line import loaded
from tests.lines.makers import page_xml, text_line

LINES = {"l1": text_line(300, 20, 360, 500, "天地"), "l2": text_line(200, 20, 260, 300, "玄黃")}


@pytest.fixture
def folder(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (60, 40), np.uint8)
    Image.fromarray(noise).resize((400, 600), Image.Resampling.BICUBIC).save(tmp_path / "page.png")
    return tmp_path


def write(path, xml, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(xml, encoding=encoding)
    return path


def children(element):
    return [etree.QName(each).localname for each in element]


@pytest.mark.parametrize(
    ("place", "xml", "encoding"),
    [
        ("a.xml", page_xml(LINES), "utf-8-sig"),
        ("a.XML", page_xml(LINES).replace("UTF-8", "UTF-16"), "utf-16"),
        ("a.xml", page_xml(LINES).replace("UTF-8", "Big5"), "big5"),
        ("page/a.xml", page_xml(LINES).replace("2019-07-15", "2013-07-15"), "utf-8"),
        ("a.xml", page_xml(LINES, image="C:\\scans\\page.png"), "utf-8"),
        ("a.xml", page_xml(LINES).replace("天地", "\n 天<!-- sic -->地\n"), "utf-8"),
        ("a.xml", page_xml(LINES | {"l1": text_line(300.0, 20.0, 360.0, 500.0, "天地")}), "utf-8"),
        ("a.xml", page_xml(LINES).replace("360,20 360,500 300,500", "360,500"), "utf-8"),
        ("a.xml", page_xml({"l1": text_line(600, 40, 720, 1000, "天地")}, size=(800, 1200)), "utf-8"),
        (
            "a.xml",
            page_xml({"l1": f"{text_line(300, 20, 360, 500)}<Word>{text_line(0, 0, 9, 9, '天地')}</Word>"}),
            "utf-8",
        ),
        (
            "a.xml",
            page_xml(LINES).replace(
                "<TextEquiv>", '<TextEquiv index="2"><Unicode>x</Unicode></TextEquiv><TextEquiv index="1">'
            ),
            "utf-8",
        ),
    ],
    ids=range(11),
)
def test_a_line_is_cut_alike_however_its_page_was_exported(folder, place, xml, encoding):
    write(folder / place, xml, encoding)
    write(folder / "mets.xml", "<mets/>")
    line = transcribed([folder])[0]
    assert (line.id, line.text) == ("l1", "天地")
    assert np.array_equal(line.load(), Image.open(folder / "page.png").crop((300, 20, 360, 500)))


@pytest.mark.parametrize("upwards", [False, True])
def test_a_slanted_line_is_turned_upright_and_its_neighbours_are_left_out(tmp_path, upwards):
    page = Image.new("L", (400, 600), 200)
    ImageDraw.Draw(page).line((150, 50, 200, 550), 0, 6)
    ImageDraw.Draw(page).rectangle((195, 290, 230, 310), 0)  # in the outline's notch
    page.save(tmp_path / "page.png")
    outline = "120,53 180,47 203,280 188,282 192,318 207,317 230,547 170,553"
    baseline = "200,550 150,50" if upwards else "150,50 200,550"
    inside = f'<Coords points="{outline}"/><Baseline points="{baseline}"/>'
    (line,) = Page(write(tmp_path / "a.xml", page_xml({"l": inside}))).lines()
    dark = np.asarray(line.load()) < 100
    assert dark.shape == pytest.approx((math.hypot(50, 500), 60), abs=2)
    assert dark[5:-5, 29:31].all()
    assert not dark[:, :24].any()
    assert not dark[:, 36:].any()


def test_the_copy_has_the_text_in_the_order_of_the_schema(folder):
    lines = {
        "1": text_line(300, 20, 360, 500)
        + f'<Word id="w">{text_line(0, 0, 9, 9, "舊")}</Word><TextStyle bold="true"/>',
        "_1": text_line(200, 20, 260, 300, "舊"),
        "kept": text_line(100, 20, 160, 300, "存"),
    }
    order = (
        '<ReadingOrder><OrderedGroup id="g"><RegionRefIndexed index="0" regionRef="7"/></OrderedGroup></ReadingOrder>'
    )
    page = Page(write(folder / "a.xml", page_xml(lines, region_id="7", extra=order)))
    page.save(copy := folder / "far/away/a.xml", {"1": Reading("<天&", 0.5), "_1": Reading("𥼶", 1.0)})
    assert [line.text for line in transcribed([copy])] == ["<天&", "𥼶", "存"]
    root = etree.parse(copy).getroot()
    region = root.find(".//{*}TextRegion")
    assert children(root[0]) == ["Creator", "Created", "LastChange"]
    assert children(region) == ["Coords", "TextLine", "TextLine", "TextLine", "TextEquiv"]
    assert children(region[1]) == ["Coords", "TextEquiv", "TextStyle"]
    assert (region[1][1].get("conf"), region[-1][0].text) == ("0.5000", "<天&\n𥼶\n存")
    assert root.xpath("//@id") == ["g", "_7", "_1_2", "_1", "kept"]
    assert root.xpath("//@regionRef") == ["_7"]


def test_read_writes_a_copy_and_never_replaces_a_file_unasked(command, folder, model_folder):
    original = page_xml(LINES | {"bad": text_line(900, 900, 950, 990, "存")})
    page = write(folder / "a.xml", original)
    status, output, errors = command("read", page, "--model", model_folder, "--json")
    assert status == 1
    assert "a.xml#bad: its outline is empty, or lies outside the image" in errors
    records, copy = json.loads(output), folder / "read/a.xml"
    assert [(each["file"], each["line"]) for each in records] == [(str(page), "l1"), (str(page), "l2")]
    assert [line.text for line in Page(copy).lines()] == [*(each["text"] for each in records), "存"]
    copy.write_text("corrected")
    assert "--overwrite" in command("read", folder, "--model", model_folder)[2]
    assert "would replace" in command("read", page, "--model", model_folder, "-o", folder, "--overwrite")[2]
    assert (copy.read_text(), page.read_text(encoding="utf-8")) == ("corrected", original)
    command("read", page, "--model", model_folder, "--overwrite")
    assert len(transcribed([copy])) == 3


def test_pages_that_are_read_together_each_get_their_own_text(command, folder, model_folder):
    a, b = write(folder / "a.xml", page_xml(LINES)), write(folder / "b.xml", page_xml({"l1": LINES["l2"]}))
    status, output, _ = command("read", a, folder / "page.png", b, a, "--model", model_folder, "--json")
    records = json.loads(output)
    assert (status, [each.get("line") for each in records]) == (0, ["l1", "l2", None, "l1"])
    first, second = records[0]["text"], records[1]["text"]
    assert first != second
    assert [line.text for line in transcribed([folder / "read"])] == [first, second, second]


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (page_xml(LINES)[:-9], "not well-formed"),
        ("", "not well-formed"),
        ("<alto/>", "not PAGE XML"),
        (page_xml(LINES).replace("<PcGts", '<!DOCTYPE a [<!ENTITY e SYSTEM "page.png">]><PcGts'), "DOCTYPE"),
        (page_xml(LINES, image="gone.png"), "'gone.png' is not beside it"),
        (page_xml(LINES, image="a.xml"), "a.xml: not an image"),
        (page_xml(LINES, size=(600, 400)), "describes 600 x 400 pixels, but its image is 400 x 600"),
    ],
    ids=range(7),
)
def test_a_bad_page_is_named_and_the_rest_go_on(folder, xml, message):
    write(folder / "a.xml", xml)
    write(folder / "b.xml", page_xml(LINES))
    errors = []
    assert len(transcribed([folder], errors.append)) == 2
    assert errors[0].startswith(str(folder / "a.xml"))
    assert message in errors[0]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["0", "-5", "30", "399", "5e8", "nan", "x", ",", "1.5"]), max_size=8).map(" ".join),
    st.booleans(),
)
def test_any_points_give_a_line_or_one_error(tmp_path_factory, points, in_baseline):
    if not (image := tmp_path_factory.getbasetemp() / "page.png").exists():
        Image.new("L", (400, 600)).save(image)
    inside = (
        f'{text_line(0, 0, 50, 500)}<Baseline points="{points}"/>' if in_baseline else f'<Coords points="{points}"/>'
    )
    errors = []
    lines = list(loaded(Page(write(image.with_name("a.xml"), page_xml({"l": inside}))).lines(), 40, errors.append))
    assert len(lines) + len(errors) == 1


def test_any_structure_is_refused_or_gets_its_readings(folder):
    word = f'<Word id="2">{text_line(0, 0, 9, 9, "舊")}</Word>'
    tags, saved = ["Page", "TextRegion", "TextLine", "Word", "TextEquiv", "Unicode", "Coords", "Metadata"], 0
    for random in map(Random, range(150)):
        root = etree.fromstring(page_xml(LINES | {"2": text_line(0, 0, 60, 300) + word}).encode())
        for _ in range(random.randint(1, 4)):
            first, second = random.choices(list(root.iterdescendants(etree.Element)), k=2)
            if (change := random.randrange(5)) == 0:
                first.clear()
            elif change == 1:
                second.insert(random.randrange(3), deepcopy(first))
            elif change == 2:
                first.tag = etree.QName(first, random.choice(tags))
            elif change == 3:
                first.set(random.choice([*first.attrib, "id", "index"]), random.choice(["", "l1", "²", "9" * 5000]))
            else:
                first.insert(0, etree.Comment("c"))
        (folder / "a.xml").write_bytes(etree.tostring(root))
        try:
            lines = list((page := Page(folder / "a.xml")).lines())
        except ValueError:
            continue
        page.save(folder / "b.xml", {line.id: Reading(str(number), 1.0) for number, line in enumerate(lines)})
        assert [line.text for line in Page(folder / "b.xml").lines()] == list(map(str, range(len(lines))))
        assert len(ids := etree.parse(folder / "b.xml").xpath("//@id")) == len(set(ids))
        saved += 1
    assert saved > 100


def test_real_pages_give_all_their_lines(data, tmp_path):
    for file in (data / "page-xml").glob("*.xml"):
        page = etree.parse(shutil.copy(file, tmp_path)).find("{*}Page")
        size = int(page.get("imageWidth")) // 4, int(page.get("imageHeight")) // 4
        Image.new("L", size, 200).save(tmp_path / page.get("imageFilename"))
    lines = [line for line, _ in loaded(transcribed([tmp_path]), 40, pytest.fail)]
    assert (len(lines), lines[0].text) == (78, "葬三十二")
