"""A transformer's steps and small calls, watched and not by turns. Run under `watch`; rank 0 prints the timings."""

import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from collective_truth.watcher import hooks
from collective_truth.watcher.buffers import element_of
from collective_truth.watcher.digest import Weights

_SIZES = {"cpu": (256, 4, 4, 256), "cuda": (1024, 4, 48, 1024)}
"""Width, layers, sequences and their length."""
_SMALL_CALLS = {"cpu": 500, "cuda": 100}


def _step(device: str, kind: str) -> Callable[[], None]:
    width, depth, sequences, length = _SIZES[device]
    layers = [nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, batch_first=True) for _ in range(depth)]
    model: nn.Module = nn.Sequential(*layers).to(device)
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = dist.device_mesh.init_device_mesh(device, (dist.get_world_size(),))
        policy = MixedPrecisionPolicy(torch.bfloat16 if device == "cuda" else None)
        for module in (*layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(sequences, length, width, device=device)

    def step() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(batch).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _timed(work: Callable[[], object], times: int, device: str) -> tuple[float, float]:
    """Each time: the calling thread's own CPU time, and the time until the device has finished."""
    dist.barrier()
    started, used = time.perf_counter(), time.thread_time()
    for _ in range(times):
        work()
    used = time.thread_time() - used
    getattr(torch, device).synchronize()
    return used / times, (time.perf_counter() - started) / times


def _by_turns(work: Callable[[], object], times: int, device: str, rounds: int) -> Iterator[tuple[str, float]]:
    """Unwatched, torch has none of our kernels. The first round warms up."""
    issuer = hooks.issuer
    for number in range(rounds + 1):
        for way in ("watched", "plain")[:: 1 if number % 2 else -1]:
            hooks.issuer = issuer if way == "watched" else None
            hooks.register_kernels() if hooks.issuer else hooks.libraries.clear()
            host, whole = _timed(work, times, device)
            yield from [(way, whole), (f"{way}.host", host)] if number else []
    hooks.issuer = issuer


def _digests(device: str) -> Iterator[tuple[str, float]]:
    """Of 256 MiB, and a plain copy of it."""
    memory = torch.zeros(256 << 20, dtype=torch.uint8, device=device)
    works: dict[str, Callable[[], object]] = {"copy": partial(torch.empty_like(memory).copy_, memory)}
    taker: Any = Weights(b"")
    if device != "cpu":
        from collective_truth.watcher.device import DeviceDigests

        taker = DeviceDigests(memory.device, taker)
    for element in map(element_of, (torch.float32, torch.bfloat16)):
        works[element.dtype] = partial(taker.digest, memory.data_ptr(), element, [len(memory) // element.size])
    for name, work in [*works.items()] * 4:
        work()
        getattr(torch, device).synchronize()
        started, times = time.perf_counter(), 1 if device == "cpu" else 20
        for _ in range(times):
            work()
        getattr(torch, device).synchronize()
        yield name, (time.perf_counter() - started) / times


def main(backend: str, device: str) -> None:
    if device == "cuda":
        if torch.cuda.device_count() < 2:
            os.environ["NCCL_HOSTID"] = os.environ["RANK"]
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    samples = defaultdict(list)
    for name, seconds in _digests(device) if os.environ["RANK"] == "0" else ():
        samples[f"digest.{name}"].append(seconds)
    dist.init_process_group(backend)
    small = partial(dist.all_reduce, torch.zeros(256, device=device))
    for kind in ("ddp", "fsdp", "small"):
        work, times = (small, _SMALL_CALLS[device]) if kind == "small" else (_step(device, kind), 2)
        for way, seconds in _by_turns(work, times, device, 20 if device == "cpu" else 8):
            samples[f"{kind}.{way}"].append(seconds)
    if dist.get_rank() == 0:
        print(json.dumps(samples), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
