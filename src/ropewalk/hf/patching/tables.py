"""Exact cosines and sines, in the form in which a model's own rotary module gives them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ropewalk.kernels.geometry import Turn, table_dtype
from ropewalk.kernels.reference import join_pairs, split_pairs
from ropewalk.rotary.derived import Fixed
from ropewalk.rotary.encoding import Rotary
from ropewalk.rotary.scalings import DynamicNTK, Scaling, geometric

Key = tuple[str | None, tuple[int, int] | None]  # the layer type; the positions' rank and axes, if the axes come last


class Form(NamedTuple):
    """How a model wants its tables."""

    columns: str  # "single" or "complex": one for each pair; "half" or "adjacent": two, in that pairing
    sine_first: bool
    dtype: torch.dtype | None  # None to follow the hidden states
    rank: int

    def arrange(self, both: Tensor, dtype: torch.dtype) -> Any:
        """From cosines and sines as `[2, batch, tokens, pairs]`."""
        both = both[:, 0] if self.rank == 2 else both
        if self.columns == "complex":
            return torch.complex(*both).to(self.dtype)
        if self.columns == "single":
            both = both.clone(memory_format=torch.contiguous_format)
        else:
            both = join_pairs(both, both, self.columns == "adjacent").contiguous()
        both = both if both.dtype is (self.dtype or dtype) else both.to(self.dtype or dtype)
        return (both[1], both[0]) if self.sine_first else (both[0], both[1])

    def read(self, *tables: Tensor) -> tuple[Tensor, Tensor] | None:
        """The inverse of `arrange`; None if a pair's two columns differ."""
        if self.columns == "complex":
            return tables[0].real, tables[0].imag
        cos, sin = reversed(tables) if self.sine_first else tables
        if self.columns == "single":
            return cos, sin
        cos_twice, sin_twice = (split_pairs(each, self.columns == "adjacent") for each in (cos, sin))
        return (cos_twice[0], sin_twice[0]) if torch.equal(*cos_twice) and torch.equal(*sin_twice) else None


@dataclass(frozen=True, eq=False)
class Table:
    """Pair k turns with the axis `axis_of_pair[k]`, at step `rungs[k]` of a scaled geometric ladder of frequencies."""

    theta: float
    scaling: Scaling | None
    ladder: int
    rungs: tuple[int, ...]
    axis_of_pair: tuple[int, ...]
    axes: int
    axes_first: bool
    form: Form
    layer_type: str | None = None
    pairing: str = "half"
    length: int | None = None
    reach: Tensor | None = None
    """Each row's final length, while it is read in chunks."""
    rotary: Rotary = field(init=False, repr=False)
    """At `length`; for a scaling that follows each row's length, within the original one."""
    _regimes: Tensor = field(init=False, repr=False)

    def __post_init__(self) -> None:
        ends = (self._at(1), self._at(getattr(self.scaling, "original_length", 0) + 1))
        regimes = [torch.nn.functional.pad(magnitudes, (0, 1), value=amplitude) for magnitudes, amplitude in ends]
        object.__setattr__(self, "_regimes", torch.stack(regimes))
        object.__setattr__(self, "rotary", self.encoding(2 * len(self.rungs), self.pairing))

    @property
    def follows_length(self) -> bool:
        return self.length is None and self.scaling is not None and self.scaling.depends_on_length

    def encoding(self, head_dim: int, pairing: str, offset: int = 0, inverse: bool = False) -> Rotary:
        magnitudes, amplitude = self._at(self.length or 1)
        follows = torch.tensor(self.axis_of_pair, device="cpu")[:, None] == torch.arange(self.axes, device="cpu")
        return Fixed((-magnitudes if inverse else magnitudes)[:, None] * follows, head_dim, pairing, amplitude, offset)

    def _at(self, length: int) -> tuple[Tensor, float]:
        magnitudes, amplitude = ladder(self.theta, self.scaling, self.ladder, length)
        return magnitudes[list(self.rungs)], amplitude

    def regime(self, lengths: Tensor) -> Tensor:
        """float64 `[rows, 1, pairs + 1]`: the frequencies and the amplitude of each row, with no host read."""
        scaling: Any = self.scaling
        lengths, original = lengths.view(-1, 1, 1), scaling.original_length
        short, long = self._regimes.to(lengths.device)
        if isinstance(scaling, DynamicNTK):
            rungs = torch.tensor((*self.rungs, 0), dtype=torch.float64, device=lengths.device)
            return short * scaling.stretch(lengths) ** (-rungs / max(self.ladder - 1, 1))
        return torch.where(lengths > original, long, short)

    def in_regime(self, positions: Tensor, regime: Tensor, like: Tensor) -> Tensor:
        """The kernel's table for float64 positions `[rows, tokens, axes]`, each row in its own regime."""
        angles = (positions[..., list(self.axis_of_pair)] if self.axes > 1 else positions) * regime[..., :-1]
        table = join_pairs(angles.cos(), angles.sin(), self.pairing == "adjacent") * regime[..., -1:]
        return table.unsqueeze(2).to(table_dtype(like.dtype)).to(like.device)

    def angles(self, x: Tensor, position_ids: Tensor) -> "Angles":
        """For hidden states like `x`, at positions as the model passes them."""
        positions = position_ids if position_ids.device == x.device else position_ids.to(x.device)
        if self.axes_first:
            positions = positions.expand(self.axes, -1, -1).permute(1, 2, 0)
        adjacent = self.pairing == "adjacent"
        if self.follows_length:
            positions = (positions.cpu() if positions.is_mps else positions).double()  # which has no float64
            positions = positions.reshape(-1, positions.shape[-2 if self.axes > 1 else -1], self.axes)
            lengths = positions.amax((1, 2)) + 1
            regime = self.regime(lengths if self.reach is None else lengths.maximum(self.reach.to(lengths)))
            return Angles(self.in_regime(positions, regime, x), adjacent, self.form, self, positions, regime)
        return Angles(self.rotary.phases(positions, dtype=x.dtype)._table, adjacent, self.form, self)

    def __call__(self, x: Tensor, position_ids: Tensor) -> Any:
        if self.axes == 1 and position_ids.dim() != 2:
            shape, flat = (*position_ids.shape, -1), self(x, position_ids.reshape(1, -1))
            return tuple(each.view(shape) for each in flat) if isinstance(flat, tuple) else flat.view(shape)
        angles = self.angles(x, position_ids)
        eager = not is_compiling()
        if eager and torch.is_inference_mode_enabled():  # whose tensors would not count the writes to them
            with torch.inference_mode(False):
                arranged = self.form.arrange(angles.cos_sin(), x.dtype)
        else:
            arranged = self.form.arrange(angles.cos_sin(), x.dtype)
        if eager or self.follows_length:
            first, last = arranged if isinstance(arranged, tuple) else (arranged, None)
            first._ropewalk, angles.partner = angles, last
        return arranged

    def __str__(self) -> str:
        scaling = f", {type(self.scaling).__name__}" if self.scaling else ""
        axes = f" on {self.axes} axes" if self.axes > 1 else ""
        return f"float64 angles for {len(self.rungs)} pairs{axes}, base {self.theta:,.10g}{scaling}"


def ladder(theta: float, scaling: Scaling | None, pairs: int, length: int = 1) -> tuple[Tensor, float]:
    return scaling.scale(theta, pairs, length) if scaling else (geometric(theta, pairs), 1.0)


class Angles:
    """One forward pass's table, which rides on the cosines to each layer. A slice or a copy of them drops it."""

    def __init__(
        self, table: Tensor, adjacent: bool, form: Form, source: Any = None, positions: Any = None, regime: Any = None
    ) -> None:
        self.table, self.adjacent, self.form = table, adjacent, form
        self.source, self.positions, self.regime = source, positions, regime
        self.partner: Tensor | None = None
        self.memo: dict[Any, Any] = {}  # what one layer works out for the next

    def cos_sin(self) -> Tensor:
        """A view `[2, batch, tokens, pairs]`."""
        batch, tokens, _, width = self.table.shape
        if self.adjacent:
            return self.table.view(batch, tokens, width // 2, 2).permute(3, 0, 1, 2)
        return self.table.view(batch, tokens, 2, width // 2).permute(2, 0, 1, 3)

    def laid_out(self, turn: Turn, table: Tensor | None = None) -> Tensor:
        """This table, or one like it, in the pairing of `turn`."""
        table = self.table if table is None else table
        return (
            table if self.adjacent == turn.adjacent else join_pairs(*split_pairs(table, self.adjacent), turn.adjacent)
        )


def exact_forward(cls: Any) -> dict[str, Callable[..., Any]]:
    """The `forward` of a rotary module that holds `ropewalk_tables`."""
    stock = cls.forward
    names = list(inspect.signature(stock).parameters)[1:4]

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given: list[Any] = [*args, *[kwargs.get(name) for name in names[len(args) :]], None]
        x, positions, layer_type = given[:3]
        tables = self.ropewalk_tables
        table = tables.get((layer_type, None))
        if table is None:
            table = tables.get((layer_type, (positions.dim(), positions.shape[-1])))
        return stock(self, *args, **kwargs) if table is None else table(x, positions)

    return {"forward": forward}
