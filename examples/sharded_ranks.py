"""Each rank reads only its own rows of every weight, as tensor parallelism needs.

Usage: torchrun --nproc-per-node 2 sharded_ranks.py CHECKPOINT
"""

import sys

import tensorsmith as ts
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

shard = {}
# Checking a part would read its whole record, since the checksum is of the whole.
with ts.open(sys.argv[1], framework="torch", verify=False) as checkpoint:
    for name in checkpoint:
        weight = checkpoint.get_slice(name)
        if weight.shape:
            rows = weight.shape[0]
            shard[name] = weight[rank * rows // ranks : (rank + 1) * rows // ranks]

held = sum(tensor.untyped_storage().nbytes() for tensor in shard.values())
total = torch.stack([tensor.double().sum() for tensor in shard.values()]).sum()
dist.all_reduce(total)
sys.stdout.write(f"rank {rank} read {held} bytes; all weights sum to {total.item():.1f}\n")
dist.destroy_process_group()
