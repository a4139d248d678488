import os
from pathlib import Path

import pytest

from ropewalk.apps import lines
from ropewalk.apps.lines import checkpoint
from ropewalk.cli import main
from tests.lines.makers import make_font, make_model, make_text


@pytest.fixture(scope="session")
def font(tmp_path_factory):
    return make_font(tmp_path_factory.mktemp("font") / "crosses.ttf")


@pytest.fixture(scope="session")
def collection(tmp_path_factory, font):
    """A folder of twelve lines. Copy it to change it."""
    folder = tmp_path_factory.mktemp("lines")
    lines.Synthesiser(make_text(), [font]).save(folder, 12)
    return folder


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    checkpoint.save(make_model(), folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def command(capsys):
    """Runs `ropewalk lines`, and returns its status, output and errors."""

    def run(*arguments):
        try:
            status = main(["lines", *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("ROPEWALK_DATA"):
        pytest.skip("ROPEWALK_DATA does not name the folder of real lines and pages")
    return Path(os.environ["ROPEWALK_DATA"]) / "data"
