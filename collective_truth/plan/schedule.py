"""From a stress program's calls to its steps, with every wait that safety needs and no other."""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import groupby, islice
from operator import attrgetter, countOf
from typing import NamedTuple

from collective_truth.plan.cases import ROUTES_WITH, Case, parse_case
from collective_truth.plan.model import C_ROUTE, PlannedCall
from collective_truth.plan.programs import GROUPED, Step

FED_CALLS = ("all_gather.single", "all_gather.list")


def can_feed(first: Case, second: Case) -> bool:
    """Whether the first's output, which must be exact to the bit, can be the second's input."""
    exact = first.op in ("sum", "min", "max") and first.dtype != "bool"
    everyone_gets_one = first.call in ("all_reduce", "reduce_scatter.single", "reduce_scatter.list")
    alike = (first.dtype, first.count, first.group) == (second.dtype, second.count, second.group)
    return exact and everyone_gets_one and alike and second.call in FED_CALLS and not second.in_place


def is_fed(calls: Sequence[PlannedCall], at: int) -> bool:
    """In a selection from a program, a call may have lost what fed it."""
    if not (at and calls[at].fed):
        return False
    first, second = calls[at - 1], calls[at]
    indirect = any(call.buffer or call.replay or call.together or call.captured for call in (first, second))
    return not indirect and first.stream == second.stream and can_feed(parse_case(first.case), parse_case(second.case))


MANNERS = {
    "async": "lag",
    "reused buffer": "buffer",
    "fed by the last call": "fed",
    "side stream": "stream",
    "graph replay": "replay",
    "late rank": "late",
    "beside compute and copies": "busy",
    "early producer": "early",
    "in a group": "together",
    "in one long graph": "captured",
}
"""The ways in which a call may be made -> the field of a PlannedCall that says so."""
PLAIN_CALL = PlannedCall("")
_BUNDLE = attrgetter("replay", "captured", "together")


def manners_of(routes: Collection[str]) -> list[str]:
    """Those that these routes' programs can have."""
    only = {"together": ROUTES_WITH[GROUPED], "captured": (C_ROUTE,)}
    return [manner for manner, name in MANNERS.items() if set(only.get(name, routes)).intersection(routes)]


def count_manners(calls: Sequence[PlannedCall]) -> dict[str, int]:
    plain = {
        manner: countOf(map(attrgetter(name), calls), getattr(PLAIN_CALL, name)) for manner, name in MANNERS.items()
    }
    return {manner: len(calls) - number for manner, number in plain.items() if number < len(calls)}


def describe(call: PlannedCall) -> str:
    how = ", ".join(count_manners([call]))
    return f"{call.case} ({how})" if how else call.case


class Spare(NamedTuple):
    """One case's tensors in a reused buffer. Those of one buffer start at the same address."""

    buffer: tuple[int, int]
    """Its stream and number; or, for a graph's, -1 and the call's place in it."""
    case: str


class _InFlight(NamedTuple):
    call: int
    operand: int
    due: int


class Schedule:
    """Each call's operand has its own number; the spares come after them.

    On a device, a communicator is used only once the calls on any other have been waited on, as torch asks.
    """

    def __init__(self, calls: Sequence[PlannedCall], on_host: bool) -> None:
        self._calls, self._on_host = calls, on_host
        self.steps = [Step("sync")]
        """Of the first pass. For the others, see `again`."""
        self.spares: dict[Spare, int] = {}
        self.deepest = 0
        """The most async calls in flight at once."""
        self._stream = 0
        self._in_flight: list[_InFlight] = []
        self._graphs: dict[tuple[int, ...], int | None] = {}
        for (replay, captured, together), numbers in groupby(range(len(calls)), lambda at: _BUNDLE(calls[at])):
            if replay:
                self._replay(list(numbers))
            elif captured:
                self._capture(list(numbers))
            elif together:
                self._together(list(numbers))
            else:
                for at in numbers:
                    self._call(at)
        self._land(self._in_flight)

    @cached_property
    def again(self) -> list[Step]:
        """The graphs are there already."""
        steps, pending = [], iter(self.steps)
        for step in pending:
            if step.do == "capture":
                list(islice(pending, step.other))
            else:
                steps.append(step)
        return steps

    def _go_to(self, stream: int) -> None:
        if stream != self._stream:
            self.steps.append(Step("stream", stream))
            self._stream = stream

    def _spare(self, buffer: tuple[int, int], case: str) -> int:
        return self.spares.setdefault(Spare(buffer, case), len(self._calls) + len(self.spares))

    def _produce(self, at: int, spare: int) -> None:
        self.steps.append(Step("produce early" if self._calls[at].early else "produce", at, spare))

    def _land(self, which: list[_InFlight]) -> None:
        for each in list(which):
            self._in_flight.remove(each)
            self._go_to(self._calls[each.call].stream)
            self.steps.append(Step("wait", each.operand))
            if each.operand != each.call:
                self.steps.append(Step("consume", each.call, each.operand))

    def _must_land(self, earlier: _InFlight, at: int) -> bool:
        old, new = self._calls[earlier.call], self._calls[at]
        if earlier.due <= at or (new.fed and earlier.call == at - 1):
            return True
        if new.buffer and (old.stream, old.buffer) == (new.stream, new.buffer):
            return True
        return not self._on_host and _communicator(old.case) != _communicator(new.case)

    def _call(self, at: int) -> None:
        call, steps = self._calls[at], self.steps
        if self._in_flight:
            self._land([earlier for earlier in self._in_flight if self._must_land(earlier, at)])
        self._go_to(call.stream)
        if call.late is not None:
            steps.append(Step("arrive late", call.late))
        if call.busy:
            steps.append(Step("load"))
        operand = self._spare((call.stream, call.buffer), call.case) if call.buffer else at
        if call.buffer:
            self._produce(at, operand)
        steps.append(Step("start" if call.lag else "issue", operand))
        if call.lag:
            self._in_flight.append(_InFlight(at, operand, at + call.lag))
            self.deepest = max(self.deepest, len(self._in_flight))
        elif call.buffer:
            steps.append(Step("consume", at, operand))

    def _capture(self, numbers: list[int]) -> None:
        self._land(self._in_flight)
        self._go_to(0)
        issues = [Step("issue", at) for at in numbers]
        self.steps += [Step("capture", numbers[0], len(issues)), *issues, Step("replay", numbers[0])]

    def _together(self, numbers: list[int]) -> None:
        self._land(self._in_flight)
        self._go_to(0)
        self.steps += [Step("together", 0, len(numbers)), *(Step("issue", at) for at in numbers)]

    def _replay(self, numbers: list[int]) -> None:
        """The first time, the calls are ordinary ones, since a library may not connect during a capture."""
        self._land(self._in_flight)
        self._go_to(0)
        spares = tuple(self._spare((-1, place), self._calls[at].case) for place, at in enumerate(numbers))
        issues = [Step("issue", spare) for spare in spares]
        if spares in self._graphs and self._graphs[spares] is None:
            self._graphs[spares] = numbers[0]
            self.steps += [Step("sync"), Step("capture", numbers[0], len(issues)), *issues]
        for at, spare in zip(numbers, spares, strict=True):
            self._produce(at, spare)
        graph = self._graphs.setdefault(spares, None)
        self.steps += issues if graph is None else [Step("replay", graph)]
        self.steps += (Step("consume", at, spare) for at, spare in zip(numbers, spares, strict=True))


def _communicator(case: str) -> tuple[str | None, bool]:
    """torch may give point-to-point calls a communicator of their own."""
    parsed = parse_case(case)
    return parsed.group, parsed.row.pairwise
