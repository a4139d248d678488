"""`python docs/draw.py` redraws the pictures of the layouts and of `ropewalk inspect`."""

from pathlib import Path

from matplotlib.figure import Figure

import ropewalk as rw
from ropewalk.hf.configs.explain import explain
from ropewalk.hf.configs.plot import draw

IMAGES = Path(__file__).with_name("images")
TEXT, PATCH, FRAME, MARKER, NEXT = "#e8e8e8", "#b9dcf2", "#f7d3b0", "#cfe8d5", "white"
CELL = 0.42  # inches
LLAMA_3_1 = {
    "model_type": "llama",
    "rope_theta": 500_000,
    "max_position_embeddings": 131_072,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def strip(name, axes, positions, runs):
    """A column of coordinates for each token, under its run's label. A run is (label, tokens, colour)."""
    width = len(positions) + 1.6 + 0.25 * len(runs)
    figure = Figure(figsize=(CELL * width, CELL * (0.8 * len(axes) + 0.9)), dpi=100)
    panel = figure.add_axes((0, 0, 1, 1), xlim=(-1.5, width - 1.5), ylim=(len(axes) + 0.15, -1))
    panel.axis("off")
    for row, axis in enumerate(axes):
        panel.text(-0.2, row + 0.5, axis, ha="right", va="center", style="italic")
    left, tokens = 0, iter(positions.tolist())
    for label, count, colour in runs:
        panel.text(left + count / 2, -0.4, label, ha="center", va="center", size=9)
        for column in range(count):
            for row, value in enumerate(next(tokens)):
                panel.bar(left + column + 0.5, 1, 1, row, color=colour, edgecolor="0.6", linewidth=0.5)
                panel.text(left + column + 0.5, row + 0.5, f"{round(value, 1):g}", ha="center", va="center", size=9)
        left += count + 0.25
    assert next(tokens, None) is None
    figure.savefig(IMAGES / f"{name}.png")


def layout(scheme, segments, runs):
    lay = rw.layout(segments, scheme=scheme)
    positions = lay.positions.new_tensor([*lay.positions.tolist(), *lay.next(2).tolist()])
    strip(scheme, "thw", positions, [*runs, ("generated", 2, NEXT)])


def main():
    start = [rw.Text(2), rw.Image(2, 3), rw.Text(1)]
    runs = [("text", 2, TEXT), ("image, 2 x 3", 6, PATCH), ("text", 1, TEXT)]
    for scheme, stride in (("qwen2-vl", None), ("qwen2.5-vl", 2.5), ("spatial-reset", None)):
        label = "video, 3 frames of 1 x 2" + (f", stride {stride}" if stride else "")
        layout(scheme, [*start, rw.Video(3, 1, 2, stride=stride)], [*runs, (label, 6, FRAME)])
    frame = [("time", 1, TEXT), ("frame", 2, FRAME)]
    layout("qwen3-vl", [*start, *[rw.Text(1), rw.Video(1, 1, 2)] * 2], [*runs, *frame * 2])
    lines = [("line image, 4 x 2", 8, PATCH), ("line image, 2 x 2", 4, PATCH), ("text", 3, TEXT)]
    layout("anandasky", [rw.Image(4, 2), rw.Image(2, 2), rw.Text(3)], lines)
    layout("falcon", start, [runs[0], ("cls, registers", 5, MARKER), runs[1], ("end", 1, MARKER), runs[2]])
    markers = [("cls", 1, MARKER), ("registers", 2, MARKER), ("patches, 2 x 3", 6, PATCH)]
    strip("grid", ("row", "col"), rw.grid(2, 3, cls=True, registers=2), markers)
    draw(explain(LLAMA_3_1)).savefig(IMAGES / "inspect.png")


if __name__ == "__main__":
    main()
