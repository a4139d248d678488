"""A file that cannot be read gets one line, with its name and the cause, before any model is loaded."""

import os
import random
import struct

import docx
import psutil
import pytest
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

from ropewalk.apps.documents import Documents, files
from ropewalk.apps.documents.formats import pdf, pdf_process
from ropewalk.cli import main
from tests.documents.makers import prose, write_pdf, write_word, write_zip


def picture(path):
    Image.new("RGB", (20, 20)).save(path.with_name(".scan.png"))
    return str(path.with_name(".scan.png"))


def scanned_pdf(path, first_page=None):
    canvas = Canvas(str(path))
    if first_page:
        canvas.drawString(72, 700, first_page)
        canvas.showPage()
    canvas.drawImage(picture(path), 0, 0)
    canvas.save()


def blank_pdf(path):
    canvas = Canvas(str(path))
    canvas.showPage()
    canvas.save()


def scanned_word(path):
    document = docx.Document()
    document.add_picture(picture(path))
    document.save(path)


def stating(size):
    """The sizes in the directory decide, so a test need not compress gigabytes."""

    def write(path):
        write_word(path, " " * 3_000_000)
        content = bytearray(path.read_bytes())
        struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 24, size)
        path.write_bytes(content)

    return write


def sparse(size):
    return lambda path: (path.touch(), os.truncate(path, size))


CASES = {
    "missing.txt": (lambda path: None, "does not exist"),
    "empty.txt": (b"", "is empty"),
    "spaces.md": (b"\xef\xbb\xbf \r\n", "is empty"),
    "blank.pdf": (blank_pdf, "is empty"),
    "blank.docx": (lambda path: docx.Document().save(path), "is empty"),
    "noise.txt": (random.Random(0).randbytes(4000), "is not text"),
    "mixed.txt": ("“Café”, she said.\n“Zoë’s.”\n".encode() + b"caf\xe9", "first in line 3"),
    "lines.md": (b"a\n" * 1_000_001, "lines past the limit"),
    "paragraphs.docx": (lambda path: write_word(path, "<w:p/>" * 1_000_001), "paragraphs past the limit"),
    "web.docx": (lambda path: write_word(path, "<w:altChunk/>"), "open it in Word"),
    "~$open.docx": (b"\x06Ingrid", "mark of an open file"),
    "sheet.xlsx": (b"PK", "unknown kind"),
    "old.doc": (b"\xd0\xcf\x11\xe0", "save it as .docx"),
    "words.pdf": (b"plain words", "is broken"),
    "half.pdf": (lambda path: path.write_bytes(write_pdf(path, [prose(0)]).read_bytes()[:700]), "is broken"),
    "words.docx": (b"plain words", "is broken"),
    "other.docx": (lambda path: write_zip(path, {"a.txt": "a"}), "is broken"),
    "locked.pdf": (lambda path: write_pdf(path, [prose(0)], encrypt="secret"), "is encrypted"),
    "locked.docx": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600), "is encrypted"),
    "scan.pdf": (scanned_pdf, "only images"),
    "scan.docx": (scanned_word, "only images"),
    "large.txt": (sparse(21_000_000), "limit of 20 MB"),
    "large.pdf": (sparse(201_000_000), "limit of 200 MB"),
    "bomb.docx": (stating(4_000_000_000), "unpacks to 4,000 MB"),
    "markup.docx": (stating(60_000_000), "limit of 50 MB"),
    "understated.docx": (stating(100), "is broken"),
    "folder": (lambda path: path.mkdir(), "holds no file"),
}


@pytest.mark.parametrize("name", CASES)
def test_one_line_names_the_file_and_the_cause(tmp_path, capfd, name):
    (content, cause), path = CASES[name], tmp_path / name
    content(path) if callable(content) else path.write_bytes(content)
    assert main(["ask", "no/model", str(path), "-q", "Why?"]) == 1
    output, errors = capfd.readouterr()
    assert not output
    assert errors.startswith(f"ropewalk ask: {path}")
    assert cause in errors
    assert errors.count("\n") == 1


def test_limits_on_pages_and_on_all_text_together(tmp_path, monkeypatch):
    monkeypatch.setattr(pdf, "MOST_PAGES", 1)
    with pytest.raises(ValueError, match="has 2 pages"):
        pdf.read_pdf(write_pdf(tmp_path / "a.pdf", ["One.", None, "Two."]), [], abs)
    monkeypatch.setattr(files, "MOST_TEXT", 300)
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(prose(0))
    with pytest.raises(ValueError, match=r"b\.txt brings the text past the limit"):
        Documents([tmp_path / "a.txt", tmp_path / "b.txt"])


def test_what_is_left_out_of_a_folder_is_said(tmp_path):
    for name in ("b.txt", "sub/a.md", "sheet.xlsx", "~$lock.docx", ".git/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("Hemp.")
    scanned_pdf(tmp_path / "c.pdf", first_page="A cover.")
    documents = Documents([tmp_path, tmp_path / "b.txt"])
    assert documents.files == [str(tmp_path / name) for name in ("b.txt", "c.pdf", "sub/a.md")]
    assert [note.rpartition(": ")[2] for note in documents.notes] == ["sheet.xlsx", "page 2"]


def test_a_scan_with_a_stamp_is_said_to_be_unread(tmp_path):
    canvas = Canvas(str(path := tmp_path / "a.pdf"))
    canvas.drawImage(picture(path), 0, 0, 590, 800)
    canvas.drawString(72, 20, "Scanned with a phone")
    canvas.save()
    assert Documents(path).notes == [f"{path}: not read, being only images: page 1"]


def drawn_within_drawn(path):
    """Nine levels that each draw the next ten times."""
    canvas = Canvas(str(path))
    for level in range(9):
        canvas.beginForm(f"level{level}")
        for _ in range(10):
            canvas.doForm(f"level{level - 1}") if level else canvas.drawString(72, 700, "a")
        canvas.endForm()
    canvas.doForm("level8")
    canvas.save()


@pytest.mark.parametrize(("limit", "value", "cause"), [("MOST_MEMORY", 10**8, "memory"), ("MOST_SECONDS", 0.1, "time")])
def test_a_small_pdf_that_grows_without_end_is_stopped(tmp_path, monkeypatch, limit, value, cause):
    drawn_within_drawn(tmp_path / "a.pdf")
    monkeypatch.setattr(pdf_process, limit, value)
    before = set(psutil.Process().children())
    with pytest.raises(ValueError, match=rf"a\.pdf takes {cause} past the limit"):
        Documents(tmp_path / "a.pdf")
    assert set(psutil.Process().children()) <= before
