"""Reduces a failure to the least that still shows it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from collective_truth.analysis.blame import Comparison, Tries, Way
from collective_truth.analysis.result import Result, Trial
from collective_truth.analysis.summaries import size_of
from collective_truth.conductor.choice import choose_stack
from collective_truth.errors import UsageError
from collective_truth.narrow.lab import CALIBRATION_TRIALS, MAX_REPEATS, Lab, OutOfTime, Setup, repeats_for
from collective_truth.narrow.replay import cases_up_to, require_own_calls
from collective_truth.plan.cases import NO_CALL, PLAIN_GATHER, Case, parse_case
from collective_truth.plan.model import C_ROUTE, SYMM_MEM_ROUTE, Arm, Plan, PlannedCall
from collective_truth.plan.privacy import recorded_value
from collective_truth.plan.request import Request
from collective_truth.plan.schedule import MANNERS, PLAIN_CALL
from collective_truth.plan.stress import Menu
from collective_truth.records.spans import from_spans
from collective_truth.records.trial import program_in

T = TypeVar("T")

_CONFIRMING_TRIALS = 2
_COMPARED_TRIALS = 4
"""The fewest in which all failing here and none there is beyond chance."""
_LEAST_CALLS, _LEAST_SECONDS = 30_000, 20.0
"""For which a program is repeated, where one pass shows nothing."""
_CALLS_WORTH_SIMPLIFYING = 8


@dataclass(frozen=True)
class Target:
    arm: str
    trial: int
    outcome: str
    case: str | None
    """None for a failure outside any case, such as at the start."""
    failures: int
    trials: int
    program: int | None = None
    """The stress program that it was in."""
    call: int | None = None

    @property
    def sort(self) -> object:
        """The same for one fault in any trial. Each trial's programs have other cases."""
        return self.arm, self.outcome, self.case if self.program is None else None, self.program is None


@dataclass
class Shrunk:
    """None wherever a question was not answered."""

    target: Target
    setup: Setup
    reproduced: bool = False
    rate: float | None = None
    largest_passing: int | None = None
    smallest_failing: int | None = None
    larger_sizes_that_pass: list[int] | None = None
    fewest_ranks: int | None = None
    variables: dict[str, str] | None = None
    needs_earlier_calls: bool | None = None
    fails_on_gloo: bool | None = None
    fails_without_collective: bool | None = None
    elsewhere: list[Comparison] = field(default_factory=list)
    """With other routes and libraries."""
    trials: int = 0
    finished: bool = False
    notes: list[str] = field(default_factory=list)


def choose_target(result: Result, arm: str | None, case: str | None) -> Target:
    """The smallest wrong case; else the first hang or crash."""
    require_own_calls(result)
    # A fault that shows in an isolated case needs no program. Of one that does, the first finding is the cause.
    alone = sorted((finding for finding in result.findings if not finding.place), key=size_of)
    # A planned case comes first, since only for those is it known how often they fail.
    planned = set(result.plan.cases)
    alone.sort(key=lambda finding: finding.case not in planned)
    wrong = [Target(f.arm, f.trial, "wrong", f.case if f.collective else None, 0, 0) for f in alone]
    placed = sorted(((f.place, f) for f in result.findings if f.place), key=lambda p: (p[0].program, p[0].call))
    wrong += [Target(f.arm, f.trial, "wrong", f.case, 0, 0, place.program, place.call) for place, f in placed]
    broken = [Target(b.arm, b.trial, b.outcome, b.case, 0, 0, program_in(b.phase)) for b in result.breaks]
    failures = [each for each in wrong + broken if arm in (None, each.arm) and case in (None, each.case)]
    if not failures:
        raise UsageError(f"{result.path} has no such wrong, crashing or hanging case: there is nothing to shrink")
    first = failures[0]
    alike = {each.trial for each in failures if each.sort == first.sort}
    ran = next(each.ran for each in result.arms if each.name == first.arm)
    return replace(first, failures=len(alike), trials=max(ran, len(alike)))


def fewest(items: Sequence[T], still_fails: Callable[[tuple[T, ...]], bool | None]) -> tuple[T, ...]:
    """Drops halves, then quarters and so on, until no single item can go."""
    kept, size = tuple(items), len(items)
    while kept and size:
        start = 0
        while start < len(kept):
            if still_fails(fewer := kept[:start] + kept[start + size :]):
                kept = fewer
            else:
                start += size
        size = 0 if size == 1 else min(len(kept), -(-size // 2))
    return kept


class Shrinker:
    def __init__(self, lab: Lab, target: Target, order: list[str], say: Callable[[str], None]) -> None:
        """`order` is the cases of the trial that failed, as it ran them."""
        self._lab, self._say, request = lab, say, lab.request
        case = target.case or order[0]
        self._order = tuple(map(parse_case, order))
        self._earlier = self._order[: order.index(case)]
        self.found = Shrunk(target, Setup(parse_case(case), request.nproc or 1, tuple(lab.arm.env.items())))

    @property
    def as_it_failed(self) -> Setup:
        """With nothing yet taken away."""
        if self.found.target.case:
            return replace(self.found.setup, earlier=self._earlier)
        return replace(self.found.setup, earlier=self._order[:-1], case=self._order[-1])

    def run(self, ways: Sequence[tuple[Way, Arm]] = ()) -> Shrunk:
        """`ways` has the arm's own first, and then those to compare it with."""
        found = self.found
        try:
            if self._reproduce():
                for step in self.steps():
                    step()
                self._compare(ways)
                found.finished = True
        except OutOfTime:
            found.notes.append("The time budget ran out. What is shown holds, but is not the least; raise --budget.")
        found.trials = self._lab.trials_run
        return found

    def steps(self) -> list[Callable[[], None]]:
        sized = [self._plainest, self._size, self._controls] if self.found.target.case else []
        return [self._ranks, self._variables, *sized]

    def _compare(self, ways: Sequence[tuple[Way, Arm]]) -> None:
        found, lab = self.found, self._lab
        if len(ways) < 2 or found.fails_without_collective or found.target.outcome != "wrong":
            return
        self._say("trying it through other routes and libraries")
        trials, cases = max(_COMPARED_TRIALS, lab.repeats), (*found.setup.earlier, found.setup.case)
        tallies = []
        for way, arm in ways:
            if all(case.is_offered_by(arm.route) for case in cases) and (
                arm.route == lab.arm.route or not any(call.together for call in found.setup.program)
            ):
                failures, passes = (other := lab.through(arm)).failures(found.setup, trials)
                lab.trials_run += other.trials_run
                tallies += [Tries(way, failures, failures + passes)] if failures + passes else []
        if tallies and tallies[0].way == ways[0][0] and tallies[0].wrong:
            found.elsewhere = [Comparison(tallies[0], other, cases) for other in tallies[1:]]

    def _keep_if_failing(self, setup: Setup) -> bool:
        if failing := bool(self._lab.fails(setup)):
            self.found.setup = setup
        return failing

    def _reproduce(self) -> bool:
        found, lab = self.found, self._lab
        needed = repeats_for(found.target.failures, found.target.trials)
        for earlier in dict.fromkeys([(), self._earlier]):
            self._say("reproducing it after the same earlier calls" if earlier else "reproducing it alone")
            setup, failures, trials = replace(found.setup, earlier=earlier), 0, 0
            lab.next_trial = found.target.trial  # the first try has the very payloads that failed
            while trials < min(MAX_REPEATS, needed) or (0 < failures < 3 and trials < MAX_REPEATS):
                failures += lab.failures(setup, CALIBRATION_TRIALS)[0]
                trials += CALIBRATION_TRIALS
                if failures >= 3:
                    break
            if failures:
                found.setup, found.reproduced, found.rate = setup, True, failures / trials
                lab.repeats = repeats_for(failures + found.target.failures, trials + found.target.trials)
                break
        if not found.reproduced or lab.repeats > MAX_REPEATS:
            found.notes.append(f"It is too rare to pin down: it showed {failures} times in {trials} cold starts here.")
            return False
        found.needs_earlier_calls = bool(found.setup.earlier)
        fewest(found.setup.earlier, lambda calls: self._keep_if_failing(replace(found.setup, earlier=calls)))
        return True

    def _ranks(self) -> None:
        self._say("finding the fewest ranks")
        setup = self.found.setup
        for nproc in range(1, setup.nproc):
            root = setup.case.root and min(setup.case.root, nproc - 1)
            if self._keep_if_failing(replace(setup, nproc=nproc, case=replace(setup.case, root=root))):
                break
        self.found.fewest_ranks = self.found.setup.nproc

    def _variables(self) -> None:
        self._say("finding the fewest variables")
        found = self.found
        kept = fewest(found.setup.variables, lambda pairs: self._keep_if_failing(replace(found.setup, variables=pairs)))
        found.variables = {name: recorded_value(name, value) for name, value in kept}

    def _plainest(self) -> None:
        defaults = {option.name: option.default for option in fields(Case)}
        for names in (("mode",), ("group",), ("offset",), ("in_place",), ("values",), ("layout", "side"), ("via",)):
            case = self.found.setup.case
            if (plainer := replace(case, **{name: defaults[name] for name in names})) != case:  # type: ignore[arg-type]
                self._keep_if_failing(replace(self.found.setup, case=plainer))

    def _size(self) -> None:
        self._say("finding the size threshold")
        found, lab = self.found, self._lab
        found.smallest_failing = found.setup.case.count
        while True:
            self._bisect()
            smallest = found.setup.case.count
            # Bisection trusts that failure only grows with size. Sizes just off a power of two often show otherwise.
            odd_ones = (2**power + 1 for power in range(smallest.bit_length()) if 2**power + 1 < smallest)
            if any(self._fails_at(count) for count in odd_ones):
                continue
            if not found.largest_passing or not self._fails_at(found.largest_passing, _CONFIRMING_TRIALS * lab.repeats):
                break
            lab.repeats = min(MAX_REPEATS, 2 * lab.repeats + 1)  # it is rarer than it had seemed
        if (found.largest_passing or 0) + 1 < smallest:
            found.notes.append("The sizes just below the smallest failing one were refused, or broke in another way.")
        larger = dict.fromkeys([smallest + 1, smallest + 2, smallest + 3, (smallest // 16 + 1) * 16, 2 * smallest])
        passing = [count for count in larger if lab.fails(found.setup.with_count(count)) is False]
        found.larger_sizes_that_pass = passing
        if passing:
            found.notes.append(
                f"Failure is not monotonic in size: {smallest:,} fails while {', '.join(f'{n:,}' for n in passing)} "
                "pass. So there is no threshold, and a smaller size that was not tried may fail too."
            )

    def _fails_at(self, count: int, at_least: int = 1) -> bool | None:
        found = self.found
        failing = self._lab.fails(found.setup.with_count(count), at_least)
        if failing:
            found.setup, found.smallest_failing = found.setup.with_count(count), count
        return failing

    def _bisect(self) -> None:
        found = self.found
        found.largest_passing, floor = None, 0
        while floor + 1 < found.setup.case.count:
            middle = (floor + found.setup.case.count) // 2 if floor else 1
            # Some libraries take only round sizes. A size that cannot be tried has not passed.
            rounder = dict.fromkeys(middle >> bits << bits for bits in range(middle.bit_length()))
            tried = ((count, self._fails_at(count)) for count in rounder if count > floor)
            count, failing = next(((count, failing) for count, failing in tried if failing is not None), (middle, None))
            if not failing:
                floor, found.largest_passing = count, found.largest_passing if failing is None else count

    def _controls(self) -> None:
        self._say("trying it on Gloo, and with no collective")
        found, lab = self.found, self._lab
        if lab.stack.backend == "gloo" and lab.arm.route != C_ROUTE:
            found.fails_on_gloo = True
        else:
            gloo = choose_stack(lab.cluster, Request(backends=("gloo",), imports=lab.request.imports))
            on_gloo = lab.through(Arm("", 0) if lab.arm.route in (C_ROUTE, SYMM_MEM_ROUTE) else lab.arm)
            found.fails_on_gloo = on_gloo.fails(found.setup, stack=gloo)
            lab.trials_run += on_gloo.trials_run
        idle = replace(found.setup, case=replace(found.setup.case, mode=NO_CALL), earlier=())
        found.fails_without_collective = lab.fails(idle)


class ProgramShrinker(Shrinker):
    """For a failure in a stress program. Any wrong result counts as the same one, as calls shift when others go."""

    def __init__(self, lab: Lab, target: Target, trial: Trial, plan: Plan, say: Callable[[str], None]) -> None:
        assert trial.streamed and lab.arm.stress and target.program is not None
        checked = [plan.cases[number] for number in from_spans(trial.streamed.menu)]
        menu = Menu(checked, trial.streamed.favoured, lab.arm.stress, plan.nproc, plan.device == "cpu")
        key = plan.key(target.arm, target.trial)
        self._program = tuple(menu.program(key, target.program))
        self._is_loop = menu.passes(target.program, self._program) > 1
        cases = [plan.cases[number] for number in plan.order(target.trial) if plan.cases[number] in checked]
        last = [PlannedCall(replace(parse_case(case), mode=None).id) for case in cases[-_CALLS_WORTH_SIMPLIFYING:]]
        self._before = tuple(menu.program(key, target.program - 1) if target.program else last)
        super().__init__(lab, replace(target, case=None), [self._program[0].case], say)
        self.found.target = target
        # Enough that a fault of the rate seen is all but sure to show again.
        self._calls = max(_LEAST_CALLS, 8 * trial.stress.calls // max(1, trial.stress.wrong))
        lab.seconds = max(_LEAST_SECONDS, 4 * trial.stress.seconds / max(1, trial.stress.wrong))

    @property
    def as_it_failed(self) -> Setup:
        program = self._program if self._is_loop else self._before + self._program
        return replace(self.found.setup.with_program(program), calls=self._calls, is_loop=self._is_loop)

    def steps(self) -> list[Callable[[], None]]:
        return [self._fewest_calls, self._ranks, self._variables, self._plainest, self._size]

    def _try(self, program: Sequence[PlannedCall]) -> bool:
        return bool(program) and self._keep_if_failing(self.found.setup.with_program(program))

    def _windows(self) -> Iterator[tuple[PlannedCall, ...]]:
        """Ever more of the calls around the one that was wrong."""
        everything, call = self._before + self._program, self.found.target.call
        if call is not None:
            end = len(self._before) + call + 1
            yield from (everything[max(0, end - back) : end + on] for back, on in ((1, 0), (2, 0), (8, 4), (64, 32)))
        yield from (self._program, everything)

    def _reproduce(self) -> bool:
        found, lab, windows = self.found, self._lab, list(dict.fromkeys(self._windows()))
        self._say("reproducing it in one pass")
        for setup in map(found.setup.with_program, windows):
            if all(lab.failures(setup, 1)[0] for _ in range(3)):
                found.setup, found.rate, lab.repeats = setup, 1.0, 2
                found.reproduced = True
                return True
        self._say("reproducing it by making the calls again and again")
        found.setup = replace(found.setup, calls=self._calls, is_loop=self._is_loop)
        last = parse_case(windows[0][-1].case)
        smallest = (PlannedCall(replace(last, count=min(last.count, 64) or 64).id),)
        found.reproduced = any(map(self._try, dict.fromkeys([smallest, *windows[:2], self._program])))
        if not found.reproduced:
            found.notes.append("It did not show again. It may be rarer than it seemed, or need the earlier programs.")
        return found.reproduced

    def _fewest_calls(self) -> None:
        self._say("finding the fewest calls")
        self.found.needs_earlier_calls = len(fewest(self.found.setup.program, self._try)) > 1

    def _ranks(self) -> None:
        self._say("finding the fewest ranks")
        any(self._keep_if_failing(replace(self.found.setup, nproc=n)) for n in range(1, self.found.setup.nproc))
        self.found.fewest_ranks = self.found.setup.nproc

    def _change(self, which: Collection[int], call: Mapping[str, Any], case: Mapping[str, Any]) -> bool:
        program = self.found.setup.program
        changed = tuple(
            replace(each, case=replace(parse_case(each.case), **case).id, **call) if at in which else each
            for at, each in enumerate(program)
        )
        return changed == program or self._try(changed)

    def _plainest(self) -> None:
        self._say("finding the plainest way to make them")
        every = range(len(self.found.setup.program))
        changes: list[tuple[dict[str, Any], dict[str, Any]]] = [
            *(({name: getattr(PLAIN_CALL, name)}, {}) for name in MANNERS.values()),
            *(({}, {name: getattr(PLAIN_GATHER, name)}) for name in ("group", "offset", "in_place")),
        ]
        for change in changes:
            if not self._change(every, *change) and 1 < len(every) <= _CALLS_WORTH_SIMPLIFYING:
                for at in every:
                    self._change([at], *change)

    def _size(self) -> None:
        """Only where one pass shows it: otherwise each size that passes would take the whole time."""
        found = self.found
        if found.setup.calls == 1 and len(found.setup.program) <= _CALLS_WORTH_SIMPLIFYING:
            self._say("finding the smallest sizes")
            for case in dict.fromkeys(call.case for call in found.setup.program):
                which = [at for at, call in enumerate(found.setup.program) if call.case == case]
                low, high = 0, parse_case(case).count
                while low + 1 < high:
                    middle = (low + high) // 2 if low else 1
                    low, high = (low, middle) if self._change(which, {}, {"count": middle}) else (middle, high)
        found.smallest_failing = found.setup.case.count


def shrinker_for(result: Result, target: Target, lab: Lab, say: Callable[[str], None]) -> Shrinker:
    plan = result.plan
    if target.program is None:
        order = [plan.cases[number] for number in plan.order(target.trial)]
        return Shrinker(lab, target, cases_up_to(result, target.trial, target.case) if target.case else order, say)
    trial = next(each for each in result.trials if (each.arm, each.number) == (target.arm, target.trial))
    if not (trial.streamed and lab.arm.stress):
        raise UsageError(f"{result.path} has lost the record of what its programs were drawn from. Use `replay` first")
    return ProgramShrinker(lab, target, trial, plan, say)
