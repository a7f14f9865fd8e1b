"""A result as JSON. Users' scripts read this, so fields are only ever added."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from collective_truth.analysis.result import OUTCOMES, ArmResult, Finding, Result
from collective_truth.analysis.summaries import bug_for, digest_disagreements, support_matrix, unchecked_cases
from collective_truth.report.coverage import not_tested
from collective_truth.report.words import replay_command


def worst_verdict(results: Sequence[Result]) -> Result:
    return min(results, key=lambda result: ("corrupt", "inconclusive", "clean").index(result.verdict))


def results_json(results: Sequence[Result]) -> dict[str, Any]:
    runs = [result_json(result) for result in results]
    if len(runs) == 1:
        return runs[0]
    merged = {
        key: [{**row, "folder": run["folder"]} for run in runs for row in run[key]] for key in ("arms", "findings")
    }
    return {"verdict": worst_verdict(results).verdict, **merged, "runs": runs}


def result_json(result: Result) -> dict[str, Any]:
    plan, suspects, script = result.plan, result.suspects, result.header.get("script")
    return {
        "verdict": result.verdict,
        "script": script,
        "doubts": result.doubts,
        "complete": result.stopped is None,
        "injected": plan.injections,
        "folder": str(result.path),
        **{name: getattr(plan, name) for name in ("backend", "device", "nproc", "cold", "seed", "suite")},
        "shared_device": result.shared_device,
        "arms": [_arm(arm) for arm in result.arms],
        "findings": [_finding(result, finding) for finding in result.findings],
        "controls": [asdict(control) for control in result.controls],
        "breaks": [asdict(broken) for broken in result.breaks],
        "suspects": [{**asdict(suspect), "confirmed": suspects.confirmed} for suspect in suspects.named],
        "suspect_hosts": suspects.hosts,
        "starts": sum(trial.starts for trial in result.trials),
        "cases_checked": result.cases_checked,
        "bytes_checked": result.bytes_checked,
        "support": [
            {"collective": call, "op": op or None, "dtype": dtype, "outcome": outcome}
            for (call, op), row in ({} if script else support_matrix(result)).items()
            for dtype, outcome in row.items()
        ],
        "unsupported": unchecked_cases(result, "unsupported"),
        "skipped": unchecked_cases(result, "skipped"),
        "digests_differ": digest_disagreements(result),
        "not_tested": [] if script else list(not_tested(result)),
        "notes": [*result.notes, *suspects.notes],
        "nodes": result.nodes,
    }


def _arm(arm: ArmResult) -> dict[str, Any]:
    return {
        "name": arm.name,
        "trials": arm.ran,
        **{outcome: arm.counts[outcome] for outcome in (*OUTCOMES, "empty", "missing")},
        "planned": arm.planned,
        "bound": arm.bound,
        "env": arm.arm.env,
        "options": arm.arm.options,
        "observed": asdict(arm.observed),
        "notes": arm.notes,
        "cut": arm.cut,
    }


def _finding(result: Result, finding: Finding) -> dict[str, Any]:
    fields = ("arm", "trial", "rank", "case", "collective", "kind", "kinds", "summary", "wrong", "sources", "parts")
    bug = bug_for(result, finding)
    return {
        **{name: getattr(finding, name) for name in fields},
        "known_bug": bug and bug.url,
        "replay": None if "script" in result.header else replay_command(result, finding),
    }
