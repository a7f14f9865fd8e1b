"""The self-test's matrix."""

from dataclasses import asdict
from typing import Any

from collective_truth.analysis.result import Result
from collective_truth.analysis.selftest import FaultRow, WatchSelftest, fault_rows, selftest_failures, unplantable
from collective_truth.report import words
from collective_truth.report.document import Document, Paragraph, Section, Table, bullets

_COLUMNS = ("fired", "caught", "right_rank", "right_kind")


def _planted(result: Result) -> list[FaultRow]:
    excused = unplantable(result)
    return [row for row in fault_rows(result) if row.fault not in excused]


def selftest_json(result: Result, watch: WatchSelftest) -> dict[str, Any]:
    failures = selftest_failures(result) + watch.failures
    return {
        "passed": not failures,
        "failures": failures,
        "backend": result.plan.backend,
        "nproc": result.plan.nproc,
        "folder": str(result.path),
        "faults": list(map(asdict, _planted(result))),
        "watch": {"skipped": watch.skipped, "faults": list(map(asdict, watch.rows))},
    }


def _table(rows: list[FaultRow]) -> Table:
    cells = [
        [row.fault, str(row.rank), *("yes" if getattr(row, name) else "NO" for name in _COLUMNS), ", ".join(row.seen)]
        for row in rows
    ]
    return Table(["fault", "rank", *(name.replace("_", " ") for name in _COLUMNS), "seen as"], cells)


def selftest_document(result: Result, watch: WatchSelftest) -> Document:
    failures = selftest_failures(result) + watch.failures
    rows = _planted(result) + watch.rows
    score = f"{sum(row.ok for row in rows)} of {len(rows)} injected faults were caught and named"
    in_watch = Paragraph(f"Not tested: {watch.skipped}.") if watch.skipped else _table(watch.rows)
    return Document(
        f"SELF-TEST FAILED: {score}" if failures else f"SELF-TEST PASSED: {score}, with no false alarm",
        [Paragraph(words.caption(result)), Paragraph(f"Evidence: {result.path}")],
        [
            Section("Faults", [_table(_planted(result))]),
            Section("Faults in a watched job", [in_watch]),
            Section("Not planted, as the library refuses the call", bullets(sorted(unplantable(result)))),
            Section("Failures", bullets(failures)),
        ],
    )
