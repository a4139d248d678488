"""DTensors: each rank turns its own shard with its own part of the table. Imported only when one appears."""

from collections.abc import Callable

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ropewalk.kernels.geometry import Turn, token_and_head_dims


def beside(x: Tensor, other: DTensor) -> DTensor:
    """`x` on the mesh of `other`. A plain tensor is taken to be the same on every rank."""
    mesh = other.device_mesh
    if not isinstance(x, DTensor):
        return DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    if x.device_mesh != mesh:
        raise ValueError(f"positions or frequencies are on {x.device_mesh}, and another input on {mesh}; use one mesh")
    return x


def rotate(x: Tensor, table: Tensor, turn: Turn, locally: Callable[[Tensor, Tensor], Tensor]) -> DTensor:
    if not isinstance(x, DTensor):
        raise TypeError(
            "positions or frequencies are a DTensor, and q or k is not; make them DTensors too, or under FSDP call"
            " register_fsdp_forward_method(rope, 'phases')"
        )
    mesh, whole = x.device_mesh, beside(table, x)
    token_dim, head_dim = token_and_head_dims(x.dim(), turn.token_dim)
    table_dims = {0: 0, token_dim: 1, head_dim: 2}
    of_x: list[Placement] = []
    of_table: list[Placement] = []
    of_gradient: list[Placement] = []
    chosen: tuple[Placement, ...]
    head_shards = 1
    for placement, ranks in zip(x.placements, mesh.shape, strict=True):
        dim = table_dims.get(placement.dim) if type(placement) is Shard else None
        if dim is None:  # split channels and partial sums are gathered first
            chosen = (Replicate(), Replicate(), Replicate())
        elif table.shape[dim] == 1 and dim != 1:
            chosen = (placement, Replicate(), Partial())
        else:
            chosen = (placement, Shard(dim), Shard(dim))
            head_shards *= ranks if dim == 2 else 1
        for placements, each in zip((of_x, of_table, of_gradient), chosen, strict=True):
            placements.append(each)
    heads = table.shape[2]
    if heads % head_shards and heads != x.shape[head_dim]:  # a shard cuts through heads that share frequencies
        whole = beside(whole.unsqueeze(3).expand(-1, -1, -1, x.shape[head_dim] // heads, -1).flatten(2, 3), x)
    local, local_table = _placed(x, of_x).to_local(), _placed(whole, of_table).to_local(grad_placements=of_gradient)
    # A rank without elements still joins the graph, as the others wait for its part of the table's gradient.
    out = locally(local, local_table.contiguous()) if local.numel() else local + local_table.sum().to(local.dtype)
    return DTensor.from_local(out, mesh, of_x, shape=x.shape, stride=_dense_strides(x, out))


def _placed(x: DTensor, placements: list[Placement]) -> DTensor:
    return x if list(x.placements) == placements else x.redistribute(placements=placements)


def _dense_strides(x: Tensor, local: Tensor) -> tuple[int, ...]:
    """The strides of a dense tensor of `x`'s shape, with its dimensions in the order of `local`'s memory."""
    strides, reach = [0] * x.dim(), 1
    for dim in sorted(range(x.dim()), key=lambda dim: (local.stride(dim), x.stride(dim))):
        strides[dim], reach = reach, reach * x.shape[dim]
    return tuple(strides)
