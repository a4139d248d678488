"""The XML of a Word file. python-docx would also load its pictures, and refuses one whose link to a picture is dead."""

import posixpath
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

from lxml import etree

from ropewalk.apps.documents.parts import MOST_LINES

LARGEST_UNPACKED = 300_000_000  # bytes
LARGEST_MARKUP = 50_000_000  # bytes; parsed, it takes over ten times as much
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # holds encrypted documents, and those of Word 2003
_SPACES = {
    "w": "http://schemas.openxmlformats.org/wordprocessingml/2006/main",
    "m": "http://schemas.openxmlformats.org/officeDocument/2006/math",
    "mc": "http://schemas.openxmlformats.org/markup-compatibility/2006",
}
_STRICT = {
    "w": b"http://purl.oclc.org/ooxml/wordprocessingml/main",
    "m": b"http://purl.oclc.org/ooxml/officeDocument/math",
}
_WANTED = ("officeDocument", "styles", "numbering", "footnotes", "endnotes", "extended-properties")

W = f"{{{_SPACES['w']}}}"


class Refusal(ValueError):
    """Has a cause to tell, unlike the many ways in which a damaged file fails."""


def select(element: Any, path: str) -> list[Any]:
    return [] if element is None else _compiled(path)(element)


def first(element: Any, path: str, default: Any = None) -> Any:
    return next(iter(select(element, path)), default)


@lru_cache
def _compiled(path: str) -> Any:
    return etree.XPath(path, namespaces=_SPACES, regexp=False, smart_strings=False)


def read_parts(path: Path) -> dict[str, Any]:
    """Their root elements, by the last word of their relationship, such as "footnotes"."""
    with path.open("rb") as file:
        if file.read(4) == _COMPOUND_FILE:
            raise Refusal("is encrypted, or in the old .doc format; save it as .docx without a password")
    with zipfile.ZipFile(path) as archive:
        markup = _markup(archive.infolist())

        def parse(name: str) -> Any:
            member = markup[name]
            with archive.open(member) as file:
                content = file.read(member.file_size)  # or one that understates its size would be unpacked whole
            if content.count(b"<w:p>") + content.count(b"<w:p ") + content.count(b"<w:p/") > MOST_LINES:
                raise Refusal(f"has paragraphs past the limit of {MOST_LINES:,}; split it")
            for prefix, strict in _STRICT.items():
                content = content.replace(strict, _SPACES[prefix].encode())
            return etree.fromstring(content, etree.XMLParser(resolve_entities=False, remove_comments=True))

        def linked(source: str) -> dict[str, str]:
            folder, name = posixpath.split(source)
            links = posixpath.join(folder, "_rels", f"{name}.rels")
            return {
                kind: posixpath.normpath(posixpath.join(folder, link.get("Target"))).lower()
                for link in (parse(links) if links in markup else ())
                if (kind := link.get("Type").rpartition("/")[2]) in _WANTED
            }

        names = linked("/")
        return {kind: parse(name) for kind, name in (linked(names["officeDocument"]) | names).items()}


def _markup(members: list[zipfile.ZipInfo]) -> dict[str, zipfile.ZipInfo]:
    if any(member.flag_bits & 1 for member in members):
        raise Refusal("is encrypted; save a copy without the password")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise zipfile.BadZipFile  # Word knows no others, and zipfile unpacks them without bound
    markup = [member for member in members if member.filename.lower().endswith((".xml", ".rels"))]
    for chosen, limit, what in ((members, LARGEST_UNPACKED, ""), (markup, LARGEST_MARKUP, " of markup")):
        if (total := sum(member.file_size for member in chosen)) > limit:
            raise Refusal(f"unpacks to {total / 1e6:,.0f} MB{what}, past the limit of {limit // 10**6} MB")
    return {"/" + member.filename.replace("\\", "/").lower(): member for member in markup}
