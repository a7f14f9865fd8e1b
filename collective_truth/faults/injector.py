"""Plants faults around calls, whatever their route. The checking code cannot tell that it is there."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from collective_truth.faults import damage
from collective_truth.faults.slots import Intercepted, Slot
from collective_truth.memory.device import Device
from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import ALL, Call, Piece
from collective_truth.plan.faults import FAULTS, Injection, parse_injection
from collective_truth.records.run import Fired
from collective_truth.records.trial import Events, Order
from collective_truth.routes import Issue, Route


class Traffic(NamedTuple):
    """What one rank's call reads and writes, slot by slot."""

    collective: str
    inputs: list[torch.Tensor]
    outputs: list[tuple[torch.Tensor, int | None]]
    """With the rank that each came from, where there is just one."""
    op: str | None
    ranks: Sequence[int]
    blocking: bool = True

    @property
    def elements(self) -> int:
        """In the largest slot."""
        return max(map(torch.numel, [*self.inputs, *(tensor for tensor, _ in self.outputs)]), default=0)


@dataclass
class Injector:
    """For one rank."""

    specs: Sequence[str]
    rank: int
    device: Device
    on_firing: Callable[[str], None]
    """Called with the spec, once for each call in which bytes or behaviour changed."""
    members: Sequence[int]
    """The communicator's rank -> the rank that reports name."""
    run_size: int
    trial: int = 0
    continuing: bool = False
    """These are not the trial's first processes, so its first calls are over."""
    _calls: int = 0
    _run: int = 0
    _last_elements: int = 0
    _shape: tuple[str, int, object] = ("", 0, None)
    _memory: dict[str, dict[str, Any]] = field(default_factory=dict)
    _in_flight: list[Intercepted] = field(default_factory=list)

    @staticmethod
    def for_order(order: Order, rank: int, device: Device, events: Events) -> "Injector":
        def on_firing(spec: str) -> None:
            events.emit(Fired(fault=spec))

        return Injector(
            order.inject, rank, device, on_firing, order.members, order.run_size, order.trial, order.continuing
        )

    @cached_property
    def planted(self) -> dict[str, Injection]:
        injections = {spec: parse_injection(spec) for spec in self.specs}
        settings = {f"{name}={value}" for name, value in os.environ.items()} if injections else set()
        return {
            spec: injection
            for spec, injection in injections.items()
            if injection.rank in (None, self.rank)
            and self.trial % injection.every == 0
            and (injection.when is None or injection.when in settings)
            and injection.unless not in settings
        }

    def around(
        self, traffic: Traffic, make: Callable[[], Any], wait: Callable[[Any], None], verdict: bool = False
    ) -> Any:
        """Make a call with the faults that are due. If any is, the call has finished, and its work is an Unwaited."""
        with self.device.in_its_stream():
            return self._around(traffic, make, wait, verdict)

    def _around(self, traffic: Traffic, make: Callable[[], Any], wait: Callable[[Any], None], verdict: bool) -> Any:
        if not verdict:
            self._follow(traffic)
        # A graph capture records kernels and runs none, so there is nothing to damage yet.
        if self.device.is_capturing():
            return make()
        due = [
            (FAULTS[injection.fault], self._intercept(traffic, spec, injection))
            for spec, injection in self.planted.items()
            if (FAULTS[injection.fault].stage == "verdict") == verdict and self._is_due(injection, traffic)
        ]
        if not due:
            return make()
        for fault, call in due:
            for slot in call.inputs + call.outputs if fault.remembers else ():
                slot.earlier = slot.read()
            if fault.stage == "before":
                getattr(damage, fault.damage)(call)
        work = make()
        if not traffic.blocking:
            wait(work)
        self.device.synchronize()
        for fault, call in due:
            if fault.stage != "before":
                self._charge_to(call)
                getattr(damage, fault.damage)(call)
            for step in call.later:
                step()
        return work if traffic.blocking else Unwaited(due[0][1], self._in_flight)

    def _follow(self, traffic: Traffic) -> None:
        shape = (traffic.collective, traffic.elements, [tensor.dtype for tensor in traffic.inputs[:1]])
        self._calls += 1
        self._run = self._run + 1 if shape == self._shape else 1
        self._last_elements, self._shape = self._shape[1], shape

    def _is_due(self, injection: Injection, traffic: Traffic) -> bool:
        return (
            injection.only in (None, traffic.collective)
            and (injection.above is None or traffic.elements > injection.above)
            and (injection.after is None or traffic.elements <= injection.after < self._last_elements)
            and self._calls % injection.nth == 0
            and max(1, self._run) >= injection.run
            and (injection.calls is None or (not self.continuing and self._calls <= injection.calls))
        )

    def _intercept(self, traffic: Traffic, spec: str, injection: Injection) -> Intercepted:
        unreported, members = [spec], self.members

        def fired() -> None:
            while unreported:
                self.on_firing(unreported.pop())

        return Intercepted(
            collective=traffic.collective,
            inputs=[Slot(tensor, self.rank, fired) for tensor in traffic.inputs],
            outputs=[Slot(tensor, None if at is None else members[at], fired) for tensor, at in traffic.outputs],
            op=traffic.op,
            ranks=[members[rank] for rank in traffic.ranks],
            me=self.rank,
            run_size=self.run_size,
            only_source=injection.source,
            element=injection.at,
            fired=fired,
            memory=self._memory.setdefault(spec, {}),
            in_flight=self._in_flight,
        )

    def _charge_to(self, call: Intercepted) -> None:
        """Earlier outputs may be damaged from this call, and then it is this call that fires."""
        for earlier in self._in_flight:
            earlier.outputs = [Slot(slot.tensor, slot.source, call.fired) for slot in earlier.outputs]


class Unwaited:
    """Stands in for the work of an async call, which has really finished."""

    def __init__(self, call: Intercepted, in_flight: list[Intercepted]) -> None:
        self._call, self._in_flight = call, in_flight
        in_flight.append(call)

    def wait(self, timeout: object = None) -> bool:
        if self._call in self._in_flight:
            self._in_flight.remove(self._call)
        return True

    def is_completed(self) -> bool:
        return True


class _FaultyRoute:
    """Another route, with faults planted on one of the ranks that it holds."""

    def __init__(self, route: Route, injector: Injector, rank: int) -> None:
        self._route, self._injector, self._rank = route, injector, rank

    def __getattr__(self, name: str) -> Any:
        return getattr(self._route, name)

    def _around(self, case: Case, calls: Sequence[Call], blocking: bool, make: Callable[[], Any]) -> Any:
        own = next((call for call in calls if call.ranks[call.shape.me] == self._rank), None)
        return make() if own is None else self._injector.around(_traffic(case, own, blocking), make, self._route.wait)

    def issue(self, case: Case, calls: Sequence[Call], blocking: bool) -> Any:
        return self._around(case, calls, blocking, partial(self._route.issue, case, calls, blocking))

    def bind(self, case: Case, calls: Sequence[Call], blocking: bool) -> Callable[[], Any]:
        return partial(self.issue, case, calls, blocking)

    def issue_together(self, group: Sequence[Issue]) -> None:
        make: Callable[[], Any] = partial(self._route.issue_together, group)
        for case, calls in reversed(group):
            make = partial(self._around, case, calls, True, make)
        make()

    def wait(self, work: Any) -> None:
        if isinstance(work, Unwaited):
            work.wait()
        else:
            self._route.wait(work)

    def refusal(self, case: Case, error: Exception) -> str | None:
        if isinstance(error, damage.InjectedRefusal):
            return str(error) if len(self._route.opening.ranks) == 1 else None  # its neighbours have not refused
        return self._route.refusal(case, error)

    def tally(self, tensors: Sequence[Any], communicator: Any) -> None:
        opening = self._route.opening
        own = tensors[opening.ranks.index(self._rank)]
        traffic = Traffic("all_reduce", [own], [(own, None)], "sum", range(opening.world))
        self._injector.around(traffic, partial(self._route.tally, tensors, communicator), self.wait, verdict=True)


def with_faults(route: Route, injectors: Sequence[Injector]) -> Route:
    """There is one injector for each rank that the route holds."""
    for injector in injectors:
        if injector.planted:
            route = _FaultyRoute(route, injector, injector.members.index(injector.rank))  # type: ignore[assignment]
    return route


def _traffic(case: Case, call: Call, blocking: bool) -> Traffic:
    def slots(tensors: list[torch.Tensor], pieces: list[Piece]) -> list[torch.Tensor]:
        if not (case.row.joined and pieces):
            return tensors[: len(pieces)]
        sizes = [piece.elements for piece in pieces]
        return list(tensors[0].tensor_split(len(pieces)) if case.layout else tensors[0].split(sizes))

    received = case.row.receives(call.shape)
    sources = [None if piece.source == ALL else call.ranks[piece.source] for piece in received]
    outputs = list(zip(slots(call.outputs, received), sources, strict=True))
    op = case.op if case.row.reduces else None
    return Traffic(case.collective, slots(call.inputs, case.row.sends(call.shape)), outputs, op, call.ranks, blocking)
