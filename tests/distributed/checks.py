"""Checks that each of two gloo processes makes against one process. test_two_processes.py starts them."""

import json
import os
import sys
import traceback
from datetime import timedelta
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import ropewalk as rw


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def shards_turn_without_communication(mesh):
    # Six heads over three sets of frequencies: a shard's edge cuts through a set. One token leaves a rank empty.
    for (sets, heads), tokens, dim, token_dim in product(((1, 3), (2, 4), (3, 3), (3, 6)), (1, 5), range(3), (1, 2)):
        rope, positions = rw.Rotary(torch.randn(sets, 4, 2), head_dim=10), torch.randn(3, tokens, 2)
        q, k, gradient = (torch.randn(3, count, tokens, 10).transpose(2, token_dim) for count in (heads, sets, heads))
        expected = rope(q.requires_grad_(), k, positions, token_dim=token_dim)
        *shards, of_out = (distribute_tensor(x.detach(), mesh, [Shard(dim)]) for x in (q, k, gradient))
        with CommDebugMode() as traffic:
            outputs = rope.phases(positions).rotate(shards[0].requires_grad_(), shards[1], token_dim=token_dim)
            (of_q,) = torch.autograd.grad(outputs[0], shards[0], of_out)
            rope.phases(positions).rotate_(shards[1], token_dim=token_dim)
        assert traffic.get_total_counts() == 0
        assert [x.placements for x in (*outputs, of_q)] == [(Shard(dim),)] * 3
        got, wanted = (
            (*outputs, shards[1], of_q),
            (*expected, expected[1], *torch.autograd.grad(expected[0], q, gradient)),
        )
        assert_close([whole(x) for x in got], wanted)


def packed_tokens_and_two_mesh_dimensions(mesh):
    rope, positions, q = rw.Rotary(torch.randn(2, 4, 1)), torch.arange(5), torch.randn(5, 4, 8)
    for shape, dims in product(((1, 2), (2, 1)), ((0, 1), (1, 1))):
        shard = distribute_tensor(q, init_device_mesh("cpu", shape), [Shard(dim) for dim in dims])
        assert_close(whole(rope(shard, positions, token_dim=0)), rope(q, positions, token_dim=0))


def sharded_positions_and_frequencies_need_no_communication(mesh):
    q, positions = torch.randn(2, 4, 6, 8), torch.randn(2, 6, 2)
    for dim in range(3):
        rope, at = rw.Rotary(torch.randn(4, 4, 2), learnable=True), positions
        expected, shard = rope(q, positions), distribute_tensor(q, mesh, [Shard(dim)])
        if dim == 1:
            rope.frequencies = nn.Parameter(distribute_tensor(rope.frequencies, mesh, [Shard(0)]))
        else:
            at = distribute_tensor(positions, mesh, [Shard(dim // 2)])
        with CommDebugMode() as traffic:
            out = rope(shard, at)
        assert traffic.get_total_counts() == 0
        assert_close(whole(out), expected)


def frequency_gradients_sum_over_every_placement(mesh):
    placements = (Shard(0), Shard(1), Shard(2), Shard(3), Replicate(), Partial())
    for placement, sets, tokens, distributed in product(placements, (1, 3), (1, 5), (False, True)):
        rope, positions = rw.Rotary(torch.randn(sets, 4, 1), learnable=True), 1 + torch.arange(tokens)
        q, weights = torch.randn(2, 2, 6, tokens, 8)
        expected = rope(q, positions)
        (wanted,) = torch.autograd.grad(expected, rope.frequencies, weights)
        partial = placement.is_partial()
        shard = DTensor.from_local(q / 2, mesh, [placement]) if partial else distribute_tensor(q, mesh, [placement])
        out = whole((distribute_module(rope, mesh) if distributed else rope)(shard, positions))
        out.backward(weights)
        assert_close((out, whole(rope.frequencies.grad)), (expected, wanted), rtol=1e-5, atol=1e-4)


def shards_compile(mesh):
    rope, positions, q = rw.Rotary(torch.randn(4, 4, 1)), torch.arange(5), torch.randn(2, 4, 5, 8)
    compiled = torch.compile(rope, fullgraph=True, backend="aot_eager")
    assert_close(whole(compiled(distribute_tensor(q, mesh, [Shard(1)]), positions)), rope(q, positions))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 48)
        learned = rw.golden_gate(4, heads=3, learnable=True, pairing="adjacent")
        self.rope = rw.concat(rw.rope(4, pairing="adjacent"), learned)

    def forward(self, x):
        q, k = self.project(x).view(len(x), 6, 2, 3, 8).permute(2, 0, 3, 1, 4)
        q, k = self.rope.phases(torch.linspace(-1, 2, 18).view(6, 3)).rotate(q, k)
        return (q @ k.mT).square().mean()


def _trains_as_one_process(model, alone):
    start, batches = alone.rope.b.frequencies.detach().clone(), torch.randn(3, 4, 6, 8)
    for each, rows in ((model, batches.chunk(2, 1)[dist.get_rank()]), (alone, batches)):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for x in rows:
            optimizer.zero_grad()
            each(x).backward()
            optimizer.step()
    assert (alone.rope.b.frequencies - start).abs().max() > 1e-3
    assert_close([whole(each) for each in model.parameters()], list(alone.parameters()))


def ddp_trains_frequencies(mesh):
    model, alone = Layer(), Layer()
    model.load_state_dict(alone.state_dict())
    _trains_as_one_process(nn.parallel.DistributedDataParallel(model), alone)


def fsdp_trains_frequencies_from_the_meta_device(mesh):
    for own_group in (False, True):
        with torch.device("meta"):
            model = Layer()
        if own_group:
            register_fsdp_forward_method(fully_shard(model.rope, mesh=mesh), "phases")
        fully_shard(model, mesh=mesh).to_empty(device="cpu")
        alone = Layer()
        with torch.no_grad():
            model.rope.b.frequencies.fill_(torch.nan)
            for mine, theirs in zip(model.project.parameters(), alone.project.parameters(), strict=True):
                mine.copy_(distribute_tensor(theirs, mesh, mine.placements))
        model.rope.reset_parameters()
        _trains_as_one_process(model, alone)


def fsdp_mistakes_are_named(mesh):
    x, policy = torch.randn(2, 6, 8), MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=r"frequencies has dtype torch\.bfloat16"):
        fully_shard(Layer(), mesh=mesh, mp_policy=policy)(x)
    model = Layer()
    fully_shard(model.rope, mesh=mesh)
    with pytest.raises(TypeError, match="register_fsdp_forward_method"):
        model(x)
    register_fsdp_forward_method(model.rope, "phases")
    fully_shard(model, mesh=mesh, mp_policy=policy)(x).backward()
    assert whole(model.rope.b.frequencies.grad).any()


CHECKS = (
    shards_turn_without_communication,
    packed_tokens_and_two_mesh_dimensions,
    sharded_positions_and_frequencies_need_no_communication,
    frequency_gradients_sum_over_every_placement,
    shards_compile,
    ddp_trains_frequencies,
    fsdp_trains_frequencies_from_the_meta_device,
    fsdp_mistakes_are_named,
)

if __name__ == "__main__":
    dist.init_process_group(
        "gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2, timeout=timedelta(minutes=5)
    )
    mesh, failures = init_device_mesh("cpu", (2,)), {}
    for check in CHECKS:
        torch.manual_seed(0)
        try:
            check(mesh)
            failures[check.__name__] = None
        except (Exception, pytest.fail.Exception):  # for the test of this check to report
            failures[check.__name__] = traceback.format_exc()
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps(failures), flush=True)
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down
