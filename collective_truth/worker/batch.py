"""One rank's memory for one stress program: filled before its first call, and judged after its last.

Small calls lie side by side, are stamped from a stencil, and travel to a device in one copy. Only a call that does not
match is given a blueprint of its own, and examined as any case would be. In a loop all calls are stamped, by a
kernel, and the host reads all of the first pass, a sample of each later one, and whatever the kernel doubts.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import torch

from collective_truth.memory.buffers import Buffer, Memory
from collective_truth.memory.transfer import InPlace, host_view
from collective_truth.oracle.blueprint import GUARD, Blueprint, TensorPlace, footprint
from collective_truth.oracle.comparison import examine
from collective_truth.oracle.diagnosis import Context
from collective_truth.oracle.findings import Damage
from collective_truth.oracle.stock import CallTruth, Stamps, Stencil, Stock
from collective_truth.oracle.tiles import Message
from collective_truth.plan.cases import Case, members_of, parse_case
from collective_truth.plan.collectives import Call
from collective_truth.plan.model import PlannedCall
from collective_truth.plan.schedule import Spare, is_fed
from collective_truth.worker.checker import Checker, Group, HeldRank

if TYPE_CHECKING:
    from collective_truth.memory.stamps import Stamper

_MOST_READ_SINGLY = 16
_NEIGHBOURS = 4
"""Calls on either side, and earlier ones of the same case, whose bytes are looked for in a wrong output."""


Key = int | tuple[int, int]
"""A call's number, or a reused buffer."""


class Layout:
    """Where each call and reused buffer lies. It is the same on every rank, as symmetric memory needs."""

    def __init__(self, calls: Sequence[PlannedCall], spares: Sequence[Spare], world: int, is_loop: bool) -> None:
        self.cases = {text: parse_case(text) for text in dict.fromkeys(call.case for call in calls)}
        sizes = {text: footprint(case, len(members_of(case.group, world))) for text, case in self.cases.items()}
        self.suited = suited = {text for text, case in self.cases.items() if Stencil.suits(case, is_loop)}
        self.small_calls = [at for at, c in enumerate(calls) if c.case in suited and not (c.fed and is_fed(calls, at))]
        self.bases: dict[Key, int] = {}
        self.small = self._add(0, {at: sizes[calls[at].case] for at in self.small_calls})
        end = self._add(self.small, {at: sizes[call.case] for at, call in enumerate(calls) if at not in self.bases})
        shared: dict[Key, int] = {}
        for buffer, case in spares:
            shared[buffer] = max(shared.get(buffer, 0), sizes[case])
        self.size = self._add(end, shared)

    def _add(self, end: int, sizes: dict[Key, int]) -> int:
        for key, size in sizes.items():
            self.bases[key], end = end, end + size
        return end


class Arena:
    """One allocation that every program uses again, so that memory stays flat. It grows to the most that one needs."""

    def __init__(self, memory: Memory, is_lent: bool) -> None:
        """If the memory `is_lent`, it is another piece for each program."""
        self._memory, self._is_lent = memory, is_lent
        self.tensor = self.mirror = memory.device.allocate(0)
        self._typed: dict[str, torch.Tensor] = {}

    def reserve(self, layout: Layout) -> None:
        """The small calls are worked on in the `mirror`, which on the host is the memory itself."""
        device = self._memory.device
        if self._is_lent or len(self.tensor) < layout.size:
            self.tensor, self._typed = device.allocate(0), {}  # the old one goes first
            self.tensor = self._memory.allocate(layout.size if self._is_lent else _room_for(layout.size))
        if device.is_host:
            self.mirror = self.tensor
        elif len(self.mirror) < layout.small or not self.mirror.is_cpu:
            self.mirror = device.staging(_room_for(layout.small), pinned=True)

    def read(self, start: int, stop: int) -> None:
        """Into the mirror."""
        if self.mirror is not self.tensor:
            self.mirror[start:stop].copy_(self.tensor[start:stop])

    def views(self, case: Case, base: int, places: Sequence[TensorPlace]) -> list[torch.Tensor]:
        if (typed := self._typed.get(case.dtype)) is None:
            typed = self._typed[case.dtype] = self.tensor.view(getattr(torch, case.dtype))
        first = typed.storage_offset() + base // typed.element_size()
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
        self, checker: Checker, held: HeldRank, arena: Arena, stock: Stock, calls: Sequence[PlannedCall], layout: Layout
    ) -> None:
        self._checker, self.held, self._arena, self._stock, self._calls = checker, held, arena, stock, calls
        self._by_case = {text: self._shape_of(case, text in layout.suited) for text, case in layout.cases.items()}
        self.shapes = {at: shape for at, call in enumerate(calls) if (shape := self._by_case[call.case])}
        """Of the calls in which this rank takes part."""
        self.stamped = {at: s.stencil for at in layout.small_calls if (s := self.shapes.get(at)) and s.stencil}
        self.unstamped = self.shapes.keys() - self.stamped.keys()
        self._buffers: dict[int, tuple[Blueprint, Buffer]] = {}
        self._snapshots: dict[int, torch.Tensor] = {}
        self._bases, self._small = layout.bases, layout.small
        self._firsts: list[int] = []
        """What each pass so far has added to the calls' numbers, from which their payloads derive."""
        self._stamper: Stamper | None = None
        arena.reserve(layout)

    def stamp_on_the_device(self) -> None:
        """Where it can. That pays only in a loop."""
        memory = self.held.memory
        if self.stamped and memory.can_stamp and not memory.stamps_distrust:
            from collective_truth.memory.stamps import Stamper

            self._stamper = Stamper(memory.device, self._arena.tensor, Stamps.of(self.stamped, self._bases))

    def _shape_of(self, case: Case, is_stamped: bool) -> _Shape | None:
        group = self._checker.group(case.group)
        if self.held.rank not in group.ranks:
            return None
        blueprint = Blueprint(CallTruth(self._stock, case, len(group.ranks), 0), group.ranks.index(self.held.rank))
        stencil = Stencil(blueprint) if is_stamped else None
        return _Shape(case, group, blueprint, stencil, -(-blueprint.size // GUARD) * GUARD)

    def call_in(self, key: Key, case: str) -> Call | None:
        """With its tensors in the memory of that call, or of that reused buffer."""
        if (shape := self._by_case[case]) is None:
            return None
        blueprint, base, views = shape.blueprint, self._bases[key], self._arena.views
        inputs = views(shape.case, base, blueprint.inputs)
        outputs = inputs if blueprint.outputs is blueprint.inputs else views(shape.case, base, blueprint.outputs)
        return Call(blueprint.shape, inputs, outputs, shape.group.ranks, shape.group.communicator)

    def memory_of(self, key: Key, case: str) -> torch.Tensor:
        shape = self._by_case[case]
        assert shape
        return self._arena.tensor.narrow(0, self._bases[key], shape.size)

    def output_bytes(self, case: str) -> int:
        shape = self._by_case[case]
        return sum(message.nbytes for message in shape.blueprint.results) if shape else 0

    def _truth(self, at: int, passes_ago: int = 0) -> CallTruth:
        shape, feeder = self.shapes[at], self._truth(at - 1) if is_fed(self._calls, at) else None
        return CallTruth(self._stock, shape.case, len(shape.group.ranks), at + self._firsts[-1 - passes_ago], feeder)

    def blueprint(self, at: int) -> Blueprint:
        known = self._buffers.get(at)
        return known[0] if known else Blueprint(self._truth(at), self.shapes[at].blueprint.shape.me)

    def fill(self, first: int = 0) -> None:
        """For the next pass."""
        arena, bases = self._arena, self._bases
        self._firsts.append(first)
        self._buffers, self._snapshots = {}, {}
        if self._stamper:
            self._stamper.fill(first)
            # Only now can a bad fill be told from the library's damage.
            if self._mismatched(filled=True):
                self._distrust_stamps("it filled wrongly")
        if not self._stamper:
            view = host_view(arena.mirror)
            for at, stencil in self.stamped.items():
                stencil.fill(view, bases[at], at + first)
            if arena.mirror is not arena.tensor:
                arena.tensor[: self._small].copy_(arena.mirror[: self._small])
        for at in self.unstamped:
            blueprint = self.blueprint(at)
            memory = arena.tensor[bases[at] : bases[at] + blueprint.size]
            self._buffers[at] = blueprint, self.held.memory.fill(memory, blueprint.regions)

    def _distrust_stamps(self, reason: str) -> None:
        self._stamper, self.held.memory.stamps_distrust = None, reason

    def _read(self, calls: Collection[int], filled: bool) -> set[int]:
        """Which of these small calls the host finds not to match."""
        arena, bases, first = self._arena, self._bases, self._firsts[-1]
        if len(calls) > _MOST_READ_SINGLY:
            arena.read(0, self._small)
        else:
            for at in calls:
                arena.read(bases[at], bases[at] + self.shapes[at].size)
        view = host_view(arena.mirror)
        return {at for at in calls if not self.stamped[at].matches(view, bases[at], at + first, filled)}

    def _mismatched(self, filled: bool) -> set[int]:
        if not self._stamper:
            return self._read(self.stamped, filled)
        doubted = self._stamper.doubted(self._firsts[-1], filled)
        read = doubted | self._stamper.spot_check(self._firsts[-1], filled) if self._firsts[1:] else self.stamped
        if (found := self._read(read, filled)) != doubted:
            self._distrust_stamps("it disagreed with the host")
            return found | self._read(self.stamped.keys() - found, filled)
        return found

    def flip(self, at: int, offset: int) -> None:
        """The lowest bit of one byte of a call's memory, wherever that is now judged."""
        cell = self._snapshots.get(at, self._arena.tensor[self._bases[at] :])[offset : offset + 1]
        cell.copy_(cell.cpu() ^ 1)

    def to_examine(self) -> list[int]:
        """The large calls, and small ones that do not match. Those are copied, lest a late write mend them."""
        mirror, bases = self._arena.mirror, self._bases
        mismatched = self._mismatched(filled=False)
        self._snapshots = {at: mirror[bases[at] : bases[at] + self.shapes[at].size].clone() for at in mismatched}
        return sorted([*self._snapshots, *self._buffers])

    def take_snapshot(self, at: int) -> None:
        """Lets `damage` examine a small call that `to_examine` did not name."""
        start, stop = self._bases[at], self._bases[at] + self.shapes[at].size
        self._arena.read(start, stop)
        self._snapshots[at] = self._arena.mirror[start:stop].clone()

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
        earlier += [self._truth(at, passes_ago=1)] if len(self._firsts) > 1 else []
        later = map(self._truth, [other for other in self.shapes if other > at][:_NEIGHBOURS])
        ranks = [self._checker.members[rank] for rank in shape.group.ranks]
        return Context(ranks, list(self._results(earlier)), list(self._results(later)), earlier)

    def _results(self, truths: Iterable[CallTruth]) -> Iterator[Message]:
        for truth in truths:
            me = self._checker.group(truth.case.group).ranks.index(self.held.rank)
            yield from map(truth.message, truth.case.row.receives(truth.case.shape(me, truth.world)))
