"""Reduces a failure to the least that still shows it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from collective_truth.analysis.result import Result
from collective_truth.analysis.summaries import size_of
from collective_truth.backends import backend_for
from collective_truth.conductor.choice import choose_stack
from collective_truth.conductor.launchers import local_cluster
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import default_folder, require_unused
from collective_truth.narrow.lab import MAX_REPEATS, Lab, OutOfTime, Setup, repeats_for
from collective_truth.narrow.replay import replay_request
from collective_truth.narrow.standalone import perf_command, run_script, standalone_script
from collective_truth.plan.cases import NO_CALL, Case, parse_case
from collective_truth.plan.privacy import recorded_value
from collective_truth.plan.request import Request

T = TypeVar("T")

_CALIBRATION_TRIALS = 6
_CONFIRMING_TRIALS = 2


@dataclass(frozen=True)
class Target:
    arm: str
    trial: int
    outcome: str
    case: str | None
    """None for a failure outside any case, such as at the start."""
    failures: int
    trials: int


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
    trials: int = 0
    finished: bool = False
    notes: list[str] = field(default_factory=list)


def choose_target(result: Result, arm: str | None, case: str | None) -> Target:
    """The smallest wrong case; else the first hang or crash."""
    wrong = [(f.arm, f.trial, "wrong", f.case if f.collective else None) for f in sorted(result.findings, key=size_of)]
    broken = [(b.arm, b.trial, b.outcome, b.case) for b in result.breaks]
    failures = [entry for entry in wrong + broken if arm in (None, entry[0]) and case in (None, entry[3])]
    if not failures:
        raise UsageError(f"{result.path} has no such wrong, crashing or hanging case: there is nothing to shrink")
    name, trial, outcome, chosen = failures[0]
    alike = {entry[1] for entry in failures if (entry[0], entry[2], entry[3]) == (name, outcome, chosen)}
    ran = next(each.ran for each in result.arms if each.name == name)
    return Target(name, trial, outcome, chosen, len(alike), max(ran, len(alike)))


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
        self._earlier = tuple(map(parse_case, order[: order.index(case)]))
        self.found = Shrunk(target, Setup(parse_case(case), request.nproc or 1, tuple(lab.arm.env.items())))

    def run(self) -> Shrunk:
        found = self.found
        try:
            if self._reproduce():
                sized = [self._plainest, self._size, self._controls] if found.target.case else []
                for step in (self._ranks, self._variables, *sized):
                    step()
                found.finished = True
        except OutOfTime:
            found.notes.append("The time budget ran out. What is shown holds, but is not the least; raise --budget.")
        found.trials = self._lab.trials_run
        return found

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
                failures += lab.failures(setup, _CALIBRATION_TRIALS)[0]
                trials += _CALIBRATION_TRIALS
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
        for names in (("mode",), ("group",), ("offset",), ("in_place",), ("values",), ("layout", "side")):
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
        if lab.stack.backend == "gloo":
            found.fails_on_gloo = True
        else:
            gloo = choose_stack(lab.cluster, Request(backends=("gloo",), imports=lab.request.imports))
            found.fails_on_gloo = lab.fails(found.setup, stack=gloo)
        idle = replace(found.setup, case=replace(found.setup.case, mode=NO_CALL), earlier=())
        found.fails_without_collective = lab.fails(idle)


_MOST_SCRIPT_RUNS = 5


@dataclass(frozen=True)
class Investigation:
    shrunk: Shrunk
    injected: tuple[str, ...]
    script: Path | None = None
    script_fails: bool | None = None
    script_says: str = ""
    perf_command: str | None = None

    @property
    def complete(self) -> bool:
        """No script can show a fault that we planted ourselves."""
        return self.shrunk.finished and bool(self.script_fails or self.injected)


def investigate(
    result: Result,
    arm: str | None,
    case: str | None,
    budget: float,
    out: Path | None,
    trusted: bool,
    say: Callable[[str], None],
) -> Investigation:
    target = choose_target(result, arm, case)
    request = replace(replay_request(result, target.arm, None, None, trusted), locate=False)
    folder, chosen, deadline = out or default_folder("shrink"), request.arms[0], time.monotonic() + budget
    require_unused(folder)
    say(f"shrinking: {target.outcome} in {target.case or 'no case'}, under arm {target.arm}")
    with local_cluster(result.plan.nproc) as cluster, TemporaryDirectory(prefix="collective-truth-") as scratch:
        stack = choose_stack(cluster, request)
        shared = max(stack.sharers(cluster, result.plan.nproc)) > 1
        lab = Lab(
            cluster, stack, request, chosen, target.outcome, bool(target.case), Path(scratch), deadline, target.trial
        )
        shrunk = Shrinker(lab, target, [result.plan.cases[n] for n in result.plan.order(target.trial)], say).run()
    if not shrunk.reproduced:
        return Investigation(shrunk, chosen.inject)
    folder.mkdir(parents=True, exist_ok=True)
    script, backend = folder / "repro.py", backend_for(stack.backend, stack.device)
    overridden = any(record.overrides for record in result.software)
    script.write_text(standalone_script(shrunk.setup, backend, chosen, request.imports, shared, overridden), "utf-8")
    say("running the standalone script")
    for _ in range(1 if chosen.inject else min(lab.repeats, _MOST_SCRIPT_RUNS)):
        ran = run_script(script, shrunk.setup, min(result.plan.timeout, 30), request.unset)
        if ran.outcome == target.outcome:
            break
    says = next((line for line in ran.output.splitlines() if "WRONG" in line), ran.outcome)
    command = perf_command(shrunk.setup, stack.backend)
    return Investigation(shrunk, chosen.inject, script, ran.outcome == target.outcome, says, command)
