"""The self-test's matrix."""

from dataclasses import asdict
from typing import Any

from collective_truth.analysis.result import Result
from collective_truth.analysis.selftest import FaultRow, fault_rows, selftest_failures, unplantable
from collective_truth.report import words
from collective_truth.report.document import Document, Paragraph, Section, Table, bullets

_COLUMNS = ("fired", "caught", "right_rank", "right_kind")


def _planted(result: Result) -> list[FaultRow]:
    excused = unplantable(result)
    return [row for row in fault_rows(result) if row.fault not in excused]


def selftest_json(result: Result) -> dict[str, Any]:
    failures = selftest_failures(result)
    run = {"backend": result.plan.backend, "nproc": result.plan.nproc, "folder": str(result.path)}
    return {"passed": not failures, "failures": failures, **run, "faults": list(map(asdict, _planted(result)))}


def selftest_document(result: Result) -> Document:
    rows, failures = _planted(result), selftest_failures(result)
    score = f"{sum(row.ok for row in rows)} of {len(rows)} injected faults were caught and named"
    cells = [
        [row.fault, str(row.rank), *("yes" if getattr(row, name) else "NO" for name in _COLUMNS), ", ".join(row.seen)]
        for row in rows
    ]
    table = Table(["fault", "rank", *(name.replace("_", " ") for name in _COLUMNS), "seen as"], cells)
    return Document(
        f"SELF-TEST FAILED: {score}" if failures else f"SELF-TEST PASSED: {score}, with no false alarm",
        [Paragraph(words.caption(result)), Paragraph(f"Evidence: {result.path}")],
        [
            Section("Faults", [table]),
            Section("Not planted, as the library refuses the call", bullets(sorted(unplantable(result)))),
            Section("Failures", bullets(failures)),
        ],
    )
