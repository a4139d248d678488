"""Each kind of file keeps its text, pages, headings and tables."""

import re

import docx
import pypdfium2 as pdfium
import pytest
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree
from reportlab.pdfgen.canvas import Canvas

from ropewalk.apps.documents import Documents
from ropewalk.apps.documents.formats.text import read_markdown, read_text
from ropewalk.apps.documents.numbering import read_number, write_number
from ropewalk.apps.documents.parts import size, squash
from ropewalk.apps.documents.passages import cut_passages, write_out
from tests.documents.makers import (
    markup,
    numbered_word_document,
    paragraph,
    prose,
    put_in_list,
    word_members,
    write_pdf,
    write_word,
    write_zip,
)

BODY = prose(0)


def outline(documents):
    paths = (" > ".join(heading.title for heading in passage.headings) for passage in documents.passages)
    return list(dict.fromkeys(filter(None, paths)))


def text_of(documents):
    return "\n\n".join(passage.text for passage in documents.passages)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CHAPTER I: BED\n\n@\n\nChapter 2 tells of it.\n\nChapter Two\n\n@", ["CHAPTER I: BED", "Chapter Two"]),
        ("I\n\nTHE PINES\n\n@\n\nYOURS, ANN\n\n@\n\nII\n\nTHE WOODS\n\n@", ["I. THE PINES", "II. THE WOODS"]),
        ("Chapter 1. Bed\n@\nChapter 2. Bath\n@", ["Chapter 1. Bed", "Chapter 2. Bath"]),
        ("Chapter 1\nChapter 2\n\nChapter 1\n\n@\n\nChapter 2\n\n@", ["Chapter 1", "Chapter 2"]),
        ("Part 1\n\nChapter 1\n\n@\n\nPart 2\n\nChapter 1\n\n@", ["Part 1 > Chapter 1", "Part 2 > Chapter 1"]),
        ("第一回 开场\n他来了。\n第一回中已说过，此处不提。\n第二回收场\n他走了。", ["第一回 开场", "第二回收场"]),
        (
            "第一章 总则\n第一条 为了公平，订立本约。\n第二条 双方遵守。",
            ["第一章 总则 > 第一条", "第一章 总则 > 第二条"],
        ),
        ("一、范围\n\n他来了。\n\n二、要求\n\n他走了。", ["一、范围", "二、要求"]),
        ("1. Terms\n1.1 @\n1.2 @\n2. Fees\n2.1 @", ["1. Terms > 1.1", "1. Terms > 1.2", "2. Fees > 2.1"]),
        ("1.1 Hemp\n1.2 Tar\n\n1.1 Hemp\n\n@\n\n1.2 Tar\n\n@", ["1.1 Hemp", "1.2 Tar"]),
        ("CHAPTER\n\nONE\n\nBED\n\n@\n\nCHAPTER\n\nTWO\n\n@", ["CHAPTER ONE BED", "CHAPTER TWO"]),
        ("1.1.1 sudo\n\n@\n\n1.1.2 tmpfs\n\n@", ["1.1.1 sudo", "1.1.2 tmpfs"]),
        ("Guide\n=====\n@\n\nUse\n---\n@", ["Guide", "Guide > Use"]),
        ("SAFETY\n\n@\n\nUPKEEP\n\n@", ["SAFETY", "UPKEEP"]),
        ("@\n\n1. Buy hemp\n2. Comb it\n3. Spin it\n\n@\n\n3.5 million ropes\n\n@\n\n1908\n\n@", []),
    ],
)
def test_headings_of_plain_text(read, text, expected):
    assert outline(read(text.replace("@", BODY))) == expected


def test_contents_without_page_numbers_are_not_the_sections(read):
    work = f"1.1 Hemp\n1.2 Tar\n\n1.1 Hemp\n\n{BODY}\n\n1.2 Tar\n\n{BODY}\n\n"
    for copies in (1, 2):
        documents = read(work * copies)
        parts = documents.find("What does section 1.1 say?").parts
        assert [documents.passages[part.passages[0]].text for part in parts] == [BODY] * copies


def test_markdown(read):
    rows = "".join(f"| rope {n} | {n} metres |\n" for n in range(90))
    documents = read(
        "--- \nlast-title: Notes\n--- \n# The *first* `one`\n```\n# a comment\n\nChapter 9\n```\n\n"
        f"Lengths\n-------\n| name | length |\n|---|---|\n{rows}\n[^1]: footnote\n",
        "notes.md",
    )
    assert outline(documents) == ["The first one", "The first one > Lengths"]
    assert "[^1]: footnote" in text_of(documents)
    found = documents.find("How long is rope 77?")
    assert documents.cite(found)[0].quote == "| rope 77 | 77 metres |"
    place = found.matches[0]
    assert "| name | length |" in next(write_out([(place, documents.passages[place])], name_files=False))


PIECES = [
    "Chapter 1",
    "Chapter 2",
    "II",
    "1.1 ",
    "1.2",
    "2. ",
    "# ",
    "第一回 ",
    "RED",
    "red. ",
    "他走了。",
    "|",
    "---",
    "```",
]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*PIECES, "\n", "\n\n", "\n\n", " ", "\f", "x" * 1100, BODY * 5]), max_size=25))
def test_no_text_is_lost_and_passages_are_short(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_text("".join(pieces), "utf-8")
    for reader in (read_text, read_markdown):
        passages = cut_passages("", reader(path))
        written = re.sub(r"\[page \d+\]", "", "".join(write_out(enumerate(passages), name_files=False)))
        assert squash(written) == squash("".join(pieces))
        assert all(0 < size(passage.text) < 1600 for passage in passages if not passage.headings)


ENGLISH = "Chapter 1\n\nThe café’s rope costs £5 — “too much”, said Zoë.\nShe left.\n\nChapter 2\n\nIt rained.\n"
SIMPLIFIED = "第一章 绳子\n\n这家工厂每天生产三百米绳子，主要卖给港口的船只。\n\n第二章 价格\n\n每米五元。\n"
TRADITIONAL = "第一章 繩子\n\n這家工廠每天生產三百公尺繩子，主要賣給港口的船隻。\n\n第二章 價格\n\n每公尺五元。\n"


@pytest.mark.parametrize("name", ["file.txt", "FILE.MD"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, encoding) for text in (ENGLISH, SIMPLIFIED) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        *((text, "cp1252") for text in (ENGLISH, "A café.", "It’s 5 °C, naïve.")),
        (SIMPLIFIED, "gbk"),
        (TRADITIONAL, "cp950"),
    ],
    ids=lambda value: value[:9].encode("ascii", "ignore").decode(),
)
def test_text_as_windows_saves_it(read, name, text, encoding):
    clean, saved = read(text, name), read(text.replace("\n", "\r\n").encode(encoding), name)
    assert (text_of(saved), outline(saved)) == (text_of(clean), outline(clean))
    assert text.split()[-1] in text_of(saved)


def test_form_feeds_are_pages(read):
    assert [(each.page, each.text) for each in read("Hemp.\f\fTar.").passages] == [(1, "Hemp."), (3, "Tar.")]


def test_numbers_are_read_as_they_are_written():
    for style in ("upperRoman", "lowerRoman", "chineseCounting", "decimalZero"):
        assert all(read_number(write_number(value, style)) == str(value) for value in range(1, 50))
    assert [write_number(*each) for each in [(49, "upperRoman"), (20, "chineseCounting"), (28, "lowerLetter")]] == [
        "XLIX",
        "二十",
        "bb",
    ]


def test_pdf(tmp_path):
    table = [["Fibre", "Strength"], ["Hemp", "550 MPa"], ["Sisal", "400 MPa"]]
    items = [
        *[(18, "Contents"), "1 Fibres 2", "1.1 Strength 2", "2 Laying 3", None],
        *[(18, "1 Fibres"), prose(1, 9), (14, "1.1 Strength"), table, "A line after it.", None],
        *[(18, "2 Laying"), prose(2), (14, "A heading " + "that goes on " * 9 + "and ends"), prose(3)],
    ]
    documents = Documents(write_pdf(tmp_path / "a.pdf", items))
    assert outline(documents) == [
        "Contents",
        "1 Fibres",
        "1 Fibres > 1.1 Strength",
        "2 Laying",
        f"2 Laying > {items[-2][1]}",
    ]
    assert [each.page for each in documents.passages if each.text == prose(1, 9)] == [2]
    assert text_of(documents).count("Ropeworks handbook") == 1
    assert documents.passages[-1].text == prose(3)  # without the page's number
    source = documents.sources("What is the strength of sisal?")[0]
    assert (source.page, source.heading, source.quote) == (2, "1 Fibres > 1.1 Strength", "| Sisal | 400 MPa |")


def test_chinese_pdf_has_no_spaces_at_line_ends(tmp_path):
    body = "这家工厂每天生产三百米绳子并卖给港口的船只" * 6 + "。"
    items = [(16, "第一章 绳子"), body, None, (16, "附录A 价格"), "每米五元。"]
    documents = Documents(write_pdf(tmp_path / "a.pdf", items, font="STSong-Light"))
    assert body in text_of(documents)
    assert [(each.page, each.quote) for each in documents.sources("附录A讲了什么？")] == [(2, "每米五元。")]


def test_pdf_with_only_bold_headings(tmp_path):
    items = ["<b>1. Terms</b>", BODY, "<b>2. Fees</b>", f"2.1 {BODY}", f"2.2 {BODY}"]
    assert outline(Documents(write_pdf(tmp_path / "a.pdf", items))) == ["1. Terms", "2. Fees > 2.1", "2. Fees > 2.2"]


def test_pdf_columns_are_read_one_after_the_other(tmp_path):
    canvas, columns = (
        Canvas(str(tmp_path / "a.pdf")),
        [[prose(f"{x}{y}", 1)[:30].strip() for y in range(5)] for x in (0, 1)],
    )
    for x, lines in enumerate(columns):
        for y, line in enumerate(lines):
            canvas.drawString(72 + 250 * x, 700 - 14 * y, line)
    canvas.save()
    assert text_of(Documents(tmp_path / "a.pdf")).split() == " ".join(columns[0] + columns[1]).split()


@pytest.mark.parametrize("place", ["turned", "upside down", "moved"])
def test_a_pdf_page_reads_the_same_however_it_is_placed(tmp_path, place):
    path = write_pdf(tmp_path / "a.pdf", [(18, "1 Fibres"), BODY, [["Fibre", "MPa"], ["Hemp", "550"]], prose(1)])
    source, placed = pdfium.PdfDocument(path), pdfium.PdfDocument.new()
    form, matrix = source.page_as_xobject(0, placed).as_pageobject(), pdfium.PdfMatrix()
    turn = {"turned": 90, "upside down": 180}.get(place, 0)
    matrix = matrix.rotate(turn, ccw=True).translate(*[500 * (place == "moved")] * 2)
    form.transform(matrix)
    page = placed.new_page(1, 1)
    page.insert_obj(form)
    page.set_mediabox(*matrix.on_rect(*source[0].get_bbox()))
    page.set_rotation(turn)
    page.gen_content()
    placed.save(tmp_path / "b.pdf")
    plain, read = Documents(path), Documents(tmp_path / "b.pdf")
    assert (text_of(read), outline(read)) == (text_of(plain), outline(plain))
    assert "| Hemp | 550 |" in text_of(read)


def test_pdf_words_broken_at_line_ends_are_mended(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", ["Good rope needs man-<br/>agement of its hand-<br/>laid yarn, laid by hand."])
    assert "management of its hand-laid yarn" in text_of(Documents(path))


def test_a_running_head_does_not_start_its_chapter_again(tmp_path):
    items = [(18, "1 Fibres"), prose(0), None, prose(1), (14, "1.1 Hemp"), prose(2)]
    documents = Documents(write_pdf(tmp_path / "a.pdf", items, head="Chapter 1: Fibres"))
    assert outline(documents) == ["1 Fibres", "1 Fibres > 1.1 Hemp"]


def test_word_numbers_tables_changes_and_notes(tmp_path):
    document = numbered_word_document()
    for level, title in [(1, "Fibres"), (2, "Hemp"), (2, "Flax"), (1, "Laying"), (2, "Twist")]:
        document.add_heading(title, level)
        document.add_paragraph(f"About {title}.")
    put_in_list(document.add_heading("Prices", 1)._p, 91, 0)
    table = document.add_table(2, 3)
    table.cell(0, 0).merge(table.cell(0, 1)).text, table.cell(0, 2).text = "Kind", "Price"
    for cell, text in zip(table.rows[1].cells, ("Sisal", "raw", "7"), strict=True):
        cell.text = text
    changed = (
        "<w:sdt><w:sdtContent><w:p><w:r><w:t>Pay in </w:t></w:r><w:del><w:r><w:delText>ten</w:delText></w:r></w:del>"
        '<w:ins><w:r><w:t>six</w:t></w:r></w:ins><w:r><w:t> days.</w:t><w:footnoteReference w:id="2"/></w:r></w:p>'
        "</w:sdtContent></w:sdt>"
    )
    document.element.body.insert(-1, markup(changed))
    notes = markup(
        '<w:footnotes><w:footnote w:id="2"><w:p><w:r><w:t>Weekdays.</w:t></w:r></w:p></w:footnote></w:footnotes>'
    )
    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/footnotes"
    document.part.relate_to(
        Part(PackURI("/word/footnotes.xml"), "text/xml", etree.tostring(notes), document.part.package), kind
    )
    document.save(tmp_path / "a.docx")
    documents = Documents(tmp_path / "a.docx")
    assert outline(documents) == [
        *["1 Fibres", "1 Fibres > 1.1 Hemp", "1 Fibres > 1.2 Flax"],
        *["2 Laying", "2 Laying > 2.1 Twist", "Appendix A Prices"],
    ]
    assert (
        documents.passages[-1].text == "| Kind |  | Price |\n| Sisal | raw | 7 |\n\nPay in six days.\n\nNote: Weekdays."
    )


@pytest.mark.parametrize("is_strict", [False, True])
def test_word_shows_what_a_reader_sees(tmp_path, is_strict):
    listed = '<w:outlineLvl w:val="0"/><w:numPr><w:numId w:val="1"/></w:numPr>'
    hidden = "<w:r><w:rPr><w:vanish/></w:rPr><w:t>Hidden.</w:t></w:r>"
    ruby = "<w:r><w:ruby><w:rt><w:r><w:t>shéng</w:t></w:r></w:rt>"
    ruby += "<w:rubyBase><w:r><w:t>绳</w:t></w:r></w:rubyBase></w:ruby></w:r>"
    body = [paragraph("Terms", listed), paragraph("Hemp ", after=hidden + ruby)]
    body += [paragraph("", f"{listed}<w:rPr><w:del/></w:rPr>"), paragraph("Fees", listed), paragraph("Tar.")]
    numbering = (  # as for a list style
        '<w:abstractNum w:abstractNumId="0"><w:numStyleLink w:val="S"/></w:abstractNum>'
        '<w:abstractNum w:abstractNumId="1"><w:styleLink w:val="S"/><w:lvl w:ilvl="0"><w:lvlText w:val="%1."/></w:lvl>'
        '</w:abstractNum><w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    )
    members = word_members("".join(body), numbering=numbering)
    spaces = "schemas.openxmlformats.org/wordprocessingml/2006", "purl.oclc.org/ooxml/wordprocessingml"
    members = {name: text.replace(*spaces) if is_strict else text for name, text in members.items()}
    documents = Documents(write_zip(tmp_path / "a.docx", members))
    assert (outline(documents), text_of(documents)) == (["1. Terms", "2. Fees"], "Hemp 绳\n\nTar.")


def test_what_a_file_holds_once_is_not_repeated(tmp_path, read):
    body = paragraph("Hemp.", after='<w:r><w:footnoteReference w:id="1"/></w:r>' * 3)
    path = write_word(tmp_path / "a.docx", body, footnotes=f'<w:footnote w:id="1">{paragraph("Raw.")}</w:footnote>')
    assert text_of(Documents(path)) == "Hemp.\n\nNote: Raw."
    assert outline(read(f"{prose(0, 9)}\n---\n\n{BODY}", "rule.md")) == []


def test_word_with_only_bold_headings(tmp_path):
    document = docx.Document()
    for title in ("Safety", "Upkeep"):
        document.add_paragraph().add_run(title).bold = True
        document.add_paragraph("Mind the ").add_run("hook").bold = True
    document.save(tmp_path / "a.docx")
    assert outline(Documents(tmp_path / "a.docx")) == ["Safety", "Upkeep"]


@pytest.mark.parametrize(("stated", "pages"), [(3, [1, 2, 3]), (4, [None])])
def test_word_pages_are_given_only_if_they_add_up(tmp_path, stated, pages):
    document = docx.Document()
    document.add_paragraph("Hemp.")
    document.add_page_break()
    for text in ("Flax.", "Tar."):
        document.add_paragraph(text).runs[0]._r.insert(0, markup("<w:lastRenderedPageBreak></w:lastRenderedPageBreak>"))
    part = next(part for part in document.part.package.iter_parts() if part.partname == "/docProps/app.xml")
    part._blob = re.sub(rb"<Pages>\d+", b"<Pages>%d" % stated, part.blob)
    document.save(tmp_path / "a.docx")
    assert [passage.page for passage in Documents(tmp_path / "a.docx").passages] == pages
