"""Failures that the user knows of and accepts, and what was checked when they were accepted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from collective_truth.analysis.patterns import contract
from collective_truth.analysis.result import ArmResult, Break, Finding, Result
from collective_truth.analysis.summaries import bug_for, case_outcomes
from collective_truth.analysis.verdict import outcome_doubts
from collective_truth.backends import backend_for
from collective_truth.errors import UsageError
from collective_truth.oracle.findings import KINDS
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import DEFAULT_MEMORY, PER_NODE, Arm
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

    def needs_programs(self, is_stress: bool) -> bool:
        """If so, known faults must not stop them. A default run that never got to its programs need not start now."""
        return is_stress or self.programs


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
    """The run's doubts that would stand even if each of its hangs and errors were known."""
    if not result.has_cases:
        what = "a watched job" if result.header.watch else "an upstream script"
        raise UsageError(f"{result.path} is the run of {what}, which has no cases for a baseline to name")
    excused = {doubt for arm in result.arms for doubt in outcome_doubts(arm, BREAKS)}
    return [doubt for doubt in result.doubts if doubt not in excused]


def baseline_of(results: Sequence[Result], name: str) -> Baseline:
    """It accepts just what these runs of one plan saw."""
    first = results[0]
    for result in results:
        stuck = (f"{b.outcome} in the phase {b.phase}" for b in result.breaks if not place_of(b))
        if doubts := [*lasting_doubts(result), *stuck]:
            raise UsageError(f"{result.path} cannot be a baseline, as it does not show all that fails: {doubts[0]}")
        if _extent(result) != _extent(first):
            raise UsageError(f"{first.path} and {result.path} differ in backend, ranks, hardware, arms or cases")
    return Baseline(
        name=name,
        entries=tuple(_entries(results)),
        setting=Setting.of(first),
        arms=ways_of(first),
        cases=contract(first.plan.cases),
        functions=tuple(sorted(called_functions(first))),
        programs=all(arm.stress.calls for result in results for arm in result.arms),
        injected=any(result.plan.injections for result in results),
    )


def _extent(result: Result) -> object:
    return Setting.of(result), ways_of(result), set(result.plan.cases)


def _entries(results: Sequence[Result]) -> Iterator[Entry]:
    routes = {arm.name: arm.route for arm in results[0].plan.arms}
    kinds: dict[tuple[str, str, bool], set[str]] = defaultdict(set)
    reasons: dict[tuple[str, str, bool], str] = {}
    for result in results:
        for arm in result.arms:
            for case, in_programs, seen, reason in _failures(result, arm):
                kinds[arm.name, case, in_programs] |= seen
                reasons[arm.name, case, in_programs] = reasons.get((arm.name, case, in_programs)) or reason
    arms_by_case: dict[tuple[tuple[str, ...], str, bool], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (name, case, in_programs), seen in kinds.items():
        ordered = tuple(kind for kind in ENTRY_KINDS if kind in seen)
        reason = reasons[name, case, in_programs] or f"seen on {results[0].header.started[:10]}"
        arms_by_case[ordered, reason, in_programs][case].append(name)
    for (ordered, reason, in_programs), alike in sorted(arms_by_case.items(), key=lambda e: e[0][0][0] in UNCHECKED):
        by_arms: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for case, names in alike.items():
            by_arms[tuple(names)].append(case)
        for arms, cases in by_arms.items():
            used = tuple(dict.fromkeys(routes[name] for name in arms))
            all_of_them = set(arms) == {name for name, route in routes.items() if route in used}
            patterns = tuple(cases) if in_programs else contract(cases)
            yield Entry(patterns, ordered, reason, used, ("*",) if all_of_them else arms, in_programs)


def _failures(result: Result, arm: ArmResult) -> Iterator[tuple[str, bool, set[str], str]]:
    """Each with its case, whether that is in a program, its kinds, and a reason if one is known."""
    refusals: dict[str, str] = {}
    for trial in arm.trials:
        for finding in trial.findings:
            case, bug = _at_any_size(finding.case) if finding.place else finding.case, bug_for(result, finding)
            # Which findings keep their slots changes with the seed, and any of its kinds may be all of one slot.
            kinds = set[str]().union(*signs(finding)) if finding.parts else set(finding.kinds)
            yield case, bool(finding.place), kinds, f"{bug.title} ({bug.url})" if bug else ""
        for broken in trial.breaks:
            yield str(place_of(broken)), False, {broken.outcome}, broken.reason.partition("\n")[0]
        for reason, mask in (*trial.skipped.items(), *trial.unsupported.items()):
            refusals |= {result.plan.cases[number]: reason for number in from_mask(mask)}
    for case, outcome in case_outcomes(result, arm).items():
        if outcome in (*UNCHECKED, "not run"):
            yield case, False, {unchecked_kind(outcome)}, refusals.get(case, "given up after the cases before it broke")


def unchecked_kind(outcome: str) -> str:
    return outcome if outcome in UNCHECKED else "skipped"


def _at_any_size(text: str) -> str:
    case = parse_case(text)
    return f"{case.call}/{case.dtype}/n=*" + (f"/op={case.op}*" if case.op else "")
