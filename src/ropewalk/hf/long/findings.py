"""What `ropewalk measure` has found so far, and what follows from it."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

LEAST_RECALL = 0.9
MOST_PERPLEXITY = 1.1  # times the window's
_COLLAPSE = 2.0


@dataclass
class Point:
    """One method at one length. The perplexities are of the last tokens; the second, when read within the window."""

    length: int
    perplexity: float
    window_perplexity: float
    depths: list[float]
    recalled: list[bool]

    @property
    def ratio(self) -> float:
        return self.perplexity / self.window_perplexity

    @property
    def is_usable(self) -> bool:
        return self.ratio <= MOST_PERPLEXITY and sum(self.recalled) >= LEAST_RECALL * len(self.recalled)

    @property
    def has_collapsed(self) -> bool:
        return self.ratio > _COLLAPSE and not any(self.recalled)


@dataclass
class Run:
    """One method. `by_position` holds the end of each stretch of the text, and its perplexity."""

    points: list[Point] = field(default_factory=list)
    by_position: list[tuple[int, float]] = field(default_factory=list)
    finished: bool = False
    note: str | None = None


@dataclass
class Findings:
    setting: dict[str, Any]
    """All that decides the figures, so that a saved file is resumed only by the same measurement."""
    runs: dict[str, Run]
    window_perplexities: dict[int, float] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return all(run.finished for run in self.runs.values())

    def best(self) -> tuple[int, str | None]:
        """The longest usable length, and its method: no extension if that will do, or else the least perplexed."""
        ends = {name: point for name, run in self.runs.items() for point in run.points if point.is_usable}
        if not ends:
            return 0, None
        name = min(ends, key=lambda name: (-ends[name].length, name != "none", ends[name].perplexity))
        return ends[name].length, name

    def verdict(self) -> str:
        length, method = self.best()
        start = "" if self.finished else "Unfinished, so far: "
        if not any(run.points for run in self.runs.values()):
            return f"{start}no length has been measured."
        if method is None:
            return f"{start}{self.setting['model']} can use none of the lengths tried; measure a shorter one."
        how = "no extension" if method == "none" else f"method {method}"
        weak = [f"{each.length:,}" for each in self.runs[method].points if each.length < length and not each.is_usable]
        though = f", though it falls short at {' and '.join(weak)}" if weak else ""
        return f"{start}{self.setting['model']} can really use {length:,} tokens, with {how}{though}."

    def table(self) -> str:
        lines = [f"{'method':8}{'length':>10}{'perplexity':>12}{'/ window':>10}{'recall':>8}  by depth, first to last"]
        for name, run in self.runs.items():
            for point in run.points:
                recall = f"{sum(point.recalled)}/{len(point.recalled)}"
                marks = "".join("+" if each else "." for each in point.recalled)
                lines.append(
                    f"{name:8}{point.length:10,}{point.perplexity:12.2f}{point.ratio:10.3f}{recall:>8}  {marks}"
                )
            if run.note or not run.finished:
                lines.append(f"{name:8}  {run.note or 'not finished'}")
        return "\n".join(lines)

    def to_json(self) -> str:
        usable = dict(zip(("usable_length", "usable_method"), self.best(), strict=True))
        return json.dumps(asdict(self) | usable | {"finished": self.finished, "verdict": self.verdict()})

    def resume(self, path: Path) -> None:
        """Take over the results of a saved file."""
        try:
            saved = json.loads(path.read_bytes())
            theirs = {"checkpoint": self.setting["checkpoint"]} | saved["setting"]  # a file of 0.1.0 names none
            differing = [name for name, value in self.setting.items() if theirs[name] != value]
            window_perplexities = {int(length): value for length, value in saved["window_perplexities"].items()}
            runs = {
                name: Run(**run | {"points": [Point(**point) for point in run["points"]]})
                for name, run in saved["runs"].items()
            }
            Findings(self.setting, runs).table()  # which needs every figure to be one
        except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, RecursionError):
            raise ValueError(f"{path} exists and holds no measurement; name another file") from None
        if differing:
            raise ValueError(f"{path} holds a measurement with another {differing[0]}; name another file")
        self.runs |= runs
        self.window_perplexities = window_perplexities


def perplexity(mean_loss: float) -> float:
    """Always finite, which JSON needs: a model that overflows has simply failed."""
    return math.exp(mean_loss if mean_loss < 20 else 20)
