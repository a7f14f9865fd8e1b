"""A group after an exception. Wrong data from it would be no corruption: a program that stops there never meets it."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from collective_truth.worker.device import Device


def recover(group: Any, device: Device) -> None:
    """A refusal from inside a batch leaves torch's batch open: later calls are never sent, or `wait()` does nothing.

    Close it, and raise unless the group then works, so that the trial goes on in new processes.
    """
    with suppress(AttributeError, RuntimeError):  # these are private; the call below is what decides
        if dist.distributed_c10d._world.pg_coalesce_state.pop(group, None) is None:
            group._start_coalescing(device.torch_device)
        group._end_coalescing(device.torch_device)
    if not is_in_step(group, device):
        raise RuntimeError("the group no longer works after it refused this call")


def is_in_step(group: Any, device: Device, *patience: timedelta) -> bool:
    """Whether the ranks' next calls still pair up."""
    ones = torch.ones(1, dtype=torch.int32, device="cpu").to(device.torch_device)
    dist.all_reduce(ones, group=group, async_op=True).wait(*patience)
    return bool(ones.cpu().item() == dist.get_world_size(group))


def abandon(group: Any, device: Device) -> None:
    """Close a group whose ranks are out of step, so that calls on it raise and do not pair with the wrong ones."""
    with suppress(AttributeError, RuntimeError):  # not every backend can be closed
        backend = group._get_backend(device.torch_device)
        if backend.name() != "gloo":
            (getattr(backend, "abort", None) or backend._shutdown)()
            return
        # Gloo has no abort, but closes all of a device's connections when a receive on it times out.
        devices, peer = len(backend.options._devices), (group.rank() + 1) % group.size()
        for tag in range(1 << 30, (1 << 30) + devices):
            with suppress(RuntimeError):
                backend.recv([torch.empty(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=1))
