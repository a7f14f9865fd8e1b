"""Views across a run's trials: like findings together, what is supported, and whether rounded sums agree."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_

from collective_truth.analysis.known_bugs import KnownBug, known_bug
from collective_truth.analysis.result import ArmResult, Finding, Result
from collective_truth.plan.cases import parse_case
from collective_truth.records.spans import from_mask


def size_of(finding: Finding) -> tuple[float, int]:
    """Orders findings from the smallest and plainest case up."""
    return (parse_case(finding.case).count if finding.collective else float("inf")), finding.case.count("/")


@dataclass(frozen=True)
class FindingGroup:
    findings: list[Finding]
    smallest: Finding
    bug: KnownBug | None


def bug_for(result: Result, finding: Finding) -> KnownBug | None:
    not_the_librarys = result.plan.arm(finding.arm).inject or result.function_in(finding.arm, finding.case)
    return None if not_the_librarys else known_bug(result, finding)


def group_findings(result: Result) -> list[FindingGroup]:
    """By call and kind; the group with the smallest case first."""
    groups: dict[object, list[Finding]] = defaultdict(list)
    for finding in result.findings:
        case = parse_case(finding.case) if finding.collective else None
        groups[case and (case.call, case.layout, case.mode, case.values), finding.kind, not finding.place].append(
            finding
        )
    smallest = sorted(
        ((min(group, key=size_of), group) for group in groups.values()), key=lambda pair: size_of(pair[0])
    )
    return [FindingGroup(group, finding, bug_for(result, finding)) for finding, group in smallest]


@dataclass(frozen=True)
class Fault:
    """Findings that one kind of damage explains, in whatever calls."""

    kind: str
    function: str | None
    findings: list[Finding]

    @cached_property
    def reach(self) -> set[tuple[str, int, str | None]]:
        return {(finding.arm, finding.rank, finding.collective) for finding in self.findings}

    def explains(self, other: "Fault") -> bool:
        """A wrong value of no known kind fits one now and then, by chance or by its size."""
        alike = self.function == other.function and "unexplained" in (self.kind, other.kind)
        return alike and other.reach <= self.reach and len(other.findings) <= len(self.findings)


def find_faults(result: Result, findings: Sequence[Finding]) -> list[Fault]:
    """As few as cover `findings`, the commonest first. Some bytes fit a second kind by chance, and are no new fault."""
    sorts: dict[tuple[str | None, tuple[str, ...]], list[Finding]] = defaultdict(list)
    for finding in findings:
        sorts[result.function_in(finding.arm, finding.case), finding.kinds].append(finding)
    faults: list[Fault] = []
    while sorts:
        explained: Counter[tuple[str | None, str]] = Counter()
        for (function, kinds), alike in sorts.items():
            explained.update({(function, kind): len(alike) for kind in kinds})
        # A broken copy explains whatever else is seen, and `unexplained` nothing.
        function, kind = max(explained, key=lambda k: (k[1] == "copy-broken", k[1] != "unexplained", explained[k]))
        covered = [sort for sort in sorts if sort[0] == function and kind in sort[1]]
        faults.append(Fault(kind, function, [finding for sort in covered for finding in sorts.pop(sort)]))
    return _without_strays(faults)


def sole_sender(findings: Sequence[Finding]) -> int | None:
    """The rank whose slots hold all the damage. A sum has no such slots, and may be wrong through anyone."""
    sources = {source for finding in findings for source in finding.sources}
    return min(sources) if len(sources) == 1 and all(finding.sources for finding in findings) else None


def _without_strays(faults: list[Fault]) -> list[Fault]:
    kept: list[Fault] = []
    for fault in sorted(faults, key=lambda fault: (fault.kind != "copy-broken", -len(fault.findings))):
        if larger := next((each for each in kept if each.explains(fault)), None):
            larger.findings.extend(fault.findings)
        else:
            kept.append(fault)
    return kept


def case_outcomes(result: Result, arm: ArmResult | None = None) -> dict[str, str]:
    """Case id -> its worst outcome in the run, or in `arm`: wrong, broke, pass, unsupported, skipped or not run."""
    trials, cases = (arm or result).trials, result.plan.cases
    masks = {
        "skipped": [mask for trial in trials for mask in trial.skipped.values()],
        "unsupported": [mask for trial in trials for mask in trial.unsupported.values()],
        "pass": [trial.passed for trial in trials],
    }
    outcomes = dict.fromkeys(cases, "not run")
    for word, each in masks.items():
        outcomes |= {cases[number]: word for number in from_mask(reduce(or_, each, 0))}
    outcomes |= {b.case: "broke" for trial in trials for b in trial.breaks if b.case and b.case in outcomes}
    return outcomes | {f.case: "wrong" for trial in trials for f in trial.findings if f.case in outcomes}


def support_matrix(result: Result) -> dict[tuple[str, str], dict[str, str]]:
    """(call, op) -> dtype -> the worst outcome among those cases. The op is empty where there is none."""
    worst_first = ("wrong", "broke", "pass", "unsupported", "skipped", "not run")
    matrix: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for text, outcome in case_outcomes(result).items():
        case = parse_case(text)
        row = matrix[case.call, case.op or ""]
        row[case.dtype] = min(outcome, row.get(case.dtype, outcome), key=worst_first.index)
    return dict(matrix)


def unchecked_cases(result: Result, word: str) -> dict[str, list[str]]:
    """Reason -> the cases that were `unsupported`, or `skipped`, in any trial."""
    masks: Counter[str] = Counter()
    for trial in result.trials:
        for reason, mask in getattr(trial, word).items():
            masks[reason] |= mask
    return {reason: [result.plan.cases[number] for number in from_mask(mask)] for reason, mask in masks.items()}


def digests_by_case(result: Result) -> dict[str, list[str]]:
    """Case -> every digest that any rank saw for it."""
    seen: dict[str, set[str]] = defaultdict(set)
    for trial in result.trials:
        for (case, _), digest in trial.digests.items():
            seen[case].add(digest)
    return {case: sorted(digests) for case, digests in seen.items()}


def digest_disagreements(result: Result) -> dict[str, list[str]]:
    """`ranks`, `trials` and `arms` -> the full-range sums whose bits differ between those."""
    seen: dict[tuple[str, str, object], set[object]] = defaultdict(set)
    by_arm: dict[tuple[str, int], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for trial in result.trials:
        for (case, rank), digest in trial.digests.items():
            if case.startswith("all_reduce"):  # elsewhere each rank holds a different sum
                seen["ranks", case, (trial.arm, trial.number)].add(digest)
            seen["trials", case, (trial.arm, rank)].add(digest)
            by_arm[case, rank][trial.arm].add(digest)
    for (case, rank), arms in by_arm.items():
        seen["arms", case, rank] = set(map(frozenset, arms.values()))
    return {
        between: sorted({case for (axis, case, _), digests in seen.items() if axis == between and len(digests) > 1})
        for between in ("ranks", "trials", "arms")
    }


def arm_verdict(arm: ArmResult) -> str:
    """From the arm's own trials. Doubts about the whole run, such as a missed control, are not in it."""
    if arm.counts["wrong"]:
        return "corrupt"
    return "clean" if arm.counts["pass"] == arm.planned > 0 else "inconclusive"


def conclusions(result: Result) -> dict[str, object]:
    """All that a bundle must keep."""
    return {
        "verdict": result.verdict,
        "number of doubts": len(result.doubts),
        "seal": result.sealed,
        "completeness": result.stopped is None,
        "arms": [(arm.planned, +arm.counts) for arm in result.arms],
        "reading of the logs": [replace(trial.observed, warnings=()) for trial in result.trials],
        "findings": [
            sum(hash((f.trial, f.rank, f.case, f.kinds, f.wrong)) for trial in arm.trials for f in trial.findings)
            for arm in result.arms
        ],
        "hangs and errors": [(b.trial, b.outcome, b.phase, b.case, b.origin) for b in result.breaks],
        "stress": [arm.stress for arm in result.arms],
        "controls": result.controls,
        "suspects": [(suspect.sender, suspect.receiver) for suspect in result.suspects.named],
        "cases": case_outcomes(result),
        "digests": digests_by_case(result),
    }
