"""What a script's hard-coded backend and devices become. A GPU is stood in for by recording what torch is asked."""

from functools import wraps

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from collective_truth.memory.device import Device
from collective_truth.upstream.mapping import DeviceMapping, map_start

CPU, GPU0, GPU1 = (torch.device(name) for name in ("cpu", "cuda:0", "cuda:1"))


class Asked(TorchFunctionMode):
    """Answers every call with the device that it named."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.device:
            return func(*args)
        return (kwargs or {}).get("device") or args[1]


def test_on_a_shared_gpu_every_way_of_naming_a_device_gives_the_ranks_own():
    notes, x = [], torch.zeros(1)
    with Asked(), DeviceMapping(Device(GPU0), notes.append):
        named = [torch.full((1,), 1.0, device=GPU1), torch.zeros(1, device="cuda:1"), torch.ones(1, device=1)]
        named += [x.cuda(1), x.cuda(device=GPU1), x.to("cuda:1"), x.to(device=GPU1)]
        left_alone = [x.to(GPU0), x.cuda(), x.cpu(), x.to(torch.float16)]
    assert named == [GPU0] * 7 and notes == ["cuda:1 -> cuda:0"] * 7
    assert left_alone == [GPU0, "cuda", "cpu", torch.float16]


def test_on_a_shared_gpu_the_real_functions_are_called_with_the_ranks_own_device(monkeypatch):
    calls = []
    for name in ("set_device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda device, name=name: calls.append((name, device)))
    DeviceMapping(Device(GPU0), lambda what: None).redirect_cuda_functions()
    torch.cuda.set_device(1)
    torch.cuda.synchronize()
    assert calls == [("set_device", GPU0), ("synchronize", GPU0)]


def test_on_the_cpu_a_transfer_still_copies():
    with DeviceMapping(Device(CPU), lambda what: None):
        expected = torch.zeros(2)
        buffer = expected.cuda()
        before = buffer.cpu()
        buffer.to("cuda:1").add_(1)
    assert (expected.tolist(), before.tolist(), buffer.tolist()) == ([0, 0], [0, 0], [1, 1])


@pytest.mark.parametrize(
    ("backend", "own", "lazy", "device_id", "notes"),
    [
        ("nccl", None, False, GPU1, []),
        ("nccl", None, True, None, ["device_id dropped"]),
        ("nccl", GPU0, False, GPU0, ["cuda:1 -> cuda:0"]),
        ("gloo", CPU, False, None, ["backend nccl -> gloo", "cuda:1 -> cpu", "device_id dropped"]),
    ],
)
def test_the_communicator_starts_on_what_is_there(monkeypatch, backend, own, lazy, device_id, notes):
    calls, noted = [], []
    monkeypatch.setattr(dist, "init_process_group", wraps(dist.init_process_group)(lambda **kw: calls.append(kw)))
    monkeypatch.setattr(dist, "new_group", dist.new_group)  # so that it is put back
    devices = own and DeviceMapping(Device(own), noted.append)
    map_start(backend, lazy, devices, noted.append, lambda: calls.append("started"))
    dist.init_process_group("nccl", device_id=GPU1)
    calls[0].pop("pg_options", None)  # how torch 2.16 is told to start lazily
    assert calls == [{"backend": backend, "device_id": device_id}, "started"]
    assert noted == notes
