import os
import sys
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from ropewalk.attention.alibi import alibi_attention, alibi_slopes

from .dense import alibi, assert_same, tensors, with_gradients


def compare_with_one_process(rank, store):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=10), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    rows, heads, whole = Shard(0), Shard(1), Replicate()

    def spread(inputs, placements):
        pairs = zip(inputs, placements, strict=True)
        return [distribute_tensor(x, mesh, [placement]).requires_grad_() for x, placement in pairs]

    for query_heads, key_heads, count, placements in [
        (8, 8, 300, (heads, heads, heads)),
        (8, 2, 20, (heads, heads, heads)),
        (5, 5, 20, (heads, heads, heads)),  # uneven shards
        (1, 1, 20, (heads, heads, heads)),  # an empty shard
        (6, 1, 20, (heads, whole, whole)),
        (6, 3, 20, (heads, whole, whole)),  # a group on two ranks
        (4, 2, 20, (rows, rows, rows)),
        (4, 2, 20, (heads, heads, heads, Shard(0))),  # with learned slopes
        (4, 2, 20, (heads, heads, heads, whole)),
        (4, 2, 20, (rows, rows, rows, whole)),
    ]:
        key_mask = torch.arange(count) >= torch.tensor([[0], [3], [7]])
        inputs, slopes = tensors(3, query_heads, key_heads, count, count), alibi_slopes(query_heads)
        expected = with_gradients(partial(alibi, key_mask=key_mask), *inputs, slopes)
        sharded = spread([*inputs, slopes][: len(placements)], placements)
        weights = torch.randn(inputs[0].shape, generator=torch.Generator().manual_seed(1))
        weights = distribute_tensor(weights, mesh, placements[:1])
        with CommDebugMode() as traffic:
            out = alibi_attention(*sharded[:3], slopes=sharded[3] if sharded[3:] else None, key_mask=key_mask)
            gradients = torch.autograd.grad(out, sharded, weights)
        assert traffic.get_total_counts() == 0
        assert out.placements == placements[:1]
        assert_same([x.full_tensor() for x in (out, *gradients)], expected[: 1 + len(sharded)], 1e-4)

    inputs = tensors(2, 4, 4, 8, 8)
    with pytest.raises(ValueError, match="redistribute it over the batch"):
        alibi_attention(*spread(inputs, [Shard(2)] * 3))
    with pytest.raises(ValueError, match="k has placements"):
        alibi_attention(*spread(inputs, [heads, rows, heads]))
    with pytest.raises(TypeError, match="all as DTensors"):
        alibi_attention(*spread(inputs[:1], [heads]), *inputs[1:])
    misaligned = spread(tensors(1, 6, 3, 8, 8), [heads] * 3)
    if rank == 1:  # its first query head is served by a key head of rank 0
        with pytest.raises(ValueError, match="replicate k"):
            alibi_attention(*misaligned)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down


@pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")
def test_two_ranks_equal_one_process_without_communicating(tmp_path):
    torch.multiprocessing.spawn(compare_with_one_process, (tmp_path / "store",), nprocs=2)
