"""Long-context scalings. Each one only computes frequencies and an amplitude, and holds no state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ropewalk._checks import flag, positive, whole


def geometric(theta: float | Tensor, pairs: int) -> Tensor:
    """`theta ** (-k / pairs)` for each pair k, in float64 on the CPU whatever the default device is."""
    return theta ** (torch.arange(pairs, dtype=torch.float64, device="cpu") / -pairs)


class Scaling(ABC):
    depends_on_length: ClassVar[bool] = False

    @abstractmethod
    def scale(self, theta: float, pairs: int, length: int) -> tuple[Tensor, float]:
        """The frequency of each pair, and the amplitude, for a sequence of `length` tokens."""

    @property
    def score_scale(self) -> float:
        return 1.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "original_length":
                whole(name, value, 2)
            elif name in ("factor", "beta_fast", "beta_slow", "low_freq_factor", "high_freq_factor") or (
                name.endswith("amplitude") and value is not None
            ):
                positive(name, value)


@dataclass(frozen=True)
class Linear(Scaling):
    """Position interpolation: every frequency is divided by `factor`."""

    factor: float

    def scale(self, theta: float, pairs: int, length: int) -> tuple[Tensor, float]:
        return geometric(theta, pairs) / self.factor, 1.0


def _stretch_base(theta: float, pairs: int, factor: float | Tensor) -> Tensor:
    return geometric(theta * factor ** (pairs / max(pairs - 1, 1)), pairs)


@dataclass(frozen=True)
class NTK(Scaling):
    """A larger base, such that the slowest pair slows by `factor` and the fastest not at all."""

    factor: float

    def scale(self, theta: float, pairs: int, length: int) -> tuple[Tensor, float]:
        return _stretch_base(theta, pairs, self.factor), 1.0


@dataclass(frozen=True)
class DynamicNTK(Scaling):
    """NTK by `factor * length / original_length - factor + 1`, past the original length."""

    factor: float
    original_length: int
    depends_on_length = True

    def scale(self, theta: float, pairs: int, length: int) -> tuple[Tensor, float]:
        # A tensor, so that a compiled graph serves every length.
        return _stretch_base(theta, pairs, self.stretch(torch.full((), length, dtype=torch.float64, device="cpu"))), 1.0

    def stretch(self, lengths: Tensor) -> Tensor:
        """How much the slowest pair slows at each of `lengths`."""
        return 1 + self.factor * (lengths - self.original_length).clamp(min=0) / self.original_length


@dataclass(frozen=True)
class YaRN(Scaling):
    """Pairs that turn over `beta_fast` times in the original length stay; those under `beta_slow` slow by `factor`.

    The amplitude is `m(1)`, with `m(x) = 1 + 0.1 * x * ln(factor)`, unless `amplitude` gives it. DeepSeek's form sets
    `mscale` and `mscale_all_dim`: the amplitude is then `m(mscale) / m(mscale_all_dim)`, and the encoding's
    `score_scale` is `m(mscale_all_dim) ** 2`. `truncate` rounds the ramp's ends outwards to whole pairs.

    >>> round(YaRN(4, 32_768).scale(10_000.0, 64, 0)[1], 6)
    1.138629
    """

    factor: float
    original_length: int
    _: KW_ONLY
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    amplitude: float | None = None
    mscale: float = 1.0
    mscale_all_dim: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta_fast < self.beta_slow:
            raise ValueError(f"beta_fast={self.beta_fast} is below beta_slow={self.beta_slow}; swap them")
        flag("truncate", self.truncate)
        for name in ("mscale", "mscale_all_dim"):
            if getattr(self, name) != 0:
                positive(name, getattr(self, name))

    def _magnitude(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))

    @property
    def full_amplitude(self) -> float:
        """The amplitude, whether given or derived."""
        return self.amplitude or self._magnitude(self.mscale) / self._magnitude(self.mscale_all_dim)

    @property
    def score_scale(self) -> float:
        return self._magnitude(self.mscale_all_dim) ** 2

    def scale(self, theta: float, pairs: int, length: int) -> tuple[Tensor, float]:
        if theta <= 1:
            raise ValueError(f"theta={theta} must be above 1 for YaRN, which needs falling frequencies")
        low, high = (
            pairs * math.log(self.original_length / (2 * math.pi * turns)) / math.log(theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)  # the published code clamps to channels, not pairs
        ramp = ((torch.arange(pairs, dtype=torch.float64, device="cpu") - low) / (high - low or 0.001)).clamp(0, 1)
        return geometric(theta, pairs) * (1 - ramp + ramp / self.factor), self.full_amplitude


@dataclass(frozen=True)
class Llama3(Scaling):
    """Pairs with over `high_freq_factor` turns in the original length stay; under `low_freq_factor`, they slow."""

    factor: float = 8.0
    original_length: int = 8192
    _: KW_ONLY
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError(
                f"high_freq_factor={self.high_freq_factor} is below low_freq_factor={self.low_freq_factor}; swap them"
            )

    def scale(self, theta: float, pairs: int, length: int) -> tuple[Tensor, float]:
        frequencies = geometric(theta, pairs)
        above = frequencies * self.original_length / (2 * math.pi) - self.low_freq_factor
        band = self.high_freq_factor - self.low_freq_factor
        kept = (above / band).clamp(0, 1) if band else (above >= 0).double()
        return frequencies * (kept + (1 - kept) / self.factor), 1.0


@dataclass(frozen=True)
class LongRoPE(Scaling):
    """Each pair has its own divisor: `short_factor` up to the original length, and `long_factor` past it.

    `factor` is the model's capacity over its original length. It sets the amplitude of both regimes,
    `sqrt(1 + ln(factor) / ln(original_length))`, unless `amplitude` does; `long_amplitude` sets the long one's alone.
    """

    short_factor: Sequence[float]
    long_factor: Sequence[float]
    original_length: int
    _: KW_ONLY
    factor: float = 1.0
    amplitude: float | None = None
    long_amplitude: float | None = None
    depends_on_length = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("short_factor", "long_factor"):
            values = getattr(self, name)
            values = values.tolist() if hasattr(values, "tolist") else values
            if not isinstance(values, Sequence):
                raise TypeError(f"{name}={values!r} must be a list with one number for each pair")
            object.__setattr__(self, name, tuple(positive(name, value) for value in values))

    def scale(self, theta: float, pairs: int, length: int) -> tuple[Tensor, float]:
        if not len(self.short_factor) == len(self.long_factor) == pairs:
            raise ValueError(
                f"short_factor has {len(self.short_factor)} numbers and long_factor {len(self.long_factor)};"
                f" give each one for every rotated pair, {pairs}"
            )
        amplitude = self.amplitude or math.sqrt(1 + math.log(max(self.factor, 1)) / math.log(self.original_length))
        divisors = self.short_factor
        if length > self.original_length:
            divisors, amplitude = self.long_factor, self.long_amplitude or amplitude
        return geometric(theta, pairs) / torch.tensor(divisors, dtype=torch.float64, device="cpu"), amplitude
