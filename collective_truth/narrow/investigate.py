"""The whole of `shrink`: from a stored run to a confirmed standalone script."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from collective_truth.analysis.result import Result
from collective_truth.backends import backend_for
from collective_truth.evidence.folder import default_folder, require_unused
from collective_truth.launch.choice import choose_stack
from collective_truth.launch.torchrun import local_cluster
from collective_truth.narrow.lab import Lab
from collective_truth.narrow.perf_command import perf_command
from collective_truth.narrow.replay import replay_request
from collective_truth.narrow.shrink import Shrinker, Shrunk, choose_target
from collective_truth.narrow.standalone import run_script, standalone_script

_MOST_SCRIPT_RUNS = 5


@dataclass(frozen=True)
class Investigation:
    shrunk: Shrunk
    injected: tuple[str, ...]
    script: Path | None = None
    script_fails: bool | None = None
    script_says: str = ""
    perf_command: str | None = None

    @property
    def complete(self) -> bool:
        """No script can show a fault that we planted ourselves."""
        return self.shrunk.finished and bool(self.script_fails or self.injected)


def investigate(
    result: Result,
    arm: str | None,
    case: str | None,
    budget: float,
    out: Path | None,
    trusted: bool,
    say: Callable[[str], None],
) -> Investigation:
    target = choose_target(result, arm, case)
    request = replace(replay_request(result, target.arm, None, None, trusted), locate=False)
    folder, chosen, deadline = out or default_folder("shrink"), request.arms[0], time.monotonic() + budget
    require_unused(folder)
    say(f"shrinking: {target.outcome} in {target.case or 'no case'}, under arm {target.arm}")
    with local_cluster(result.plan.nproc) as cluster, TemporaryDirectory(prefix="collective-truth-") as scratch:
        stack = choose_stack(cluster, request)
        shared = max(stack.sharers(cluster, result.plan.nproc)) > 1
        lab = Lab(
            cluster, stack, request, chosen, target.outcome, bool(target.case), Path(scratch), deadline, target.trial
        )
        shrunk = Shrinker(lab, target, [result.plan.cases[n] for n in result.plan.order(target.trial)], say).run()
    if not shrunk.reproduced:
        return Investigation(shrunk, chosen.inject)
    folder.mkdir(parents=True, exist_ok=True)
    script, backend = folder / "repro.py", backend_for(stack.backend, stack.device)
    overridden = any(record.get("overrides") for trial in result.trials for record in trial.software)
    script.write_text(standalone_script(shrunk.setup, backend, chosen, request.imports, shared, overridden), "utf-8")
    say("running the standalone script")
    for _ in range(1 if chosen.inject else min(lab.repeats, _MOST_SCRIPT_RUNS)):
        ran = run_script(script, shrunk.setup, min(result.plan.timeout, 30), request.unset)
        if ran.outcome == target.outcome:
            break
    says = next((line for line in ran.output.splitlines() if "WRONG" in line), ran.outcome)
    command = perf_command(shrunk.setup, stack.backend)
    return Investigation(shrunk, chosen.inject, script, ran.outcome == target.outcome, says, command)
