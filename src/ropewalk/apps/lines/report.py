"""A score as one HTML page, with each line's image beside its differences."""

import base64
import io
from html import escape

from ropewalk.apps.lines.line import loaded
from ropewalk.apps.lines.scoring import Comparison, Score

_MOST_LINES = 1000
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Transcription errors</title>
<style>
body { font-family: sans-serif; margin: 2em }
th, td { padding: .2em .8em; text-align: right }
main { display: flex; flex-wrap: wrap; gap: 2em; align-items: flex-start }
figure { margin: 0; width: 10em }
figure div { display: flex; gap: .3em; align-items: flex-start }
figcaption { font-size: .75em; min-height: 4em; overflow-wrap: anywhere }
figure p { writing-mode: vertical-rl; text-orientation: upright; white-space: nowrap; font: 1.5em serif; margin: 0 }
ins { background: #cfe8ff; text-decoration: none } del { background: #ffd6b0; text-decoration: none }
</style>
<h1>Transcription errors</h1>
"""


def html(score: Score) -> str:
    """Whole in itself. It shows the 1,000 lines with the most errors, the worst first."""
    rates = [
        (name, each["lines"], each["characters"], f"{each['error_rate']:.1%}") for name, each in score.rates().items()
    ]
    confusions = [(each["true"] or "(added)", each["read"] or "(missed)", each["count"]) for each in score.confusions()]
    worst = sorted(score.comparisons, key=lambda each: -each.errors)[:_MOST_LINES]
    # In the order given, which opens each page's image once.
    chosen = {id(each.line) for each in worst}
    lines = [each.line for each in score.comparisons if id(each.line) in chosen]
    pictures = {}
    for line, image in loaded(lines, 56, lambda message: None):  # one that has gone since is shown by its text alone
        image.save(packed := io.BytesIO(), "JPEG", quality=85)
        pictures[id(line)] = base64.b64encode(packed.getvalue()).decode()
    return "".join([
        _HEAD,
        _table(("", "lines", "characters", "error"), rates),
        "<h2>Commonest confusions</h2>\n",
        _table(("true", "read", "times"), confusions),
        f"<h2>The {len(worst):,} lines with the most errors</h2>\n",
        "<p>Beside each image stand <ins>the true text</ins>, and then <del>the reading</del>.</p>\n<main>\n",
        *(_figure(each, pictures.get(id(each.line), "")) for each in worst),
        "</main></html>\n",
    ])  # fmt: skip


def _table(heads: tuple[str, ...], rows: list) -> str:
    cells = [[f"<th>{head}</th>" for head in heads], *([f"<td>{escape(str(c))}</td>" for c in row] for row in rows)]
    return "<table>" + "".join(f"<tr>{''.join(row)}</tr>\n" for row in cells) + "</table>\n"


def _figure(comparison: Comparison, picture: str) -> str:
    columns, pairs = "", comparison.pairs()
    for side, tag in enumerate(("ins", "del")):
        texts = [(escape(pair[side]) or "\u3000", pair[0] == pair[1]) for pair in pairs]
        columns += (
            '<p lang="lzh">' + "".join(text if same else f"<{tag}>{text}</{tag}>" for text, same in texts) + "</p>"
        )
    caption = f"{escape(comparison.line.name)}<br>{comparison.errors} wrong of {len(comparison.line.text)}"
    image = f'<img alt="the line" src="data:image/jpeg;base64,{picture}">'
    return f"<figure><figcaption>{caption}</figcaption><div>{image}{columns}</div></figure>\n"
