"""Chooses the device for a model."""

import torch


def usable(device: str | torch.device | None) -> torch.device:
    """`device`, once it has computed something; for None, the accelerator if there is one."""
    try:
        found = torch.ones(1, device=device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        found.item()
    except (RuntimeError, AssertionError, ImportError):  # which one depends on the device and on PyTorch's build
        raise ValueError(f"device={device!r} is unknown or not available here; use one such as 'cpu'") from None
    return found.device
