"""Draws a measurement: perplexity by position, and recall by length and depth."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ropewalk.hf.long.findings import Findings


def draw(findings: Findings) -> Figure:
    figure = Figure(figsize=(11, 4.5), dpi=100, layout="constrained")
    figure.suptitle(findings.verdict().replace("$", r"\$"), fontsize=10, wrap=True)
    curves, grid = figure.subplots(1, 2, width_ratios=(3, 2))
    labels: list[str] = []
    for index, (name, run) in enumerate(findings.runs.items()):
        colour = f"C{index}"
        if run.by_position:
            curves.plot(*zip(*run.by_position, strict=True), color=colour, label=name)
        for point in run.points:
            for depth, recalled in zip(point.depths, point.recalled, strict=True):
                grid.plot(100 * depth, len(labels), "o" if recalled else "x", color=colour, markersize=6)
            labels.append(f"{name}, {point.length:,}")
    if windows := findings.window_perplexities:
        curves.plot(*zip(*windows.items(), strict=True), "k_", markersize=12, label="last tokens, within the window")
    trained = findings.setting["trained_length"]
    if trained < findings.setting["lengths"][-1]:
        curves.axvline(trained, color="grey", linestyle=":", label="trained length")
    curves.set(xlabel="position", ylabel="perplexity", yscale="log", xlim=(0, None))
    for axis in (curves.xaxis, curves.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    curves.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    if curves.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=7, frameon=False)
    grid.set(xlabel="depth of the pass key, %  (o recalled, x missed)", xlim=(0, 100))
    grid.set_yticks(range(len(labels)), labels)
    grid.invert_yaxis()
    return figure
