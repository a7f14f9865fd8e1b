"""Stress programs, checked and then unchecked, in the same processes. Run under torchrun; rank 0 prints JSON."""

import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from random import Random

import torch.distributed as dist

from collective_truth.backends import BACKENDS
from collective_truth.machine.settings import harness_variables
from collective_truth.machine.software import usable_devices
from collective_truth.memory.device import Device
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import PlannedCall, Stress
from collective_truth.plan.stress import menu_cases
from collective_truth.preflight import Live
from collective_truth.records.run import Found
from collective_truth.worker.checker import Checker
from collective_truth.worker.executor import Executor
from collective_truth.worker.stream import Stream

_ROUNDS, _SECONDS = 3, 3.0
_COUNTS = {"small": (1, 1 << 13), "large": (1 << 19, 1 << 23), "mix": None}


class _Remembering(Stream):
    separate = False
    programs: list[Sequence[PlannedCall]]

    def check(self, calls: Sequence[PlannedCall], started: float) -> list[list[Found]]:
        if self.separate:
            calls = [PlannedCall(call.case, lag=call.lag) for call in calls]
        self.programs.append(calls)
        return super().check(calls, started)


def _unchecked_seconds(checker: Checker, stream: _Remembering) -> float:
    """Of the calls alone: their memory and tensors are made beforehand, and the ranks start together."""
    seconds = 0.0
    for number, calls in enumerate(stream.programs):
        schedule, _, operands = stream.prepare(calls, number)
        checker.held[0].memory.device.synchronize()
        checker.agreement.vote(True, len(checker.world))
        started = time.perf_counter()
        Executor(checker.route, [checker.held[0].memory.device], operands).run(schedule.steps)
        seconds += time.perf_counter() - started
    return seconds


def main(name: str) -> None:
    backend, rank, world = BACKENDS[name], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    kind = str(backend.device)
    shared = kind != "cpu" and len(usable_devices(kind)) < world
    os.environ.update(harness_variables(backend, rank, single_node=True, shared_device=shared))
    device = Device.select(kind, rank)
    dist.init_process_group(backend.torch_backend, device_id=None if device.is_host else device.torch_device)
    checker = Live(dist.group.WORLD, None, {}, 600).start()
    menu = menu_cases(world, (), (), (), ())
    checked = [case.id for case in menu if checker.run(case)[0].word == "pass"]
    one_of_each = {case.call: case for case in menu if case.id in checked and not case.mode}.values()
    samples: dict[str, list[float]] = {}
    for turn in range(_ROUNDS + 1):
        for sizes, span in _COUNTS.items():
            checker.trial = f"{checker.trial.partition('/')[0]}/{sizes}/{turn}"
            random = Random(checker.trial)
            counts = tuple(int(span[0] * (span[1] / span[0]) ** random.random()) for _ in range(64)) if span else ()
            stream = _Remembering(checker, Stress(_SECONDS if turn else 0.1, counts=counts), [lambda event: None])
            stream.separate, stream.programs = bool(span), []
            known = checked + [replace(case, count=count).id for case in one_of_each for count in counts]
            stream.run(known, (1 << len(known)) - 1, (), False)
            drawn = {parse_case(call.case).count for calls in stream.programs for call in calls}
            assert not counts or drawn <= set(counts)
            (record,) = stream.records
            assert not record.wrong and record.caught == record.planted > 0
            if turn:  # the first loads kernels and connects
                samples.setdefault(f"{sizes}.calls", []).append(record.calls)
                samples.setdefault(f"{sizes}.checked", []).append(record.seconds)
                samples.setdefault(f"{sizes}.unchecked", []).append(_unchecked_seconds(checker, stream))
    if rank == 0:
        print(json.dumps(samples), flush=True)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
