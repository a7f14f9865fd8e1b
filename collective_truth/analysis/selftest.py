"""How each planted fault fared, under our checker or a script's, from runs whose arms each inject one."""

from dataclasses import dataclass, field

from collective_truth.analysis.result import ArmResult, Result
from collective_truth.analysis.summaries import case_outcomes
from collective_truth.plan.faults import FAULTS, Fault, parse_injection
from collective_truth.plan.model import PER_NODE


@dataclass(frozen=True)
class FaultRow:
    fault: str
    rank: int
    fired: bool
    caught: bool
    """Every trial in which it fired failed in the way that it should."""
    right_rank: bool
    right_kind: bool
    """Some case gave exactly the fault's kinds, and no other."""
    false_alarm: bool
    """A trial in which it did not fire failed all the same."""
    seen: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return self.fired and self.caught and self.right_rank and self.right_kind and not self.false_alarm


@dataclass(frozen=True)
class WatchSelftest:
    """How the faults fared that were planted in a watched job."""

    rows: list[FaultRow] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    skipped: str | None = None
    """Why `watch` was not tested, if it was not."""


def unplantable(result: Result) -> set[str]:
    """Faults with nothing to damage: Gloo refuses AVG before torch 2.8."""
    averages = {outcome for case, outcome in case_outcomes(result).items() if "/op=avg" in case}
    return {"avg-as-sum"} if averages == {"unsupported"} else set()


def fault_rows(result: Result) -> list[FaultRow]:
    injections = ((arm, parse_injection(arm.arm.inject[0])) for arm in result.arms if len(arm.arm.inject) == 1)
    return [_row(arm, FAULTS[planted.fault], planted.rank) for arm, planted in injections if planted.rank is not None]


def _row(arm: ArmResult, fault: Fault, rank: int) -> FaultRow:
    hit = [trial for trial in arm.trials if any(firing.rank == rank for firing in trial.firings)]
    findings = [finding for trial in hit for finding in trial.findings]
    breaks = [broken for trial in hit for broken in trial.breaks]
    if fault.shows_as in ("hang", "error"):
        caught = all(trial.outcome in ("hang", "error") for trial in hit)
        blamed = {origin for broken in breaks for origin in broken.origin}
        if arm.arm.process == PER_NODE and blamed:  # ranks in one process stop as one
            blamed = {rank}
        named = {broken.outcome for broken in breaks} == {fault.shows_as}
    else:
        caught = all(trial.outcome == "wrong" for trial in hit)
        blamed = {source for f in findings for source in f.sources} if fault.seen_by_all else {f.rank for f in findings}
        named = any(set(finding.kinds) == {fault.shows_as, *fault.also} for finding in findings)
    seen = dict.fromkeys([*(finding.kind for finding in findings), *(broken.outcome for broken in breaks)])
    false_alarm = any(trial.outcome != "pass" for trial in arm.trials if trial not in hit)
    return FaultRow(
        fault.name, rank, bool(hit), bool(hit) and caught, blamed == {rank}, named, false_alarm, tuple(seen)
    )


def selftest_failures(result: Result) -> list[str]:
    """Empty only if every fault was planted on every rank and named, and nothing else went wrong."""
    rows = fault_rows(result)
    excused = unplantable(result)
    planned = {(row.fault, row.rank) for row in rows}
    failures = [
        f"{row.fault}@{row.rank} was not caught and named" for row in rows if not row.ok and row.fault not in excused
    ]
    owed = [name for name, fault in FAULTS.items() if result.header.format > 1 or not fault.needs_sequence]
    if planned != {(fault, rank) for fault in owed for rank in range(result.plan.nproc)}:
        failures.append("not every fault was planted on every rank")
    undamaged = [arm for arm in result.arms if not arm.arm.inject]
    if not undamaged or any(arm.counts["pass"] != arm.planned for arm in undamaged):
        failures.append("the undamaged run did not pass")
    if result.stopped or any(arm.counts["missing"] for arm in result.arms):
        failures.append("records are missing")
    if not result.controls or not all(control.caught for control in result.controls):
        failures.append("the control was missed")
    return failures


@dataclass(frozen=True)
class AuditRow:
    fault: str
    rank: int
    script: FaultRow
    ours: FaultRow | None


def fate(row: FaultRow | None) -> str:
    """A fault that found nothing to damage was not missed; nor was one under which the script broke down."""
    if row is None:
        return "not run"
    if not row.fired:
        return "did not fire"
    return "caught" if row.caught else "no claim" if row.seen else "missed"


def audit_rows(script: Result, ours: Result) -> list[AuditRow]:
    our_rows = {(row.fault, row.rank): row for row in fault_rows(ours)}
    return [AuditRow(row.fault, row.rank, row, our_rows.get((row.fault, row.rank))) for row in fault_rows(script)]


def audit_doubts(script: Result, ours: Result) -> list[str]:
    """Why the table cannot be relied on. What the script misses is the table's content, not a doubt."""
    doubts = [f"our self-test failed: {failure}" for failure in selftest_failures(ours)]
    if script.stopped or any(arm.counts["missing"] for arm in script.arms):
        doubts.append("records of the script's run are missing")
    undamaged = (trial for trial in script.trials if not trial.firings and trial.outcome != "missing")
    if alarms := [trial.arm for trial in undamaged if trial.outcome != "pass"]:
        doubts.append(f"the script did not pass in {len(alarms)} trials with no damage, first under {alarms[0]}")
    return doubts
