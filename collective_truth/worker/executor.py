"""Carries out a program's steps. It knows neither truth nor any library."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any, NamedTuple

import torch

from collective_truth.memory.device import Device
from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import Call
from collective_truth.plan.programs import Step
from collective_truth.routes import Route


class Operand(NamedTuple):
    """One call's arguments, and the memory that they lie in, for each held rank that takes part."""

    case: Case
    calls: Sequence[Call]
    memories: Sequence[torch.Tensor]


class Executor:
    def __init__(self, route: Route, devices: Sequence[Device], operands: Sequence[Operand]) -> None:
        self._route, self._devices, self._operands = route, devices, operands
        self._works: dict[int, Any] = {}
        self._graphs: dict[int, Any] = {}
        self._streams = ExitStack()
        self.issued = 0
        """Calls that the route has taken."""

    def run(self, steps: Sequence[Step]) -> None:
        """Returns once the devices have finished."""
        with self._streams:
            self._follow(steps)
        self._sync()
        for graph in self._graphs.values():
            graph.reset()  # NCCL cannot shut down while a graph still refers to it

    def _follow(self, steps: Sequence[Step]) -> None:
        route, operands, pending = self._route, self._operands, iter(steps)
        for do, number, other in pending:
            match do:
                case "issue":
                    route.issue(operands[number].case, operands[number].calls, True)
                    self.issued += 1
                case "start":
                    self._works[number] = route.issue(operands[number].case, operands[number].calls, False)
                    self.issued += 1
                case "wait":
                    route.wait(self._works.pop(number))
                case "produce":
                    self._copy(operands[other], operands[number])
                case "consume":
                    self._copy(operands[number], operands[other])
                case "stream":
                    self._streams.close()
                    for device in self._devices if number else ():
                        self._streams.enter_context(device.on_stream(number))
                case "delay":
                    for device in self._devices:
                        device.keep_busy()
                case "capture":
                    self._graphs[number], capturing = self._devices[0].new_graph()
                    with capturing:
                        self._follow(list(islice(pending, other)))
                case "replay":
                    self._graphs[number].replay()
                case "sync":
                    self._sync()
                case _:
                    raise ValueError(f"unknown step {do!r}")

    def _copy(self, target: Operand, source: Operand) -> None:
        for device, into, out_of in zip(self._devices, target.memories, source.memories, strict=True):
            device.copy(into, out_of)

    def _sync(self) -> None:
        for device in self._devices:
            device.synchronize()


def missing_feature(device: Device, steps: Sequence[Step]) -> str | None:
    kinds = {step.do for step in steps}
    if "stream" in kinds and not device.has_streams:
        return "the device has no streams"
    return "the device has no graphs" if "capture" in kinds and not device.has_graphs else None
