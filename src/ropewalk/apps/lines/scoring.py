"""Character error rates and confusions."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rapidfuzz.distance import Levenshtein

from ropewalk.apps.lines.decoding import Reading
from ropewalk.apps.lines.line import Line

_KINDS = {"single column": False, "double column": True, "unmarked": None}


@dataclass(frozen=True)
class Comparison:
    line: Line
    reading: Reading

    @property
    def errors(self) -> int:
        return Levenshtein.distance(self.line.text, self.reading.text)

    def pairs(self) -> list[tuple[str, str]]:
        """Each true character with the one read for it. An empty string stands where one was added or missed."""
        pairs: list[tuple[str, str]] = []
        for edit in Levenshtein.opcodes(self.line.text, self.reading.text):
            true, read = (
                self.line.text[edit.src_start : edit.src_end],
                self.reading.text[edit.dest_start : edit.dest_end],
            )
            pairs += zip(true or [""] * len(read), read or [""] * len(true), strict=True)
        return pairs


class Score:
    """Edits over true characters, summed over the lines: `Score(reader.read_lines(transcribed([folder])))`."""

    def __init__(self, readings: Iterable[tuple[Line, Reading]]) -> None:
        self.comparisons = [Comparison(*each) for each in readings]
        if not any(each.line.text for each in self.comparisons):
            raise ValueError("there is no transcribed line that can be read")

    @property
    def error_rate(self) -> float:
        return self.rates()["all"]["error_rate"]

    def rates(self) -> dict[str, dict[str, Any]]:
        """For all lines, and for each kind where the lines are marked as single or double."""
        groups = {"all": self.comparisons}
        if any(each.line.double_column is not None for each in self.comparisons):
            groups |= {
                name: [c for c in self.comparisons if c.line.double_column is kind] for name, kind in _KINDS.items()
            }
        rates = {}
        for name, group in groups.items():
            errors, characters = sum(each.errors for each in group), sum(len(each.line.text) for each in group)
            if characters:
                rates[name] = {"lines": len(group), "characters": characters, "errors": errors}
                rates[name]["error_rate"] = errors / characters  # type: ignore[assignment]
        return rates

    def confusions(self, count: int = 20) -> list[dict[str, Any]]:
        wrong = Counter(pair for each in self.comparisons for pair in each.pairs() if pair[0] != pair[1])
        return [{"true": true, "read": read, "count": times} for (true, read), times in wrong.most_common(count)]
