"""The self-test's part for `watch`: a real job under the real command, with results damaged on each rank."""

import json
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from collective_truth.analysis.result import Result
from collective_truth.analysis.selftest import FaultRow, WatchSelftest
from collective_truth.analysis.verdict import judge
from collective_truth.conductor.launchers import outside_any_job, torchrun_command
from collective_truth.errors import UsageError
from collective_truth.evidence.reader import read_runs
from collective_truth.machine.processes import kill_tree, python_running
from collective_truth.machine.settings import base_environment
from collective_truth.plan.model import C_ROUTE
from collective_truth.records.spans import from_spans
from collective_truth.records.watch import Watched, WrongKind

_SECONDS = 600
_WATCHABLE = ("gloo", "nccl", "rccl", "flagcx")


class Planted(NamedTuple):
    """One damaged call. The job makes an intact one just before it."""

    fault: str
    rank: int
    shows_as: WrongKind


_FAULTS: dict[str, WrongKind] = {
    "gathered-bit": "not-as-sent",
    "root-bit": "input-changed",
    "summed-bit": "ranks-differ",
    "zeroed-sum": "wrong-sum",
    "nan-in-sum": "nan",
    "lost-maximum": "wrong-sum",
}


def planted_faults(ranks: int) -> list[Planted]:
    """Lists the damaged calls in the order in which the job makes them."""
    return [Planted(fault, rank, shows_as) for fault, shows_as in _FAULTS.items() for rank in range(ranks)]


def selftest_of_watch(sweep: Result) -> WatchSelftest:
    """Tests `watch` on the backend, device and ranks of the self-test's `sweep`."""
    plan = sweep.plan
    if any(arm.route == C_ROUTE for arm in plan.arms):
        return WatchSelftest(skipped="watch sees only calls through torch, and this self-test used the C API")
    if plan.backend not in _WATCHABLE or plan.device not in ("cpu", "cuda"):
        return WatchSelftest(skipped=f"watch is not known to work with {plan.backend} on {plan.device}")
    if plan.nproc < 2:
        return WatchSelftest(skipped="watch needs at least two ranks")
    if plan.device == "cuda" and not find_spec("triton"):
        return WatchSelftest(skipped="watch needs Triton on a GPU, and it is not installed")
    with tempfile.TemporaryDirectory(prefix="collective-truth-") as scratch:
        folder = Path(scratch, "run")
        printed = _watch_the_job(sweep, folder)
        try:
            result = judge(read_runs([folder])[0])
        except UsageError:
            return WatchSelftest(failures=[f"watch wrote no run folder: {printed[-300:].strip()}"])
    return _graded(result, plan.nproc)


def _watch_the_job(sweep: Result, folder: Path) -> str:
    """Gives what the command printed."""
    plan = sweep.plan
    job = [
        *python_running("collective_truth.watcher.selftest_job"),
        json.dumps([plan.backend, plan.device, sweep.shared_device]),
    ]
    launcher = [*torchrun_command(plan.nproc), f"--log-dir={folder.parent}", "--no-python"]
    command = [*python_running("collective_truth"), "watch", f"--out={folder}", "--", *launcher, *job]
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        environment = outside_any_job(base_environment())
        files = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, env=environment, start_new_session=True, **files)  # type: ignore[call-overload]
        try:
            process.wait(_SECONDS)
        except subprocess.TimeoutExpired:
            pass  # the folder will show an incomplete run
        finally:
            if process.poll() is None:
                kill_tree(process.pid)
                process.wait()
        output.seek(0)
        return output.read()


def _graded(result: Result, ranks: int) -> WatchSelftest:
    world = result.watched[0] if result.watched else Watched(ranks=ranks)
    rows = [_row(world, planted, number=2 * at + 2) for at, planted in enumerate(planted_faults(ranks))]
    failures = [f"watch did not catch and name {row.fault}@{row.rank}" for row in rows if not row.ok]
    failures += [f"watch had a doubt: {doubt}" for doubt in result.doubts]
    if result.verdict != "corrupt":
        failures.append(f"watch called a damaged job {result.verdict}")
    return WatchSelftest(rows, failures)


def _row(world: Watched, planted: Planted, number: int) -> FaultRow:
    findings = [each for each in world.findings if each.call.number == number]
    named = {rank for each in findings for rank in from_spans(each.ranks)}
    # When two ranks differ within rounding, nothing says which is wrong.
    is_a_tie = planted.shows_as == "ranks-differ" and world.ranks == 2
    kinds = tuple(each.kind for each in findings)
    return FaultRow(
        fault=planted.fault,
        rank=planted.rank,
        fired=world.calls >= number,
        caught=bool(findings),
        right_rank=named == ({0, 1} if is_a_tie else {planted.rank}),
        right_kind=kinds == (planted.shows_as,),
        false_alarm=any(each.call.number == number - 1 for each in world.findings),
        seen=kinds,
    )
