"""ALiBi over long inputs: bound each head's reach, then attend tile by tile, or leave both to the Triton kernel.

The tiles depend on the tensors' values, so both passes are registered ops, which `torch.compile` leaves whole.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ropewalk.attention import _flash, _plain, _tiles, _windows

_UNBOUNDED_BLOCKS = 4  # with no more keys than these hold, the bound costs more than it saves


@torch.library.custom_op("ropewalk::alibi", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, key_mask: Tensor | None, causal: bool, scale: float, triton: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and for the backward pass the log-sum-exps and each row's and head's reach."""
    queries, keys = q.shape[2], k.shape[2]
    if triton:
        out, lses, found = on_triton(q, k, v, slopes, key_mask, causal, scale)
        return out, lses.logsumexp(0), _unbounded(q, k, q.device) if found is None else found
    out, lse, reach = _outputs(q, k, v, slopes, key_mask, causal, scale, triton)
    for rows, visible, anchor in _row_groups(q, k, key_mask, causal):
        if keys > _UNBOUNDED_BLOCKS * _tiles.BLOCK:
            reach[rows] = _windows.reaches(q[rows], k[rows], v[rows], slopes, visible, anchor, causal, scale).cpu()
        for tile in _plan(reach[rows], k, anchor, visible, causal):
            part, part_lse = _flash.forward(
                tile.of_queries(q[rows]).flip(2),
                tile.of_keys(k[rows]),
                tile.of_keys(v[rows]),
                _bias(tile, slopes[tile.heads], keys - queries, visible, causal),
                False,
                scale,
            )
            tile.of_queries(out[rows]).copy_(part.flip(2))
            tile.of_queries(lse[rows]).copy_(part_lse.flip(2))
    return out, lse, reach


@_attention.register_fake
def _outputs(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, key_mask: Tensor | None, causal: bool, scale: float, triton: bool
) -> tuple[Tensor, Tensor, Tensor]:
    reach = _unbounded(q, k, q.device if triton else "cpu")
    return q.new_zeros(*q.shape[:3], v.shape[3]), slopes.new_zeros(q.shape[:3]), reach


@torch.library.custom_op("ropewalk::alibi_backward", mutates_args=())
def _gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor,
    key_mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    reach: Tensor,
    causal: bool,
    scale: float,
    triton: bool,
    learn_slopes: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if triton:
        from ropewalk.kernels.gpu.alibi import backward

        return backward(
            grad, q, k, v, slopes, *_anchored(q, key_mask, causal), out, lse, reach, causal, scale, learn_slopes
        )
    dq = q.new_zeros(q.shape)
    dk, dv, dslopes = (slopes.new_zeros(x.shape) for x in (k, v, slopes))  # sums, so not in half precision
    past = k.shape[2] - q.shape[2]
    for rows, visible, anchor in _row_groups(q, k, key_mask, causal):
        for tile in _plan(reach[rows], k, anchor, visible, causal):
            dout, query, *row = (tile.of_queries(x[rows]).flip(2) for x in (grad, q, out, lse))
            bias = _bias(tile, slopes[tile.heads], past, visible, causal)
            block = (dout, query, tile.of_keys(k[rows]), tile.of_keys(v[rows]), row[0], row[1], bias, False, scale)
            parts = _flash.backward(*block)
            tile.of_queries(dq[rows]).copy_(parts[0].flip(2))
            tile.add_to_keys(dk[rows], parts[1])
            tile.add_to_keys(dv[rows], parts[2])
            if learn_slopes:
                near = _bias(tile, slopes.new_ones(1), past, visible, causal).nan_to_num(neginf=0)
                for some, _, dscores in _plain.score_gradients(*block):
                    sums = (dscores * near[:, :, some]).sum((0, 2, 3))
                    dslopes[tile.heads] += sums if tile.repeats == 1 else sums.sum()
    return dq, dk.to(k.dtype), dv.to(v.dtype), dslopes


@_gradients.register_fake
def _(grad: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in inputs[:4])


class Windowed(torch.autograd.Function):
    """Not `register_autograd`, which `torch.func.grad` refuses."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        slopes: Tensor,
        key_mask: Tensor | None,
        causal: bool,
        scale: float,
        triton: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        return _attention(q, k, v, slopes, key_mask, causal, scale, triton)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs[:5], *output)
        ctx.options = inputs[5:]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(grad, *ctx.saved_tensors, *ctx.options, ctx.needs_input_grad[3]), None, None, None, None


def on_triton(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, key_mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    from ropewalk.kernels.gpu.alibi import forward

    return forward(q, k, v, slopes, *_anchored(q, key_mask, causal), causal, scale)


def _anchored(q: Tensor, key_mask: Tensor | None, causal: bool) -> tuple[Tensor | None, Tensor | None]:
    if key_mask is None:
        return None, None
    return key_mask.contiguous(), _windows.anchors(
        q.shape[2], key_mask.shape[1], key_mask, causal, q.device
    ).contiguous()


def _unbounded(q: Tensor, k: Tensor, device: torch.device | str) -> Tensor:
    return torch.full(q.shape[:2], max(q.shape[2], k.shape[2]), dtype=torch.int64, device=device)


def _row_groups(
    q: Tensor, k: Tensor, key_mask: Tensor | None, causal: bool
) -> Iterator[tuple[slice, Tensor | None, Tensor]]:
    """Rows of the batch that can share tiles, with their visible keys (None for all) and their anchors."""
    keys = k.shape[2]
    counts = [keys] * len(q) if key_mask is None else key_mask.sum(1).tolist()
    start = 0
    while start < len(q):
        stop = start + 1
        while stop < len(q) and counts[start] == counts[stop] == keys:
            stop += 1
        if counts[start]:
            visible = None if key_mask is None or counts[start] == keys else key_mask[start]
            yield slice(start, stop), visible, _windows.anchors(q.shape[2], keys, visible, causal, q.device)
        start = stop


def _plan(reach: Tensor, k: Tensor, anchor: Tensor, visible: Tensor | None, causal: bool) -> Iterator[_tiles.Tile]:
    return _tiles.plan(reach[0].tolist(), k.shape[1], len(reach), k.shape[2], anchor, visible, causal)


def _bias(tile: _tiles.Tile, slopes: Tensor, past: int, visible: Tensor | None, causal: bool) -> Tensor:
    last = past + tile.first_query + tile.queries - 1 - tile.first_key
    if not tile.masked:
        visible = None
    elif visible is None:
        visible = slopes.new_ones(1, tile.keys, dtype=torch.bool)
    else:
        visible = visible[None, tile.first_key : tile.first_key + tile.keys]
    return _tiles.bias(slopes.view(-1, 1, 1), last, tile.queries, tile.keys, causal, visible)
