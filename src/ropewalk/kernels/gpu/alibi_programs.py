# mypy: disable-error-code="no-untyped-def"
"""ALiBi attention in Triton: an online softmax over blocks of M queries and N keys, with scores in base 2.

A tensor comes as `(pointer, batch stride, head stride, token stride)`, with contiguous channels. A query's bias is
measured from its anchor, the nearest key that it sees, which lies `gap` tokens away.

The forward pass reads the keys beside the anchors first. What it has summed by then is a lower bound on the result,
and Cauchy-Schwarz gives an upper bound on any other key, so each block works out for itself where it can stop.
"""

import math

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(math.log2(math.e))
_NOTHING = tl.constexpr(-1e30)  # the largest score of a row that has seen no key
_LOST_BITS = tl.constexpr(25)  # on each side, the skipped keys add less than 2^-25 of the sum
_NEAR = tl.constexpr(16)  # keys that are always read before an anchor
_SLACK = tl.constexpr(1 + 2**-10)  # covers the rounding of the bound itself
_kernel = triton.jit(do_not_specialize=["queries", "keys", "span"])


@triton.jit
def _head(x, batch, head):
    return x[0] + batch.to(tl.int64) * x[1] + head.to(tl.int64) * x[2], x[3]


@triton.jit
def _addresses(x, tokens, count, DIM: tl.constexpr):
    channel = tl.arange(0, max(16, triton.next_power_of_2(DIM)))[None, :]
    return x[0] + tokens.to(tl.int64)[:, None] * x[1] + channel, (tokens < count)[:, None] & (channel < DIM)


@triton.jit
def _load(x, tokens, count, DIM: tl.constexpr):
    address, inside = _addresses(x, tokens, count, DIM)
    return tl.load(address, inside, 0.0)


@triton.jit
def _store(x, tokens, count, DIM: tl.constexpr, values):
    address, inside = _addresses(x, tokens, count, DIM)
    tl.store(address, values, inside)


@triton.jit
def _dot(a, b, total=None):
    return tl.dot(a.to(b.dtype), b, total, input_precision="tf32x3")  # which keeps float32's accuracy


@triton.jit
def _largest(x):
    """Infinite for a NaN, which `tl.max` would pass over."""
    return tl.max(tl.where(x == x, tl.abs(x), float("inf")))


@triton.jit
def _place(anchors, batch, rows, queries, keys):
    """The queries' positions, anchors and gaps. An anchor is -1 where a query sees nothing."""
    position = rows + (keys - queries)
    if anchors is None:
        anchor = tl.where(rows < queries, tl.maximum(position, 0), -1)
    else:
        anchor = tl.load(anchors + batch.to(tl.int64) * queries + rows, rows < queries, -1).to(tl.int32)
    return position, anchor, tl.abs(position - anchor)


@triton.jit
def _visible(mask, batch, columns, keys):
    seen = columns < keys
    if mask is not None:
        seen &= tl.load(mask + batch.to(tl.int64) * keys + columns, seen, 0) != 0
    return seen


@triton.jit
def _scores(products, behind, gap, seen, slope, scale, CAUSAL: tl.constexpr):
    """`behind` is the query's position less the key's."""
    scores = products * scale - slope * (tl.abs(behind) - gap.to(tl.float32))
    return tl.where(seen & (behind >= 0) if CAUSAL else seen, scores, float("-inf"))


@_kernel
def extremes(k, v, found, keys, span, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, N: tl.constexpr):
    """For `span` keys of one head: their furthest distance from the head's centre, and their largest value."""
    batch, head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    k, v = _head(k, batch, head), _head(v, batch, head)
    centre, radius, size = _centre(k, keys, DIM), 0.0, 0.0
    for start in range(part * span, tl.minimum((part + 1) * span, keys), N):
        columns = start + tl.arange(0, N)
        offsets = tl.where((columns < keys)[:, None], _load(k, columns, keys, DIM) - centre, 0.0)
        radius = tl.maximum(radius, _largest(tl.sum(offsets * offsets, 1)))
        size = tl.maximum(size, _largest(_load(v, columns, keys, VALUE_DIM).to(tl.float32)))
    found += 2 * ((batch * tl.num_programs(1) + head) * tl.num_programs(2) + part)
    tl.store(found, tl.sqrt(radius))
    tl.store(found + 1, size)


@triton.jit
def _centre(k, keys, DIM: tl.constexpr):
    """The mean of a sample. Any point would give a true bound; this one removes what trained keys share."""
    return tl.sum(_load(k, tl.arange(0, 32) * (keys // 32), keys, DIM).to(tl.float32), 0)[None, :] / 32


# fmt: off
@triton.jit
def _absorb(
    state, given, first, stop,
    EDGE: tl.constexpr, CAUSAL: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, N: tl.constexpr,
):
    """Add keys to the softmax. Away from an EDGE, every key is real, visible and behind every query."""
    top, weight, total = state
    query, k, v, mask, batch, position, gap, slope, scale, keys = given
    for start in range(first, stop, N):
        start = tl.multiple_of(start, N)
        columns = start + tl.arange(0, N)
        products = _dot(query, tl.trans(_load(k, columns, keys, DIM)))
        behind = (position - start).to(tl.float32)[:, None] - tl.arange(0, N).to(tl.float32)[None, :]
        if EDGE:
            seen = _visible(mask, batch, columns, keys)[None, :]
            scores = _scores(products, behind, gap[:, None], seen, slope, scale, CAUSAL)
        else:
            scores = products * scale - slope * behind
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, weight = new_top, weight * fade + tl.sum(weights, 1)
        total = _dot(weights, _load(v, columns, keys, VALUE_DIM), total * fade[:, None])
    return top, weight, total


@_kernel
def forward(
    q, k, v, out, lse, reaches, slopes, mask, anchors, found, scale, queries, keys, span,
    HEADS: tl.constexpr, GROUP: tl.constexpr, CAUSAL: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr,
):
    """Program (., s) reads the s-th `span` of the keys, and writes as if that were another part of the batch."""
    blocks = tl.cdiv(queries, M)
    # Later queries and later heads have more keys to read, so they go first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    rows, batch, head = program % blocks * M + tl.arange(0, M), program // blocks // HEADS, program // blocks % HEADS
    query, slope = _load(_head(q, batch, head), rows, queries, DIM), tl.load(slopes + head) * _LOG2_E
    k, v, scale = _head(k, batch, head // GROUP), _head(v, batch, head // GROUP), scale * _LOG2_E
    position, anchor, gap = _place(anchors, batch, rows, queries, keys)
    given = query, k, v, mask, batch, position, gap, slope, scale, keys
    first = tl.program_id(1) * span
    stop = tl.minimum(first + span, keys)
    live = anchor >= 0
    near_stop = tl.cdiv(tl.max(anchor) + 1, N) * N
    near = tl.minimum(tl.maximum(tl.min(tl.where(live, anchor, keys)) - _NEAR, 0) // N * N, near_stop)
    total = tl.zeros((M, max(16, triton.next_power_of_2(VALUE_DIM))), tl.float32)
    state = tl.full((M,), _NOTHING, tl.float32), tl.zeros((M,), tl.float32), total
    state = _absorb(state, given, tl.maximum(near, first), tl.minimum(near_stop, stop), True, CAUSAL, DIM, VALUE_DIM, N)
    if found is not None:
        found += 2 * ((batch * (HEADS // GROUP) + head // GROUP) * PARTS + tl.arange(0, PARTS))
        wide = query.to(tl.float32)
        shared, spread = wide * _centre(k, keys, DIM), tl.sqrt(tl.sum(wide * wide, 1)) * tl.max(tl.load(found))
        highest = scale * (tl.sum(shared, 1) + spread * _SLACK + tl.sum(tl.abs(shared), 1) * (_SLACK - 1))
        values = tl.log2(tl.max(tl.load(found + 1))) - tl.log2(tl.max(tl.abs(state[2]), 1))
        # The keys from a distance d on sum to at most 1 + log2(e) / slope times the bound at d.
        reach = (highest - state[0] + values + tl.log2((slope + _LOG2_E) / slope) + _LOST_BITS) / slope
        reach = tl.where(live, gap + tl.where(reach < keys, tl.maximum(reach, 0), keys).to(tl.int32) + 1, 0)
        first = tl.maximum(tl.min(tl.where(live, position - reach, keys)), 0) // N * N
        stop = tl.minimum(tl.max(tl.where(live, position + reach + 1, 0)), keys)
        tl.atomic_max(reaches + batch * HEADS + head, tl.max(reach).to(tl.int64))
    state = _absorb(state, given, first, tl.minimum(near, stop), mask is not None, CAUSAL, DIM, VALUE_DIM, N)
    if not CAUSAL:
        state = _absorb(state, given, tl.maximum(near_stop, first), stop, True, CAUSAL, DIM, VALUE_DIM, N)
    top, weight, total = state
    weight = tl.where(slope >= 0, tl.where(weight == 0, 1.0, weight), float("nan"))
    batch += tl.program_id(1) * (tl.num_programs(0) // blocks // HEADS)
    _store(_head(out, batch, head), rows, queries, VALUE_DIM, total / weight[:, None])
    row = (batch.to(tl.int64) * HEADS + head) * queries + rows
    tl.store(lse + row, (top + tl.log2(weight)) / _LOG2_E, rows < queries)


@_kernel
def query_gradient(
    q, k, v, grad, out, dq, dslopes, lse, expected, reaches, slopes, mask, anchors, scale, queries, keys,
    HEADS: tl.constexpr, GROUP: tl.constexpr, CAUSAL: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
):
    """Also fills `expected`, each row's grad . out, and `dslopes`, each row's share of its slope's gradient."""
    blocks, program = tl.cdiv(queries, M), tl.num_programs(0) - 1 - tl.program_id(0)
    rows, batch, head = program % blocks * M + tl.arange(0, M), program // blocks // HEADS, program // blocks % HEADS
    query, slope = _load(_head(q, batch, head), rows, queries, DIM), tl.load(slopes + head) * _LOG2_E
    k, v = _head(k, batch, head // GROUP), _head(v, batch, head // GROUP)
    position, anchor, gap = _place(anchors, batch, rows, queries, keys)
    row, reach = (batch.to(tl.int64) * HEADS + head) * queries + rows, tl.load(reaches + batch * HEADS + head)
    dout = _load(_head(grad, batch, head), rows, queries, VALUE_DIM)
    mean = tl.sum(dout.to(tl.float32) * _load(_head(out, batch, head), rows, queries, VALUE_DIM).to(tl.float32), 1)
    whole = tl.load(lse + row, rows < queries, float("inf")) * _LOG2_E
    first = tl.maximum(tl.min(position) - reach, 0).to(tl.int32) // N * N
    stop = tl.minimum((tl.max(anchor) if CAUSAL else tl.max(position) + reach) + 1, keys).to(tl.int32)
    total, of_slope = tl.zeros(query.shape, tl.float32), tl.zeros((M,), tl.float32)
    for start in range(first, stop, N):
        columns = tl.multiple_of(start, N) + tl.arange(0, N)
        key, seen = _load(k, columns, keys, DIM), _visible(mask, batch, columns, keys)[None, :]
        behind = (position - start).to(tl.float32)[:, None] - tl.arange(0, N).to(tl.float32)[None, :]
        scores = _scores(_dot(query, tl.trans(key)), behind, gap[:, None], seen, slope, scale * _LOG2_E, CAUSAL)
        of_weights = _dot(dout, tl.trans(_load(v, columns, keys, VALUE_DIM)))
        of_scores = tl.exp2(scores - whole[:, None]) * (of_weights - mean[:, None])
        total = _dot(of_scores, key, total)
        if dslopes is not None:
            of_slope -= tl.sum(of_scores * (tl.abs(behind) - gap[:, None].to(tl.float32)), 1)
    _store(_head(dq, batch, head), rows, queries, DIM, total * scale)
    tl.store(expected + row, mean, rows < queries)
    if dslopes is not None:
        tl.store(dslopes + row, of_slope, rows < queries)


@_kernel
def key_gradient(
    q, k, v, grad, dk, dv, lse, expected, reaches, slopes, mask, anchors, scale, queries, keys,
    HEADS: tl.constexpr, GROUP: tl.constexpr, CAUSAL: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
):
    """A program takes M keys, and N queries at a time."""
    blocks, program = tl.cdiv(keys, M), tl.num_programs(0) - 1 - tl.program_id(0)
    start, batch, key_head = program % blocks * M, program // blocks // (HEADS // GROUP), program // blocks
    columns, key_head = start + tl.arange(0, M), key_head % (HEADS // GROUP)
    key = _load(_head(k, batch, key_head), columns, keys, DIM)
    value = _load(_head(v, batch, key_head), columns, keys, VALUE_DIM)
    seen, own = _visible(mask, batch, columns, keys)[:, None], start - (keys - queries)
    of_key, of_value = tl.zeros(key.shape, tl.float32), tl.zeros(value.shape, tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        slope, reach = tl.load(slopes + head) * _LOG2_E, tl.load(reaches + batch * HEADS + head)
        first = tl.maximum(own if CAUSAL else own - reach, 0).to(tl.int32) // N * N
        for first_row in range(first, tl.minimum(own + M + reach, queries).to(tl.int32), N):
            rows = tl.multiple_of(first_row, N) + tl.arange(0, N)
            query = _load(_head(q, batch, head), rows, queries, DIM)
            dout = _load(_head(grad, batch, head), rows, queries, VALUE_DIM)
            position, _, gap = _place(anchors, batch, rows, queries, keys)
            row = (batch.to(tl.int64) * HEADS + head) * queries + rows
            behind = (position - start).to(tl.float32)[None, :] - tl.arange(0, M).to(tl.float32)[:, None]
            scores = _scores(_dot(key, tl.trans(query)), behind, gap[None, :], seen, slope, scale * _LOG2_E, CAUSAL)
            weights = tl.exp2(scores - tl.load(lse + row, rows < queries, float("inf"))[None, :] * _LOG2_E)
            of_value = _dot(weights, dout, of_value)
            mean = tl.load(expected + row, rows < queries, 0.0)[None, :]
            of_key = _dot(weights * (_dot(value, tl.trans(dout)) - mean), query, of_key)
    _store(_head(dk, batch, key_head), columns, keys, DIM, of_key * scale)
    _store(_head(dv, batch, key_head), columns, keys, VALUE_DIM, of_value)
# fmt: on
