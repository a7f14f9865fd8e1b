"""Gloo leaves a conjugate view unwritten. It needs only torch: torchrun --standalone --nproc-per-node 2 FILE"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
share = torch.full((2,), 1 + 2j)
for output in torch.zeros_like(share), torch.zeros_like(share).conj():
    dist.reduce_scatter(output, [share, share])
    if dist.get_rank() == 0:
        print(f"conjugate view: {output.is_conj()}; got {output.tolist()}, expected {(2 * share).tolist()}")
dist.destroy_process_group()
