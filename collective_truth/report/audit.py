"""The audit's table."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from collective_truth.analysis.audit import audit_doubts, audit_rows, fate
from collective_truth.analysis.result import Result
from collective_truth.analysis.selftest import FaultRow
from collective_truth.report import words
from collective_truth.report.document import Document, Paragraph, Section, Table, bullets
from collective_truth.report.script import script_lines


def _tally(rows: Iterable[FaultRow | None]) -> dict[str, int]:
    fates = Counter(map(fate, rows))
    fired = fates.total() - fates["did not fire"] - fates["not run"]
    return {"fired": fired, "caught": fates["caught"], "missed": fates["missed"]}


def _cell(row: FaultRow | None) -> dict[str, Any]:
    return {"fired": bool(row and row.fired), "caught": bool(row and row.caught), "result": fate(row)}


def audit_json(script: Result, ours: Result) -> dict[str, Any]:
    rows = audit_rows(script, ours)
    return {
        "doubts": audit_doubts(script, ours),
        "backend": script.plan.backend,
        "nproc": script.plan.nproc,
        "script": {**script.header["script"], "folder": str(script.path), **_tally(row.script for row in rows)},
        "ours": {"folder": str(ours.path), **_tally(row.ours for row in rows)},
        "faults": [{"fault": r.fault, "rank": r.rank, "script": _cell(r.script), "ours": _cell(r.ours)} for r in rows],
    }


def audit_document(script: Result, ours: Result) -> Document:
    summary = audit_json(script, ours)
    theirs, own = ("{caught} of the {fired} faults that fired".format(**summary[who]) for who in ("script", "ours"))
    cells = [[r["fault"], str(r["rank"]), r["script"]["result"], r["ours"]["result"]] for r in summary["faults"]]
    name = summary["script"]["name"]
    return Document(
        f"AUDIT{' INCONCLUSIVE' * bool(summary['doubts'])}: {name} caught {theirs}; collective-truth caught {own}",
        [Paragraph(words.caption(script)), Paragraph(f"Evidence: {script.path} and {ours.path}")],
        [
            Section("Why this table cannot be relied on", bullets(summary["doubts"])),
            Section("Faults", [Table(["fault", "rank", name, "collective-truth"], cells)]),
            Section("The script", bullets(list(script_lines(script)))),
        ],
    )
