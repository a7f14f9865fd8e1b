"""The baseline: the `upstream` suite's cases as a plain script, which needs a fresh torchrun for every cold start."""

import os
import sys

import torch
import torch.distributed as dist


def main(backend: str, kind: str) -> int:
    device = torch.device(kind)
    if kind != "cpu":
        module = getattr(torch, kind)
        if module.device_count() < int(os.environ["WORLD_SIZE"]):
            os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
        device = torch.device(kind, int(os.environ["LOCAL_RANK"]) % module.device_count())
        module.set_device(device)
    dist.init_process_group(backend, device_id=None if kind == "cpu" else device)
    world, wrong = dist.get_world_size(), 0
    gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for count in (1, 2, 64, 4096):
            truth = torch.arange(1, world + 1, dtype=dtype).repeat_interleave(count)
            mine = truth.chunk(world)[dist.get_rank()].to(device)
            listed, single = torch.zeros_like(truth).to(device), torch.zeros_like(truth).to(device)
            dist.all_gather(list(listed.chunk(world)), mine)
            gather_single(single, mine)
            wrong += not (torch.equal(listed.cpu(), truth) and torch.equal(single.cpu(), truth))
    dist.destroy_process_group()
    return wrong


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
