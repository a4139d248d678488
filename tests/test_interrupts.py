import signal
import sys
import time
from importlib import import_module

import pytest

from ropewalk.cli._interrupts import interruptible


def test_an_interrupt_waits_for_an_import_to_end(tmp_path, monkeypatch):
    (tmp_path / "slow_extension.py").write_text("import signal\nsignal.raise_signal(signal.SIGTERM)\n")
    monkeypatch.syspath_prepend(tmp_path)

    def command():
        with interruptible():
            import_module("slow_extension")
            for _ in range(500):
                time.sleep(0.01)

    with pytest.raises(KeyboardInterrupt):
        command()
    assert sys.modules.pop("slow_extension").signal is signal
