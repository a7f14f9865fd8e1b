"""Which planted faults a script catches, beside our own checker."""

from dataclasses import dataclass

from collective_truth.analysis.result import Result
from collective_truth.analysis.selftest import FaultRow, fault_rows, selftest_failures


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
