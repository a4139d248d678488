"""The multi-axis schemes, against the code that their models ship with."""

import torch
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen

import ropewalk as rw
from bench import peers
from bench.report import agree, heading, race


def qwen3_vl():
    """Our encoding and transformers' module, at the published sizes."""
    settings = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    stock = qwen.Qwen3VLTextRotaryEmbedding(qwen.Qwen3VLTextConfig(head_dim=128, rope_parameters=settings))
    return rw.mrope(128, theta=5e6, sections=(24, 20, 20), allocation="interleaved"), stock


def prompt(side, scheme):
    """Text, an image and more text; or, for a side of 0, one generated token."""
    lay = rw.layout([rw.Text(9), rw.Image(side or 4, (side or 4) + 3), rw.Text(20)], scheme=scheme)
    return lay.positions if side else lay.next(1)


def complex_recipe(q, k, temporal, spatial):
    """Falcon's 3D RoPE as usually written: split, two complex products, join."""

    def turn(half, factors):
        return torch.view_as_real(torch.view_as_complex(half.float().unflatten(-1, (-1, 2))) * factors).flatten(-2)

    return tuple(torch.cat(list(map(turn, x.chunk(2, -1), (temporal, spatial))), -1).type_as(x) for x in (q, k))


def _race(label, ours, recipe, q, k, *tables):
    fused, tolerance = peers.compiled(recipe), max(2e-4, torch.finfo(q.dtype).eps)
    others = {"own": lambda: recipe(q, k, *tables), "compiled": lambda: fused(q, k, *tables)}
    for name, call in others.items():
        agree(name, call(), ours(), tolerance * max(1.0, *(each.abs().max().item() for each in ours())))
    race(label, ours, others | {"clone": lambda: (q.clone(), k.clone())})


def _mrope(side):
    (rope, stock), positions = qwen3_vl(), prompt(side, "qwen3-vl")
    q, k = (torch.randn(1, len(positions), heads, 128).transpose(1, 2) for heads in (16, 8))
    phases, tables = rope.phases(positions), stock(q, positions.T[:, None])
    label = f"MRoPE, {len(positions):,}, 16+8, 128"
    _race(label, lambda: phases.rotate(q, k), qwen.apply_rotary_pos_emb, q, k, *tables)


def _axial(rows, cols):
    phases = rw.axial(72).phases(rw.grid(rows, cols))
    q, k, _ = torch.randn(rows * cols, 3, 16, 72).unbind(1)
    tables = [table[0] for table in peers.doubled(phases, q.dtype)]
    label = f"axial, {rows * cols:,}, 16+16, 72"
    _race(label, lambda: phases.rotate(q, k, token_dim=0), qwen.apply_rotary_pos_emb_vision, q, k, *tables)


def falcon(side, dtype, device="cpu"):
    """A label, our phases, and the arguments of `complex_recipe`, at Falcon Perception's sizes."""
    positions, golden, temporal = prompt(side, "falcon"), torch.randn(16, 32, 2), rw.rope(64, pairing="adjacent")
    phases = rw.concat(temporal, rw.Rotary(golden, pairing="adjacent")).to(device).phases(positions.to(device))
    angles = positions[:, None, :1] * temporal.frequencies[:, 0], (positions[:, None, None, 1:] * golden).sum(-1)
    factors = [torch.polar(torch.ones_like(angle), angle).to(device, torch.complex64) for angle in angles]
    label = f"Falcon 3D, {len(positions):,}, 16+16, 128, {str(dtype).removeprefix('torch.')}"
    return label, phases, (*torch.randn(2, 1, len(positions), 16, 128, dtype=dtype, device=device), *factors)


def _falcon(side, dtype):
    label, phases, (q, k, *factors) = falcon(side, dtype)
    _race(label, lambda: phases.rotate(q, k, token_dim=1), complex_recipe, q, k, *factors)


def _learned_golden_gate(batch, side):
    rope, positions = rw.golden_gate(64, heads=12, learnable=True), rw.grid(side, side, normalized=True).float()
    q, k, *gradients = (torch.randn(batch, side * side, 12, 64).transpose(1, 2).requires_grad_() for _ in range(4))
    inputs, gradients = (q, k, rope.frequencies), [each.detach() for each in gradients]

    def recipe():
        angles = (positions[:, None] * rope.frequencies[:, None]).sum(-1)
        cos, sin = angles.cos(), angles.sin()
        return [torch.cat((a * cos - b * sin, b * cos + a * sin), -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1))]

    def step(rotation):
        return lambda: torch.autograd.grad(rotation(), inputs, gradients)

    ours, others = step(lambda: rope(q, k, positions)), {"own": step(recipe), "compiled": step(peers.compiled(recipe))}
    for name, call in others.items():
        agree(name, call(), ours(), 1e-2)
    race(f"learned Golden Gate with backward, {batch} x {side * side:,}, 12+12, 64", ours, others | {"clone": None})


def schemes():
    heading("Schemes", "scheme, tokens, q+k heads, dim", "ropewalk", "usual code", "compiled", "`clone`")
    for side in (0, 16, 62):
        _mrope(side)
    _axial(36, 50)
    for dtype in (torch.float32, torch.bfloat16):
        for side in (0, 16, 62):
            _falcon(side, dtype)
    _learned_golden_gate(16, 14)
    _learned_golden_gate(2, 32)
