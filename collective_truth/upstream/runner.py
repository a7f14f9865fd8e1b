"""Runs a script over a plan's arms, from claiming the folder to sealing it."""

import math
import socket
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path

from collective_truth.analysis.result import Result
from collective_truth.analysis.verdict import load
from collective_truth.errors import Interrupted, UsageError
from collective_truth.evidence.folder import JOURNAL, Appender, claim, default_folder, new_header, now
from collective_truth.evidence.portable import Portable
from collective_truth.evidence.seal import seal
from collective_truth.launch.choice import candidates, plan_for, survey_here
from collective_truth.launch.hangs import STRIKES
from collective_truth.launch.progress import Progress
from collective_truth.launch.recorder import RankFiles
from collective_truth.launch.trials import schedule
from collective_truth.plan.model import Plan
from collective_truth.plan.request import Request
from collective_truth.upstream.pins import COPY
from collective_truth.upstream.store import Script
from collective_truth.upstream.trial import ScriptTrials

_NOMINAL_CASES = ("all_gather.list/float32/n=1",)
"""Every stored plan names a case. A script has its own, of which we know nothing, so no record refers to this."""


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} already exists and is not empty; it is never overwritten")


def run_script(
    script: Script, request: Request, out: Path | None, progress: Progress, command: list[str] | None = None
) -> Result:
    """The request's arms, counts and backend apply; its cases and its kind of cold start do not."""
    request = replace(request, name=request.name or script.pin.name, cases=_NOMINAL_CASES, cold=None, locate=False)
    folder = out or default_folder(f"upstream-{script.pin.name}")
    require_empty(folder)
    if request.nproc:  # bad input is refused before anything slow starts
        request.resolve(candidates(request)[0], "cpu", request.nproc)
    backend, found = survey_here(request, fingerprint=True)
    gpus = len(found["identities"])
    plan = replace(plan_for(request, backend, found["device"], request.nproc or max(2, gpus)), cold="torchrun")
    if not request.backends and backend == "gloo":
        progress.say("torch sees no GPU, so this tests Gloo on the CPU")

    sharers, ranks = math.ceil(plan.nproc / gpus) if gpus else 1, list(range(plan.nproc))
    trials = ScriptTrials(script.pin, plan, folder, sharers)
    header = new_header(plan, command=command, script=asdict(script.pin))
    claim(folder, header)
    (folder / ".gitignore").write_text(f"/{COPY}\n")
    (folder / COPY).write_bytes(script.content)
    for rank in ranks:
        with closing(RankFiles(folder, rank, Portable(), copied=False)) as files:
            files.record("opened", run=header["run"], rank=rank, session=0, variables=trials.harness(rank))
    devices = [found["indexes"][rank % gpus] if gpus else 0 for rank in ranks]
    node = {"name": socket.gethostname(), "ranks": ranks, "devices": devices, "fingerprint": found["fingerprint"]}
    with closing(Appender(folder / JOURNAL, Portable(), wait=False)) as journal:
        journal.record("session", session=0, time=now(), shared_device=sharers > 1, nodes=[node])
        try:
            progress.start(plan, 0)
            _sweep(plan, trials, journal, progress)
            seal(folder)
        except (Interrupted, KeyboardInterrupt, OSError) as error:
            reason = "interrupted" if isinstance(error, KeyboardInterrupt) else str(error)
            progress.say(f"stopping: {reason}")
            with suppress(OSError):
                journal.record("stopped", session=0, reason=reason.partition("\n")[0], lost=[])
        finally:
            progress.stop()
    return load(folder)


def _sweep(plan: Plan, trials: ScriptTrials, journal: Appender, progress: Progress) -> None:
    started = time.monotonic()
    reached: Counter[str] = Counter()
    hopeless: Counter[str] = Counter()
    cut: set[str] = set()
    for arm, number in schedule(plan):
        time_up = plan.duration and time.monotonic() - started > plan.duration and reached[arm.name]
        if time_up or len(cut) == len(plan.arms):
            break
        if arm.name in cut:
            continue
        outcome = trials.run(f"0.{reached.total()}", arm, number)
        progress.trial(arm.name, number, outcome)
        reached[arm.name] += 1
        hopeless[arm.name] += outcome in ("hang", "error")
        if hopeless[arm.name] == reached[arm.name] == STRIKES and (plan.duration or arm.repeats > STRIKES):
            reason = f"its first {STRIKES} trials all hung or ended without a claim"
            journal.record("cut", arm=arm.name, reason=reason)
            progress.cut(arm.name, arm.repeats - STRIKES, reason)
            cut.add(arm.name)
    journal.record("finished", time=now(), seconds=round(time.monotonic() - started, 3), trials=dict(reached))
