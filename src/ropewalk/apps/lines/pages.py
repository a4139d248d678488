"""PAGE XML: cuts its lines from the page's image, and writes their text into a copy."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from datetime import datetime, timezone
from functools import lru_cache, partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from lxml import etree
from PIL import Image, ImageDraw

from ropewalk._files import write_whole
from ropewalk.apps._pictures import read_image
from ropewalk.apps.lines.decoding import Reading
from ropewalk.apps.lines.line import Line, written

_LARGEST_FILE = 50_000_000  # bytes; a page with the outline of every glyph has under 5 MB
_AFTER_TEXT = ("TextStyle", "UserDefined", "Labels")  # in the schema's order of children


class Page:
    def __init__(self, file: str | os.PathLike[str]) -> None:
        self.file, path = os.fspath(file), Path(os.path.expanduser(file))
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is over {_LARGEST_FILE // 10**6} MB, too large for one page")
        try:
            self._tree = etree.fromstring(path.read_bytes(), etree.XMLParser(resolve_entities=False)).getroottree()
        except etree.XMLSyntaxError as error:
            raise ValueError(f"it is not well-formed XML: {error.msg}") from None
        if self._tree.docinfo.internalDTD is not None:
            raise ValueError("it has a DOCTYPE, which PAGE XML does not use; remove that")
        self._page = self._tree.find("{*}Page")
        if etree.QName(self._tree.getroot()).localname != "PcGts" or self._page is None:
            raise ValueError("it is not PAGE XML, which has a Page inside a PcGts")
        if any(each.find(".//{*}TextLine") is not None for each in self._page.iter("{*}TextLine", "{*}TextEquiv")):
            raise ValueError("it has a TextLine inside another, or inside a text; put each in a TextRegion")
        if (image := _find_image(path.parent, self._page.get("imageFilename", ""))) is None:
            raise ValueError(f"its image {self._page.get('imageFilename')!r} is not beside it or in the folder above")
        self._image_path = image

    def lines(self) -> Iterator[Line]:
        """In the order of the file. A line without an id has its number for one."""
        size = self._declared_size()
        image = _grey(self._image_path, self._image_path.stat().st_mtime_ns)
        scale = image.width / size[0] if size else 1.0
        if size and abs(size[1] * scale - image.height) > max(2, 0.005 * image.height):
            raise ValueError(
                f"it describes {size[0]} x {size[1]} pixels, but its image is {image.width} x {image.height}"
            )
        for name, element in _named_lines(self._page).items():
            cut = partial(_cut, self._image_path, scale, _points(element, "Coords"), _points(element, "Baseline"))
            yield Line(self.file, cut, written(_text(element)), id=name)

    def _declared_size(self) -> tuple[int, int] | None:
        sides = [self._page.get(side, "").strip() for side in ("imageWidth", "imageHeight")]
        return (int(sides[0]), int(sides[1])) if all(re.fullmatch("[1-9][0-9]{0,8}", each) for each in sides) else None

    def save(self, file: str | os.PathLike[str], readings: Mapping[str, Reading]) -> None:
        """A copy with the `readings`, by the ids that `lines` gives. The other lines keep their text."""
        tree, path = deepcopy(self._tree), Path(os.path.expanduser(file))
        page, regions = tree.find("{*}Page"), dict[Any, None]()
        for name, element in _named_lines(page).items():
            if reading := readings.get(name):
                for word in element.findall("{*}Word"):  # which would spell the old text
                    element.remove(word)
                _set_text(element, reading.text, conf=f"{reading.confidence:.4f}")
                regions[element.getparent()] = None
        for region in (each for each in regions if etree.QName(each).localname == "TextRegion"):
            _set_text(region, "\n".join(map(_text, region.findall("{*}TextLine"))))
        if _find_image(path.parent, page.get("imageFilename")) != self._image_path:
            page.set("imageFilename", Path(os.path.relpath(self._image_path, path.parent.resolve())).as_posix())
        _date(tree.getroot())
        _mend_ids(tree.getroot())
        write_whole(path, etree.tostring(tree, encoding="UTF-8", xml_declaration=True) + b"\n")


def _named_lines(page: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for number, element in enumerate(page.iter("{*}TextLine"), 1):
        name = element.get("id") or str(number)
        while name in named:
            name += f"_{number}"
        named[name] = element
    return named


def _find_image(folder: Path, name: str) -> Path | None:
    """Editors keep the XML beside its image or in a folder below it, and may name a path on another machine."""
    given, folder = PureWindowsPath(name), folder.resolve()
    places = [place / each for each in (given.as_posix(), given.name) for place in (folder, folder.parent)]
    return next((place.resolve() for place in places if os.path.isfile(place)), None)


@lru_cache(maxsize=1)  # lines come page by page
def _grey(path: Path, modified: int) -> Image.Image:
    try:
        return read_image(path).convert("L")
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None


def _points(line: Any, name: str) -> str:
    if (element := line.find("{*}" + name)) is None:
        return ""
    return element.get("points") or " ".join(f"{each.get('x')},{each.get('y')}" for each in element.findall("{*}Point"))


def _parse(points: str) -> np.ndarray:
    try:
        parsed = np.array(points.replace(",", " ").split(), float).reshape(-1, 2)
        if (abs(parsed) < 1e9).all():
            return parsed
    except ValueError:
        pass
    raise ValueError(f"its points {points[:40]!r} are not pairs of numbers")


def _cut(path: Path, scale: float, coords: str, baseline: str) -> Image.Image:
    """The line, turned so that its baseline is upright, on blank paper outside its outline."""
    page, outline, base = _grey(path, path.stat().st_mtime_ns), _parse(coords) * scale, _parse(baseline)
    if len(outline) < 2:
        raise ValueError("it has no outline (Coords)")
    if len(outline) == 2:
        outline = np.array([outline[0], (outline[1, 0], outline[0, 1]), outline[1], (outline[0, 0], outline[1, 1])])
    outline = outline.clip(0, page.size)
    across, down = base[-1] - base[0] if len(base) else (0, 0)
    angle = math.atan(across / down) if abs(across) < 0.5 * abs(down) else 0.0
    turn = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    upright = outline @ turn
    corner, size = upright.min(0), tuple(np.ptp(upright, axis=0).round().astype(int).tolist())
    if min(size) < 2:
        raise ValueError("its outline is empty, or lies outside the image")
    matrix = np.column_stack((turn, turn @ corner)).ravel().tolist()
    line = page.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    ImageDraw.Draw(inside := Image.new("1", size)).polygon((upright - corner).ravel().tolist(), 1)
    paper = int(np.searchsorted(shares := np.cumsum(line.histogram(inside)), 0.65 * shares[-1]))
    return Image.composite(line, Image.new("L", size, paper), inside)


def _text(element: Any) -> str:
    """Of several readings, the one with the lowest index counts. A line without any is spelled by its words."""
    readings = element.findall("{*}TextEquiv")
    readings.sort(key=lambda each: int(index) if re.fullmatch("[0-9]{1,9}", index := each.get("index", "")) else 10**9)
    unicode = readings[0].find("{*}Unicode") if readings else None
    text = "" if unicode is None else "".join(unicode.itertext())
    return text or "".join(map(_text, element.findall("{*}Word") or element.findall("{*}Glyph")))


def _add(parent: Any, name: str, before: tuple[str, ...], **attributes: str) -> Any:
    child = etree.SubElement(parent, etree.QName(etree.QName(parent).namespace, name), attributes)
    later = [each for each in parent.iterchildren(etree.Element) if etree.QName(each).localname in before]
    if later:
        later[0].addprevious(child)
    return child


def _set_text(element: Any, text: str, **attributes: str) -> None:
    for old in element.findall("{*}TextEquiv"):
        element.remove(old)
    # A region has its UserDefined and Labels before its lines.
    before = _AFTER_TEXT if etree.QName(element).localname == "TextLine" else _AFTER_TEXT[:1]
    _add(_add(element, "TextEquiv", before, **attributes), "Unicode", ()).text = text


def _date(root: Any) -> None:
    """Notes the change. The schema needs all three elements, which some editors leave out."""
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    if (metadata := root.find("{*}Metadata")) is None:
        metadata = _add(root, "Metadata", ("Page",))
    later: tuple[str, ...] = ("Comments", "UserDefined", "MetadataItem", "TranskribusMetadata")
    for name, text in (("LastChange", now), ("Created", now), ("Creator", "ropewalk")):
        if metadata.find("{*}" + name) is None:
            _add(metadata, name, later).text = text
        later += (name,)
    metadata.find("{*}LastChange").text = now


def _mend_ids(root: Any) -> None:
    """The schema's ids are unique XML names, so the bare numbers that some editors write get an underscore in front."""
    holders = [each for each in root.iter(etree.Element) if "id" in each.attrib or each.tag.endswith("TextLine")]
    taken, renamed = {each.get("id") for each in holders}, dict[str, str]()
    for number, element in enumerate(holders):
        old = new = element.get("id", "")
        if old in renamed or not re.fullmatch(r"[^\W\d][\w.-]*", old):
            new = "_" + re.sub(r"[^\w.-]", "_", old)
            while new in taken:
                new += f"_{number}"
            taken.add(new)
            element.set("id", new)
        renamed.setdefault(old, new)
    for element in root.xpath("//*[@regionRef]"):
        element.set("regionRef", renamed.get(element.get("regionRef"), element.get("regionRef")))
