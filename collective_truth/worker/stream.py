"""Stress: program after program on a warm communicator, with every call checked and controls along the way."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from random import Random
from typing import NamedTuple

from msgspec.structs import asdict

from collective_truth.memory import buffers
from collective_truth.oracle.findings import Damage
from collective_truth.oracle.stock import Stock
from collective_truth.plan.cases import Case, parse_case
from collective_truth.plan.collectives import ALL
from collective_truth.plan.dtypes import DTYPES
from collective_truth.plan.model import PlannedCall, Stress
from collective_truth.plan.schedule import Schedule, count_manners, describe, is_fed
from collective_truth.plan.stress import MIB, Menu, size_class
from collective_truth.records.run import Found, InProgram, Streamed
from collective_truth.records.spans import from_mask, to_spans
from collective_truth.records.trial import PROGRAM, Event, Phase
from collective_truth.worker.batch import Arena, Batch, Layout
from collective_truth.worker.checker import Checker
from collective_truth.worker.executor import Executor, Operand

_CONTROL_EVERY = 16
"""Programs."""
_DETAILED_IN_A_PROGRAM, _DETAILED = 8, 64
_CALLS_NAMED_BEFORE = 8
_BARREN_PROGRAMS = 200
"""In a row, with every call refused, after which it ends."""
_LOOP_SECONDS = 3.0
"""After which a loop makes no more passes, so that on a slow link other programs get their turn."""
_PASS_STRIDE = 1031
"""From a call's number in one pass to its number in the next. It is odd, as a turn's stride is."""
_KERNEL_THRESHOLD = 4 * MIB
"""Far below a case's, since the kernel is loaded once for many calls."""


class _Control(NamedTuple):
    role: str
    offset: int
    element: int

    def is_all_of(self, damage: Damage | None) -> bool:
        parts = damage.parts if damage and damage.wrong == 1 else ()
        return [(part.role, part.samples[0].index) for part in parts] == [(self.role, self.element)]


class _ProgramExecutor(Executor):
    """A function may decline a call for its size or alignment. All ranks then leave that case out of the program."""

    def __init__(self, checker: Checker, operands: Sequence[Operand], number: int, pulse: Callable[[], None]) -> None:
        super().__init__(checker.route, [held.memory.device for held in checker.held], operands)
        self._checker, self._number, self._pulse = checker, number, pulse
        self._taken: set[tuple[str, bool]] = set()
        self.refused: set[tuple[str, bool]] = set()
        """Each case, and whether the call was blocking."""

    def issue(self, number: int, blocking: bool) -> None:
        case = self._operands[number].case
        if (key := (case.id, blocking)) in self.refused:
            return
        try:
            super().issue(number, blocking)
        except Exception as error:
            if key in self._taken or not (reason := self._route.refusal(case, error)):
                raise
            self._checker.agree_on_refusal(case, reason, f"{self._number}/{case.id}/{blocking}")
            self.refused.add(key)
        self._taken.add(key)
        self._pulse()

    def issue_together(self, numbers: Sequence[int]) -> None:
        super().issue_together([at for at in numbers if (self._operands[at].case.id, True) not in self.refused])
        self._pulse()


class Stream:
    def __init__(
        self,
        checker: Checker,
        stress: Stress,
        emitters: Sequence[Callable[[Event], None]],
        after_first_pass: Callable[[], None] | None = None,
    ) -> None:
        """There is one emitter for each held rank."""
        self._after_first_pass = after_first_pass
        self._checker, self._stress, self._emitters = checker, stress, emitters
        self._on_host = checker.held[0].memory.device.is_host
        self._arenas = [Arena(held.memory, checker.route.pool is not None) for held in checker.held]
        self._recent: deque[PlannedCall] = deque(maxlen=_CALLS_NAMED_BEFORE)
        self._random = Random()
        self._controls_due: list[set[bool]] = [set() for _ in emitters]
        """For each held rank: whether among the small calls, or the others."""
        self._detailed = [0] * len(emitters)
        self._phase, self._next_pulse = Phase("stress"), 0.0
        self.records: list[Streamed] = []

    def run(self, cases: Sequence[str], checked: int, favoured: Collection[str], failed: bool) -> None:
        """`checked` is a mask of the `cases` that this process has checked."""
        self._pulse()
        if (menu := self._agree_on_menu(cases, checked, favoured, failed)) is None:
            return
        self._load_kernels()
        stress, first, started, barren = self._stress, self.records[0], time.monotonic(), 0
        while True:
            before = first.calls
            calls = menu.program(self._checker.trial, first.programs)
            wrong = self.check(calls, started, menu.passes(first.programs, calls))
            barren = 0 if first.calls > before else barren + 1
            reached = ((first.seconds, stress.seconds), (first.calls, stress.calls), (first.programs, stress.programs))
            done = barren == _BARREN_PROGRAMS or any(limit is not None and now >= limit for now, limit in reached)
            # No library promises a result when a peer fails, so nothing counts until all have got this far.
            go_on = self._all_say(not done and (stress.keep_going or not any(wrong)))
            self._report(wrong)
            if not go_on:
                return

    def _all_say(self, yes: bool) -> bool:
        """Waiting here is no hang: a rank that is stuck has a watchdog of its own."""
        agreement = self._checker.agreement
        answer = agreement.vote(yes, len(self._checker.world), math.inf, self._pulse)
        agreement.tidy()
        return answer

    def _agree_on_menu(
        self, cases: Sequence[str], checked: int, favoured: Collection[str], failed: bool
    ) -> Menu | None:
        checker, stress = self._checker, self._stress
        if not self._all_say(stress.keep_going or not failed):
            return None
        for mask in checker.agreement.gather(f"menu/{checker.trial}", f"{checked:x}", checker.world):
            checked &= int(mask, 16)
        positions = from_mask(checked)
        menu = Menu([cases[at] for at in positions], favoured, stress, len(checker.world), self._on_host)
        start = {"menu": to_spans(positions), "favoured": sorted(favoured), "programs": stress.first_program}
        self.records = [Streamed(**start) for _ in self._emitters]  # type: ignore[arg-type]
        self._report([[] for _ in self._emitters])
        return None if menu.is_empty else menu

    def _load_kernels(self) -> None:
        """Now, because a kernel that is first loaded while a collective spins can deadlock."""
        for held in self._checker.held:
            memory, device = held.memory, held.memory.device
            if device.torch_device.type in buffers.KERNEL_DEVICES and not self._stress.brief:
                memory.kernel_threshold = min(memory.kernel_threshold, _KERNEL_THRESHOLD)
                with suppress(ImportError):  # without Triton, the runtime copies
                    from collective_truth.memory import producer

                    producer.install(device)
                if self._stress.loops:
                    memory.can_stamp  # noqa: B018  (it is proved when first asked)
            device.start_load()
            device.synchronize()

    def _pulse(self) -> None:
        """Tells the watchdog that calls still return."""
        if (now := time.monotonic()) >= self._next_pulse:
            self._next_pulse = now + 0.25
            for emit in self._emitters:
                emit(self._phase)

    def prepare(
        self, calls: Sequence[PlannedCall], number: int, is_loop: bool
    ) -> tuple[Schedule, list[Batch], list[Operand]]:
        checker = self._checker
        schedule = Schedule(calls, self._on_host)
        layout = Layout(calls, list(schedule.spares), len(checker.world), is_loop)
        checker.find_float8_encoding(layout.cases.values())
        stock = Stock(f"{checker.trial}/{number}", checker.route.fnuz)
        checker.borrow(layout.size, 1)
        each = zip(checker.held, self._arenas, strict=True)
        batches = [Batch(checker, held, arena, stock, calls, layout) for held, arena in each]
        for batch in batches:
            if is_loop:
                batch.stamp_on_the_device()
            batch.fill(_PASS_STRIDE if is_loop else 0)
        return schedule, batches, _operands(calls, schedule, batches)

    def check(self, calls: Sequence[PlannedCall], started: float, passes: int = 1) -> list[list[Found]]:
        """One program, in at most so many passes. Gives each held rank's findings."""
        checker, number, began = self._checker, self.records[0].programs, time.monotonic()
        self._phase, self._next_pulse = Phase(f"{PROGRAM}{number}"), 0.0
        self._pulse()
        for due in self._controls_due if (number - self._stress.first_program) % _CONTROL_EVERY == 0 else ():
            due.update((True, False))
        schedule, batches, operands = self.prepare(calls, number, passes > 1)
        checker.route.opening.logged()  # earlier lines are no reason for these calls
        executor = _ProgramExecutor(checker, operands, number, self._pulse)
        executor.run_pass(schedule.steps)
        if self._after_first_pass:
            self._after_first_pass()
            self._after_first_pass = None
        refused = {at for at, c in enumerate(calls) if (c.case, _blocks(c)) in executor.refused}
        refused |= {at + 1 for at in refused if at + 1 < len(calls) and is_fed(calls, at + 1)}
        made = [call for at, call in enumerate(calls) if at not in refused] if refused else calls
        wrong = [self._judge(held, batch, calls, refused) for held, batch in enumerate(batches)]
        self._recent.extend(made[-_CALLS_NAMED_BEFORE:])
        for due in self._controls_due if passes > 1 else ():
            due.add(True)  # for the second pass, of which the host reads only what the kernel doubts
        done = 1
        while done < passes:
            # The ranks confer only after 1, 2, 4... passes.
            if done.bit_count() == 1 and not self._all_say(
                not any(wrong) and self._may_go_on(began, started, done * len(made))
            ):
                break
            done += 1
            for batch in batches:
                batch.fill(done * _PASS_STRIDE)
            executor.run_pass(schedule.again)
            self._pulse()
            for held, batch in enumerate(batches):
                wrong[held] += self._judge(held, batch, calls, refused, len(wrong[held]))
        executor.release_graphs()
        for record, batch in zip(self.records, batches, strict=True):
            _count(record, made, batch, refused, done)
            record.deepest = max(record.deepest, schedule.deepest)
            record.programs, record.seconds = number + 1, round(time.monotonic() - started, 3)
        return wrong

    def _may_go_on(self, began: float, started: float, calls: int) -> bool:
        """With a loop that has made so many calls."""
        now, stress = time.monotonic(), self._stress
        if stress.programs:  # a replay, which must get as far as its run did
            return True
        in_time = now - began < _LOOP_SECONDS and now - started < (stress.seconds or math.inf)
        return in_time and self.records[0].calls + calls < (stress.calls or math.inf)

    def _judge(
        self, held: int, batch: Batch, calls: Sequence[PlannedCall], refused: set[int], known: int = 0
    ) -> list[Found]:
        """`known` is how many findings the program already has."""
        record = self.records[held]
        found: list[Found] = []
        controls = self._plant(held, batch, refused)
        suspected = batch.to_examine()
        # Where the library had flipped the very same bit, the control has mended the call. Taking it out shows that.
        unnoticed = controls.keys() - suspected
        for at in unnoticed:
            batch.take_snapshot(at)
        for at in sorted([*suspected, *unnoticed]):
            if at in refused:
                continue
            damage = batch.damage(at)
            if control := controls.get(at):
                batch.flip(at, control.offset)
                with_control, damage = damage, batch.damage(at)
                if at in unnoticed:
                    record.caught += with_control is None and damage is not None
                else:
                    record.caught += control.is_all_of(with_control) or damage is not None
            self._pulse()
            if damage is None:
                continue
            record.wrong += 1
            if known + len(found) < _DETAILED_IN_A_PROGRAM and self._detailed[held] < _DETAILED:
                self._detailed[held] += 1
                made = (call for earlier, call in enumerate(calls[:at]) if earlier not in refused)
                before = tuple(map(describe, [*self._recent, *made][-_CALLS_NAMED_BEFORE:]))
                place = InProgram(record.programs, at, describe(calls[at]), before)
                found.append(Found(**asdict(damage), case=calls[at].case, place=place))
        return found

    def _plant(self, held: int, batch: Batch, refused: set[int]) -> dict[int, _Control]:
        """Flips a bit in the finished memory of a small call and of another, which are judged differently."""
        record, due, random, controls = self.records[held], self._controls_due[held], self._random, {}
        for small in list(due):
            if not (calls := [at for at in (batch.stamped if small else batch.unstamped) if at not in refused]):
                continue
            blueprint = batch.blueprint(at := random.choice(calls))
            lenient = blueprint.truth.case.row.reduces and blueprint.truth.reduction(ALL).leniency
            regions = [
                r for r in blueprint.regions if r.after and r.after.nbytes and not (lenient and r.role == "output")
            ]
            outputs = [region for region in regions if region.role == "output"]
            region = random.choice(outputs if outputs and (not record.planted or random.random() < 0.5) else regions)
            itemsize = blueprint.truth.elements.itemsize
            element = random.randrange(region.before.nbytes // itemsize)
            controls[at] = _Control(region.role, region.offset + element * itemsize, element)
            batch.flip(at, controls[at].offset)
            record.planted += 1
            due.remove(small)
        return controls

    def _report(self, wrong: list[list[Found]]) -> None:
        for emit, record, found in zip(self._emitters, self.records, wrong, strict=True):
            for finding in found:
                emit(finding)
            emit(record)


def _operands(calls: Sequence[PlannedCall], schedule: Schedule, batches: Sequence[Batch]) -> list[Operand]:
    operands: list[Operand] = []

    def add(key: int | tuple[int, int], case: str, is_copied: object) -> None:
        held = [(batch, call) for batch in batches if (call := batch.call_in(key, case))]
        copied = [batch for batch, _ in held] if is_copied else ()
        memories, devices = [b.memory_of(key, case) for b in copied], [b.held.memory.device for b in copied]
        operands.append(Operand(parse_case(case), [call for _, call in held], memories, devices))

    for at, planned in enumerate(calls):
        add(at, planned.case, planned.buffer or planned.replay)
        if planned.fed and is_fed(calls, at):
            pairs = zip(operands[at].calls, operands[at - 1].calls, strict=True)
            operands[at] = operands[at]._replace(calls=[call._replace(inputs=fed.outputs) for call, fed in pairs])
    for buffer, case in schedule.spares:
        add(buffer, case, True)
    return operands


def _blocks(call: PlannedCall) -> bool:
    return bool(call.replay or call.captured or call.together) or not call.lag


def _count(record: Streamed, made: Sequence[PlannedCall], batch: Batch, refused: set[int], passes: int) -> None:
    record.calls += passes * len(made)
    record.refused += passes * len(refused)
    covered, can_be_early = Counter(record.covered), batch.held.memory.device.can_produce_early
    for text, calls in Counter([call.case for call in made]).items():
        case = parse_case(text)
        record.largest = max(record.largest, case.count)
        record.bytes += passes * calls * batch.output_bytes(text)
        covered.update(dict.fromkeys(_axes(case), passes * calls))
    for manner, calls in count_manners(made).items():
        if manner != "early producer" or can_be_early:
            covered[f"manner:{manner}"] += passes * calls
    if passes > 1:
        covered["manner:in a loop"] += passes * len(made)
    record.covered = dict(covered)


def _axes(case: Case) -> list[str]:
    size = size_class(case.count * DTYPES[case.dtype].itemsize)
    axes = {"call": case.call, "dtype": case.dtype, "op": case.op, "size": size, "group": case.group, "root": case.root}
    options = [f"manner:{name}" for name, used in (("in place", case.in_place), ("unaligned", case.offset)) if used]
    return [*(f"{axis}:{value}" for axis, value in axes.items() if value is not None), *options]
