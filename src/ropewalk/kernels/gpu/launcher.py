"""Launches a Triton kernel again and again, without Triton working out each time how it is specialised."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton import JITFunction
from triton.runtime import driver

DEVICE_TYPE = "cuda"


def bind(kernel: Any, programs: int, numbers: Sequence[int], device: torch.device) -> Callable[..., None]:
    """`kernel` as a function of its leading arguments, the tensors. Nothing here reads from or waits for the GPU."""
    grid = (programs, 1, 1)
    if not isinstance(kernel, JITFunction):  # TRITON_INTERPRET=1
        return lambda *tensors: kernel[grid](*tensors, *numbers)
    if device.type != DEVICE_TYPE:
        raise ValueError(
            f"the triton backend runs on CUDA, and q is on {device}; let the device choose, or set TRITON_INTERPRET=1"
        )
    index, current_device, current_stream = (
        device.index,
        driver.active.get_current_device,
        driver.active.get_current_stream,
    )
    compiled: dict[tuple[int, ...], Callable[..., None]] = {}

    def launch(*tensors: Tensor) -> None:
        if current_device() != index:  # Triton launches on the current device, wherever the tensors are
            with torch.cuda.device(index):
                return launch(*tensors)
        addresses = [x.data_ptr() for x in tensors]
        alignment = tuple([address & 15 for address in addresses])  # all that can change the compiled code
        if alignment in compiled:
            compiled[alignment](*addresses, *numbers, stream=current_stream(index))
        elif programs:
            compiled[alignment] = kernel[grid](*tensors, *numbers)[grid]

    return launch
