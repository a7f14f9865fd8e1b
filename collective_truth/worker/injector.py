"""Plants faults by wrapping functions at the torch.distributed boundary. The checking code never sees it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from collective_truth.plan.injection import Injection, parse_injection
from collective_truth.worker.device import Device
from collective_truth.worker.events import Events
from collective_truth.worker.faults import FAULTS
from collective_truth.worker.intercept import Intercepted, Slot
from collective_truth.worker.order import Order
from collective_truth.worker.signatures import FUNCTIONS, traffic


@dataclass
class Injector:
    specs: Sequence[str]
    rank: int
    device: Device
    trial: int
    on_firing: Callable[[str], None]
    """Called with the spec, once for each call in which bytes or behaviour changed."""
    members: Sequence[int]
    """torch's rank -> the rank that reports name."""
    run_size: int
    continuing: bool = False
    """These are not the trial's first processes, so its first calls are over."""
    _calls: int = 0
    _memory: dict[str, dict[str, Any]] = field(default_factory=dict)
    _in_flight: list[Intercepted] = field(default_factory=list)

    @staticmethod
    def for_order(order: Order, device: Device, events: Events) -> "Injector":
        return Injector(
            specs=order.inject,
            rank=order.rank,
            device=device,
            trial=order.trial,
            on_firing=lambda spec: events.emit("fired", fault=spec),
            members=order.members,
            run_size=order.run_size,
            continuing=order.continuing,
        )

    def _planted(self, verdict: bool) -> dict[str, Injection]:
        injections = {spec: parse_injection(spec) for spec in self.specs}
        settings = {f"{name}={value}" for name, value in os.environ.items()} if injections else set()
        return {
            spec: injection
            for spec, injection in injections.items()
            if injection.rank in (None, self.rank)
            and (FAULTS[injection.fault].stage == "verdict") == verdict
            and self.trial % injection.every == 0
            and (injection.when is None or injection.when in settings)
            and injection.unless not in settings
        }

    def wrap(self, name: str, function: Callable[..., Any], verdict: bool = False) -> Callable[..., Any]:
        """`function` stands for torch.distributed's `name`."""
        for spec, injection in self._planted(verdict).items():
            function = self._with_fault(name, function, spec, injection)
        if verdict or not self._planted(verdict):
            return function

        def counted(*args: Any, **kwargs: Any) -> Any:
            self._calls += 1
            return function(*args, **kwargs)

        return counted

    def _with_fault(self, name: str, function: Callable[..., Any], spec: str, injection: Injection) -> Any:
        fault = FAULTS[injection.fault]

        def faulty(*args: Any, **kwargs: Any) -> Any:
            # A graph capture records kernels and runs none, so there is nothing to damage yet.
            if self.device.is_capturing():
                return function(*args, **kwargs)
            call, is_async = self._intercept(name, args, kwargs, spec, injection)
            if not self._is_due(injection, call):
                return function(*args, **kwargs)
            if fault.remembers:
                for slot in call.inputs + call.outputs:
                    slot.earlier = slot.read()
            if fault.stage == "before":
                fault.damage(call)
            result = function(*args, **kwargs)
            for work in result if name == "batch_isend_irecv" else [result] if is_async else ():
                work.wait()
            self.device.synchronize()
            if fault.stage != "before":
                fault.damage(call)
            for step in call.later:
                step()
            if name == "batch_isend_irecv":
                return []  # Gloo hangs if a receive is waited on twice
            return _Unwaited(call, self._in_flight) if is_async else result

        return faulty

    def _is_due(self, injection: Injection, call: Intercepted) -> bool:
        return (
            injection.only in (None, call.collective)
            and (injection.above is None or call.elements > injection.above)
            and (injection.calls is None or (not self.continuing and self._calls <= injection.calls))
        )

    def _intercept(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], spec: str, injection: Injection
    ) -> tuple[Intercepted, bool]:
        unreported = [spec]

        def fired() -> None:
            while unreported:
                self.on_firing(unreported.pop())

        seen, members = traffic(name, args, kwargs), self.members
        call = Intercepted(
            collective=FUNCTIONS[name],
            inputs=[Slot(tensor, self.rank, fired) for tensor in seen.inputs],
            outputs=[Slot(tensor, None if at is None else members[at], fired) for tensor, at in seen.outputs],
            op=seen.op,
            ranks=[members[rank] for rank in seen.ranks],
            me=self.rank,
            run_size=self.run_size,
            only_source=injection.source,
            element=injection.at,
            fired=fired,
            memory=self._memory.setdefault(spec, {}),
            in_flight=self._in_flight,
        )
        # Earlier outputs may be damaged from this call, and then it is this call that fires.
        for earlier in self._in_flight:
            earlier.outputs = [Slot(slot.tensor, slot.source, fired) for slot in earlier.outputs]
        return call, seen.is_async


class _Unwaited:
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
