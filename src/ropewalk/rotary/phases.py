"""The angles of one forward pass, ready to turn q and k in every layer."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from ropewalk.kernels import reference, routing
from ropewalk.kernels.geometry import Turn, table_dtype


class Phases:
    """What `Rotary.phases` returns: one table of cosines and sines, computed from float64 angles."""

    __slots__ = ("_source", "_table", "_turn")

    def __init__(self, table: Tensor, turn: Turn, source: tuple[Tensor, Tensor, float] | None = None) -> None:
        self._table, self._turn, self._source = table, turn, source

    def cos_sin(self) -> tuple[Tensor, Tensor]:
        """Cosines and sines times the amplitude, each `[batch, tokens, heads, pairs]`; batch and heads may be 1."""
        return reference.split_pairs(self._table, self._turn.adjacent)

    @overload
    def rotate(self, q: Tensor, *, token_dim: int | None = None) -> Tensor: ...
    @overload
    def rotate(self, q: Tensor, k: Tensor, *, token_dim: int | None = None) -> tuple[Tensor, Tensor]: ...
    def rotate(self, q: Tensor, k: Tensor | None = None, *, token_dim: int | None = None) -> Any:
        """Return rotated copies of `q` and `k`, or of `q` alone.

        They are `[batch, heads, tokens, head_dim]` with any strides. `token_dim=1` takes
        `[batch, tokens, heads, head_dim]`, and `token_dim=0` packed `[tokens, heads, head_dim]`.
        """
        return self._apply((q,) if k is None else (q, k), token_dim, False)

    @overload
    def rotate_(self, q: Tensor, *, token_dim: int | None = None) -> Tensor: ...
    @overload
    def rotate_(self, q: Tensor, k: Tensor, *, token_dim: int | None = None) -> tuple[Tensor, Tensor]: ...
    def rotate_(self, q: Tensor, k: Tensor | None = None, *, token_dim: int | None = None) -> Any:
        """As `rotate`, in place."""
        return self._apply((q,) if k is None else (q, k), token_dim, True)

    def _apply(self, tensors: Sequence[Tensor], token_dim: int | None, in_place: bool) -> Any:
        if not (isinstance(tensors[0], Tensor) and isinstance(tensors[-1], Tensor)):
            kinds = " and ".join(type(x).__name__ for x in tensors)
            raise TypeError(f"q and k must be tensors, not {kinds}; convert them with torch.as_tensor")
        table, turn = self._table, self._turn
        if token_dim is not None:
            if type(token_dim) is not int:
                raise TypeError(f"token_dim={token_dim!r} must be an int, the dimension of q that holds the tokens")
            turn = Turn(turn.adjacent, turn.offset, turn.head_dim, token_dim)
        if (tensors[0].dtype is torch.float64) != (table.dtype is torch.float64) and self._source:
            table = routing.table(*self._source, turn.adjacent, table_dtype(tensors[0].dtype))
        outputs = routing.rotate(tensors, table, turn, in_place)
        return outputs if len(outputs) > 1 else outputs[0]
