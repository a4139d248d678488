import pytest

from ropewalk.rotary import turns


@pytest.fixture(params=["float64", "no float64"])
def either_device(request, monkeypatch):
    """Runs a test as usual, and with the CPU standing in for a device such as Apple's GPU."""
    if request.param == "no float64":
        monkeypatch.setattr(turns, "has_float64", lambda device: False)
