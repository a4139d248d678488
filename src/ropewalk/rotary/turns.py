"""Exact angles without float64, for Apple's GPUs, in the operations that PyTorch and MLX share.

An angle is held as an int64 that counts 2**-64ths of a turn. Products and sums of such integers wrap around exactly
where the angle does, so whole turns drop out with no rounding, and only what is left becomes a float32.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Array = Any  # a tensor, or an array of MLX

_DIGITS = tuple(256.0**place for place in range(9))
_TURNS_OF_DIGIT = tuple(round(2**64 / math.tau / scale) for scale in _DIGITS)
_STEPS = 2.0**30  # into which the gap between two whole positions is cut


class Operations(NamedTuple):
    """What the libraries spell differently."""

    module: Any  # which has round, cos, sin, concatenate, int64 and float32
    cast: Callable[[Array, Any], Array]
    constant: Callable[[tuple[float, ...], Array], Array]  # with the dtype and device of the array
    detach: Callable[[Array], Array]


TORCH = Operations(torch, torch.Tensor.to, lambda values, like: like.new_tensor(values), torch.Tensor.detach)


class Rates(NamedTuple):
    """Frequencies, each `[heads, axes, pairs]`."""

    whole: Array  # int64: the angle of one position
    step: Array  # int64: the angle of one step
    rounded: Array  # float32 radians, which only gradients use


class Places(NamedTuple):
    """Positions, each `[batch, tokens, axes]`. Integers have only the first."""

    whole: Array  # int64: the nearest whole position
    steps: Array  # int64: the steps from there
    rounded: Array  # float32, which only gradients use


def has_float64(device: torch.device) -> bool:
    kind = device.type
    return torch.xpu.get_device_properties(device).has_fp64 if kind == "xpu" else kind != "mps"


def to_rates(ops: Operations, frequencies: Array) -> Rates:
    """From radians per position, in float32 or float64."""
    fixed = ops.detach(frequencies)
    return Rates(_to_turns(ops, fixed), _to_turns(ops, fixed / _STEPS), ops.cast(frequencies, ops.module.float32))


def _to_turns(ops: Operations, radians: Array) -> Array:
    # Digit by digit in base 256, each step of which is exact; a float32 division by 2 pi would not be.
    leading = ops.module.round(radians[..., None] * ops.constant(_DIGITS, radians))
    digits = ops.module.concatenate([leading[..., :1], leading[..., 1:] - 256 * leading[..., :-1]], -1)
    digits = ops.cast(digits, ops.module.int64)
    return (digits * ops.constant(_TURNS_OF_DIGIT, digits)).sum(-1)


def to_places(ops: Operations, positions: Array) -> Places:
    """From int64, float32 or float64 positions."""
    module = ops.module
    if positions.dtype == module.int64:
        return Places(positions, None, None)
    nearest = module.round(ops.detach(positions))
    steps = module.round((ops.detach(positions) - nearest) * _STEPS)
    return Places(ops.cast(nearest, module.int64), ops.cast(steps, module.int64), ops.cast(positions, module.float32))


def of_tensor(positions: torch.Tensor) -> Places:
    wide = torch.promote_types(positions.dtype, torch.float32) if positions.is_floating_point() else torch.int64
    return to_places(TORCH, positions.to(wide))


def cos_sin(ops: Operations, places: Places, rates: Rates, amplitude: float, learn: bool) -> tuple[Array, Array]:
    """float32 `[batch, tokens, heads, pairs]` each. `learn` says that the frequencies need a gradient."""
    module, real = ops.module, places.steps is not None
    turns = _dot(places.whole, rates.whole)
    if real:
        turns = turns + _dot(places.steps, rates.step)
    # Doubling drops half turns too, which halves the float32's error; the sign puts them back.
    doubled = turns << 1
    angles = ops.cast(doubled, module.float32) * (math.pi / 2**64)
    scale = (ops.cast((turns ^ doubled) >= 0, module.float32) * 2 - 1) * amplitude
    if real or learn:  # adds zero, with the angle's gradient; or NaN, where a position is not finite
        rough = _dot(places.rounded if real else ops.cast(places.whole, module.float32), rates.rounded)
        angles = angles + (rough - ops.detach(rough))
    return module.cos(angles) * scale, module.sin(angles) * scale


def _dot(positions: Array, rates: Array) -> Array:
    total = positions[..., 0, None, None] * rates[:, 0]
    for axis in range(1, rates.shape[1]):
        total = total + positions[..., axis, None, None] * rates[:, axis]
    return total
