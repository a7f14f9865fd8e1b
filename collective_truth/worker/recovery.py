"""After a refusal from inside a batch of calls, torch's batch is left open.

Later calls are then never sent, or their `wait()` does nothing. That would read as corruption, though no program
that stops at the exception could meet it.
"""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from collective_truth.worker.device import Device


def recover(group: Any, device: Device) -> None:
    """Close the batch, and raise unless the group then works, so that the trial goes on in new processes."""
    with suppress(AttributeError, RuntimeError):  # these are private; the call below is what decides
        if dist.distributed_c10d._world.pg_coalesce_state.pop(group, None) is None:
            group._start_coalescing(device.torch_device)
        group._end_coalescing(device.torch_device)
    ones = torch.ones(1, dtype=torch.int32, device="cpu").to(device.torch_device)
    dist.all_reduce(ones, group=group, async_op=True).wait()
    if ones.cpu().item() != dist.get_world_size(group):
        raise RuntimeError("the group no longer works after it refused this call")
