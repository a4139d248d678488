"""The rotation kernel: explicit vectors, which LLVM lowers for whatever CPU it runs on.

A job is an array of int64, with strides and addresses in bytes:

    header     boxes, then the row: pairs, first rotated channel, channels to copy before and after, sign of the angle;
               last, the rows that must stay on one thread
    each box   tensor, rows, then LOOPS + 2 times (size, input stride, output stride, table stride):
               the box's origin, its channels, and its loops from the innermost outwards
    addresses  the table, then the input and the output of each tensor

A table's gradient is a rotation too: of the output's gradient, backwards, with the input standing in for the table.
A *summing* worker therefore reads its "table" in the inputs' format, and adds to an output in the table's.

The intrinsics share this file with the worker because Numba's disk cache watches only the worker's own file.
"""

import ctypes
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ropewalk.kernels.cpu.runtime import SHARES, compile_worker, converts_float16

HEADER = 7
LOOPS = 5
BOX = 2 + 4 * (LOOPS + 2)

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_TRIPLE = types.UniTuple(types.int64, 3)


class _Vectors:
    """Emits loads, stores and arithmetic on vectors of one storage format."""

    def __init__(self, builder: ir.IRBuilder, storage: str, summing: bool, lanes: int) -> None:
        self.builder, self.storage, self.summing, self.lanes = builder, storage, summing, lanes
        self.real = ir.DoubleType() if storage == "float64" else ir.FloatType()
        self.stored = {"bfloat16": _I16, "float16": ir.HalfType(), "float16_bits": _I16}.get(storage, self.real)

    def of(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.lanes)

    def integers(self, value: int) -> ir.Constant:
        return ir.Constant(self.of(_I32), [value] * self.lanes)

    def read(self, address: ir.Value, element: ir.Type) -> ir.Value:
        return self.builder.load(self.builder.inttoptr(address, self.of(element).as_pointer()), align=1)

    def load(self, address: ir.Value) -> ir.Value:
        build, value = self.builder, self.read(address, self.stored)
        if self.storage == "bfloat16":
            return build.bitcast(build.shl(build.zext(value, self.of(_I32)), self.integers(16)), self.of(self.real))
        if self.storage == "float16_bits":
            return self.widen_float16(build.zext(value, self.of(_I32)))
        return build.fpext(value, self.of(self.real)) if self.storage == "float16" else value

    def load_table(self, address: ir.Value) -> ir.Value:
        return self.load(address) if self.summing else self.read(address, self.real)

    def store(self, value: ir.Value, address: ir.Value) -> None:
        build = self.builder
        if self.summing:
            value = build.fadd(value, self.read(address, self.real))
        elif self.storage == "bfloat16":
            rounded = self.rounded(build.bitcast(value, self.of(_I32)), 16)
            rounded = build.or_(rounded, build.sext(build.fcmp_unordered("uno", value, value), self.of(_I32)))
            value = build.trunc(build.lshr(rounded, self.integers(16)), self.of(_I16))
        elif self.storage == "float16_bits":
            value = build.trunc(self.narrow_to_float16(build.bitcast(value, self.of(_I32))), self.of(_I16))
        elif self.storage == "float16":
            value = build.fptrunc(value, self.of(self.stored))
        build.store(value, build.inttoptr(address, value.type.as_pointer()), align=1)

    def rounded(self, bits: ir.Value, dropped: int) -> ir.Value:
        """`bits` such that dropping the lowest ones rounds to nearest, ties to even."""
        odd = self.builder.and_(self.builder.lshr(bits, self.integers(dropped)), self.integers(1))
        return self.builder.add(self.builder.add(bits, self.integers((1 << dropped - 1) - 1)), odd)

    def if_below(self, bits: ir.Value, limit: int, then: ir.Value, otherwise: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", bits, self.integers(limit)), then, otherwise)

    def widen_float16(self, bits: ir.Value) -> ir.Value:
        build, each, reals = self.builder, self.integers, self.of(self.real)
        size, sign = build.and_(bits, each(0x7FFF)), build.shl(build.and_(bits, each(0x8000)), each(16))
        subnormal = build.fmul(build.sitofp(size, reals), ir.Constant(reals, [2.0**-24] * self.lanes))
        wide = build.add(build.shl(size, each(13)), self.if_below(size, 0x7C00, each(112 << 23), each(224 << 23)))
        return build.bitcast(
            build.or_(sign, self.if_below(size, 0x400, build.bitcast(subnormal, wide.type), wide)), reals
        )

    def narrow_to_float16(self, bits: ir.Value) -> ir.Value:
        build, each, reals = self.builder, self.integers, self.of(self.real)
        size, sign = build.and_(bits, each(0x7FFFFFFF)), build.and_(build.lshr(bits, each(16)), each(0x8000))
        # Beside one half, a float32's last bit is worth float16's smallest step.
        beside_half = build.fadd(build.bitcast(size, reals), ir.Constant(reals, [0.5] * self.lanes))
        subnormal = build.sub(build.bitcast(beside_half, size.type), each(126 << 23))
        normal = build.lshr(self.rounded(build.sub(size, each(112 << 23)), 13), each(13))
        infinite_or_nan = self.if_below(size, 0x7F800001, each(0x7C00), each(0x7E00))
        finite = self.if_below(size, 113 << 23, subnormal, normal)
        return build.or_(sign, self.if_below(size, 143 << 23, finite, infinite_or_nan))

    def pick(self, value: ir.Value, indices: list[int]) -> ir.Value:
        return self.builder.shuffle_vector(value, value, ir.Constant(self.of(_I32), indices))

    def splat(self, integer: ir.Value) -> ir.Value:
        scalar = self.builder.sitofp(integer, self.real)
        vector = self.builder.insert_element(ir.Constant(self.of(self.real), None), scalar, _I32(0))
        return self.pick(vector, [0] * self.lanes)

    def call(self, name: str, *operands: ir.Value) -> ir.Value:
        kind = operands[0].type
        name, signature = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}", [kind] * len(operands)
        function = cgutils.get_or_insert_function(self.builder.module, ir.FunctionType(kind, signature), name)
        return self.builder.call(function, operands)

    def turned(self, own: ir.Value, cos: ir.Value, partner: ir.Value, sin: ir.Value) -> ir.Value:
        """own * cos + partner * sin, rounded the same way on every path."""
        return self.call("fmuladd", own, cos, self.builder.fmul(partner, sin))

    def turned_pair(self, a: ir.Value, b: ir.Value, cos: ir.Value, sin: ir.Value, sign: ir.Value) -> list[ir.Value]:
        sin = self.builder.fmul(sin, self.splat(sign))
        return [self.turned(a, cos, b, self.builder.fneg(sin)), self.turned(b, cos, a, sin)]

    def turn_apart(self, first: list[ir.Value], second: list[ir.Value], sign: ir.Value) -> None:
        """Turn pairs whose members lie in two runs, each given as (input, output, table) addresses."""
        a, b = self.load(first[0]), self.load(second[0])
        a, b = self.turned_pair(a, b, self.load_table(first[2]), self.load_table(second[2]), sign)
        self.store(a, first[1])
        self.store(b, second[1])

    def turn_together(self, run: list[ir.Value], sign: ir.Value) -> None:
        """Turn pairs whose members alternate in one run."""
        x, table, each = self.load(run[0]), self.load_table(run[2]), range(self.lanes)
        signs = self.builder.fmul(ir.Constant(x.type, [-1.0, 1.0] * (self.lanes // 2)), self.splat(sign))
        cos = self.pick(table, [lane & ~1 for lane in each])
        sin = self.builder.fmul(self.pick(table, [lane | 1 for lane in each]), signs)
        self.store(self.turned(x, cos, self.pick(x, [lane ^ 1 for lane in each]), sin), run[1])


class _Words(_Vectors):
    """bfloat16, two to a lane. Even and odd channels come apart with few shuffles, and are rounded together."""

    def load_both(self, address: ir.Value) -> list[ir.Value]:
        build, words = self.builder, self.read(address, _I32)
        halves = build.shl(words, self.integers(16)), build.and_(words, self.integers(0xFFFF0000))
        return [build.bitcast(half, self.of(self.real)) for half in halves]

    def load_table_both(self, address: ir.Value) -> list[ir.Value]:
        low, high = (self.read(self.builder.add(address, _I64(4 * start)), self.real) for start in (0, self.lanes))
        indices = (ir.Constant(self.of(_I32), list(range(parity, 2 * self.lanes, 2))) for parity in (0, 1))
        return [self.builder.shuffle_vector(low, high, each) for each in indices]

    def store_both(self, even: ir.Value, odd: ir.Value, address: ir.Value) -> None:
        build, count = self.builder, 2 * self.lanes
        shorts = ir.VectorType(_I16, count)
        even, odd = (build.bitcast(each, self.of(_I32)) for each in (even, odd))
        in_turn = ir.Constant(ir.VectorType(_I32, count), [index + index % 2 * count for index in range(count)])
        kept, dropped = (
            build.shuffle_vector(build.bitcast(first, shorts), build.bitcast(second, shorts), in_turn)
            for first, second in ((build.lshr(even, self.integers(16)), odd), (even, build.shl(odd, self.integers(16))))
        )
        one, half = (ir.Constant(shorts, [value] * count) for value in (1, 0x8000))
        up = build.icmp_unsigned(">", build.or_(dropped, build.and_(kept, one)), half)  # ties go to even
        # Saturating both ways, or a NaN of all ones would carry over into a zero.
        rounded = self.call("umax", self.call("ssub.sat", kept, build.sext(up, shorts)), kept)
        build.store(rounded, build.inttoptr(address, shorts.as_pointer()), align=1)

    def turn_apart(self, first: list[ir.Value], second: list[ir.Value], sign: ir.Value) -> None:
        inputs = (*map(self.load_both, (first[0], second[0])), *map(self.load_table_both, (first[2], second[2])))
        even, odd = (self.turned_pair(a, b, cos, sin, sign) for a, b, cos, sin in zip(*inputs, strict=True))
        self.store_both(even[0], odd[0], first[1])
        self.store_both(even[1], odd[1], second[1])

    def turn_together(self, run: list[ir.Value], sign: ir.Value) -> None:
        (a, b), (cos, sin) = self.load_both(run[0]), self.load_table_both(run[2])
        a, b = self.turned_pair(a, b, cos, sin, sign)
        self.store_both(a, b, run[1])


@intrinsic(prefer_literal=True)
def _turn(
    typing: Any, storage: Any, summing: Any, adjacent: Any, count: Any, at: Any, steps: Any, pairs: Any, sign: Any
) -> Any:
    """Turn `count` pairs at the (input, output, table) addresses `at`, and return the next pair's addresses.

    `steps` are the bytes from one channel to the next; more than one pair at a time needs dense channels.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        here, strides = (cgutils.unpack_tuple(builder, each) for each in arguments[4:6])
        lanes, alternate = count.literal_value, adjacent.literal_value

        def ahead(channels: ir.Value) -> list[ir.Value]:
            return [builder.add(a, builder.mul(step, channels)) for a, step in zip(here, strides, strict=True)]

        together, kind = alternate and lanes > 1, (builder, storage.literal_value, summing.literal_value)
        channels, words = lanes * (1 + together), kind[1:] == ("bfloat16", False) and lanes > 1
        vectors = _Words(*kind, channels // 2) if words else _Vectors(*kind, channels)
        if together:
            vectors.turn_together(here, arguments[7])
        else:
            vectors.turn_apart(here, ahead(_I64(1) if alternate else arguments[6]), arguments[7])
        return context.make_tuple(builder, _TRIPLE, ahead(_I64(2 * lanes if alternate else lanes)))

    return _TRIPLE(storage, summing, adjacent, count, _TRIPLE, _TRIPLE, types.int64, types.int64), emit


@intrinsic
def _copy(typing: Any, source: Any, target: Any, size: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        origin, destination = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, destination, origin, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@cache
def worker(storage: str, adjacent: bool, dense_row: tuple[int, ...] | None, summing: bool = False) -> ctypes.c_void_p:
    """With `dense_row`, the header's row is a constant and channels are dense, so that a row is straight-line code."""
    known, known_row = dense_row is not None, dense_row or (0,) * 5
    item = {"float64": 8, "float32": 4}.get(storage, 2)
    sizes = (item, max(item, 4), item) if summing else (item, item, max(item, 4))  # of input, output and table
    if storage == "float16" and not converts_float16():
        storage = "float16_bits"  # LLVM would call helpers that no library in the process provides

    def rotate(begin: int, end: int, job: Any) -> None:
        pairs, offset, before, after, sign = known_row if known else (job[1], job[2], job[3], job[4], job[5])
        addresses, tail = HEADER + job[0] * BOX, offset + 2 * pairs
        for box in range(HEADER, addresses, BOX):
            origin, channel, inner, middle = box + 2, box + 6, box + 10, box + 14
            x_step, y_step, t_step = sizes if known else (job[channel + 1], job[channel + 2], job[channel + 3])
            x_row, y_row, t_row = job[inner + 1], job[inner + 2], job[inner + 3]
            dense, units = (x_step, y_step, t_step) == sizes, job[box + 1] // job[6]
            row, stop = units * begin // SHARES * job[6], units * end // SHARES * job[6]
            done = sweeps = x0 = y0 = t0 = 0
            while row < stop:
                if sweeps == 0:  # divide only when the two inner loops have run out
                    x0 = job[addresses + 1 + 2 * job[box]] + job[origin + 1]
                    y0 = job[addresses + 2 + 2 * job[box]] + job[origin + 2]
                    t0 = job[addresses] + job[origin + 3]
                    rest, done = divmod(row, job[inner])
                    sweeps = job[middle] - rest % job[middle]
                    for loop in range(middle, box + BOX, 4):
                        rest, index = divmod(rest, job[loop])
                        x0 += index * job[loop + 1]
                        y0 += index * job[loop + 2]
                        t0 += index * job[loop + 3]
                count = min(job[inner] - done, stop - row)
                x, y, t = x0 + done * x_row, y0 + done * y_row, t0 + done * t_row
                for _ in range(count):
                    at, left = (x + offset * x_step, y + offset * y_step, t), pairs
                    if dense:
                        while left >= 16:
                            at = _turn(storage, summing, adjacent, 16, at, sizes, pairs, sign)
                            left -= 16
                        if left >= 8:
                            at = _turn(storage, summing, adjacent, 8, at, sizes, pairs, sign)
                        if left & 4:
                            at = _turn(storage, summing, adjacent, 4, at, sizes, pairs, sign)
                        left &= 3
                    while left:
                        at = _turn(storage, summing, adjacent, 1, at, (x_step, y_step, t_step), pairs, sign)
                        left -= 1
                    if before + after:
                        if dense:
                            _copy(x, y, before * item)
                            _copy(x + tail * item, y + tail * item, after * item)
                        else:
                            for kept in range(before + after):
                                index = kept if kept < before else kept + 2 * pairs
                                _copy(x + index * x_step, y + index * y_step, item)
                    x, y, t = x + x_row, y + y_row, t + t_row
                row, done, sweeps = row + count, 0, sweeps - 1
                x0, y0, t0 = x0 + job[middle + 1], y0 + job[middle + 2], t0 + job[middle + 3]

    return compile_worker(rotate, "sum" if summing else "rotate", storage, adjacent, *known_row)
