"""Puts a script and our own checker under the same faults."""

from dataclasses import replace
from pathlib import Path

from collective_truth.analysis.result import Result
from collective_truth.analysis.verdict import load
from collective_truth.errors import Interrupted, UsageError
from collective_truth.evidence.folder import default_folder
from collective_truth.launch.choice import candidates, local_ranks
from collective_truth.launch.progress import Progress
from collective_truth.launch.running import Job
from collective_truth.plan.request import Request
from collective_truth.plan.selftest import fault_arms, selftest_request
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
    request = replace(request, backends=(plan.backend,), nproc=plan.nproc, arms=fault_arms(range(plan.nproc)))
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
    if "script" in ours.header or plan.nproc < 2 or plan.injections != _faults(plan.nproc):
        raise UsageError(f"{folder} is not a self-test of this release. Make one with: collective-truth selftest")
    if request.nproc not in (None, plan.nproc) or (request.backends and plan.backend not in candidates(request)):
        raise UsageError(
            f"{folder} ran on {plan.backend} with {plan.nproc} ranks, and an audit compares like with like"
        )
    return ours


def _faults(world: int) -> list[str]:
    return [spec for arm in fault_arms(range(world)) for spec in arm.inject]
