"""ALiBi (Press, Smith and Lewis, 2022): each head subtracts its slope times the distance from every score."""

from collections.abc import Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor

from ropewalk._checks import MOST_HEADS, flag, positive, whole
from ropewalk._torch_private import watched
from ropewalk.attention import _shards, _tiles
from ropewalk.attention._windowed import Windowed, on_triton
from ropewalk.attention.blocks import checked, fused, needs_grad, nothing
from ropewalk.kernels import routing
from ropewalk.kernels.geometry import table_dtype

_FEW_QUERIES = 16  # for so few, proving a window costs more than reading every key
_REMEMBERED_QUERIES, _REMEMBERED_KEYS = _tiles.BLOCK, 4096
_WIDEST = 128  # head that the Triton kernel takes
_FLAT = 1e-30  # stands in for a slope of 0, which would turn a hidden key's -inf into NaN


def alibi_slopes(
    heads: int,
    *,
    max_bias: float = 8.0,
    rank: int = 0,
    world_size: int = 1,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> Tensor:
    """The slopes of a model with `heads` heads in all, or the share of them on `rank` of `world_size`.

    With n the largest power of two up to `heads`, the first n are 2^(-max_bias * i / n) for i = 1 ... n. The rest are
    every other slope of a model with 2n heads.

    >>> 1 / alibi_slopes(6)
    tensor([  4.,  16.,  64., 256.,   2.,   8.])
    >>> 1 / alibi_slopes(8, rank=1, world_size=2)
    tensor([ 32.,  64., 128., 256.])
    """
    heads = whole("heads", heads, 1, MOST_HEADS)
    world_size, rank = whole("world_size", world_size), whole("rank", rank, 0)
    if rank >= world_size:
        raise ValueError(f"rank={rank} must be below world_size={world_size}")
    if heads % world_size:
        raise ValueError(f"heads={heads} must be a multiple of world_size={world_size}; else slice alibi_slopes(heads)")
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"dtype={dtype!r} must be a floating-point dtype")
    share = heads // world_size
    values = _standard(heads, positive("max_bias", max_bias))[rank * share : (rank + 1) * share]
    return torch.tensor(values, dtype=dtype, device=device)


def alibi_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    slopes: Tensor | Sequence[float] | None = None,
    key_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale * q k^T - slope * |i - j|) v, in time and memory that grow in proportion to the tokens.

    Shapes are those of `attend`, and the queries are the last tokens. `slopes` has one value for each query head,
    `alibi_slopes(heads)` by default; it may require a gradient. `key_mask` is `[batch, keys]`, true or 1 for real
    tokens; hidden keys still count towards distances, and a query that sees no key gives zeros. A far key is skipped
    only when a bound on the actual scores proves that it is lost in rounding. DTensors may be sharded over the batch
    and the heads.

    >>> q = k = torch.zeros(1, 1, 2, 8)
    >>> alibi_attention(q, k, torch.eye(2)[None, None], slopes=[1.0])
    tensor([[[[1.0000, 0.0000],
              [0.2689, 0.7311]]]])
    """
    q, k, v, scale = checked(q, k, v, scale)
    heads, causal = q.shape[1], flag("causal", causal)
    if slopes is not None:
        slopes = _checked_slopes(slopes, heads)
    if key_mask is not None:
        key_mask = _key_mask(key_mask, k)
    if not isinstance(slopes, Tensor) and _is_short(q, k, key_mask):
        bias = _remembered_bias(tuple(slopes) if slopes else heads, q, k.shape[2], causal)
        return _at_once(q, k, v, bias if key_mask is None else bias.where(key_mask[:, None, None], -torch.inf), scale)
    if isinstance(slopes, Tensor):
        slopes = slopes.to(q.device, table_dtype(q.dtype))
    else:
        make = _slopes_on if q.is_cpu or watched() else _remembered_slopes
        slopes = make(tuple(slopes) if slopes else int(heads), table_dtype(q.dtype), q.device)
    if _shards.any_sharded(q, k, v, slopes, key_mask):
        return _shards.on_each_rank(_local, q, k, v, slopes, key_mask, causal, scale)
    return _local(q, k, v, slopes, key_mask, causal, scale)


def _local(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, key_mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if not q.numel() or not keys:
        return nothing(q, k, v)[0] + slopes[:0].sum()
    if routing.backend_for(q) == "triton" and q.dtype != torch.float64 and max(q.shape[3], v.shape[3]) <= _WIDEST:
        if routing.is_eager(q, k, v, slopes) and not needs_grad(q, k, v, slopes):
            return on_triton(q, k, v, slopes, key_mask, causal, scale)[0]
        return Windowed.apply(q, k, v, slopes, key_mask, causal, scale, True)[0]
    slopes = torch.threshold(slopes + _FLAT, 0, torch.nan)  # a negative slope that could not be read shows as NaN
    if not _is_one_tile(queries, keys) or needs_grad(slopes):
        return Windowed.apply(q, k, v, slopes, key_mask, causal, scale, False)[0]
    return _at_once(q, k, v, _tiles.bias(slopes.view(-1, 1, 1), keys - 1, queries, keys, causal, key_mask), scale)


def _is_one_tile(queries: int, keys: int) -> bool:
    return queries <= _FEW_QUERIES or queries * keys <= _tiles.BLOCK**2


def _at_once(q: Tensor, k: Tensor, v: Tensor, reversed_bias: Tensor, scale: float) -> Tensor:
    if q.shape[2] == 1:
        return fused(q, k, v, reversed_bias, False, scale)[0]
    if k.shape[2] <= q.shape[3]:  # the bias is the smaller thing to reverse
        return fused(q, k, v, reversed_bias.flip(2), False, scale)[0]
    return fused(q.flip(2), k, v, reversed_bias, False, scale)[0].flip(2)


def _is_readable(x: Tensor) -> bool:
    """Whether this is an ordinary CPU tensor, and nothing is tracing the call."""
    return not watched() and type(x) is Tensor and x.is_cpu


def _is_short(q: Tensor, k: Tensor, key_mask: Tensor | None) -> bool:
    """Whether the call is so brief that building its bias would take much of the time, and a kept one can serve."""
    queries, keys = q.shape[2], k.shape[2]
    if not (_is_readable(q) and type(k) is Tensor and q.numel() and queries <= keys <= _REMEMBERED_KEYS):
        return False
    own_keys_visible = key_mask is None or (type(key_mask) is Tensor and bool(key_mask[:, -queries:].all()))
    return own_keys_visible and _is_one_tile(queries, keys) and routing.backend_for(q) != "triton"


def _remembered_bias(slopes: tuple[float, ...] | int, q: Tensor, keys: int, causal: bool) -> Tensor:
    longest = _longest_bias(slopes, table_dtype(q.dtype), causal)
    return longest.as_strided((1, q.shape[1], q.shape[2], keys), longest.stride(), _REMEMBERED_KEYS - keys)


@lru_cache(maxsize=8)
def _longest_bias(slopes: tuple[float, ...] | int, dtype: torch.dtype, causal: bool) -> Tensor:
    """A view of 17 kB for each head."""
    with torch.inference_mode(False):  # a later call may save it for a backward pass
        values, last = _slopes_on(slopes, dtype, "cpu"), _REMEMBERED_KEYS - 1
        return _tiles.bias(values.view(-1, 1, 1) + _FLAT, last, _REMEMBERED_QUERIES, _REMEMBERED_KEYS, causal, None)


def _slopes_on(slopes: tuple[float, ...] | int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """`slopes` may be a head count."""
    return torch.tensor(_standard(slopes) if isinstance(slopes, int) else slopes, dtype=dtype, device=device)


# A copy from the host is slow, and no CUDA graph can capture it. A graph keeps the address, so none is ever dropped.
_remembered_slopes = cache(torch.inference_mode(False)(_slopes_on))


def _standard(heads: int, max_bias: float = 8.0) -> list[float]:
    power = 1 << (heads // 2).bit_length()
    step = -max_bias / power
    return [2 ** (step * (head + 1 if head < power else head - power + 0.5)) for head in range(heads)]


def _checked_slopes(slopes: Tensor | Sequence[float], heads: int) -> Tensor | Sequence[float]:
    """As numbers, unless they are being learned or reading them would stall an accelerator or break a graph."""
    if isinstance(slopes, Tensor):
        shape = tuple(slopes.shape)
    elif isinstance(slopes, list | tuple) and all(isinstance(slope, int | float) for slope in slopes):
        shape = (len(slopes),)
    else:
        raise TypeError(f"slopes={slopes!r} must be a tensor or a list of numbers, one for each query head")
    if shape != (heads,):
        raise ValueError(f"slopes has shape {shape}; pass one for each of q's {heads} heads")
    if isinstance(slopes, Tensor):
        if not _is_readable(slopes) or needs_grad(slopes):
            return slopes
        slopes = slopes.tolist()
    if not all(0 <= slope < torch.inf for slope in slopes):
        raise ValueError(f"slopes={slopes} must be finite and at least 0: the bias is -slope * distance")
    return slopes


def _key_mask(key_mask: Tensor, k: Tensor) -> Tensor:
    if not isinstance(key_mask, Tensor) or key_mask.is_floating_point():
        found = key_mask.dtype if isinstance(key_mask, Tensor) else type(key_mask).__name__
        raise TypeError(f"key_mask is {found}; pass a bool or integer tensor, true or 1 for real tokens")
    if key_mask.shape != (k.shape[0], k.shape[2]):
        raise ValueError(f"key_mask has shape {tuple(key_mask.shape)}; pass [batch, keys] = {[len(k), k.shape[2]]}")
    return key_mask.to(k.device, torch.bool)
