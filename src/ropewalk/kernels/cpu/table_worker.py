"""The table kernel: float64 angles to float32 cosines and sines, with nothing stored in between.

A job is an array of int64: tokens, heads, pairs, the addresses of positions `[tokens, axes]`, frequencies
`[heads, axes, pairs]` and the table, and last the bits of the amplitude.
"""

import ctypes
import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from ropewalk.kernels.cpu.runtime import SHARES, compile_worker

# Taylor series of sin(pi * t) / t and cos(pi * t) in t * t, highest power first: within 1e-10 for |t| <= 1/2.
_SINE = tuple((-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in reversed(range(8)))
_COSINE = tuple((-1) ** n * math.pi ** (2 * n) / math.factorial(2 * n) for n in reversed(range(8)))


@intrinsic
def _pointer(typing: Any, address: Any, element: Any) -> Any:
    result = types.CPointer(element.instance_type)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, element), emit


@intrinsic
def _series(typing: Any, coefficients: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total = builder.extract_value(arguments[0], 0)
        for index in range(1, len(coefficients)):
            product = builder.fmul(total, arguments[1], flags=["contract"])
            total = builder.fadd(product, builder.extract_value(arguments[0], index), flags=["contract"])
        return total

    return types.float64(coefficients, types.float64), emit


def worker(axes: int, adjacent: bool) -> ctypes.c_void_p:
    spread = 2 if adjacent else 1

    def fill(begin: int, end: int, job: Any) -> None:
        tokens, heads, pairs = job[0], job[1], job[2]
        amplitude = np.int64(job[6]).view(np.float64)
        gap = 1 if adjacent else pairs
        for token in range(tokens * begin // SHARES, tokens * end // SHARES):
            position = _pointer(job[3] + 8 * token * axes, np.float64)
            for head in range(heads):
                frequency = _pointer(job[4] + 8 * head * axes * pairs, np.float64)
                row = _pointer(job[5] + 8 * (token * heads + head) * pairs, np.float32)
                for pair in range(pairs):
                    angle = position[0] * frequency[pair]
                    for axis in range(1, axes):
                        angle += position[axis] * frequency[axis * pairs + pair]
                    turns = angle * (0.5 / math.pi)
                    turns -= np.rint(turns)
                    # Of half the angle, which needs no quadrants.
                    sine, cosine = turns * _series(_SINE, turns * turns), _series(_COSINE, turns * turns)
                    doubled = 2 * amplitude * sine
                    row[spread * pair] = amplitude - doubled * sine
                    row[spread * pair + gap] = doubled * cosine

    return compile_worker(fill, "table", axes, adjacent)
