"""Failures that the user knows of and accepts, and what was checked when they were accepted."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from collective_truth.analysis.controls import doubt_of_real_damage
from collective_truth.analysis.patterns import contract, expand, matches
from collective_truth.analysis.reach import Rate, Reach, elements_allowed, failure_rates, is_tiny, size_class_of
from collective_truth.analysis.result import ArmResult, Break, Finding, Result
from collective_truth.analysis.summaries import bug_for, case_outcomes
from collective_truth.analysis.verdict import outcome_doubts
from collective_truth.backends import backend_for
from collective_truth.errors import UsageError
from collective_truth.evidence.bundle import names_in
from collective_truth.oracle.findings import KINDS
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import DEFAULT_MEMORY, PER_NODE, Arm
from collective_truth.plan.stress import SIZE_CLASSES
from collective_truth.records.spans import from_mask

BREAKS, UNCHECKED = ("hang", "error"), ("unsupported", "skipped")
ENTRY_KINDS = (*KINDS, *BREAKS, *UNCHECKED)
_FACTS = {"copy-broken", "guard-overwritten", "input-changed", "verdict-mismatch"}
READINGS = frozenset(KINDS.keys() - _FACTS)
"""Of a wrong output."""


@dataclass(frozen=True)
class Entry:
    cases: tuple[str, ...]
    """Patterns."""
    kinds: tuple[str, ...]
    reason: str
    routes: tuple[str, ...] = ("*",)
    arms: tuple[str, ...] = ("*",)
    in_programs: bool = False
    """It is about calls of stress programs alone, whose sizes change with the seed."""
    reach: Reach = field(default_factory=Reach)

    def applies_to(self, arm: str, route: str) -> bool:
        names_arm = any(matches(arm, pattern) for pattern in self.arms)
        return names_arm and any(matches(route, pattern) for pattern in self.routes)


@dataclass(frozen=True)
class Setting:
    """What a baseline says holds only here."""

    backend: str
    nproc: int
    hardware: str
    """Empty for the usual: one node, on which each rank has one of the backend's own devices."""

    @staticmethod
    def of(result: Result) -> "Setting":
        plan = result.plan
        unusual = {
            plan.device: plan.device != backend_for(plan.backend).device,
            f"{len(result.nodes)} nodes": len(result.nodes) > 1,
            "a shared GPU": result.shared_device,
        }
        return Setting(plan.backend, plan.nproc, ", ".join(words for words, holds in unusual.items() if holds))

    def __str__(self) -> str:
        return f"{self.backend} at {self.nproc} ranks" + (f" ({self.hardware})" if self.hardware else "")


def way_of(arm: Arm) -> str:
    """How it reaches the library. A build's path and version are left out: a new build is what a nightly job tests."""
    unusual = {
        f"library={arm.backend}": arm.library,
        f"memory={arm.memory}": arm.memory != DEFAULT_MEMORY,
        f"process={arm.process}": arm.process == PER_NODE,
    }
    return " ".join([arm.route, *(words for words, holds in unusual.items() if holds)])


def ways_of(result: Result) -> dict[str, str]:
    return {arm.name: way_of(arm) for arm in result.plan.arms}


def called_functions(result: Result) -> set[str]:
    return {function for record in result.software for function in record.overrides.values()}


@dataclass(frozen=True)
class Baseline:
    name: str
    entries: tuple[Entry, ...]
    setting: Setting
    arms: dict[str, str]
    """Name -> way."""
    cases: tuple[str, ...]
    """Patterns for all that were planned."""
    functions: tuple[str, ...]
    programs: bool
    """Every arm checked calls back to back."""
    injected: bool
    """Its failures were planted, and so excuse no real ones."""

    def wrong_cases(self) -> dict[str, tuple[str, ...]]:
        """Each arm that has wrong data in isolated cases -> those that are listed by name. Programs keep off them.

        Stress draws those calls at other sizes, so one that hangs or fails at any size is left out.
        """
        by_arm = {}
        for arm, way in self.arms.items():
            entries = [e for e in self.entries if not e.in_programs and e.applies_to(arm, way.partition(" ")[0])]
            if all(KINDS.keys().isdisjoint(entry.kinds) for entry in entries):
                continue
            breaking = {_without_size(case) for case in _named_cases(entries, BREAKS)}
            by_arm[arm] = tuple(case for case in _named_cases(entries, KINDS) if _without_size(case) not in breaking)
        return by_arm


def _named_cases(entries: Sequence[Entry], kinds: Collection[str]) -> list[str]:
    """The case ids that are listed, without any *, for one of those kinds."""
    patterns = (pattern for entry in entries if not set(kinds).isdisjoint(entry.kinds) for pattern in entry.cases)
    cases = []
    for text in dict.fromkeys(text for pattern in patterns for text in expand(pattern)):
        with suppress(UsageError):  # It has a *, or it names a step after the cases.
            cases.append(parse_case(text).id)
    return cases


def signs(finding: Finding) -> set[frozenset[str]]:
    """A finding is known if one kind out of each of these is.

    Payloads decide which readings fit by chance. So any one that explains a whole slot stands for the slot, and those
    that leave some of it unexplained stand for nothing.
    """
    found = set()
    for kinds in (finding.kinds, *(part.kinds for part in finding.parts)):
        readings = {"unexplained"} if "unexplained" in kinds else READINGS.intersection(kinds)
        found |= {frozenset(readings), *(frozenset([kind]) for kind in _FACTS.intersection(kinds))}
    return found - {frozenset[str]()}


def place_of(broken: Break) -> str | None:
    """None where it cannot be accepted: a start or a program that breaks leaves the rest unchecked."""
    return broken.case or (broken.phase if broken.phase in ("verdict", "teardown") else None)


def lasting_doubts(result: Result) -> list[str]:
    """The run's doubts that would stand even if each of its failures were known."""
    if not result.has_cases:
        what = "a watched job" if result.header.watch else "an upstream script"
        raise UsageError(f"{result.path} is the run of {what}, which has no cases for a baseline to name")
    excused = {doubt for arm in result.arms for doubt in outcome_doubts(arm, BREAKS)}
    if of_control := doubt_of_real_damage(result.controls, result.control_damage):
        excused.add(of_control)
    return [doubt for doubt in result.doubts if doubt not in excused]


def baseline_of(results: Sequence[Result], name: str, hide: Sequence[str] = ()) -> Baseline:
    """It accepts just what these runs of one plan saw. Its reasons lose the names that a bundle loses."""
    first = results[0]
    for result in results:
        stuck = (f"{b.outcome} in the phase {b.phase}" for b in result.breaks if not place_of(b))
        if doubts := [*lasting_doubts(result), *stuck]:
            raise UsageError(f"{result.path} cannot be a baseline, as it does not show all that fails: {doubts[0]}")
        if _extent(result) != _extent(first):
            raise UsageError(f"{first.path} and {result.path} differ in backend, ranks, hardware, arms or cases")
    # Reasons quote the library's errors, and they are committed, and shown in the reports of other runs.
    redact = names_in([result.path for result in results], hide)
    return Baseline(
        name=name,
        entries=tuple(replace(entry, reason=redact(entry.reason)) for entry in _entries(results)),
        setting=Setting.of(first),
        arms=ways_of(first),
        cases=contract(first.plan.cases),
        functions=tuple(sorted(called_functions(first))),
        programs=all(arm.stress.calls for result in results for arm in result.arms),
        injected=any(result.plan.injections for result in results),
    )


def _extent(result: Result) -> object:
    return Setting.of(result), ways_of(result), set(result.plan.cases)


class _Place(NamedTuple):
    arm: str
    case: str
    in_programs: bool


@dataclass
class _Seen:
    """What the runs saw of one case, on one rank."""

    kinds: set[str] = field(default_factory=set)
    senders: set[int] = field(default_factory=set)
    sizes: set[str] = field(default_factory=set)
    most_wrong: int = 0


@dataclass
class _Failure:
    """What the runs saw of one case, in one arm."""

    reason: str = ""
    by_rank: dict[int, _Seen] = field(default_factory=lambda: defaultdict(_Seen))
    other_kinds: set[str] = field(default_factory=set)
    """Hangs, errors and refusals. They stop every rank, and which one stops first is a matter of timing."""
    rate: Rate | None = None
    """None if it failed in every trial."""


def _entries(results: Sequence[Result]) -> Iterator[Entry]:
    """Cases that fail alike, in the same arms, share an entry."""
    routes = {arm.name: arm.route for arm in results[0].plan.arms}
    failures = _failures(results)
    ranks_by_call = _ranks_by_call(failures)
    # An entry that has no cases or arms yet -> each case -> its arms.
    alike: dict[Entry, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for place, failure in failures.items():
        reason = failure.reason or f"seen on {results[0].header.started[:10]}"
        for kinds, reach in _limits(place, failure, ranks_by_call):
            ordered = tuple(kind for kind in ENTRY_KINDS if kind in kinds)
            alike[Entry((), ordered, reason, in_programs=place.in_programs, reach=reach)][place.case].append(place.arm)
    for entry in sorted(alike, key=lambda entry: entry.kinds[0] in UNCHECKED):
        by_arms: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for case, names in alike[entry].items():
            by_arms[tuple(names)].append(case)
        for arms, cases in by_arms.items():
            used = tuple(dict.fromkeys(routes[name] for name in arms))
            all_of_them = set(arms) == {name for name, route in routes.items() if route in used}
            patterns = tuple(cases) if entry.in_programs else contract(cases)
            yield replace(entry, cases=patterns, routes=used, arms=("*",) if all_of_them else arms)


def _limits(
    place: _Place, failure: _Failure, ranks_by_call: dict[tuple[str, str], set[int]]
) -> Iterator[tuple[Collection[str], Reach]]:
    """The kinds to accept in one case, each with how far it may reach. Ranks that fail alike go together."""
    if failure.other_kinds:
        yield failure.other_kinds, Reach(rate=failure.rate)
    if not failure.by_rank:
        return
    if not place.in_programs and is_tiny(place.case):
        # So few elements can be right by chance on any rank, so the same call at other sizes says which ranks fail.
        kinds = {kind for seen in failure.by_rank.values() for kind in seen.kinds}
        yield kinds, Reach(tuple(sorted(ranks_by_call[place.arm, _without_size(place.case)])))
        return
    # Damage with no explanation on one rank may fit one on another by chance, and the other way round tomorrow.
    readings = {kind for seen in failure.by_rank.values() for kind in seen.kinds} & READINGS
    by_chance = readings if "unexplained" in readings else set()
    by_kinds: dict[frozenset[str], dict[int, _Seen]] = defaultdict(dict)
    for rank, seen in sorted(failure.by_rank.items()):
        by_kinds[frozenset(seen.kinds | by_chance if seen.kinds & READINGS else seen.kinds)][rank] = seen
    for shared_kinds, ranks in by_kinds.items():
        if place.in_programs:
            sizes = {size for seen in ranks.values() for size in seen.sizes}
            yield shared_kinds, Reach(tuple(ranks), sizes=tuple(size for size in SIZE_CLASSES if size in sizes))
            continue
        senders = tuple(sorted({sender for seen in ranks.values() for sender in seen.senders}))
        elements = elements_allowed(place.case, max(seen.most_wrong for seen in ranks.values()))
        yield shared_kinds, Reach(tuple(ranks), senders or None, elements, rate=failure.rate)


def _ranks_by_call(failures: dict[_Place, _Failure]) -> dict[tuple[str, str], set[int]]:
    """(arm, a case without its size) -> the ranks that saw it wrong at any size."""
    ranks: dict[tuple[str, str], set[int]] = defaultdict(set)
    for place, failure in failures.items():
        ranks[place.arm, _without_size(place.case)].update(failure.by_rank)
    return ranks


def _without_size(case: str) -> str:
    return re.sub(r"/n=\d+", "", case)


def _failures(results: Sequence[Result]) -> dict[_Place, _Failure]:
    failures: dict[_Place, _Failure] = defaultdict(_Failure)
    failed_trials: Counter[_Place] = Counter()
    all_trials: Counter[str] = Counter()
    for result in results:
        for arm in result.arms:
            _add_findings(result, arm, failures)
            for case, kind, reason in _unchecked_cases(result, arm):
                failure = failures[_Place(arm.name, case, False)]
                failure.other_kinds.add(kind)
                failure.reason = failure.reason or reason
            all_trials[arm.name] += len(arm.trials)
            for case, rate in failure_rates(result, arm).items():
                failed_trials[_Place(arm.name, case, False)] += rate.failed
    for place, failed in failed_trials.items():
        if failed < all_trials[place.arm]:
            failures[place].rate = Rate(failed, all_trials[place.arm])
    return failures


def _add_findings(result: Result, arm: ArmResult, failures: dict[_Place, _Failure]) -> None:
    for finding in (finding for trial in arm.trials for finding in trial.findings):
        case = _at_any_size(finding.case) if finding.place else finding.case
        failure = failures[_Place(arm.name, case, bool(finding.place))]
        if not failure.reason and (bug := bug_for(result, finding)):
            failure.reason = f"{bug.title} ({bug.url})"
        seen = failure.by_rank[finding.rank]
        # Which findings keep their slots changes with the seed, and any of its kinds may be all of one slot.
        seen.kinds.update(*(signs(finding) if finding.parts else [finding.kinds]))
        seen.senders.update(finding.sources)
        seen.most_wrong = max(seen.most_wrong, finding.wrong)
        if finding.place:
            seen.sizes.add(size_class_of(finding))


def _unchecked_cases(result: Result, arm: ArmResult) -> Iterator[tuple[str, str, str]]:
    """Each case that hung, failed, or was refused or skipped: with which of those, and why."""
    refusals: dict[str, str] = {}
    for trial in arm.trials:
        for broken in trial.breaks:
            yield str(place_of(broken)), broken.outcome, broken.reason.partition("\n")[0]
        for reason, mask in (*trial.skipped.items(), *trial.unsupported.items()):
            refusals |= {result.plan.cases[number]: reason for number in from_mask(mask)}
    for case, outcome in case_outcomes(result, arm).items():
        if outcome in (*UNCHECKED, "not run"):
            yield case, unchecked_kind(outcome), refusals.get(case, "given up after the cases before it broke")


def unchecked_kind(outcome: str) -> str:
    return outcome if outcome in UNCHECKED else "skipped"


def _at_any_size(text: str) -> str:
    case = parse_case(text)
    return f"{case.call}/{case.dtype}/n=*" + (f"/op={case.op}*" if case.op else "")
