"""Seeded random programs: what they may draw from, and how they are drawn.

Each program keeps to a few collectives, types, sizes and ways of calling, chosen anew for each. A fault that needs many
like calls, or two rare things at once, is met far sooner so than in one even mix of everything.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, cycle
from random import Random

from collective_truth.errors import UsageError
from collective_truth.plan.cases import COMPILED, GROUPS, MAX_LAYOUT_COUNT, Case, parse_case
from collective_truth.plan.collectives import COLLECTIVES, REDISTRIBUTE, most_slots
from collective_truth.plan.dtypes import DTYPES, OPS
from collective_truth.plan.model import C_ROUTE, DEFAULT_ROUTE, PlannedCall, Stress
from collective_truth.plan.programs import GROUPED, MIXED
from collective_truth.plan.schedule import FED_CALLS, can_feed
from collective_truth.plan.spelling import collective_names, dtype_names, parse_counts
from collective_truth.plan.suites import grid, offered, redistributions, siblings

KIB, MIB = 1 << 10, 1 << 20

LOOP_EVERY, _LOOP_LENGTH, _LOOP_CALLS, _MOST_PASSES = 24, 1024, 1 << 17, 512
"""A loop's calls are drawn and laid out once for all its passes. Checking then keeps up with the fastest library."""

_LIKE_LENGTH, _LIKE_ROOM = 512, 256 * MIB

_CALL_WEIGHTS = {
    **{"all_reduce": 16, "all_gather.single": 4, "reduce_scatter.single": 4, "all_to_all.single": 2},
    **{"all_reduce.out": 8, REDISTRIBUTE: 32},
}
_DTYPE_WEIGHTS = {"bfloat16": 8, "float16": 4, "float32": 8}
_OP_WEIGHTS = {None: 12, "sum": 12, "avg": 2}
_FAVOUR = 6
"""For a user's own function."""
_HIDDEN_SIZES = (768, 1024, 2048, 2880, 4096, 5120, 7168, 8192)
_BUCKETS = (MIB, 25 * MIB)
"""DDP's first, and its others."""
_BYTES = {"small": (1, 32 * KIB), "medium": (32 * KIB, MIB), "large": (MIB, 48 * MIB)}
SIZE_CLASSES = ("empty", *_BYTES)
_OTHER_COUNTS = (37, 512, 4099, 32 * KIB)
_LARGEST_OTHER_SLOT, _LARGEST_OTHER_CALL = 2 * MIB, 64 * MIB
_SIZE_MIXES = {
    ("small",): 9,
    ("small", "small", "small", "medium"): 3,
    ("medium",): 1,
    ("large", "small", "small"): 3,
    ("large",): 1,
}


def menu_cases(
    world: int,
    collectives: Sequence[str],
    dtypes: Sequence[str],
    counts: Sequence[int],
    exact: Sequence[str],
    routes: Collection[str] = (DEFAULT_ROUTE,),
) -> list[Case]:
    """One isolated call of each kind, and of each way of calling. Programs draw only what the library then took."""
    if exact:
        kinds = list(map(parse_case, exact))
        for case in kinds:
            if case.layout or case.values or case.mode:
                raise UsageError(f"stress has no layouts or edge values, and its own modes. Give {case.id} to `run`")
            if obstacle := case.obstacle(world) or (case.group and len(case.members(world)) < 2 and "it has one rank"):
                raise UsageError(f"cannot run {case.id} at {world} ranks: {obstacle}")
    else:
        names = collective_names(collectives)
        types, sizes = dtype_names(dtypes), parse_counts(counts)
        kinds = list(grid(COLLECTIVES.values(), types or DTYPES, sizes or [1024], OPS))
        kinds += [like for case in kinds for like in siblings(case)]
        kinds += [c for name in types or ["float32"] for rows in sizes or [8] for c in redistributions(name, rows, 3)]
        kinds = [case for case in kinds if not names or any(map(case.is_of, names))]
        if not (kinds := offered(kinds, routes)):
            raise UsageError(f"route {' or '.join(routes)} has no {names[0]}")
        if set(routes) != {C_ROUTE}:
            # torch gets this one wrong every time (pytorch 190745), which would end each run on a GPU at its start.
            kinds = [case for case in kinds if (case.dtype, case.op) != ("bfloat16", "premul_sum")]
    if not (usable := [case for case in kinds if not case.obstacle(world)]):
        raise UsageError(f"no case is left to run. For {kinds[0].id}, {kinds[0].obstacle(world)}")
    cases = []
    for call in dict.fromkeys(case.call for case in usable):
        own = sorted((case for case in usable if case.call == call), key=_weight, reverse=True)
        ways = []
        # In several types and sizes, since a user's function may decline any one.
        for case in list({case.dtype: case for case in reversed(own) if case.op == own[0].op}.values())[-3:]:
            ways += [replace(case, mode=mode) for mode in ("late", "side_stream", "graph", GROUPED, MIXED)]
            if not exact:
                ways += [replace(case, in_place=True), *(replace(case, group=group) for group in GROUPS)]
                ways += [] if counts else [replace(case, count=256 * KIB)]
        cases += [*own, *(case for case in offered(ways, routes) if not case.obstacle(world))]
    return list(dict.fromkeys(cases))


def draws_any_size(stress: Stress) -> bool:
    """Whether only the programs cover sizes. A brief one follows a suite, which has sizes of its own."""
    return not (stress.brief or stress.exact or stress.counts or stress.like or stress.script)


def at_other_sizes(cases: Iterable[str], world: int) -> list[str]:
    """Each case at a few fixed sizes from small to large, both aligned and not. A baseline names them, so they stay."""
    resized = [replace(case, count=count) for case in map(parse_case, cases) for count in _other_counts(case, world)]
    return list(dict.fromkeys(case.id for case in resized if not case.obstacle(world)))


def _other_counts(case: Case, world: int) -> list[int]:
    # A call's memory grows with its slots, so among many ranks the largest size is smaller.
    slot_bytes = min(_LARGEST_OTHER_SLOT, _LARGEST_OTHER_CALL // most_slots(case.call, world))
    largest = max(1, slot_bytes // DTYPES[case.dtype].itemsize // (case.columns or 1))
    return [*(count for count in _OTHER_COUNTS if count < largest), largest]


@dataclass(frozen=True)
class _KnownFault:
    """The counts at which one kind of call is known to be wrong, and to be right."""

    wrong: Sequence[int]
    right: Sequence[int]

    def is_clear_of(self, count: int) -> bool:
        """A fault may reach anywhere up to the next count that is right, so the neighbours on both sides must be."""
        tried = [*self.wrong, *self.right]
        below = max((each for each in tried if each <= count), default=None)
        above = min((each for each in tried if each >= count), default=None)
        return below not in self.wrong and above not in self.wrong


def _known_faults(known_wrong: Sequence[str], passed: Collection[Case], world: int) -> dict[Case, _KnownFault]:
    """By kind of call, the known faults whose isolated calls have not passed in this trial either."""
    wrong_counts: dict[Case, list[int]] = defaultdict(list)
    for case in map(parse_case, known_wrong):
        if case == Case(case.call, case.dtype, case.count, case.op, case.root and 0):
            wrong_counts[replace(case, count=0)].append(case.count)
    faults = {}
    for kind, wrong in wrong_counts.items():
        others = _other_counts(kind, world)
        planned = [replace(kind, count=count) for count in wrong if count not in others]
        if any(case not in passed for case in planned):
            faults[kind] = _KnownFault(wrong, [count for count in others if count not in wrong])
    return faults


def size_class(nbytes: int) -> str:
    """Of a slot."""
    return next((name for name, (_, high) in _BYTES.items() if nbytes <= high), "large") if nbytes else "empty"


def loop_passes(calls: Sequence[PlannedCall]) -> int:
    return _MOST_PASSES if calls[0].captured else min(_MOST_PASSES, _LOOP_CALLS // len(calls))


def _weight(case: Case) -> int:
    return _DTYPE_WEIGHTS.get(case.dtype, 1) * _OP_WEIGHTS.get(case.op, 1)


def _footprint(text: str, world: int) -> int:
    case = parse_case(text)
    return case.count * (case.columns or 1) * DTYPES[case.dtype].itemsize * most_slots(case.call, world)


def _cut_into_programs(like: Sequence[str], checked: Collection[str], world: int) -> Iterator[list[PlannedCall]]:
    """A short list is repeated, so that programs are of the usual length."""
    calls = [PlannedCall(case) for case in like if case in checked]
    program: list[PlannedCall] = []
    used = 0
    for call in calls * max(1, _LIKE_LENGTH // max(1, len(calls))):
        size = _footprint(call.case, world)
        if len(program) == _LIKE_LENGTH or (program and used + size > _LIKE_ROOM):
            yield program
            program, used = [], 0
        program.append(call)
        used += size
    yield from [program] if program else []


class Menu:
    """`checked` are the cases that every rank has checked, and `favoured` the calls that go to a user's function."""

    def __init__(
        self, checked: Iterable[str], favoured: Collection[str], stress: Stress, world: int, on_host: bool
    ) -> None:
        cases = [case for case in map(parse_case, sorted(checked)) if not (case.layout or case.values)]
        if stress.exact:
            # A known fault that comes and goes may have spared its case in this trial.
            cases = [case for case in cases if case.id not in stress.known_wrong]
        self.stress, self.world, self.on_host = stress, world, on_host
        self.kinds: dict[str, list[Case]] = {}
        self.ways: dict[str, set[str]] = {}
        """By call: the modes and groups that it has, and `in_place`."""
        self.counts: dict[str, list[int]] = {}
        """By call: those of the sizes asked for that it took, and had the memory for."""
        self._kind_counts: dict[Case, list[int]] = {}
        self._like = list(_cut_into_programs(stress.like, {case.id for case in cases}, world))
        for case in () if stress.like else cases:
            if case.count in stress.counts and case.count not in self.counts.setdefault(case.call, []):
                self.counts[case.call].append(case.count)
            ways = self.ways.setdefault(case.call, set())
            ways.update(filter(None, (case.mode, "in_place" if case.in_place else None)))
            if case.group and len(case.members(world)) > 1:
                ways.add(case.group)
            kind = case if stress.exact else replace(case, count=0, root=case.root and 0, offset=0, in_place=False)
            drawn = not case.mode and (stress.exact or not (case.group or case.via == COMPILED))
            if drawn and case.count in stress.counts and case.count not in self._kind_counts.setdefault(kind, []):
                self._kind_counts[kind].append(case.count)
            if drawn and kind not in self.kinds.get(case.call, ()):
                self.kinds.setdefault(case.call, []).append(kind)
        self.known_faults = {} if stress.exact else _known_faults(stress.known_wrong, set(cases), world)
        for kind, fault in self.known_faults.items():
            if fault.right and kind not in self.kinds.get(kind.call, ()):
                self.kinds.setdefault(kind.call, []).append(kind)
                self.ways.setdefault(kind.call, set())
        self.weights = [_CALL_WEIGHTS.get(call, 1) * (_FAVOUR if call in favoured else 1) for call in self.kinds]
        self.kind_weights = {call: list(map(_weight, kinds)) for call, kinds in self.kinds.items()}
        self._by_weight = [call for _, call in sorted(zip(self.weights, self.kinds, strict=True), reverse=True)]

    @property
    def is_empty(self) -> bool:
        return not (self.kinds or self.stress.script or self._like)

    def counts_for(self, kind: Case) -> list[int] | None:
        """Those of the sizes asked for that may be drawn. Where faults are known, only those at which it passed."""
        return self._kind_counts.get(kind) if self.stress.only_passed else self.counts.get(kind.call)

    def is_clear_of_known_faults(self, kind: Case, count: int) -> bool:
        fault = self.known_faults.get(kind)
        return fault is None or fault.is_clear_of(count)

    def _is_loop(self, number: int) -> bool:
        return self.stress.loops > 0 and (number + 1) % self.stress.loops == 0

    def passes(self, number: int, calls: Sequence[PlannedCall]) -> int:
        """The most that program makes."""
        return loop_passes(calls) if self._is_loop(number) else 1

    def program(self, trial: str, number: int) -> Sequence[PlannedCall]:
        """`trial` names the seed, arm and trial."""
        if self.stress.script:
            return self.stress.script
        if self._like:
            return self._like[number % len(self._like)]
        # So that even a short run meets them all.
        lead = [] if self.stress.brief else self._by_weight[number : number + 1]
        return _Draw(self, Random(f"{trial}/{number}"), lead, self._is_loop(number)).program()


class _Draw:
    def __init__(self, menu: Menu, random: Random, lead: list[str], is_loop: bool) -> None:
        self._menu, self._random, brief = menu, random, menu.stress.brief
        self._length = 128 if brief else random.choice((256, 512))
        self._largest = 8 * MIB if brief else 64 * MIB
        self._room = 16 * MIB if brief else random.choice((32, 32, 128)) * MIB
        self._sizes = random.choices(list(_SIZE_MIXES), list(_SIZE_MIXES.values()))[0]
        self._calls = random.choices(list(menu.kinds), menu.weights, k=random.choice((1, 1, 2, 4, 8)))
        self._kinds = [self._kind(random.choice(self._calls)) for _ in range(random.choice((1, 2, 4, 8)))]
        self._kinds[: len(lead)] = map(self._kind, lead)
        self._unaligned, self._streams = self._chance(0.3), self._chance(0.2) and self._all_have("side_stream")
        self._groups = not self._streams and self._chance(0.2)
        self._is_loop = is_loop
        if is_loop:
            self._length, self._room, self._groups = _LOOP_LENGTH, 192 * MIB, False

    def _chance(self, share: float) -> bool:
        return self._random.random() < share

    def _all_have(self, way: str) -> bool:
        """Point-to-point calls may use communicators of their own, which must not run beside another."""
        return all(way in self._menu.ways[kind.call] and not kind.row.pairwise for kind in self._kinds)

    def _kind(self, call: str) -> Case:
        return self._random.choices(self._menu.kinds[call], self._menu.kind_weights[call])[0]

    def _count(self, kind: Case, size: str) -> int:
        random, itemsize = self._random, DTYPES[kind.dtype].itemsize
        if counts := self._menu.counts_for(kind):
            return random.choice(counts)
        low, high = (max(1, nbytes // itemsize) for nbytes in _BYTES[size])
        high = max(1, min(high, self._largest // itemsize // most_slots(kind.call, self._menu.world)))
        if kind.columns:
            low, high = max(1, low // 64), min(high // 8 + 1, MAX_LAYOUT_COUNT // 64)
        anywhere = int(low * (high / low) ** random.random())
        hidden, vector = random.choice(_HIDDEN_SIZES), max(1, 16 // itemsize)
        choices = (
            anywhere,
            (1 << anywhere.bit_length()) + random.choice((-1, 0, 0, 1)),
            anywhere // vector * vector + random.choice((-1, 0, 0, 1)),
            max(1, anywhere // hidden) * hidden,
            random.randrange(65) if size == "small" else random.choice(_BUCKETS) // itemsize,
        )
        drawn = max(1 if kind.columns else 0, min(random.choice(choices), high))
        if self._menu.is_clear_of_known_faults(kind, drawn):
            return drawn
        # Calls that are known to be wrong would use up the records, and hide any new ones.
        return min(self._menu.known_faults[kind].right, key=lambda count: abs(count - drawn), default=drawn)

    def _shape(self, kind: Case, size: str) -> Case:
        random, menu = self._random, self._menu
        if menu.stress.exact:
            return kind
        ways = menu.ways[kind.call]
        group = random.choice([None, *(name for name in GROUPS if name in ways)]) if self._groups else None
        shape = replace(
            kind,
            count=self._count(kind, size),
            offset=random.choice((0, 1, 3, random.randrange(64))) if self._unaligned else 0,
            in_place="in_place" in ways and self._chance(0.25),
            group=group,
        )
        if kind.columns and not menu.counts.get(kind.call):
            shape = replace(shape, columns=random.randint(1, 17))
        return replace(shape, root=random.randrange(len(shape.members(menu.world)))) if kind.row.rooted else shape

    def program(self) -> list[PlannedCall]:
        random, world = self._random, self._menu.world
        number = max(len(self._sizes), random.choice((1, 2, 6, 12, 24)))
        kinds = [self._kinds[0], *random.choices(self._kinds, k=number - 1)]
        shapes = [self._shape(kind, size) for kind, size in zip(kinds, cycle(self._sizes))]
        footprints: dict[str, int] = {}
        calls: list[PlannedCall] = []
        used = 0
        for call in self._manner()(shapes):
            if call.case not in footprints:
                footprints[call.case] = _footprint(call.case, world)
            used += footprints[call.case]
            least = 2 if used <= 2 * self._largest else 1
            if len(calls) == self._length or (used > self._room and len(calls) >= least):
                break
            calls.append(call)
        return calls

    def _manner(self) -> Callable[[list[Case]], Iterator[PlannedCall]]:
        if self._is_loop:
            return self._loop
        if self._all_have("graph") and self._chance(0.25):
            return self._replays
        return self._together if self._can_group and self._chance(0.25) else self._plain

    @property
    def _can_group(self) -> bool:
        return all(GROUPED in self._menu.ways[kind.call] for kind in self._kinds)

    def _loop(self, shapes: list[Case]) -> Iterator[PlannedCall]:
        captured = self._all_have("graph") and all(s.op != "premul_sum" for s in shapes) and self._chance(0.3)
        calls = [PlannedCall(shape.id, captured=captured) for shape in shapes]
        while True:
            yield from self._random.choices(calls, k=64)

    def _together(self, shapes: list[Case]) -> Iterator[PlannedCall]:
        random, mixed = self._random, all(MIXED in self._menu.ways[kind.call] for kind in self._kinds)

        def sort(shape: Case) -> object:
            return shape.group if mixed else (shape.group, shape.call, shape.dtype, shape.op)

        most = random.choice((2, 4, 16, 64))
        for group in count(1):
            chosen = sort(random.choice(shapes))
            members = random.choices([shape for shape in shapes if sort(shape) == chosen], k=random.randint(1, most))
            yield from (PlannedCall(shape.id, together=group) for shape in members)

    def _replays(self, shapes: list[Case]) -> Iterator[PlannedCall]:
        early = self._chance(0.5)
        graph = [shape for shape in shapes if shape.op != "premul_sum"][:8]
        if not graph:
            yield from self._plain(shapes)
        for replay in count(1):
            yield from (PlannedCall(shape.id, replay=replay, early=early) for shape in graph)

    def _plain(self, shapes: list[Case]) -> Iterator[PlannedCall]:
        random, menu, chance = self._random, self._menu, self._random.random
        buffers = random.choice((0, 0, 1, 1, 2, 4))
        depth, share_async = random.choice((0, 0, 0, 2, 8, 32)), random.choice((0.5, 1))
        in_order, stay = self._chance(0.5), random.choice((0, 0, 0.7, 0.97))
        late, busy = (0.02 if self._chance(0.15) else 0 for _ in range(2))
        early = not menu.on_host and self._chance(0.3)
        gathers = {shape.id: self._gather_of(shape) for shape in shapes} if self._chance(0.15) else {}
        shape = shapes[0]
        while True:
            lag = depth if depth and "late" in menu.ways[shape.call] and chance() < share_async else 0
            gather = gathers.get(shape.id)
            call = PlannedCall(
                shape.id,
                buffer=1 + int(chance() * buffers) if buffers and not gather else 0,
                lag=lag if in_order or not lag else 1 + int(chance() * lag),
                stream=int(chance() * 3) if self._streams else 0,
                late=random.randrange(menu.world) if late and chance() < late else None,
                busy=bool(busy) and chance() < busy,
                early=early and bool(buffers) and not gather,
            )
            yield call
            if gather:
                yield PlannedCall(gather, stream=call.stream, fed=True)
            if chance() >= stay:
                shape = shapes[int(chance() * len(shapes))]

    def _gather_of(self, shape: Case) -> str | None:
        """What sends a reduction's result on, as sharded training does."""
        menu = self._menu
        for call in FED_CALLS:
            gather, ways = Case(call, shape.dtype, shape.count, group=shape.group), menu.ways.get(call, set())
            needed = {*filter(None, [shape.group, self._streams and "side_stream"])}
            kind = gather if menu.stress.exact else Case(call, shape.dtype, 0)
            known = kind in menu.kinds.get(call, ()) and menu.is_clear_of_known_faults(kind, shape.count)
            if known and needed <= ways and can_feed(shape, gather) and not (shape.offset or shape.in_place):
                return gather.id
        return None
