"""Chooses the device and the dtype for a model."""

from typing import Any

import torch

_CPU_FEATURES = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"), torch.float16: ("amx_fp16", "fp16_arith")}


def usable(device: str | torch.device | None) -> torch.device:
    """`device`, once it has computed something; for None, the accelerator if there is one."""
    try:
        found = torch.ones(1, device=device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        found.item()
    except (RuntimeError, AssertionError, ImportError):  # which one depends on the device and on PyTorch's build
        raise ValueError(f"device={device!r} is unknown or not available here; use one such as 'cpu'") from None
    return found.device


def is_native(dtype: Any, device: torch.device) -> bool:
    if dtype not in _CPU_FEATURES:
        return False
    if device.type == "cpu":
        # Before torch had get_capabilities, float32 is the safe choice.
        capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
        return any(capabilities.get(feature) for feature in _CPU_FEATURES[dtype])
    return device.type != "cuda" or dtype is torch.float16 or torch.cuda.is_bf16_supported(including_emulation=False)
