"""Draws a report of `explain`."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ropewalk.hf.configs.explain import Report, layers_title

_BEFORE, _COLOURS, _MARKERS = "0.6", ("#0072b2", "#d55e00", "#009e73"), "os^"
_MOST_ROWS = 16


def draw(report: Report) -> Figure:
    """A row for each encoding: the pairs' wavelengths, and how the score falls with distance."""
    encodings = report["encodings"]
    if not encodings:
        raise ValueError(f"{report['model_type']} uses {report['scheme']}, so there is nothing to plot; drop --plot")
    if len(encodings) > _MOST_ROWS:
        raise ValueError(f"a plot holds {_MOST_ROWS} encodings, and these layers have {len(encodings)}; drop --plot")
    figure = Figure(figsize=(10, 0.3 + 3.3 * len(encodings)), dpi=110, layout="constrained")
    for encoding, row in zip(encodings, figure.subfigures(len(encodings), squeeze=False)[:, 0], strict=True):
        layers = layers_title(encoding["layers"], report["layers"]).lower()
        layers = layers if len(layers) < 50 else f"{len(encoding['layers'])} of {report['layers']} layers"
        row.suptitle(f"{report['model_type']}, {layers}: {encoding['scheme']}, base {encoding['theta']:,.10g}")
        for panel, fill in zip(row.subplots(1, 2), (_wavelengths, _scores), strict=True):
            fill(panel, encoding)
            panel.spines[["top", "right"]].set_visible(False)
            panel.legend(frameon=False, fontsize=8)
    return figure


def mean_score(frequencies: list[float], distances: np.ndarray) -> np.ndarray:
    """A query's expected score against its own copy, over that at distance 0, averaged over distances within 10%."""
    angles = distances[:, None] * np.array(frequencies)
    return (np.cos(angles) * np.sinc(0.1 * angles / math.pi)).mean(-1)


def _wavelengths(panel: Any, encoding: Report) -> None:
    before, after = np.array(encoding["unscaled_frequencies"]), np.array(encoding["frequencies"])
    pairs, turning = np.arange(len(after)), after > 0
    if encoding["scaling"]:
        panel.plot(pairs[turning], math.tau / before[turning], color=_BEFORE, label="before scaling")
    for axis, name in enumerate(encoding["axes"] or [encoding["scaling"]["type"] if encoding["scaling"] else "pairs"]):
        chosen = turning & (np.array(encoding["axis_of_pair"]) == axis)
        label = f"follows {name}" if encoding["axes"] else name
        panel.plot(pairs[chosen], math.tau / after[chosen], _MARKERS[axis], color=_COLOURS[axis], ms=3.5, label=label)
    _mark_lengths(panel.axhline, encoding)
    still = f" ({np.count_nonzero(~turning)} more never turn)" if not turning.all() else ""
    panel.set(yscale="log", xlabel=f"pair{still}", ylabel="wavelength, in tokens")


def _scores(panel: Any, encoding: Report) -> None:
    distances = np.geomspace(1, 2 * (encoding["length"] or 100_000), 500)
    scaling = encoding["scaling"]
    if scaling:
        panel.plot(distances, mean_score(encoding["unscaled_frequencies"], distances), _BEFORE, label="before scaling")
    label = scaling["type"] if scaling else "score"
    panel.plot(distances, mean_score(encoding["frequencies"], distances), color=_COLOURS[0], label=label)
    _mark_lengths(panel.axvline, encoding)
    panel.set(xscale="log", xlabel="distance, in tokens", ylabel="score of a key equal to the query")


def _mark_lengths(line: Any, encoding: Report) -> None:
    trained, length = encoding["trained_length"], encoding["length"]
    if trained:
        line(trained, color="0.2", linestyle=":", linewidth=1, label=f"trained length, {trained:,}")
    if length and length != trained:
        line(length, color="0.2", linestyle="--", linewidth=1, label=f"scaled length, {length:,}")
