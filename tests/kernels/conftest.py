from contextlib import nullcontext

import pytest
import torch

import ropewalk as rw


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", "numba", "triton"])
def backend(request):
    """Forces each backend in turn. Triton gets a GPU where there is one, and otherwise its interpreter."""
    on_gpu = request.param == "triton" and torch.cuda.is_available()
    if request.param == "triton":
        pytest.importorskip("triton")
    with rw.backend(request.param), torch.device("cuda") if on_gpu else nullcontext():
        yield request.param
