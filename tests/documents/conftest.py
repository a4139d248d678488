import pytest

from ropewalk.apps.documents import Documents
from tests.documents.makers import write_manual


@pytest.fixture
def read(tmp_path):
    def read(content, name="file.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Documents(tmp_path / name)

    return read


@pytest.fixture(scope="session")
def manual(tmp_path_factory):
    return write_manual(tmp_path_factory.mktemp("manual") / "manual.md")
