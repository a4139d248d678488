"""Launches Triton kernels on their tensors' device. Nothing here reads from or waits for the GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton import JITFunction
from triton.runtime import driver

DEVICE_TYPE = "cuda"


def run(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: Any) -> Any:
    """Launch once, and return the compiled kernel."""
    if isinstance(kernel, JITFunction):  # which it is not under TRITON_INTERPRET=1
        if device.type != DEVICE_TYPE:
            raise ValueError(
                f"the triton backend runs on CUDA, and q is on {device}; let the device choose, or set"
                " TRITON_INTERPRET=1"
            )
        if driver.active.get_current_device() != device.index:  # where Triton launches, wherever the tensors are
            with torch.cuda.device(device):
                return kernel[grid](*arguments, **options)
    return kernel[grid](*arguments, **options)


def bind(kernel: Any, programs: int, numbers: Sequence[float], device: torch.device) -> Callable[..., None]:
    """`kernel` as a function of its leading arguments, the tensors, that skips Triton's argument handling."""
    grid = (programs, 1, 1)
    if not isinstance(kernel, JITFunction) or device.type != DEVICE_TYPE:
        return lambda *tensors: run(kernel, grid, device, *tensors, *numbers)
    index, current_device, current_stream = (
        device.index,
        driver.active.get_current_device,
        driver.active.get_current_stream,
    )
    compiled: dict[tuple[int, ...], Callable[..., None]] = {}

    def launch(*tensors: Tensor) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                return launch(*tensors)
        addresses = [x.data_ptr() for x in tensors]
        alignment = tuple([address & 15 for address in addresses])  # all that can change the compiled code
        if alignment in compiled:
            compiled[alignment](*addresses, *numbers, stream=current_stream(index))
        elif programs:
            compiled[alignment] = run(kernel, grid, device, *tensors, *numbers)[grid]

    return launch
