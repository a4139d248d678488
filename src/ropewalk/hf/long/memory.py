"""Whether a cache of some length can fit, found before any of it is filled."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.cache_utils import BaseQuantizedLayer, DynamicLayer

from ropewalk.hf._transformers_private import attention_name
from ropewalk.hf.alibi import uses_alibi

_CGROUPS = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"))


def check_fits(model: Any, cache: Any, length: int, window: int, chunk: int) -> None:
    """`cache` holds a few tokens, which show what each one costs. A second cache, of `window` tokens, must fit too."""
    config, sizes = model.config.get_text_config(decoder=True), [0, *(size for _, size in _final_sizes(cache, length))]
    heads = getattr(config, "num_attention_heads", 1)
    # One layer's copies, a chunk's mask or else its scores, and its logits.
    scores = 3 * heads if attention_name(config) == "eager" and not uses_alibi(model) else 2
    needed = sum(sizes) * (1 + window / length) + 6 * max(sizes) + 4 * chunk * (scores * length + 3 * config.vocab_size)
    _check_free(model.device, needed, f"length={length}")


def check_growth(cache: Any, length: int) -> None:
    """Only what the cache itself will take on each device, so that nothing that could run is refused."""
    growth: Counter[torch.device] = Counter()
    for layer, size in _final_sizes(cache, length):
        growth[layer.keys.device] += size - layer.keys.nbytes - layer.values.nbytes
    for device, needed in growth.items():
        _check_free(device, needed, f"a cache of {length:,} tokens")


def _final_sizes(cache: Any, length: int) -> Iterator[tuple[Any, int]]:
    for layer in getattr(cache, "layers", ()):
        if isinstance(layer, DynamicLayer) and not isinstance(layer, BaseQuantizedLayer) and layer.get_seq_length():
            tokens = min(length, layer.sliding_window) if layer.is_sliding else length
            yield layer, tokens * (layer.keys.nbytes + layer.values.nbytes) // max(layer.keys.shape[2], 1)


def _check_free(device: torch.device, needed: float, what: str) -> None:
    free = free_memory(device)
    if free is not None and needed > free:
        raise MemoryError(
            f"{what} needs about {needed / 2**30:,.1f} GiB and {device} has {free / 2**30:,.1f} GiB"
            " free; choose a shorter length or a smaller dtype"
        )


def free_memory(device: torch.device) -> int | None:
    """In bytes, within the container's limit if there is one; None where the system does not say."""
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    available = _number("/proc/meminfo", "MemAvailable:")
    if device.type != "cpu" or available is None:
        return _physical_memory() if device.type == "cpu" else None
    free = available * 1024
    for limit_file, usage_file, label in _CGROUPS:
        if limit := _number(f"/sys/fs/cgroup/{limit_file}", ""):
            free = min(free, limit - (_number(f"/sys/fs/cgroup/{usage_file}", label) or 0))
    return free


def _number(file: str, label: str) -> int | None:
    found = Path(file).exists() and re.search(rf"^{label}\s*(\d+)", Path(file).read_text(), re.MULTILINE)
    return int(found[1]) if found else None


def _physical_memory() -> int | None:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None
