"""The job that the self-test watches. It stands in for a faulty library, by damaging results where no job could."""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from collective_truth.backends import backend_for
from collective_truth.machine.settings import harness_variables
from collective_truth.memory.device import Device
from collective_truth.watcher.pending import torch_wait
from collective_truth.watcher.selftest import Planted, planted_faults

_ELEMENTS = 1000

Damage = Callable[[], object]


def _flip_a_lowest_bit(tensor: torch.Tensor) -> None:
    tensor.data.view(torch.int32)[7] ^= 1


def _issue(planted: Planted, device: torch.device) -> tuple[Any, Damage]:
    """Makes the call that suits a fault. Gives its Work, and the damage, which leaves no trace in torch's counts."""
    data = torch.randn(_ELEMENTS).to(device)
    if planted.fault == "gathered-bit":
        gathered = [torch.empty_like(data) for _ in range(dist.get_world_size())]
        return dist.all_gather(gathered, data, async_op=True), lambda: _flip_a_lowest_bit(gathered[planted.rank - 1])
    if planted.fault == "root-bit":
        return dist.broadcast(data, planted.rank, async_op=True), lambda: _flip_a_lowest_bit(data)
    if planted.fault == "lost-maximum":
        flag = torch.tensor([dist.get_rank()], dtype=torch.int32).to(device)
        return dist.all_reduce(flag, dist.ReduceOp.MAX, async_op=True), flag.data.zero_
    damages: dict[str, Damage] = {
        "summed-bit": lambda: _flip_a_lowest_bit(data),
        "zeroed-sum": data.data.zero_,
        "nan-in-sum": lambda: data.data[7:8].fill_(torch.nan),
    }
    return dist.all_reduce(data, async_op=True), damages[planted.fault]


def main(backend_name: str, device_type: str, is_shared_device: bool) -> None:
    backend, rank = backend_for(backend_name), int(os.environ["RANK"])
    for name, value in harness_variables(backend, rank, True, is_shared_device).items():
        os.environ.setdefault(name, value)
    for module in backend.imports:
        import_module(module)
    device = Device.select(device_type, rank).torch_device
    torch.manual_seed(rank)
    dist.init_process_group(backend.torch_backend)
    for planted in planted_faults(dist.get_world_size()):
        for is_damaged in (False, True):
            work, damage = _issue(planted, device)
            torch_wait(work)  # the watcher does not see this wait
            if is_damaged and rank == planted.rank:
                damage()
            work.wait()
    dist.barrier()
    time.sleep(0.1)  # torch 2.4 deadlocks if a group is destroyed while its threads drop a tensor
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
