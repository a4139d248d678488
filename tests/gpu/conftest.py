"""What only a real GPU can show. Most tests hold it to the CPU, which the other tests hold to the definitions."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    torch.manual_seed(0)
