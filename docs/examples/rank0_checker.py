"""A script as reporters write them: it hard-codes NCCL and CUDA, and only rank 0 says what it saw."""

import os

import torch
import torch.distributed as dist

me = int(os.environ["RANK"])
torch.cuda.set_device(me)
dist.init_process_group("nccl")
slots = [torch.zeros(4, device=f"cuda:{me}") for _ in range(dist.get_world_size())]
mine = torch.full((4,), me + 1.0, device=f"cuda:{me}")
dist.all_gather(slots, mine)
failing = sum(slot.tolist() != [source + 1.0] * 4 for source, slot in enumerate(slots))
if me == 0:
    print(f"{failing} FAILING CASES" if failing else "ALL CORRECT")
dist.destroy_process_group()
