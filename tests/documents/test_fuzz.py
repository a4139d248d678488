"""Seeded damage and nonsense: each reader gives text or a cause. Set ROPEWALK_FUZZ to multiply the cases."""

import os
import random
import re

import pytest

from ropewalk.apps.documents import Documents
from ropewalk.apps.documents.formats.pdf import read_pdf
from ropewalk.apps.documents.formats.text import read_markdown, read_text
from ropewalk.apps.documents.formats.word import read_word
from ropewalk.apps.documents.passages import cut_passages
from tests.documents.makers import paragraph, prose, word_members, write_pdf, write_zip

TIMES = int(os.environ.get("ROPEWALK_FUZZ", "1"))
WORDS = [
    *["Chapter ", "chapters ", "Section ", "sectıon ", "ſection ", "Part ", "Appendix ", "page ", "§", "Article "],
    *["第", "章", "回", "节", "条", "附录", "卷", "最后", "一", "十", "两", "百", "〇", "、", "至", "和", "。"],
    *["1", "2", "0", "1.1", "1.2", "9999", "٣", "²", "４", "A", "b", "I", "IV", "C", "Ⅳ", "twenty", "one", "fİve"],
    *["first", "last", "2nd", " and ", " to ", " of ", "the ", "under ", "Matter", "RED", "red", "\u0301", "\u2028"],
    *[" ", " ", ".", ". ", ", ", "-", ":", ")", '"', "....", "\t", "\xa0", "\x1c", "\u200b"],
]
MARKS = ["\n", "\n\n", "\n\n", "\n\n", "\f", "# ", "|", "\n---\n", "\n===\n", "```", "> ", "- ", "[a]: b", "<b>", "*"]
VALUES = ["-1", "0", "1", "9", "100000", "9" * 30, "x", "", "%9%0", "upperRoman", "lowerLetter", "chineseCounting"]


def nonsense(chance, pieces, most):
    few = chance.sample(pieces, 8)  # so that they repeat, and make sequences
    return "".join(chance.choices(few + pieces[: chance.choice([0, 999])], k=chance.randint(1, most)))


def test_any_text_has_passages(tmp_path):
    chance, path = random.Random(0), tmp_path / "any"
    for _ in range(200 * TIMES):
        text = "".join(nonsense(chance, WORDS, 4) + chance.choice(MARKS) for _ in range(chance.randint(1, 12)))
        path.write_text(f"{text}\n\nThe end.", "utf-8")
        for read in (read_text, read_markdown):
            assert cut_passages("", read(path))[-1].text.endswith("The end."), text


def test_any_question_cites_only_what_is_there(manual):
    chance, documents, text = random.Random(0), Documents(manual), manual.read_text("utf-8")
    for _ in range(300 * TIMES):
        question = nonsense(chance, WORDS, 12) + "?"
        assert all(source.quote in text for source in documents.sources(question)), question


def test_matching_a_long_question_ends(manual):
    """Where a pattern can match in two ways, these take for ever."""
    documents = Documents(manual)
    for piece in ("first", "twenty-first", "last", "1", "1.", "第一", "one", "a", "最后", " "):
        for joint in (", ", " and ", ", and ", "-", " to ", "、", " 至 "):
            assert documents.find(f"section 1.1 {(piece + joint) * 100}?").parts


def outcomes(read, write, cases):
    """`write` makes a damaged file from a random generator."""
    chance, causes, texts = random.Random(0), set(), 0
    for _ in range(cases * TIMES):
        path = write(chance)
        try:
            blocks = read(path)
        except ValueError as error:
            causes.add(str(error))
        else:
            texts += bool(cut_passages("", blocks))
    assert texts
    assert causes
    assert all(cause.startswith(("is ", "has ", "holds ", "unpacks ")) for cause in causes), causes


def overwrite(chance, path, sound):
    at = chance.randrange(len(sound))
    path.write_bytes(sound[:at] + chance.randbytes(size := chance.choice([1, 4, 30])) + sound[at + size :])
    return path


def swap(chance, text, pattern, values):
    return re.sub(pattern, lambda match: chance.choice(values) if chance.random() < 0.04 else match[0], text)


@pytest.mark.parametrize("damage", ["bytes", "values"])
def test_damaged_word_files(tmp_path, damage):
    listed = '<w:pStyle w:val="1"/><w:numPr><w:ilvl w:val="0"/><w:numId w:val="1"/></w:numPr>'
    cell = f'<w:tc><w:tcPr><w:gridSpan w:val="2"/></w:tcPr>{paragraph("Hemp", listed)}</w:tc>'
    members = word_members(
        f"{paragraph('Terms', listed)}{paragraph(prose(0))}<w:tbl><w:tr>{cell * 2}</w:tr></w:tbl>" * 2,
        styles='<w:style w:styleId="1"><w:basedOn w:val="1"/><w:pPr><w:outlineLvl w:val="0"/></w:pPr></w:style>',
        numbering='<w:abstractNum w:abstractNumId="1"><w:lvl w:ilvl="0"><w:start w:val="1"/><w:numFmt w:val="x"/>'
        '<w:lvlText w:val="%1"/></w:lvl></w:abstractNum><w:num w:numId="1"><w:abstractNumId w:val="1"/>'
        '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="3"/></w:lvlOverride></w:num>',
    )
    sound = write_zip(path := tmp_path / "a.docx", members).read_bytes()

    def write(chance):
        if damage == "bytes":
            return overwrite(chance, path, sound)
        return write_zip(path, {name: swap(chance, text, r'(?<==")[%\w]+', VALUES) for name, text in members.items()})

    outcomes(read_word, write, 150)


def test_damaged_pdfs(tmp_path):
    items = [(18, "1 Fibres"), prose(0), [["a", "b"], ["c", "d"]]]
    sound = write_pdf(path := tmp_path / "a.pdf", items, pageCompression=0).read_bytes()

    def write(chance):
        if chance.random() < 0.5:
            return overwrite(chance, path, sound)
        numbers = [b"0", b"-1", b"0.0001", b"2000000000", b"9" * 38 + b".0"]
        path.write_bytes(swap(chance, sound, rb"(?<=\s)[\d.]+(?= )", numbers))
        return path

    outcomes(lambda path: read_pdf(path, [], abs), write, 80)
