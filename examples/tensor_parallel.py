"""Heads sharded over processes, each with its own frequencies.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py
"""

import os

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ropewalk as rw

processes = int(os.environ["WORLD_SIZE"])
device = "cuda" if torch.cuda.device_count() >= processes else "cpu"
mesh = init_device_mesh(device, (processes,))

torch.manual_seed(0)
rope = rw.golden_gate(64, heads=8).to(device)
phases = rope.phases(rw.grid(14, 14, normalized=True).to(device))
q = torch.randn(2, 8, 196, 64).to(device)

turned = phases.rotate(distribute_tensor(q, mesh, [Shard(1)]))  # no communication
same = torch.equal(turned.full_tensor(), phases.rotate(q))
print(f"rank {mesh.get_rank()} turned {turned.to_local().shape[1]} of 8 heads; equal to one process: {same}")
torch.distributed.barrier()  # so that no collective is still being cleaned up at exit
torch.distributed.destroy_process_group()
