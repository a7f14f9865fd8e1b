"""Puts a script and our own checker under the same faults."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from collective_truth.analysis.result import Result
from collective_truth.analysis.selftest import FaultRow, audit_doubts, audit_rows, fate
from collective_truth.analysis.verdict import load
from collective_truth.conductor.choice import candidates, local_ranks
from collective_truth.conductor.job import Job
from collective_truth.conductor.progress import Progress
from collective_truth.errors import Interrupted, UsageError
from collective_truth.evidence.folder import default_folder
from collective_truth.plan.request import Request, fault_arms, selftest_request
from collective_truth.report import words
from collective_truth.report.data import script_json
from collective_truth.report.document import Document, Paragraph, Section, Table, bullets
from collective_truth.report.run import script_lines
from collective_truth.upstream.runner import require_empty, run_script
from collective_truth.upstream.store import Script


def run_audit(
    script: Script, request: Request, out: Path | None, reuse: Path | None, progress: Progress
) -> tuple[Result, Result]:
    """The script's run and ours. `reuse` is an earlier self-test, whose backend and ranks the script then gets."""
    folder = out or default_folder(f"audit-{script.pin.name}")
    require_empty(folder)
    ours = _reused(reuse, request) if reuse else _selftest(request, folder / "ours", progress)
    plan = ours.plan
    request = replace(
        request, backends=(plan.backend,), nproc=plan.nproc, arms=fault_arms(range(plan.nproc), sequences=False)
    )
    return run_script(script, replace(request, name="audit"), folder / "script", progress), ours


def _selftest(request: Request, folder: Path, progress: Progress) -> Result:
    request = selftest_request(request, local_ranks(request))
    result = Job(request, folder, resume=False, progress=progress).run_here()
    if result.stopped:
        raise Interrupted(result.stopped)
    return result


def _reused(folder: Path, request: Request) -> Result:
    ours = load(folder)
    plan = ours.plan
    if ours.header.script or plan.nproc < 2 or not set(plan.injections) >= set(_faults(plan.nproc)):
        raise UsageError(f"{folder} is not a self-test of this release. Make one with: collective-truth selftest")
    if request.nproc not in (None, plan.nproc) or (request.backends and plan.backend not in candidates(request)):
        raise UsageError(
            f"{folder} ran on {plan.backend} with {plan.nproc} ranks, and an audit compares like with like"
        )
    return ours


def _faults(world: int) -> list[str]:
    return [spec for arm in fault_arms(range(world), sequences=False) for spec in arm.inject]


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
        "script": {**script_json(script), "folder": str(script.path), **_tally(row.script for row in rows)},
        "ours": {"folder": str(ours.path), **_tally(row.ours for row in rows)},
        "faults": [{"fault": r.fault, "rank": r.rank, "script": _cell(r.script), "ours": _cell(r.ours)} for r in rows],
    }


def audit_document(script: Result, ours: Result) -> Document:
    summary = audit_json(script, ours)
    theirs, own = ("{caught} of the {fired} faults that fired".format(**summary[who]) for who in ("script", "ours"))
    cells = [[r["fault"], str(r["rank"]), r["script"]["result"], r["ours"]["result"]] for r in summary["faults"]]
    name = summary["script"]["name"]
    return Document(
        f"AUDIT{' INCONCLUSIVE' if summary['doubts'] else ''}: {name} caught {theirs}; collective-truth caught {own}",
        [Paragraph(words.caption(script)), Paragraph(f"Evidence: {script.path} and {ours.path}")],
        [
            Section("Why this table cannot be relied on", bullets(summary["doubts"])),
            Section("Faults", [Table(["fault", "rank", name, "collective-truth"], cells)]),
            Section("The script", bullets(list(script_lines(script)))),
        ],
    )
