"""Finding the place, with no model."""

import os

import pytest

from bench.documents import places, xquad
from ropewalk.apps.documents import Documents
from tests.documents.makers import prose

needs_data = pytest.mark.skipif("ROPEWALK_DATA" not in os.environ, reason="ROPEWALK_DATA is not set")


def named(documents, question):
    return sorted(part.name for part in documents.find(question).parts)


@pytest.mark.parametrize(
    ("question", "starts"),
    [
        ("What does section 4.2 say about recovery?", ["4.2"]),
        ("How does appendix A differ from chapter 3?", ["3", "Appendix"]),
        ("what is in appendix a", ["Appendix"]),
        ("Compare Sections 1.1, 2.2 and 5.1.", ["1.1", "2.2", "5.1"]),
        ("Summarise chapters 2-4", ["2", "3", "4"]),
        ("chapters two through four", ["2", "3", "4"]),
        ("Is Chapter IV like the second chapter?", ["2", "4"]),
        ("What of the first and last chapters?", ["1", "5"]),
        ("Explain §3.1.", ["3.1"]),
        ("What does 2.1 say?", ["2.1"]),
        ("I read section 2 and I wonder why.", ["2"]),
        ("What is in the section on prices?", ["Appendix"]),
        ("What does the Topic3 chapter say?", ["3"]),
        ("第４．２节讲了什么？", ["4.2"]),
        ("附录A和第三章有什么不同？", ["3", "Appendix"]),
        ("第二至四章", ["2", "3", "4"]),
        ("最后一章呢？", ["5"]),
        ("请问section 3.2的内容", ["3.2"]),
        ("In which chapter do they first meet?", []),
        ("What changed in version 2.1?", []),
        ("Was it sold to 4.2 million people?", []),
        ("What is the first part of the process?", []),
        ("Which is the part a user sees?", []),
        ("What are the prices?", []),
        ("The first, second, and last chapters", ["1", "2", "5"]),
        ("last, " * 60, []),
        ("sectıon 3", []),
    ],
)
def test_parts_that_a_question_names(manual, question, starts):
    documents = Documents(manual)
    assert [name.split()[0] for name in named(documents, question)] == starts
    assert documents.find(question).notes == []


def test_each_named_part_is_a_source_and_an_absent_one_is_said(manual):
    documents = Documents(manual)
    question = "Which of sections 1.1, 2.2, 3.1, 4.1 and 9.9 has the kettle?"
    headings = [source.heading.split(" > ")[1] for source in documents.sources(question)]
    assert headings == [f"{number} Matter" for number in ("2.2", "1.1", "3.1", "4.1")]
    assert documents.find(question).notes == ["no heading for section 9.9 was found in the documents"]


def test_what_a_named_part_never_mentions_is_sought_elsewhere(manual):
    sources = Documents(manual).sources("How does appendix A compare with the kettle?")
    assert [source.quote for source in sources] == ["Flax costs less.", "The kettle holds forty litres."]
    assert len(Documents(manual).sources("What does appendix A say about the kettle?")) == 1


def test_pages(read):
    documents = read("\f".join(map(prose, range(6))))
    assert named(documents, "What is on pages 2 to 4 and the last page?") == [f"page {n}" for n in (2, 3, 4, 6)]
    assert named(documents, "p. 5, 第1页") == ["page 1", "page 5"]


def test_a_file_or_an_outer_part_says_which_is_meant(tmp_path):
    for name in ("old_lease", "new_lease"):
        chapters = (f"Part {part}\n\nChapter {n}\n\n{name} {part}{n}." for part in (1, 2) for n in (1, 2))
        (tmp_path / f"{name}.txt").write_text("\n\n".join(chapters))
    documents = Documents(tmp_path)
    assert len(documents.sources("Summarise chapter 1")) == 4
    assert len(documents.sources("What is new in chapter 1?")) == 2
    assert documents.find("What is new in chapter 1?").notes[0].startswith("4 parts have that number")
    assert [each.quote for each in documents.sources("chapter 1 of part 2 in the old lease")] == ["old_lease 21."]
    assert [each.quote for each in documents.sources("chapters 1 and 2 of part 2 in old_lease.txt")] == [
        "old_lease 21.",
        "old_lease 22.",
    ]


def test_search_knows_word_forms_accents_and_chinese(read):
    facts = ["Zoë was tarring the cables.", "仓库的钥匙放在花盆下面。"]
    documents = read("\n\n".join(f"{prose(n, 7)} {fact}" for n, fact in enumerate(["", *facts, "仓库很大。"])))
    questions = ["Who tarred a cable?", "What did Zoe do?", "仓库钥匙在哪里？"]
    assert [documents.sources(question)[0].quote for question in questions] == [facts[0], *facts]
    assert documents.sources("Quantum?") == []


def test_text_without_any_word_can_be_searched(read):
    assert read("... the !!!").sources("the?") == []


@needs_data
@pytest.mark.parametrize("language", ["en", "zh"])
def test_xquad_paragraphs(tmp_path, language):
    documents = Documents(xquad.write_document(tmp_path, language, "all"))
    hits = places.paragraph_hits(documents, xquad.questions(language, "report")[:200])
    assert sum(map(any, hits)) >= 190


@needs_data
def test_sections_of_the_real_documents():
    assert places.missed_sections() == []


@needs_data
@pytest.mark.parametrize(("name", "chapters"), [("hongloumeng", 120), ("katrine", 28), ("news-from-nowhere", 32)])
def test_chapters_of_the_real_books(name, chapters):
    path = xquad.data() / "books" / f"{name}.txt"
    passages, text = Documents(path).passages, path.read_text("utf-8")
    headings = dict.fromkeys(heading for passage in passages for heading in passage.headings)
    assert [each.number for each in headings if each.number] == [str(n + 1) for n in range(chapters)]
    assert all(part in text for passage in passages[::10] for part in passage.text.split("\n\n"))


def test_a_file_may_be_named_by_part_of_its_name(tmp_path):
    for name in ("acme-storage-whitepaper-v2", "acme-sbom-quality-guide"):
        (tmp_path / f"{name}.md").write_text(f"# 1 Scope\n\nOf {name}.")
    sources = Documents(tmp_path).sources("Summarise section 1 of the SBOM guide")
    assert [source.quote for source in sources] == ["Of acme-sbom-quality-guide."]


def test_simplified_and_traditional_characters_match(read):
    documents = read(f"{prose(0, 7)}\n\n{prose(1, 7)} 倉庫鑰匙。\n\n{prose(2, 7)} 绳厂关门。")
    assert [documents.sources(question)[0].quote for question in ("仓库", "繩廠")] == ["倉庫鑰匙。", "绳厂关门。"]
