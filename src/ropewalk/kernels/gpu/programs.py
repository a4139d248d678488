# mypy: disable-error-code="no-untyped-def"
# (Triton reads annotations as a kernel's signature, so only those that it needs are given.)
"""The Triton kernels. A program takes ROWS rows, where a row is the channels of one head of one token.

Strides come in units of ALIGN elements. That tells the compiler how wide a load may be, while the strides and the
number of tokens stay run-time values, so that a new length compiles nothing. All offsets have 64 bits.
"""

import triton
import triton.language as tl

_ROLES = ("q", "new_q", "k", "new_k", "x", "grad", "table")
_kernel = triton.jit(
    do_not_specialize=["tokens", "batch", "splits", "q_programs"]
    + [f"{role}_{dim}" for role in _ROLES for dim in ("batch", "token", "head")]
)


@triton.jit
def _channels(COUNT: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)[None, :]
    return index.to(tl.int64), index < COUNT


@triton.jit
def _rows(base, strides, batch, token, head, ALIGN: tl.constexpr):
    return base + (batch * strides[0] + token * strides[1] + head * strides[2]) * ALIGN


@triton.jit
def _load_pairs(rows, step, live, PAIRS: tl.constexpr, BLOCK: tl.constexpr, ADJACENT: tl.constexpr):
    if ADJACENT:
        channel, inside = _channels(2 * PAIRS, 2 * BLOCK)
        both = tl.load(rows + channel * step, live & inside)
        first, second = tl.split(tl.reshape(both, (rows.shape[0], BLOCK, 2)))
    else:
        channel, inside = _channels(PAIRS, BLOCK)
        first = tl.load(rows + channel * step, live & inside)
        second = tl.load(rows + (channel + PAIRS) * step, live & inside)
    return first, second


@triton.jit
def _store_pairs(rows, step, live, first, second, PAIRS: tl.constexpr, BLOCK: tl.constexpr, ADJACENT: tl.constexpr):
    if ADJACENT:
        channel, inside = _channels(2 * PAIRS, 2 * BLOCK)
        tl.store(rows + channel * step, tl.reshape(tl.join(first, second), (rows.shape[0], 2 * BLOCK)), live & inside)
    else:
        channel, inside = _channels(PAIRS, BLOCK)
        tl.store(rows + channel * step, first, live & inside)
        tl.store(rows + (channel + PAIRS) * step, second, live & inside)


@triton.jit
def _copy(
    source, source_step, target, target_step, live, START: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr
):
    channel, inside = _channels(COUNT, BLOCK)
    values = tl.load(source + (START + channel) * source_step, live & inside)
    tl.store(target + (START + channel) * target_step, values, live & inside)


@triton.jit
def _locate(program, tokens, HEADS: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr):
    """A program's batch, and its rows' tokens and heads: RUN tokens of each head in turn, then the next RUN."""
    blocks = (((tokens + (RUN - 1)) // RUN * (RUN * HEADS) + (ROWS - 1)) // ROWS).to(tl.int32)
    row = ((program % blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    return (program // blocks).to(tl.int64), row // (RUN * HEADS) * RUN + row % RUN, row // RUN % HEADS


# fmt: off
@triton.jit
def _rotate_rows(
    program, tokens, x, x_strides, out, out_strides, table, table_strides,
    HEADS: tl.constexpr, TABLE_HEADS: tl.constexpr, INVERSE: tl.constexpr,
    BEFORE: tl.constexpr, AFTER: tl.constexpr, KEPT_BLOCK: tl.constexpr,
    OFFSET: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr, ADJACENT: tl.constexpr,
    RUN: tl.constexpr, ROWS: tl.constexpr, ALIGN: tl.constexpr,
):
    batch, token, head = _locate(program, tokens, HEADS, RUN, ROWS)
    live, x_step, out_step = token < tokens, x_strides[3], out_strides[3]
    source = _rows(x, x_strides, batch, token, head, ALIGN)
    target = _rows(out, out_strides, batch, token, head, ALIGN)
    phases = _rows(table, table_strides, batch, token, head // (HEADS // TABLE_HEADS), ALIGN)
    offset = tl.full((1, 1), OFFSET, tl.int64)
    a, b = _load_pairs(source + offset * x_step, x_step, live, PAIRS, BLOCK, ADJACENT)
    cos, sin = _load_pairs(phases, 1, live, PAIRS, BLOCK, ADJACENT)
    a, b = a.to(cos.dtype), b.to(cos.dtype)
    if INVERSE:
        sin = -sin
    new_a, new_b = a * cos - b * sin, b * cos + a * sin
    _store_pairs(target + offset * out_step, out_step, live, new_a, new_b, PAIRS, BLOCK, ADJACENT)
    if BEFORE > 0:
        _copy(source, x_step, target, out_step, live, 0, BEFORE, KEPT_BLOCK)
    if AFTER > 0:
        _copy(source, x_step, target, out_step, live, OFFSET + 2 * PAIRS, AFTER, KEPT_BLOCK)


@_kernel
def rotate(
    q, new_q, k, new_k, table, tokens: tl.int64, q_programs: tl.int32,
    q_batch: tl.int64, q_token: tl.int64, q_head: tl.int64, q_step,
    new_q_batch: tl.int64, new_q_token: tl.int64, new_q_head: tl.int64, new_q_step,
    k_batch: tl.int64, k_token: tl.int64, k_head: tl.int64, k_step,
    new_k_batch: tl.int64, new_k_token: tl.int64, new_k_head: tl.int64, new_k_step,
    table_batch: tl.int64, table_token: tl.int64, table_head: tl.int64,
    IN_TURN: tl.constexpr,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, TABLE_HEADS: tl.constexpr, INVERSE: tl.constexpr,
    BEFORE: tl.constexpr, AFTER: tl.constexpr, KEPT_BLOCK: tl.constexpr,
    OFFSET: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr, ADJACENT: tl.constexpr,
    RUN: tl.constexpr, ROWS: tl.constexpr, ALIGN: tl.constexpr,
):
    """The first `q_programs` programs turn q, and the rest k. BEFORE and AFTER count channels that are only copied.

    Tensors of one size take programs IN_TURN instead, so that a table with heads is fetched from memory once.
    """
    program, table_strides = tl.program_id(0), (table_batch, table_token, table_head)
    if IN_TURN:
        program = program // 2 + program % 2 * q_programs
    if program < q_programs:
        _rotate_rows(
            program, tokens, q, (q_batch, q_token, q_head, q_step),
            new_q, (new_q_batch, new_q_token, new_q_head, new_q_step), table, table_strides,
            Q_HEADS, TABLE_HEADS, INVERSE, BEFORE, AFTER, KEPT_BLOCK, OFFSET, PAIRS, BLOCK, ADJACENT, RUN, ROWS, ALIGN,
        )
    else:
        _rotate_rows(
            program - q_programs, tokens, k, (k_batch, k_token, k_head, k_step),
            new_k, (new_k_batch, new_k_token, new_k_head, new_k_step), table, table_strides,
            K_HEADS, TABLE_HEADS, INVERSE, BEFORE, AFTER, KEPT_BLOCK, OFFSET, PAIRS, BLOCK, ADJACENT, RUN, ROWS, ALIGN,
        )


@_kernel
def table_gradient(
    x, grad, parts, tokens: tl.int64, batch: tl.int64, splits: tl.int64,
    x_batch: tl.int64, x_token: tl.int64, x_head: tl.int64, x_step,
    grad_batch: tl.int64, grad_token: tl.int64, grad_head: tl.int64, grad_step,
    TABLE_HEADS: tl.constexpr, GROUP: tl.constexpr, INVERSE: tl.constexpr,
    OFFSET: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr, ADJACENT: tl.constexpr,
    ROWS: tl.constexpr, ALIGN: tl.constexpr,
):
    """Fills `parts`, `[splits, tokens, heads, 2 * pairs]`. Part s sums batch rows s, s + splits and so on."""
    split, token, head = _locate(tl.program_id(0), tokens, TABLE_HEADS, 1, ROWS)
    live, offset = token < tokens, tl.full((1, 1), OFFSET, tl.int64)
    of_cos = tl.full((ROWS, BLOCK), 0, parts.dtype.element_ty)
    of_sin = tl.full((ROWS, BLOCK), 0, parts.dtype.element_ty)
    row = split
    while row < batch:
        for member in range(GROUP):
            inputs = _rows(x, (x_batch, x_token, x_head), row, token, head * GROUP + member, ALIGN)
            grads = _rows(grad, (grad_batch, grad_token, grad_head), row, token, head * GROUP + member, ALIGN)
            a, b = _load_pairs(inputs + offset * x_step, x_step, live, PAIRS, BLOCK, ADJACENT)
            grad_a, grad_b = _load_pairs(grads + offset * grad_step, grad_step, live, PAIRS, BLOCK, ADJACENT)
            of_cos += grad_a.to(of_cos.dtype) * a.to(of_cos.dtype) + grad_b.to(of_cos.dtype) * b.to(of_cos.dtype)
            of_sin += grad_b.to(of_cos.dtype) * a.to(of_cos.dtype) - grad_a.to(of_cos.dtype) * b.to(of_cos.dtype)
        row += splits
    if INVERSE:
        of_sin = -of_sin
    target = parts + ((split * tokens + token) * TABLE_HEADS + head) * (2 * PAIRS)
    _store_pairs(target, 1, live, of_cos, of_sin, PAIRS, BLOCK, ADJACENT)


@_kernel
def table(
    positions, frequencies, out, tokens: tl.int64,
    HEADS: tl.constexpr, AXES: tl.constexpr, AMPLITUDE: tl.constexpr,
    PAIRS: tl.constexpr, BLOCK: tl.constexpr, ADJACENT: tl.constexpr, ROWS: tl.constexpr,
):
    """Fills `out`, `[tokens, heads, 2 * pairs]`, from float64 angles."""
    _, token, head = _locate(tl.program_id(0), tokens, HEADS, 1, ROWS)
    pair, inside = _channels(PAIRS, BLOCK)
    live, angles = token < tokens, tl.zeros((ROWS, BLOCK), tl.float64)
    for axis in tl.static_range(AXES):
        rates = tl.load(frequencies + (head * AXES + axis) * PAIRS + pair, inside, 0.0)
        angles += tl.load(positions + token * AXES + axis, live, 0.0) * rates
    cos, sin = (tl.cos(angles) * AMPLITUDE).to(tl.float32), (tl.sin(angles) * AMPLITUDE).to(tl.float32)
    _store_pairs(out + (token * HEADS + head) * (2 * PAIRS), 1, live, cos, sin, PAIRS, BLOCK, ADJACENT)
# fmt: on
