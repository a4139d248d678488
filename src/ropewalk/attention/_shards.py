"""Runs attention on each rank's own rows and heads of DTensors, with no communication."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def any_sharded(*tensors: Tensor | None) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and whoever holds a DTensor has done so
    return module is not None and any(isinstance(x, module.DTensor) for x in tensors)


def on_each_rank(
    attention: Callable[..., Tensor], q: Any, k: Any, v: Any, slopes: Tensor, key_mask: Tensor | None, *options: Any
) -> Tensor:
    """Every argument follows q: it is either sharded as q is, or whole on each rank, which then takes its part."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    if not all(isinstance(x, DTensor) for x in (q, k, v)):
        raise TypeError("only some of the arguments are DTensors; pass q, k and v all as DTensors, or none")
    if any(placement not in (Replicate(), Shard(0), Shard(1)) for placement in q.placements):
        raise ValueError(f"q has placements {q.placements}; redistribute it over the batch (0) or the heads (1)")
    rows, heads = _held(q, 0), _held(q, 1)
    group = q.shape[1] // k.shape[1]
    key_heads = range(heads.start // group, -(-heads.stop // group)) if heads else range(0)
    keys, values = (_part(name, x, q, {0: (0, rows), 1: (1, key_heads)}) for name, x in (("k", k), ("v", v)))
    if len(key_heads) > 1 and len(heads) != group * len(key_heads):  # the shard cuts through groups
        serving = [head // group - key_heads.start for head in heads]
        keys, values = keys[:, serving], values[:, serving]
    slopes = _part("slopes", slopes, q, {1: (0, heads)})
    key_mask = None if key_mask is None else _part("key_mask", key_mask, q, {0: (0, rows)})
    out = attention(q.to_local(), keys, values, slopes, key_mask, *options)
    whole = torch.empty(*q.shape[:3], v.shape[3], device="meta")
    return DTensor.from_local(out.contiguous(), q.device_mesh, q.placements, shape=whole.shape, stride=whole.stride())


def _held(x: Any, dim: int) -> range:
    """This rank's indices along `dim`. Shards are cut as by torch.chunk, one mesh dimension after another."""
    held = range(x.shape[dim])
    for axis, placement in enumerate(x.placements):
        if placement.is_shard(dim):
            size, rank = -(-len(held) // x.device_mesh.size(axis)), x.device_mesh.get_local_rank(axis)
            held = held[rank * size : (rank + 1) * size]
    return held


def _part(name: str, x: Tensor, q: Any, needs: dict[int, tuple[int, range]]) -> Tensor:
    """`needs` maps a dimension of q to the matching dimension of x and the indices wanted there."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not isinstance(x, DTensor):
        if x.requires_grad and torch.is_grad_enabled():
            raise TypeError(f"{name} needs a gradient from every rank; make it a DTensor with distribute_tensor")
        x = DTensor.from_local(x, q.device_mesh, [Replicate()] * q.device_mesh.ndim)
    if x.device_mesh != q.device_mesh:
        raise ValueError(f"{name} is on {x.device_mesh} and q on {q.device_mesh}; use one mesh")
    mismatch = f"{name} has placements {x.placements} and q {q.placements}; shard them alike, or replicate {name}"
    gradient = []
    for own, leading in zip(x.placements, q.placements, strict=True):
        if not own.is_replicate() and not (leading.is_shard() and leading.dim in needs):
            raise ValueError(mismatch)
        if not own.is_replicate() and own != Shard(needs[leading.dim][0]):
            raise ValueError(mismatch)
        gradient.append(Partial() if own.is_replicate() and leading.is_shard() else own)
    local = x.to_local(grad_placements=gradient)
    for dim, wanted in needs.values():
        held = _held(x, dim)
        if wanted and not held.start <= wanted.start < wanted.stop <= held.stop:
            raise ValueError(f"this rank needs {wanted} of {name}'s dimension {dim} but holds {held}; replicate {name}")
        local = local.narrow(dim, wanted.start - held.start if wanted else 0, len(wanted))
    return local
