"""`Rotary`: a table of frequencies, and all that can be done with one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ropewalk._checks import flag, one_of, positive, whole
from ropewalk.kernels import routing
from ropewalk.kernels.geometry import DTYPES, Turn, table_dtype, token_and_head_dims
from ropewalk.kernels.reference import join_pairs
from ropewalk.rotary import turns
from ropewalk.rotary.phases import Phases

PAIRINGS = ("half", "adjacent")


class Rotary(nn.Module):
    """Turns each pair of channels by `sum over axes of position[axis] * frequencies[head, pair, axis]`.

    Args:
        frequencies: `[pairs, axes]` or `[heads, pairs, axes]`, in radians per position. They are in the state dict,
            and no cast of the module lowers their precision.
        head_dim: the width of q and k, where that is more than `2 * pairs`.
        pairing: `"half"` pairs channel i with i + pairs, and `"adjacent"` 2i with 2i + 1.
        amplitude: a factor on the rotated channels.
        learnable: whether the frequencies are a parameter.
        rotary_offset: the first rotated channel.

    >>> rope = Rotary([[1.0], [0.01]])
    >>> rope(torch.tensor([[[[1.0, 2.0, 3.0, 4.0]]]]), torch.tensor([1]))
    tensor([[[[-1.9841,  1.9599,  2.4624,  4.0198]]]])
    """

    frequencies: Tensor
    score_scale = 1.0  # what the model's softmax scale must be multiplied by besides
    needs_real_positions = False
    needs_length = False  # whether at_length must come first

    def __init__(
        self,
        frequencies: Any,
        *,
        head_dim: int | None = None,
        pairing: str = "half",
        amplitude: float = 1.0,
        learnable: bool = False,
        rotary_offset: int = 0,
    ) -> None:
        super().__init__()
        frequencies = _as_frequencies(frequencies)
        self._describe(frequencies.shape, head_dim, pairing, amplitude, rotary_offset)
        self._initial = None if frequencies.is_meta else frequencies.cpu().clone()
        if flag("learnable", learnable):
            self.frequencies = nn.Parameter(frequencies)
        else:
            self.register_buffer("frequencies", frequencies)

    def _describe(self, shape: Any, head_dim: int | None, pairing: str, amplitude: float, rotary_offset: int) -> None:
        self.heads = shape[0] if len(shape) == 3 else 1
        self.pairs, self.axes = shape[-2], shape[-1]
        self.rotary_dim = 2 * self.pairs
        self.rotary_offset = whole("rotary_offset", rotary_offset, 0)
        reach = self.rotary_offset + self.rotary_dim
        self.head_dim = reach if head_dim is None else whole("head_dim", head_dim)
        if reach > self.head_dim:
            raise ValueError(
                f"head_dim={head_dim} cannot hold rotary_dim={self.rotary_dim} at rotary_offset={rotary_offset};"
                " rotate fewer channels"
            )
        self.pairing = one_of("pairing", pairing, PAIRINGS)
        self.amplitude = positive("amplitude", amplitude)
        self._turn = Turn(pairing == "adjacent", self.rotary_offset, self.head_dim, None)

    def forward(self, q: Tensor, k: Any = None, positions: Any = None, *, token_dim: int | None = None) -> Any:
        """`rope(q, k, positions)` or `rope(q, positions)`: short for `rope.phases(positions).rotate(...)`."""
        if positions is None:
            k, positions = None, k
        phases = self._phases("positions", as_tensor("positions", positions, q), self.amplitude, q)
        return phases.rotate(q, k, token_dim=token_dim)

    def phases(self, positions: Any, *, dtype: torch.dtype = torch.float32) -> Phases:
        """The angles at `positions`: `[tokens]` or `[batch, tokens]`, then `axes` where there are several.

        The result turns tensors of any dtype. For float64 ones, `dtype=torch.float64` saves a new table in each call.
        """
        if dtype not in DTYPES:
            raise TypeError(f"dtype={dtype} is not supported; use float32, bfloat16, float16 or float64")
        return self._phases("positions", as_tensor("positions", positions, None), self.amplitude, dtype)

    def shift(self, k: Tensor, delta: Any, *, token_dim: int | None = None) -> Tensor:
        """Move rotated keys by `delta` positions, without applying the amplitude again.

        `delta` is one number for every token and axis, one for each axis, or shaped as positions are.
        """
        delta = as_tensor("delta", delta, k)
        shared = delta.dim() <= (self.axes > 1)
        if shared:
            delta = delta.view(1) if self.axes == 1 else (delta if delta.dim() else delta.expand(self.axes))[None]
        phases = self._phases("delta", delta, 1.0, k)
        if shared and isinstance(k, Tensor) and k.dim() >= 3:
            tokens = k.shape[token_and_head_dims(k.dim(), token_dim)[0]]
            phases = Phases(phases._table.expand(-1, tokens, -1, -1), self._turn)
        return phases.rotate(k, token_dim=token_dim)

    def at_length(self, length: int) -> "Rotary":
        """The fixed encoding for sequences of `length` tokens. Only dynamic NTK and LongRoPE depend on it."""
        return self

    def reset_parameters(self) -> None:
        """Restore the initial frequencies, as after `to_empty`."""
        if self._initial is None:
            raise ValueError("frequencies were given on the meta device and have no values; load a state dict")
        with torch.no_grad():
            self.frequencies.copy_(routing.like(self._initial, self.frequencies))

    def _phases(self, name: str, positions: Tensor, amplitude: float, like: Any) -> Phases:
        dtype, turn = positions.dtype, self._turn
        shape = self._check_positions(name, positions.shape, dtype, is_real(name, positions))
        device = (like if isinstance(like, Tensor) else positions).device
        if not turns.has_float64(device):  # float64 positions may stay on the CPU until they have been cut up
            rates, parts = self._rates(device), turns.of_tensor(positions.view(shape))
            places = turns.Places(*[None if each is None else each.to(device) for each in parts])
            cos, sin = turns.cos_sin(turns.TORCH, places, rates, amplitude, rates.rounded.requires_grad)
            return Phases(join_pairs(cos, sin, turn.adjacent), turn)
        # A copy, so that the caller may go on to change their positions.
        exact = (positions.clone() if dtype is torch.float64 else positions.double()).view(*shape)
        if dtype.is_floating_point and exact.is_cpu and routing.is_eager(exact):
            check_finite(name, exact.detach())
        source = (exact, self._by_axis(exact.device), amplitude)
        return Phases(routing.table(*source, turn.adjacent, table_dtype(getattr(like, "dtype", like))), turn, source)

    def _check_positions(self, name: str, shape: Any, dtype: Any, real: bool) -> tuple[int, int, int]:
        """Return their shape as `[batch, tokens, axes]`."""
        axes = self.axes
        rank = len(shape) - (axes > 1)
        if rank not in (1, 2) or (axes > 1 and shape[-1] != axes):
            tail = f", {axes}" if axes > 1 else ""
            raise ValueError(f"{name} has shape {list(shape)}; pass [tokens{tail}] or [batch, tokens{tail}]")
        if self.needs_real_positions and not real:
            raise TypeError(
                f"{name} has dtype {dtype}, but Golden Gate frequencies are set for coordinates near -1 to 1;"
                " use rw.grid(rows, cols, normalized=True)"
            )
        return shape[0] if rank == 2 else 1, shape[rank - 1], axes

    def _by_axis(self, device: torch.device) -> Tensor:
        """The frequencies as the kernels take them: float64 `[heads, axes, pairs]`."""
        return self._stored(device).to(torch.float64, copy=True).view(self.heads, self.pairs, self.axes).mT

    def _rates(self, device: torch.device) -> turns.Rates:
        """As `_by_axis`, for a device without float64."""
        home = self.frequencies.device if self.frequencies.dtype is torch.float64 else device
        rates = turns.to_rates(turns.TORCH, self._stored(home).view(self.heads, self.pairs, self.axes).mT)
        return turns.Rates(*[each.to(device) for each in rates])

    def _stored(self, device: torch.device) -> Tensor:
        frequencies = self.frequencies
        if frequencies.device != device:
            raise ValueError(f"positions is on {device} and the encoding on {frequencies.device}; move one with .to")
        if frequencies.dtype in (torch.bfloat16, torch.float16):
            raise ValueError(
                f"frequencies has dtype {frequencies.dtype}, which rounds the angles; keep them in float32"
                " (under FSDP, give the encoding its own fully_shard(rope) without param_dtype)"
            )
        return frequencies

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Rotary":
        def without_rounding(tensor: Tensor) -> Tensor:
            if tensor.dtype is torch.float64 and not turns.has_float64(destination(fn, tensor.device)):
                return torch.empty_like(tensor, device="cpu") if tensor.is_meta else tensor.cpu()
            changed = fn(tensor)
            return changed if changed.dtype in (tensor.dtype, torch.float64) else tensor.to(changed.device)

        return super()._apply(without_rounding, recurse)

    def extra_repr(self) -> str:
        names = ("head_dim", "pairs", "axes", "heads", "pairing", "rotary_offset", "amplitude")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def destination(fn: Callable[[Tensor], Tensor], device: torch.device | str) -> torch.device:
    """Where the function that `nn.Module._apply` was given sends a tensor from `device`."""
    return fn(torch.empty(0, dtype=torch.float32, device=device)).device


def _as_frequencies(given: Any) -> Tensor:
    frequencies = as_tensor("frequencies", given, None).detach()
    if frequencies.is_complex() or frequencies.dtype is torch.bool:
        raise TypeError(f"frequencies has dtype {frequencies.dtype}; pass real numbers, in radians per position")
    if frequencies.dim() not in (2, 3) or not frequencies.numel():
        raise ValueError(f"frequencies has shape {list(frequencies.shape)}; pass [pairs, axes] or [heads, pairs, axes]")
    if not frequencies.is_meta:
        check_finite("frequencies", frequencies)
    dtype = torch.promote_types(frequencies.dtype, torch.float32)
    return frequencies.to(dtype, copy=True, memory_format=torch.contiguous_format)


def as_tensor(name: str, given: Any, beside: Any) -> Tensor:
    if isinstance(given, Tensor):
        return given
    try:
        guessed = torch.as_tensor(given, device=getattr(beside, "device", None))
        if guessed.is_floating_point():  # Python's floats have been rounded to float32
            device = guessed.device if turns.has_float64(guessed.device) else "cpu"
            return torch.as_tensor(given, dtype=torch.float64, device=device)
        return guessed
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} is a {type(given).__name__} ({error}); pass a tensor or a list of numbers") from None


def is_real(name: str, positions: Tensor) -> bool:
    """Whether they are real numbers or integers, the only two kinds."""
    dtype = positions.dtype
    if dtype.is_complex or dtype is torch.bool:
        raise TypeError(f"{name} has dtype {dtype}; pass integers or real numbers")
    return dtype.is_floating_point


def check_finite(name: str, values: Tensor) -> None:
    if not math.isfinite(values.sum()) and not values.isfinite().all():
        raise ValueError(f"{name} holds {values[~values.isfinite()][0].item()}; pass finite numbers")
