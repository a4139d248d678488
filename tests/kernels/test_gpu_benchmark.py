"""The GPU benchmark must be ready for whoever has a GPU, so it is rehearsed here on small CPU tensors."""

import pytest
import torch

pytest.importorskip("transformers")


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    from bench import gpu

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    gpu.gpu()
    assert "did not run" in capsys.readouterr().out


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.skipif(torch.cuda.is_available(), reason="the benchmark itself can run")
def test_rehearsal_in_the_interpreter(backend, monkeypatch, capsys):
    from bench import gpu, peers, report

    for name, value in {
        "DEVICE": "cpu",
        "CASES": [gpu.Case(1, 3, 2, 1, 8)],
        "FALCON_SIDES": [0],
        "table_rows": str,
    }.items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr(gpu, "torch", WithGPU())
    monkeypatch.setattr(peers, "compiled", lambda function: function)
    monkeypatch.setattr(report, "compare", lambda calls: {name: len(call()) for name, call in calls.items()})
    gpu.gpu()
    assert sum("| 2 s |" in line for line in capsys.readouterr().out.splitlines()) == 4  # each table has its row


class WithGPU:
    class cuda:
        is_available = staticmethod(lambda: True)
        get_device_name = staticmethod(lambda: "a stand-in")

    def __getattr__(self, name):
        return getattr(torch, name)
