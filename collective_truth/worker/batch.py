"""One rank's memory for one stress program: filled before its first call, and judged after its last.

Small calls lie side by side, are stamped from a stencil, and travel to a device in one copy. Only a call that does not
match is given a blueprint of its own, and examined as any case would be.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch

from collective_truth.memory.buffers import Buffer, Memory
from collective_truth.memory.transfer import InPlace, host_view
from collective_truth.oracle.blueprint import GUARD, Blueprint, TensorPlace, shape_of
from collective_truth.oracle.comparison import examine
from collective_truth.oracle.diagnosis import Context
from collective_truth.oracle.findings import Damage
from collective_truth.oracle.stock import CallTruth, Stencil, Stock
from collective_truth.oracle.tiles import Message
from collective_truth.plan.cases import Case, parse_case
from collective_truth.plan.collectives import Call
from collective_truth.plan.model import PlannedCall
from collective_truth.plan.schedule import Spare, is_fed
from collective_truth.worker.checker import Checker, Group, HeldRank

_NEIGHBOURS = 4
"""Calls on either side, and earlier ones of the same case, whose bytes are looked for in a wrong output."""


class Arena:
    """One allocation that every program uses again, so that memory stays flat. It grows to the most that one needs."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.tensor = self.mirror = memory.allocate(0)
        self._typed: dict[str, torch.Tensor] = {}

    def reserve(self, nbytes: int, small: int) -> None:
        """The first `small` bytes are worked on in the `mirror`, which on the host is the memory itself."""
        device = self._memory.device
        if len(self.tensor) < nbytes:
            self.tensor, self._typed = self._memory.allocate(0), {}  # the old one goes first
            self.tensor = self._memory.allocate(_room_for(nbytes))
        if device.is_host:
            self.mirror = self.tensor
        elif len(self.mirror) < small or not self.mirror.is_cpu:
            self.mirror = device.staging(_room_for(small), pinned=True)

    def views(self, case: Case, base: int, places: Sequence[TensorPlace]) -> list[torch.Tensor]:
        if (typed := self._typed.get(case.dtype)) is None:
            typed = self._typed[case.dtype] = self.tensor.view(getattr(torch, case.dtype))
        first = base // typed.element_size()
        return [typed.as_strided(place.shape, place.strides, first + place.offset) for place in places]


def _room_for(nbytes: int) -> int:
    step = 32 << 20
    return max(1, -(-nbytes // step)) * step


class _Shape(NamedTuple):
    """What all of a program's calls of one case have in common, on this rank."""

    case: Case
    group: Group
    blueprint: Blueprint
    stencil: Stencil | None
    size: int


class Batch:
    def __init__(
        self,
        checker: Checker,
        held: HeldRank,
        arena: Arena,
        stock: Stock,
        calls: Sequence[PlannedCall],
        spares: Sequence[Spare],
    ) -> None:
        self._checker, self.held, self._arena, self._stock, self._calls = checker, held, arena, stock, calls
        self._by_case = {case: self._shape_of(parse_case(case)) for case in dict.fromkeys(c.case for c in calls)}
        self.shapes = {at: shape for at, call in enumerate(calls) if (shape := self._by_case[call.case])}
        """Of the calls in which this rank takes part."""
        self.stamped = {at: s.stencil for at, s in self.shapes.items() if s.stencil and not is_fed(calls, at)}
        self._buffers: dict[int, tuple[Blueprint, Buffer]] = {}
        self._snapshots: dict[int, torch.Tensor] = {}
        self._bases: dict[int | tuple[int, int], int] = {}
        self._small = self._lay_out(0, {at: self.shapes[at].size for at in self.stamped})
        end = self._lay_out(self._small, {at: s.size for at, s in self.shapes.items() if at not in self.stamped})
        shared: dict[int | tuple[int, int], int] = {}
        for buffer, case in spares:
            shared[buffer] = max(shared.get(buffer, 0), shape.size if (shape := self._by_case[case]) else 0)
        arena.reserve(self._lay_out(end, shared), self._small)

    def _lay_out(self, end: int, sizes: dict[int | tuple[int, int], int]) -> int:
        for key, size in sizes.items():
            self._bases[key], end = end, end + size
        return end

    def _shape_of(self, case: Case) -> _Shape | None:
        group = self._checker.group(case.group)
        if self.held.rank not in group.ranks:
            return None
        blueprint = Blueprint(CallTruth(self._stock, case, len(group.ranks), 0), group.ranks.index(self.held.rank))
        stencil = Stencil(blueprint) if Stencil.suits(blueprint) else None
        return _Shape(case, group, blueprint, stencil, -(-blueprint.size // GUARD) * GUARD)

    def call_in(self, key: int | tuple[int, int], case: str) -> Call | None:
        """With its tensors in the memory of that call, or of that reused buffer."""
        if (shape := self._by_case[case]) is None:
            return None
        blueprint, base, views = shape.blueprint, self._bases[key], self._arena.views
        inputs = views(shape.case, base, blueprint.inputs)
        outputs = inputs if blueprint.outputs is blueprint.inputs else views(shape.case, base, blueprint.outputs)
        return Call(blueprint.shape, inputs, outputs, shape.group.ranks, shape.group.communicator)

    def memory_of(self, key: int | tuple[int, int], case: str) -> torch.Tensor:
        shape = self._by_case[case]
        assert shape
        return self._arena.tensor.as_strided((shape.size,), (1,), self._bases[key])

    def output_bytes(self, case: str) -> int:
        shape = self._by_case[case]
        return sum(message.nbytes for message in shape.blueprint.results) if shape else 0

    def _truth(self, at: int) -> CallTruth:
        shape, feeder = self.shapes[at], self._truth(at - 1) if is_fed(self._calls, at) else None
        return CallTruth(self._stock, shape.case, len(shape.group.ranks), at, feeder)

    def blueprint(self, at: int) -> Blueprint:
        known = self._buffers.get(at)
        return known[0] if known else Blueprint(self._truth(at), self.shapes[at].blueprint.shape.me)

    def fill(self) -> None:
        arena, view, bases = self._arena, host_view(self._arena.mirror), self._bases
        for at, stencil in self.stamped.items():
            stencil.fill(view, bases[at], at)
        if arena.mirror is not arena.tensor:
            arena.tensor[: self._small].copy_(arena.mirror[: self._small])
        for at in self.shapes.keys() - self.stamped.keys():
            blueprint = self.blueprint(at)
            memory = arena.tensor[bases[at] : bases[at] + blueprint.size]
            self._buffers[at] = blueprint, self.held.memory.fill(memory, blueprint.regions)

    def flip(self, at: int, offset: int) -> None:
        """The lowest bit of one byte of a call's memory, wherever that is now judged."""
        cell = self._snapshots.get(at, self._arena.tensor[self._bases[at] :])[offset : offset + 1]
        cell.copy_(cell.cpu() ^ 1)

    def to_examine(self) -> list[int]:
        """The large calls, and small ones that do not match. Those are copied, lest a late write mend them."""
        arena, view, bases = self._arena, host_view(self._arena.mirror), self._bases
        if arena.mirror is not arena.tensor:
            arena.mirror[: self._small].copy_(arena.tensor[: self._small])
        self._snapshots = {
            at: arena.mirror[bases[at] : bases[at] + self.shapes[at].size].clone()
            for at, stencil in self.stamped.items()
            if not stencil.matches(view, bases[at], at)
        }
        return sorted([*self._snapshots, *self._buffers])

    def damage(self, at: int) -> Damage | None:
        blueprint = self.blueprint(at)
        known = self._buffers.get(at)
        buffer = known[1] if known else Buffer(self._snapshots[at], blueprint.regions, InPlace())
        differences = buffer.differences()
        if (first := next(differences, None)) is None:
            return None
        return examine(blueprint, chain([first], differences), self._context(at))

    def _context(self, at: int) -> Context:
        shape, before = self.shapes[at], [other for other in self.shapes if other < at]
        alike = [other for other in before if self.shapes[other] is shape]
        earlier = list(map(self._truth, dict.fromkeys([*before[: -_NEIGHBOURS - 1 : -1], *alike[-_NEIGHBOURS:]])))
        later = map(self._truth, [other for other in self.shapes if other > at][:_NEIGHBOURS])
        ranks = [self._checker.members[rank] for rank in shape.group.ranks]
        return Context(ranks, list(self._results(earlier)), list(self._results(later)), earlier)

    def _results(self, truths: Iterable[CallTruth]) -> Iterator[Message]:
        for truth in truths:
            me = self._checker.group(truth.case.group).ranks.index(self.held.rank)
            yield from map(truth.message, truth.case.row.receives(shape_of(truth.case, me, truth.world)))
