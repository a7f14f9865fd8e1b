"""Filling and checking large buffers, on the host and on a device. No collective runs: only our own work is timed."""

import resource
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import psutil

from collective_truth.memory.buffers import Memory, views
from collective_truth.memory.device import Device
from collective_truth.memory.transfer import Staged, Transfer
from collective_truth.oracle.blueprint import Blueprint, Region
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import Piece
from collective_truth.plan.dtypes import DTYPES

Measured = Iterator[tuple[str, list[float]]]

GIB = 1 << 30
_REPEATS = 7
_BACK_TO_BACK = 10


def _time(work: Callable[[], object], device: Device, per: int = 1, repeats: int = _REPEATS) -> list[float]:
    samples = []
    for _ in range(repeats + 1):
        device.synchronize()
        started = time.perf_counter()
        work()
        device.synchronize()
        samples.append((time.perf_counter() - started) / per)
    return samples[1:]


def _region(dtype: str, nbytes: int, offset: int = 0) -> Region:
    case = Case("broadcast", dtype, nbytes // DTYPES[dtype].itemsize, root=0)
    message = Truth("benchmark", case, 2).message(Piece(0, 1, case.count))
    return Region("input", message, message, offset=offset)


def _require_right(transfer: Transfer, memory: Any, regions: list[Region]) -> None:
    if any(transfer.differences(memory, regions)):
        raise RuntimeError("a buffer that was just filled does not check")


def _require_kernel(allocator: Memory) -> None:
    if allocator.kernel_distrust or not allocator.kernel_used:
        raise RuntimeError(f"the kernel cannot be timed: {allocator.kernel_distrust or 'it is not for this device'}")


def _case_seconds(allocator: Memory, case: Case, world: int, turn: int) -> float:
    """Truth and a confirmed fill; then, with the right result put in untimed, the check of everything."""
    started = time.perf_counter()
    blueprint = Blueprint(Truth("benchmark", case, world, turn), 0)
    buffer = allocator.prepare(blueprint.regions, blueprint.size)
    views(buffer.memory, case.dtype, [*blueprint.inputs, *blueprint.outputs])
    allocator.device.synchronize()
    preparing = time.perf_counter() - started
    transfer = allocator.transfer_for(blueprint.size)
    transfer.fill(
        buffer.memory, [replace(region, before=region.after or region.before) for region in blueprint.received]
    )
    allocator.device.synchronize()
    started = time.perf_counter()
    _require_right(transfer, buffer.memory, blueprint.regions)
    return preparing + time.perf_counter() - started


_MOVE = Case("send_recv", "float32", GIB // 4, root=0)


def on_host() -> Measured:
    device = Device.select("cpu", 0)
    allocator, before = Memory(device), psutil.Process().memory_info().rss
    _case_seconds(allocator, _MOVE, 2, 0)
    yield "host.memory", [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before - 2 * GIB]
    region = _region("float32", GIB // 4)
    transfer, memory, other = allocator.transfer_for(GIB // 4), device.allocate(GIB // 4), device.allocate(GIB // 4)
    yield "host.fill", _time(lambda: transfer.fill(memory, [region]), device)
    yield "host.check", _time(lambda: _require_right(transfer, memory, [region]), device)
    yield "host.copy", _time(lambda: np.copyto(other.numpy(), memory.numpy()), device)


def on_device(kind: str) -> Measured:
    device = Device.select(kind, 0)
    allocator = Memory(device)
    transfer = allocator.transfer_for(GIB)
    device.module.reset_peak_memory_stats()
    _case_seconds(allocator, _MOVE, 2, 0)
    _require_kernel(allocator)
    yield "device.memory", [device.module.max_memory_allocated() - 2 * GIB]
    memory, other = device.allocate(GIB + 256), device.allocate(GIB)
    yield "device.copy", _time(lambda: [other.copy_(memory[:GIB]) for _ in range(_BACK_TO_BACK)], device, _BACK_TO_BACK)
    samples: dict[str, list[float]] = defaultdict(list)
    # Dtypes take turns, so that a busy moment on the host is not taken for a slow dtype.
    for _, (name, dtype), unaligned in product(range(_REPEATS), DTYPES.items(), (False, True)):
        regions = [_region(name, GIB, dtype.itemsize * unaligned)] * _BACK_TO_BACK
        for step, work in (("fill", transfer.fill), ("check", partial(_require_right, transfer))):
            what = f"device.{step}.{'unaligned' if unaligned else 'aligned'}.{name}"
            samples[what] += _time(partial(work, memory, regions), device, _BACK_TO_BACK, repeats=1)
    yield from samples.items()
    yield "device.staged", _time(partial(_require_right, Staged(device), memory, regions[:1]), device)
    cases = {"move.send_recv": (_MOVE, 2)}
    for name in ("float32", "bfloat16"):
        count = GIB // DTYPES[name].itemsize
        cases[f"sum.{name}.all_reduce"] = Case("all_reduce", name, count, "sum"), 8
        cases[f"sum.{name}.reduce_scatter"] = Case("reduce_scatter.single", name, count // 8, "sum"), 8
    for name, (case, world) in cases.items():
        yield f"device.case.{name}", [_case_seconds(allocator, case, world, turn) for turn in range(_REPEATS + 1)][1:]
    _require_kernel(allocator)
