"""The checks that follow a trial's cases: a plain copy, and the verdict that every rank learns."""

from collections.abc import Callable
from typing import Any

import torch

from collective_truth.oracle.elements import elements_of
from collective_truth.oracle.tiles import BLOCK, key_of
from collective_truth.worker.device import Device
from collective_truth.worker.transfer import host_view


def round_trip_works(device: Device, trial: str) -> bool:
    """Tiny and larger copies take different paths to a device."""
    for nbytes in (8, 4096, BLOCK):
        content = elements_of("uint8").payload(f"{trial}/round trip/{nbytes}", nbytes)
        sent = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        returned = torch.frombuffer(bytearray(nbytes), dtype=torch.uint8)
        returned.copy_(device.allocate(nbytes).copy_(sent))
        if host_view(returned) != content:
            return False
    return True


def share_verdict(
    all_reduce: Callable[..., Any], device: Device, trial: str, me: int, world: int, failures: int
) -> dict[str, Any]:
    """All-reduce the failure count. This call is a suspect too, so each rank adds a nonce that all can predict."""
    most = (2**31 - 1) // world
    nonces = [1 + key_of(f"{trial}/verdict/{rank}") % most for rank in range(world)]
    tally = torch.tensor([min(failures, most), nonces[me]], dtype=torch.int32, device="cpu").to(device.torch_device)
    all_reduce(tally)
    device.synchronize()
    total, nonce = tally.cpu().tolist()
    return {"sent": min(failures, most), "total": total, "nonces_agree": nonce == sum(nonces)}
