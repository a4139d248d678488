"""`python -m bench.plot` draws the Forward table of docs/benchmarks.md."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
PEERS = {"transformers": "o", "compiled": "s", "onnxruntime": "^", "rotary-embedding-torch": "D", "`clone`": "x"}

table = (DOCS / "benchmarks.md").read_text("utf-8").split("## Forward\n")[1].split("\n## ")[0]
heads, _, *rows = [line[2:-2].split(" | ") for line in table.splitlines() if line.startswith("|")]
figure = Figure(figsize=(9, 5.5), layout="constrained")
axes = figure.subplots()
for peer, marker in PEERS.items():
    cells = enumerate(row[heads.index(peer)] for row in rows)
    places, ratios = zip(*((place, float(cell[:-1])) for place, cell in cells if cell != "-"), strict=True)
    axes.scatter(ratios, places, marker=marker, label=peer.strip("`"))
axes.axvline(1, color="black", linewidth=1)
axes.set(xscale="log", xlabel="time over ropewalk's; right of the line, ropewalk is quicker", ylabel=heads[0])
axes.set_xticks(ticks := (0.5, 1, 2, 5, 10, 20, 50, 100), [f"{tick}x" for tick in ticks])
axes.set_yticks(range(len(rows)), [row[0] for row in rows])
axes.invert_yaxis()
axes.grid(alpha=0.3)
figure.legend(loc="outside upper center", ncols=len(PEERS), frameon=False)
figure.savefig(DOCS / "images/forward.png", dpi=100)
