"""A result as JSON and as pandas frames. Users' scripts read these, so fields are only ever added."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec import to_builtins

from collective_truth.analysis.blame import blame
from collective_truth.analysis.result import (
    OUTCOMES,
    ArmResult,
    Break,
    Finding,
    News,
    Result,
    StressTotals,
    worst_verdict,
)
from collective_truth.analysis.summaries import (
    bug_for,
    case_outcomes,
    digest_disagreements,
    support_matrix,
    unchecked_cases,
)
from collective_truth.errors import require_known
from collective_truth.plan.cases import parse_case
from collective_truth.report.coverage import by_axis, not_tested
from collective_truth.report.watch import unseen, watch_json
from collective_truth.report.words import replay_command

if TYPE_CHECKING:
    import pandas as pd

MAX_LISTED = 20_000
"""Findings. Of more than this, only those that kept their detail are listed; all are counted."""


def results_json(results: Sequence[Result]) -> dict[str, Any]:
    runs = [result_json(result) for result in results]
    if len(runs) == 1:
        return runs[0]
    lists = ["arms", "findings", *(["new_findings"] if results[0].news else [])]
    merged = {key: [{**row, "folder": run["folder"]} for run in runs for row in run[key]] for key in lists}
    return {"verdict": worst_verdict(results).verdict, **merged, "runs": runs}


def result_json(result: Result) -> dict[str, Any]:
    plan, suspects, script = result.plan, result.suspects, result.header.script
    return {
        "verdict": result.verdict,
        "script": script_json(result) if script else None,
        "watch": watch_json(result) if result.header.watch else None,
        "doubts": result.doubts,
        "complete": result.stopped is None,
        "injected": plan.injections,
        "folder": str(result.path),
        **{name: getattr(plan, name) for name in ("backend", "device", "nproc", "cold", "seed", "suite")},
        "shared_device": result.shared_device,
        "arms": [_arm(arm) for arm in result.arms],
        "findings": [_finding(result, finding) for finding in _listed(result.findings)],
        "findings_total": result.findings_total,
        "finding_counts": _finding_counts(result),
        "controls": [asdict(control) for control in result.controls],
        "breaks": list(map(_break, result.breaks)),
        "suspects": [{**asdict(suspect), "confirmed": suspects.confirmed} for suspect in suspects.named],
        "suspect_hosts": suspects.hosts,
        "starts": sum(trial.starts for trial in result.trials),
        "cases_checked": result.cases_checked,
        "calls": result.calls,
        "stress": _stress(result.stress, result.call_bound),
        "bytes_checked": result.bytes_checked,
        "support": [
            {"collective": call, "op": op or None, "dtype": dtype, "outcome": outcome}
            for (call, op), row in (support_matrix(result) if result.has_cases else {}).items()
            for dtype, outcome in row.items()
        ],
        "unsupported": unchecked_cases(result, "unsupported"),
        "skipped": unchecked_cases(result, "skipped"),
        "skipped_routes": plan.skipped_routes,
        "blame": [
            {"sentence": each.sentence, "at_fault": each.at_fault, "cases": [case.id for case in each.cases]}
            for each in (blame(result) if result.has_cases else ())
        ],
        "digests_differ": digest_disagreements(result),
        "not_tested": unseen(result) if result.header.watch else [] if script else list(not_tested(result)),
        "notes": [*result.notes, *suspects.notes],
        "nodes": to_builtins(result.nodes),
        **(_news(result, result.news) if result.news else {}),
    }


def _news(result: Result, news: News) -> dict[str, Any]:
    return {
        "new_findings": [_finding(result, finding) for finding in news.findings[:MAX_LISTED]],
        "baseline": {
            "path": news.baseline,
            "nothing_new": news.verdict == "clean",
            "new_findings_total": len(news.findings),
            "new_breaks": list(map(_break, news.breaks)),
            "newly_unsupported": news.unsupported,
            "no_longer_checked": news.unchecked,
            **{name: getattr(news, name) for name in ("known", "fixed", "doubts", "void")},
        },
    }


def script_json(result: Result) -> dict[str, Any]:
    return {**to_builtins(result.header.script), "mapped": result.mapped}


def _stress(totals: StressTotals, bound: float | None) -> dict[str, Any] | None:
    counts = {name: value for name, value in vars(totals).items() if name != "covered"}
    return {**counts, "rate": totals.rate, "bound": bound, "covered": by_axis(totals)} if totals.programs else None


def _listed(findings: list[Finding]) -> list[Finding]:
    if len(findings) <= MAX_LISTED:
        return findings
    return list(islice((finding for finding in findings if finding.parts or not finding.collective), MAX_LISTED))


def _finding_counts(result: Result) -> list[dict[str, Any]]:
    counts = Counter((f.arm, f.rank, f.collective, f.kind) for f in result.findings)
    return [
        dict(zip(("arm", "rank", "collective", "kind", "count"), (*key, n), strict=True)) for key, n in counts.items()
    ]


def _break(broken: Break) -> dict[str, Any]:
    ranks = {
        rank: {"stack": "", "message": "", "raised": False, **to_builtins(end)} for rank, end in broken.ranks.items()
    }
    return {**vars(broken), "ranks": ranks}


def _arm(arm: ArmResult) -> dict[str, Any]:
    return {
        "name": arm.name,
        "trials": arm.ran,
        **{outcome: arm.counts[outcome] for outcome in (*OUTCOMES, "empty", "missing")},
        "planned": arm.planned,
        "bound": arm.bound,
        "env": arm.arm.env,
        "options": arm.arm.options,
        **{name: getattr(arm.arm, name) for name in ("route", "library", "memory", "process")},
        "observed": asdict(arm.observed),
        "notes": arm.notes,
        "cut": arm.cut,
        "stress": _stress(arm.stress, arm.stress.bound),
    }


def _finding(result: Result, finding: Finding) -> dict[str, Any]:
    fields = ("arm", "trial", "rank", "case", "collective", "kind", "kinds", "summary", "wrong", "sources")
    bug = None if result.header.watch else bug_for(result, finding)
    return {
        **{name: getattr(finding, name) for name in fields},
        "parts": to_builtins(finding.parts),
        "place": to_builtins(finding.place),
        "known_bug": bug and bug.url,
        "replay": replay_command(result, finding) if result.has_cases else None,
    }


_FINDING = ["arm", "trial", "rank", "case", "collective", "kind", "kinds", "wrong", "summary"]


def _arms(result: Result) -> list[dict[str, Any]]:
    return [
        {
            "arm": arm.name,
            "trials": arm.ran,
            **{outcome: arm.counts[outcome] for outcome in (*OUTCOMES, "empty", "missing")},
            "bound": arm.bound,
            "channels": arm.observed.channels,
            "transports": "+".join(arm.observed.transports),
            "asked": arm.arm.asked,
        }
        for arm in result.arms
    ]


def _trials(result: Result) -> list[dict[str, Any]]:
    return [
        {"arm": t.arm, "trial": t.number, "outcome": t.outcome, "bytes": t.nbytes, "seconds": t.seconds}
        for t in result.trials
    ]


def _cases(result: Result) -> list[dict[str, Any]]:
    return [{"case": case, **asdict(parse_case(case)), "outcome": word} for case, word in case_outcomes(result).items()]


def frame(result: Result, table: str) -> "pd.DataFrame":
    import pandas as pd

    if require_known("table", table, ("arms", "trials", "findings", "cases")) == "findings":
        return pd.DataFrame({name: [getattr(finding, name) for finding in result.findings] for name in _FINDING})
    if table == "trials":
        return pd.DataFrame(_trials(result), columns=["arm", "trial", "outcome", "bytes", "seconds"])
    return pd.DataFrame(_arms(result) if table == "arms" else _cases(result))
