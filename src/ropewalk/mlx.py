"""A `Rotary` on MLX arrays."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor

from ropewalk._errors import require
from ropewalk.kernels.geometry import shape_problem, token_and_head_dims
from ropewalk.rotary import turns
from ropewalk.rotary.encoding import Rotary, as_tensor, check_finite, is_real

require("mlx", "mlx")
import mlx.core as mx  # noqa: E402

_DTYPES = (mx.float32, mx.bfloat16, mx.float16)
_MLX = turns.Operations(mx, mx.array.astype, lambda values, like: mx.array(values, like.dtype), mx.stop_gradient)


def convert(rope: Rotary) -> "MLXRotary":
    """The same encoding for MLX arrays. Its frequencies are copied as they stand, and do not train.

    >>> import ropewalk as rw
    >>> rotate = convert(rw.rope(4))
    >>> [round(x, 4) for x in rotate(mx.array([[[[1.0, 2.0, 3.0, 4.0]]]]), mx.array([1])).flatten().tolist()]
    [-1.9841, 1.9599, 2.4624, 4.0198]
    """
    if not isinstance(rope, Rotary):
        raise TypeError(f"rope is a {type(rope).__name__}; pass a Rotary, such as rw.rope(128)")
    return MLXRotary(rope)


class MLXRotary:
    """What `convert` returns. It is called as a `Rotary` is."""

    def __init__(self, rope: Rotary) -> None:
        frequencies = rope.frequencies.detach().cpu().double().reshape(rope.heads, rope.pairs, rope.axes).mT
        self._rates = turns.Rates(*_arrays(turns.to_rates(turns.TORCH, frequencies)))
        self._rope, self.score_scale = rope, rope.score_scale

    def __call__(self, q: mx.array, k: Any = None, positions: Any = None, *, token_dim: int | None = None) -> Any:
        """`rotate(q, k, positions)` or `rotate(q, positions)`: short for `rotate.phases(positions).rotate(...)`."""
        if positions is None:
            k, positions = None, k
        return self.phases(positions).rotate(q, k, token_dim=token_dim)

    def phases(self, positions: Any) -> "MLXPhases":
        """The angles at `positions`: an MLX or NumPy array, a list or a CPU tensor, shaped as for `Rotary.phases`."""
        places = self._places(positions) if isinstance(positions, mx.array) else self._places_from_host(positions)
        return MLXPhases(*turns.cos_sin(_MLX, places, self._rates, self._rope.amplitude, False), self._rope)

    def _places(self, positions: mx.array) -> turns.Places:
        dtype, real = positions.dtype, mx.issubdtype(positions.dtype, mx.floating)
        if not real and not mx.issubdtype(dtype, mx.integer):
            raise TypeError(f"positions has dtype {dtype}; pass integers or real numbers")
        shape = self._rope._check_positions("positions", positions.shape, dtype, real)
        wide = dtype if dtype == mx.float64 else mx.float32 if real else mx.int64
        return turns.to_places(_MLX, positions.astype(wide).reshape(shape))

    def _places_from_host(self, given: Any) -> turns.Places:
        """Cut up before they leave the host, float64 coordinates lose no digits."""
        positions = as_tensor("positions", given, None).detach().cpu()
        shape = self._rope._check_positions(
            "positions", positions.shape, positions.dtype, is_real("positions", positions)
        )
        check_finite("positions", positions)
        return turns.Places(*_arrays(turns.of_tensor(positions.view(shape))))


class MLXPhases:
    """The angles of one forward pass, ready to turn q and k in every layer."""

    def __init__(self, cos: mx.array, sin: mx.array, rope: Rotary) -> None:
        self._turn, self._sizes = rope._turn, cos.shape
        self._member_dim = -1 if self._turn.adjacent else -2
        # [batch, tokens, heads, 1 for the heads that share one, then pairs and their two members in memory's order]
        cos, sin = cos[:, :, :, None], sin[:, :, :, None]
        tables = mx.stack([cos, cos], self._member_dim), mx.stack([-sin, sin], self._member_dim)
        self._tokens_first, self._heads_first = tables, [mx.moveaxis(table, 1, 3) for table in tables]

    def rotate(self, q: mx.array, k: mx.array | None = None, *, token_dim: int | None = None) -> Any:
        """Return rotated `q` and `k`, or `q` alone, in the layouts that `Phases.rotate` takes."""
        rotated = self._rotate("q", q, token_dim)
        return rotated if k is None else (rotated, self._rotate("k", k, token_dim))

    def _rotate(self, name: str, x: mx.array, token_dim: int | None) -> mx.array:
        if not isinstance(x, mx.array):
            raise TypeError(f"{name} is a {type(x).__name__}; convert it with mx.array")
        if x.dtype not in _DTYPES:
            raise TypeError(f"{name} has dtype {x.dtype}; cast it to float32, bfloat16 or float16")
        batch, tokens, heads, pairs = self._sizes
        if problem := shape_problem(x.shape, batch, tokens, heads, self._turn._replace(token_dim=token_dim)):
            raise ValueError(f"{name} has shape {list(x.shape)}{problem}")
        token_dim, head_dim = token_and_head_dims(x.ndim, token_dim)
        cos, sin = self._tokens_first if token_dim < head_dim else self._heads_first
        start, stop = self._turn.offset, self._turn.offset + 2 * pairs
        part = x if 2 * pairs == x.shape[-1] else x[..., start:stop]
        grouped = (*x.shape[:head_dim], heads, x.shape[head_dim] // heads, *x.shape[head_dim + 1 : -1])
        paired = part.reshape(*grouped, *cos.shape[-2:])
        partners = paired[..., ::-1] if self._turn.adjacent else paired[..., ::-1, :]
        out = _combine(paired, partners, cos, sin).reshape(part.shape)
        return out if part is x else mx.concatenate([x[..., :start], out, x[..., stop:]], -1)


@partial(mx.compile, shapeless=True)
def _combine(x: mx.array, partners: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
    return (x * cos + partners * sin).astype(x.dtype)  # in the table's float32, so half precision is rounded once


def _arrays(tensors: Iterable[Tensor | None]) -> list[mx.array | None]:
    return [None if each is None else mx.array(each.numpy()) for each in tensors]
