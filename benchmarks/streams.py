"""Stress programs, checked and then unchecked, in the same processes. The first rank prints JSON.

Under torchrun, `streams.py BACKEND` goes through torch. Alone, `streams.py BACKEND RANKS [LIBRARY]` holds every rank,
and goes through the C API.
"""

import gc
import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

import torch.distributed as dist

from collective_truth.backends import BACKENDS, Backend
from collective_truth.machine.settings import harness_variables
from collective_truth.machine.software import usable_devices
from collective_truth.memory.buffers import Memory
from collective_truth.memory.device import Device
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import C_ROUTE, PER_NODE, PlannedCall, Stress
from collective_truth.plan.stress import LOOP_EVERY, loop_passes, menu_cases
from collective_truth.preflight import Live
from collective_truth.records.run import Found
from collective_truth.routes import Opening
from collective_truth.routes.c import CRoute
from collective_truth.worker.agreement import Agreement
from collective_truth.worker.checker import Checker, HeldRank
from collective_truth.worker.executor import Executor
from collective_truth.worker.stream import Stream

_ROUNDS, _SECONDS = 3, 3.0
_SMALL, _LARGE = (1, 1 << 13), (1 << 19, 1 << 23)


class _Workload(NamedTuple):
    counts: tuple[int, int] | None
    """The least and the most, on separate buffers; or None for whatever stress draws."""
    loops: int = 0
    captured: bool = False


_THROUGH_TORCH = {"small": _Workload(_SMALL), "large": _Workload(_LARGE), "mix": _Workload(None)}
_THROUGH_C = {
    **{"small": _Workload(_SMALL, 1), "graph": _Workload(_SMALL, 1, captured=True)},
    **{"large": _Workload(_LARGE, 1), "mix": _Workload(None, LOOP_EVERY)},
}


class _Remembering(Stream):
    workload: _Workload
    programs: list[tuple[Sequence[PlannedCall], int]]
    """With the passes that each made."""

    def check(self, calls: Sequence[PlannedCall], started: float, passes: int = 1) -> list[list[Found]]:
        if self.workload.counts:
            alone = {c: PlannedCall(c.case, lag=c.lag, captured=self.workload.captured) for c in set(calls)}
            calls = list(map(alone.__getitem__, calls))
            passes = loop_passes(calls) if passes > 1 else 1
        before, wrong = self.records[0].calls + self.records[0].refused, super().check(calls, started, passes)
        self.programs.append((calls, (self.records[0].calls + self.records[0].refused - before) // len(calls)))
        return wrong


def _unchecked_seconds(checker: Checker, stream: _Remembering) -> float:
    """Of the calls alone: their memory and tensors are made beforehand, and the ranks start together.

    A loop's arguments are bound and its graph is captured beforehand too.
    """
    seconds = 0.0
    for number, (calls, passes) in enumerate(stream.programs):
        schedule, _, operands = stream.prepare(calls, number, is_loop=False)
        executor = Executor(checker.route, [held.memory.device for held in checker.held], operands)
        executor.run_pass(schedule.steps if passes > 1 else [])
        checker.agreement.vote(True, len(checker.world))
        started = time.perf_counter()
        for _ in range(passes):
            executor.run_pass(schedule.again if passes > 1 else schedule.steps)
        seconds += time.perf_counter() - started
        executor.release_graphs()
    return seconds


def _through_torch(backend: Backend) -> Checker:
    rank, world, kind = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), str(backend.device)
    shared = kind != "cpu" and len(usable_devices(kind)) < world
    os.environ.update(harness_variables(backend, rank, single_node=True, shared_device=shared))
    device = Device.select(kind, rank)
    dist.init_process_group(backend.torch_backend, device_id=None if device.is_host else device.torch_device)
    return Live(dist.group.WORLD, None, {}, 600).start()


def _through_c(backend: Backend, world: int, library: str | None = None) -> Checker:
    kind, ranks, store = str(backend.device), range(world), dist.HashStore()
    shared = kind != "cpu" and len(usable_devices(kind)) < world
    os.environ.update(harness_variables(backend, 0, single_node=True, shared_device=shared, process=PER_NODE))
    devices = [Device.select(kind, rank) for rank in ranks]
    route = CRoute(Opening(backend, store, world, ranks, devices, library=library))
    held = [HeldRank(rank, Memory(device), print) for rank, device in enumerate(devices)]
    return Checker(route, held, ranks, ranks, os.urandom(8).hex(), Agreement(store, ranks, 600), C_ROUTE)


def measure(checker: Checker, workloads: dict[str, _Workload]) -> dict[str, list[float]]:
    menu = menu_cases(len(checker.world), (), (), (), (), [checker.route_name])
    checked = [case.id for case in menu if all(outcome.word == "pass" for outcome in checker.run(case))]
    one_of_each = {case.call: case for case in menu if case.id in checked and not case.mode}.values()
    samples: dict[str, list[float]] = {}
    for turn in range(_ROUNDS + 1):
        for name, workload in workloads.items():
            checker.trial, span = f"{checker.trial.partition('/')[0]}/{name}/{turn}", workload.counts
            random = Random(checker.trial)
            counts = tuple(int(span[0] * (span[1] / span[0]) ** random.random()) for _ in range(64)) if span else ()
            stress = Stress(_SECONDS if turn else 0.1, counts=counts, loops=workload.loops)
            stream = _Remembering(checker, stress, [lambda event: None] * len(checker.held))
            stream.workload, stream.programs = workload, []
            known = checked + [replace(case, count=count).id for case in one_of_each for count in counts]
            known = [case for case in known if not (workload.captured and "premul_sum" in case)]
            stream.run(known, (1 << len(known)) - 1, (), False)
            drawn = {parse_case(call.case).count for calls, _ in stream.programs for call in calls}
            assert not counts or drawn <= set(counts)
            assert all(not record.wrong and record.caught == record.planted > 0 for record in stream.records)
            if turn:  # the first loads kernels and connects
                samples.setdefault(f"{name}.calls", []).append(stream.records[0].calls)
                samples.setdefault(f"{name}.checked", []).append(stream.records[0].seconds)
                samples.setdefault(f"{name}.unchecked", []).append(_unchecked_seconds(checker, stream))
    return samples


def main(backend: str, ranks: str | None = None, *library: str) -> None:
    gc.freeze()  # as a worker does, or a collection now and then walks all of torch
    row = BACKENDS[backend]
    checker = _through_c(row, int(ranks), *library) if ranks else _through_torch(row)
    through_c = _THROUGH_C if ranks == "2" else {"small": _THROUGH_C["small"]}
    samples = measure(checker, through_c if ranks else _THROUGH_TORCH)
    if checker.held[0].rank == 0:
        print(json.dumps(samples), flush=True)
    checker.agreement.vote(True, len(checker.world))
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
