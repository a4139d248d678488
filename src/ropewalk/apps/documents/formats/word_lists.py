"""The numbers of paragraphs and headings, which Word shows but does not store."""

import re
from typing import Any, NamedTuple

from ropewalk.apps.documents.formats.word_package import W, first, select
from ropewalk.apps.documents.numbering import write_number

_LONGEST_LABEL = 100


class _Level(NamedTuple):
    start: int = 1
    style: str = "decimal"
    pattern: str = ""  # such as "%1.%2"
    is_legal: bool = False  # shows the levels above it in digits


class Lists:
    """Several lists may share a definition, and then they count on together."""

    def __init__(self, numbering: Any) -> None:
        defined = {int(each.get(f"{W}abstractNumId")): each for each in select(numbering, "w:abstractNum")}
        styled = {name: each for each in defined.values() for name in select(each, "w:styleLink/@w:val")}
        homes = {key: styled.get(first(each, "w:numStyleLink/@w:val"), each) for key, each in defined.items()}
        shared = {each: (_levels(each, "w:lvl", {}), dict[int, int]()) for each in defined.values()}
        self._lists: dict[int, tuple[dict[int, _Level], dict[int, int], dict[int, int]]] = {}
        for own in select(numbering, "w:num"):
            if (home := homes.get(int(first(own, "w:abstractNumId/@w:val", -1)))) is not None:
                levels, counts = shared[home]
                restarts = {
                    int(each.get(f"{W}ilvl")): int(first(each, "w:startOverride/@w:val"))
                    for each in select(own, "w:lvlOverride[w:startOverride]")
                }
                self._lists[int(own.get(f"{W}numId"))] = _levels(own, "w:lvlOverride/w:lvl", levels), counts, restarts

    def count(self, number: int, depth: int) -> str:
        """Count a paragraph in list `number`, and return its number or bullet."""
        if not number or number not in self._lists or not 0 <= depth < 9:
            return ""
        levels, counts, restarts = self._lists[number]
        own = levels.get(depth, _Level())
        if own.style == "bullet":
            return "-"
        counts[depth] = restarts.pop(depth, counts[depth] + 1 if depth in counts else own.start)
        for deeper in [level for level in counts if level > depth]:
            del counts[deeper]

        def shown(match: re.Match[str]) -> str:
            level = levels.get(int(match[1]) - 1, _Level())
            count = counts.setdefault(int(match[1]) - 1, level.start)
            return write_number(min(count, 9999), "decimal" if own.is_legal else level.style)

        return re.sub(r"%(\d)", shown, own.pattern)[:_LONGEST_LABEL]


def _levels(element: Any, path: str, inherited: dict[int, _Level]) -> dict[int, _Level]:
    levels = dict(inherited)
    for each in select(element, path)[:9]:
        base = levels.get(depth := int(each.get(f"{W}ilvl")), _Level())
        levels[depth] = _Level(
            int(first(each, "w:start/@w:val", base.start)),
            first(each, "w:numFmt/@w:val", base.style),
            first(each, "w:lvlText/@w:val", base.pattern)[:_LONGEST_LABEL],
            base.is_legal or bool(select(each, "w:isLgl")),
        )
    return levels
