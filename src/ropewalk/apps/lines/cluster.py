"""The processes that `torchrun` starts. Only the first touches the output folder, so they need share no disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from ropewalk._devices import usable


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@contextmanager
def joined(device: str | torch.device | None) -> Iterator[torch.device]:
    """This process's device, with the process group up if there is to be one."""
    place = usable(device)
    if "WORLD_SIZE" not in os.environ or dist.is_initialized():
        yield place
        return
    if place.type != "cpu":
        place = usable(f"{place.type}:{os.environ.get('LOCAL_RANK', 0)}")
        torch.accelerator.set_device_index(place)
    dist.init_process_group(dist.get_default_backend_for_device(place))
    try:
        yield place
    finally:
        dist.destroy_process_group()


def from_first(content: bytes, device: torch.device) -> bytes:
    """The first process's `content`. torch's own helpers for this would pickle it."""
    if size() == 1:
        return content
    dist.broadcast(length := torch.tensor(len(content), device=device), 0)
    sent = bytearray(content if rank() == 0 else int(length))
    dist.broadcast(data := torch.frombuffer(sent, dtype=torch.uint8).to(device), 0)
    return data.cpu().numpy().tobytes()


def summed(values: list[float], device: torch.device) -> list[float]:
    if size() == 1:
        return values
    dist.all_reduce(totals := torch.tensor(values, dtype=torch.float64, device=device))
    return totals.tolist()


def average(tensors: list[torch.Tensor]) -> None:
    """In place, and in one message."""
    if size() > 1:
        dist.all_reduce(totals := torch.cat([each.flatten() for each in tensors]).div_(size()))
        for each, total in zip(tensors, totals.split([each.numel() for each in tensors]), strict=True):
            each.copy_(total.view(each.shape))
