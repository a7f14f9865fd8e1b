"""Carries out a program's steps. It knows neither truth nor any library."""

import time
from collections.abc import Callable, Sequence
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
    devices: Sequence[Device]


LATE_SECONDS = 0.002


class Executor:
    def __init__(self, route: Route, devices: Sequence[Device], operands: Sequence[Operand]) -> None:
        self._route, self._devices, self._operands = route, devices, operands
        self._works: dict[int, Any] = {}
        self._graphs: dict[int, Any] = {}
        self._streams = ExitStack()
        self._bound: dict[int, Callable[[], Any]] = {}
        self._made_before: dict[int, Callable[[], Any]] = {}
        """The blocking calls of the first pass, by operand."""
        self.issued = 0
        """Calls that the route has taken."""

    def run(self, steps: Sequence[Step]) -> None:
        self.run_pass(steps)
        self.release_graphs()

    def run_pass(self, steps: Sequence[Step]) -> None:
        """Returns once the devices have finished."""
        for device in self._devices:
            device.catch_up()
        with self._streams:
            self._follow(steps)
        self._sync()
        self._route.require_healthy()
        self._made_before = self._bound

    def release_graphs(self) -> None:
        for graph in self._graphs.values():
            graph.reset()  # NCCL cannot shut down while a graph still refers to it

    def _follow(self, steps: Sequence[Step]) -> None:
        route, operands, pending, made_before = self._route, self._operands, iter(steps), self._made_before
        for do, number, other in pending:
            match do:
                case "issue" if number in made_before:
                    made_before[number]()
                case "issue":
                    self.issue(number, True)
                case "start":
                    self.issue(number, False)
                case "wait":
                    if number in self._works:
                        route.wait(self._works.pop(number))
                case "produce" | "produce early":
                    self._copy(operands[other], operands[number], early=do != "produce")
                case "consume":
                    self._copy(operands[number], operands[other])
                case "stream":
                    self._go_to(number)
                case "arrive late":
                    self._arrive_late(number)
                case "load":
                    for device in self._devices:
                        device.start_load()
                case "delay":
                    for device in self._devices:
                        device.keep_busy()
                case "together":
                    self.issue_together([step.operand for step in islice(pending, other)])
                case "capture":
                    self._graphs[number], capturing = self._devices[0].new_graph(*self._devices[1:])
                    with capturing:
                        self._follow(list(islice(pending, other)))
                case "replay":
                    self._graphs[number].replay()
                case "sync":
                    self._sync()
                case _:
                    raise ValueError(f"unknown step {do!r}")

    def issue(self, number: int, blocking: bool) -> None:
        operand = self._operands[number]
        if operand.calls:
            make = self._route.bind(operand.case, operand.calls, blocking)
            work = make()
            self.issued += 1
            if blocking:
                self._bound[number] = make
            else:
                self._works[number] = work

    def issue_together(self, numbers: Sequence[int]) -> None:
        if group := [(each.case, each.calls) for number in numbers if (each := self._operands[number]).calls]:
            self._route.issue_together(group)
            self.issued += len(group)

    def _go_to(self, stream: int) -> None:
        marks = [device.mark() for device in self._devices if self.issued and not self._route.orders_streams]
        self._streams.close()
        for device in self._devices if stream else ():
            self._streams.enter_context(device.on_stream(stream))
        for follow in marks:
            follow()

    def _arrive_late(self, rank: int) -> None:
        for held, device in zip(self._route.opening.ranks, self._devices, strict=True):
            if held == rank:
                if device.has_streams:  # the host runs ahead, so its delay alone may never reach the device
                    device.keep_busy()
                time.sleep(LATE_SECONDS)

    def _copy(self, target: Operand, source: Operand, early: bool = False) -> None:
        for device, into, out_of in zip(target.devices, target.memories, source.memories, strict=True):
            (device.copy_early if early else device.copy)(into, out_of)

    def _sync(self) -> None:
        for device in self._devices:
            device.synchronize()


def missing_feature(device: Device, steps: Sequence[Step]) -> str | None:
    kinds = {step.do for step in steps}
    if "stream" in kinds and not device.has_streams:
        return "the device has no streams"
    return "the device has no graphs" if "capture" in kinds and not device.has_graphs else None
