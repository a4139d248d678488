"""Ruled tables: PDFium gives the rules, and pdfplumber the cells between them."""

from collections.abc import Iterator
from ctypes import c_float, c_int
from itertools import islice
from typing import Any

from pypdfium2 import PdfMatrix, raw

Box = tuple[float, float, float, float]  # left, bottom, right, top

RULE = 3  # points; anything thicker is a fill
# A page with more is a drawing, in which a search for tables would take minutes.
_MOST_PATHS, _MOST_SEGMENTS, _MOST_CROSSINGS = 10_000, 50_000, 5000


def find_tables(page: Any, upright: PdfMatrix) -> list[tuple[Box, list[list[Box | None]]]]:
    """The box of each, and of each of its cells, on the page as `upright` turns it."""
    paths = list(islice(page.get_objects([raw.FPDF_PAGEOBJ_PATH]), _MOST_PATHS))
    if len(paths) == _MOST_PATHS or sum(map(raw.FPDFPath_CountSegments, paths)) > _MOST_SEGMENTS:
        return []
    rules: list[Any] = [rule for path in paths for rule in _rules(path, upright)]
    down, across = ([rule for rule in rules if rule["orientation"] == way] for way in "vh")
    columns, rows = (
        len({round(rule["x0"] / RULE) for rule in down}),
        len({round(rule["top"] / RULE) for rule in across}),
    )
    if min(columns, rows) < 2 or columns * rows > _MOST_CROSSINGS:
        return []

    from pdfplumber.table import TableFinder, TableSettings  # which takes longer than most PDFs do

    settings = TableSettings("explicit", "explicit", explicit_vertical_lines=down, explicit_horizontal_lines=across)

    def flip(box: Any) -> Any:
        return box and (box[0], -box[3], box[2], -box[1])

    return [
        (flip(table.bbox), [list(map(flip, row.cells)) for row in table.rows])
        for table in TableFinder(page, settings).tables
        if len(table.columns) > 1
    ]


def _rules(path: Any, upright: PdfMatrix) -> Iterator[dict[str, Any]]:
    """The level and the upright sides of what is stroked or thin, as pdfplumber's edges, whose y runs down."""
    raw.FPDFPath_GetDrawMode(path, c_int(), is_stroked := c_int())
    matrix, form = path.get_matrix(), path
    while form := form.container:
        matrix = matrix.multiply(form.get_matrix())
    for points, sides in _outlines(path, matrix.multiply(upright)):
        if is_stroked.value or min(max(axis) - min(axis) for axis in zip(*points, strict=True)) < RULE:
            for ends in sides:
                (left, right), (low, high) = map(sorted, zip(*ends, strict=True))
                width, height = right - left, high - low
                if min(width, height) < 0.1 and 1 <= max(width, height) < 1e6:
                    edge = {"x0": left, "x1": right, "top": -high, "bottom": -low, "width": width, "height": height}
                    yield edge | {"object_type": "rect_edge", "orientation": "v" if height > width else "h"}


def _outlines(path: Any, matrix: PdfMatrix) -> list[tuple[list[Any], list[Any]]]:
    """For each connected part of a path, its points, and the ends of its straight sides."""
    outlines: list[tuple[list[Any], list[Any]]] = []
    x, y = c_float(), c_float()
    for index in range(raw.FPDFPath_CountSegments(path)):
        segment = raw.FPDFPath_GetPathSegment(path, index)
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        point, kind = matrix.on_point(x.value, y.value), raw.FPDFPathSegment_GetType(segment)
        if kind == raw.FPDF_SEGMENT_MOVETO or not outlines:
            outlines.append(([point], []))
        points, sides = outlines[-1]
        if kind == raw.FPDF_SEGMENT_LINETO:
            sides.append((points[-1], point))
        points.append(point)
    return outlines
