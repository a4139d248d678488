import pytest

from ropewalk.apps import perception
from tests.perception import checkpoints


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {variant: checkpoints.make(tmp_path_factory.mktemp("falcon"), variant) for variant in checkpoints.VARIANTS}


@pytest.fixture(scope="session")
def models(folders):
    return {variant: perception.load(folder, device="cpu") for variant, folder in folders.items()}


@pytest.fixture
def spy(monkeypatch):
    """`spy(owner, name)` gives a list that receives the arguments and the result of each call."""

    def watch(owner, name):
        calls, original = [], getattr(owner, name)

        def recorded(*arguments):
            calls.append((arguments, original(*arguments)))
            return calls[-1][1]

        monkeypatch.setattr(owner, name, recorded)
        return calls

    return watch
