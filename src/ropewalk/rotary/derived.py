"""Encodings whose frequencies follow from their settings, and so stay out of the state dict."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ropewalk._checks import whole
from ropewalk.kernels import routing
from ropewalk.rotary import turns
from ropewalk.rotary.encoding import Rotary, destination
from ropewalk.rotary.scalings import Scaling, geometric


class Fixed(Rotary):
    """Holds float64 frequencies as a plain attribute, which neither a cast nor `to_empty` can reach."""

    def __init__(
        self, frequencies: Tensor, head_dim: int, pairing: str, amplitude: float = 1.0, rotary_offset: int = 0
    ) -> None:
        super(Rotary, self).__init__()  # torch.compile cannot trace nn.Module.__init__(self)
        self._describe(frequencies.shape, head_dim, pairing, amplitude, rotary_offset)
        self._values = frequencies
        self._on_cpu = frequencies.reshape(self.heads, self.pairs, self.axes).mT.contiguous()
        self._copies: dict[str, Any] = {}

    @property
    def frequencies(self) -> Tensor:  # type: ignore[override]
        """float64, on the CPU."""
        return self._values.clone()

    def reset_parameters(self) -> None:
        """There is nothing to restore."""

    def _by_axis(self, device: torch.device) -> Tensor:
        return self._on_cpu if device.type == "cpu" else self._copy_on(device)

    def _rates(self, device: torch.device) -> turns.Rates:
        return self._copy_on(device)

    def _copy_on(self, device: torch.device) -> Any:
        """The frequencies, or their rates where there is no float64."""
        if str(device) in self._copies:
            return self._copies[str(device)]
        with torch.inference_mode(False):
            copy: Any
            if turns.has_float64(device):
                copy = self._on_cpu.to(device)
            else:
                copy = turns.Rates(*[each.to(device) for each in turns.to_rates(turns.TORCH, self._on_cpu)])
        if routing.is_eager(copy if isinstance(copy, Tensor) else copy.whole):
            self._copies[str(device)] = copy
        return copy

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Rotary:
        # Copy ahead of time, as a CUDA graph cannot capture a transfer from the host.
        self._copy_on(destination(fn, "cpu"))
        return self


class Geometric(Fixed):
    """Frequencies `theta ** (-k / pairs)` under a scaling, where pair k follows the axis `axis_of_pair[k]`."""

    def __init__(
        self,
        head_dim: int,
        theta: float,
        scaling: Scaling | None,
        pairing: str,
        rotary_offset: int,
        axis_of_pair: tuple[int, ...],
        axes: int,
        length: int | None = None,
    ) -> None:
        pairs = len(axis_of_pair)
        if scaling is None:
            magnitudes, amplitude = geometric(theta, pairs), 1.0
        else:
            magnitudes, amplitude = scaling.scale(theta, pairs, 0 if length is None else length)
        follows = torch.tensor(axis_of_pair, device="cpu")[:, None] == torch.arange(axes, device="cpu")
        super().__init__(magnitudes[:, None] * follows, head_dim, pairing, amplitude, rotary_offset)
        self.theta, self.scaling, self.axis_of_pair = theta, scaling, axis_of_pair
        self.score_scale = 1.0 if scaling is None else scaling.score_scale
        self.needs_length = scaling is not None and scaling.depends_on_length and length is None

    @property
    def frequencies(self) -> Tensor:  # type: ignore[override]
        """float64, on the CPU."""
        return self._refuse() if self.needs_length else self._values.clone()

    def at_length(self, length: int) -> Rotary:
        if not self.needs_length:
            return self
        if not isinstance(length, torch.SymInt):
            length = whole("length", length)
        settings = (self.head_dim, self.theta, self.scaling, self.pairing, self.rotary_offset)
        return Geometric(*settings, self.axis_of_pair, self.axes, length)

    def _by_axis(self, device: torch.device) -> Tensor:
        return self._refuse() if self.needs_length else super()._by_axis(device)

    def _rates(self, device: torch.device) -> turns.Rates:
        return self._refuse() if self.needs_length else super()._rates(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Rotary:
        return self if self.needs_length else super()._apply(fn, recurse)

    def _refuse(self) -> NoReturn:
        raise ValueError(
            f"{type(self.scaling).__name__}'s frequencies depend on the length; call rope.at_length(n) with the"
            " sequence's final length, and use its result"
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, theta={self.theta:g}, scaling={self.scaling}"


class Concat(Rotary):
    """Two encodings side by side, each on its own channels and axes."""

    def __init__(self, a: Rotary, b: Rotary) -> None:
        nn.Module.__init__(self)
        self.a, self.b = a, b
        self._describe((max(a.heads, b.heads), a.pairs + b.pairs, a.axes + b.axes), None, "adjacent", a.amplitude, 0)
        self.score_scale = a.score_scale
        self.needs_real_positions = a.needs_real_positions or b.needs_real_positions

    @property
    def frequencies(self) -> Tensor:  # type: ignore[override]
        """float64, put together from the parts."""
        parts = [each.frequencies for each in (self.a, self.b)]
        away = [each.device for each in parts if not each.is_cpu and turns.has_float64(each.device)]
        parts = [each.to(away[0] if away else "cpu").double().view(-1, *each.shape[-2:]).mT for each in parts]
        frequencies = self._join(*parts).mT
        return frequencies if self.heads > 1 else frequencies[0]

    def reset_parameters(self) -> None:
        self.a.reset_parameters()
        self.b.reset_parameters()

    def _by_axis(self, device: torch.device) -> Tensor:
        return self._join(self.a._by_axis(device), self.b._by_axis(device))

    def _rates(self, device: torch.device) -> turns.Rates:
        return turns.Rates(*map(self._join, self.a._rates(device), self.b._rates(device)))

    def _join(self, first: Tensor, second: Tensor) -> Tensor:
        first, second = routing.alike(first, second)
        return pad(first, (0, self.b.pairs, 0, self.b.axes)) + pad(second, (self.a.pairs, 0, self.a.axes, 0))
