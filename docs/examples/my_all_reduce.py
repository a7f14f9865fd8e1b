"""An all-reduce of your own. Given to --import, it is tested in place of torch's."""

import torch
import torch.distributed as dist

import collective_truth


def my_all_reduce(
    tensor: torch.Tensor, op: dist.ReduceOp = dist.ReduceOp.SUM, group: object = None, async_op: bool = False
) -> None:
    if op != dist.ReduceOp.SUM or async_op:
        raise NotImplementedError("only a blocking SUM")
    shares = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(shares, tensor, group=group)
    tensor.copy_(sum(shares))


collective_truth.override("all_reduce", my_all_reduce)
