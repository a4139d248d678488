"""Each page's Python blocks run, top to bottom, and its links lead somewhere."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest

import ropewalk as rw

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    if "import mlx" in "".join(examples(page)):
        pytest.importorskip("mlx.core")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)
    assert "rw" in names


def test_the_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_name_with_its_real_signature():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert set(dir(rw)) <= set(re.findall(r"rw\.(\w+)", page))
    for name, written in re.findall(r"`rw\.([\w.]+)(\(.*?\))`", page):
        signature = inspect.signature(attrgetter(name)(rw))
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        assert written == str(inspect.Signature(bare)), name
