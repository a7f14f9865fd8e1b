"""The whole of `shrink`: choosing a failure, reducing it, and writing and running its script."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from collective_truth.analysis.result import Result
from collective_truth.backends import backend_for
from collective_truth.conductor.choice import choose_stack
from collective_truth.conductor.launchers import local_cluster
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import default_folder, require_unused
from collective_truth.narrow.lab import Lab, OutOfTime
from collective_truth.narrow.replay import replay_request
from collective_truth.narrow.shrink import ProgramShrinker, Shrinker, Shrunk, choose_target
from collective_truth.narrow.standalone import perf_command, run_script, standalone_script
from collective_truth.plan.request import Request

_MOST_SCRIPT_RUNS = 5


@dataclass(frozen=True)
class Investigation:
    shrunk: Shrunk
    injected: tuple[str, ...]
    script: Path | None = None
    script_fails: bool | None = None
    script_says: str = ""
    perf_command: str | None = None
    function: str | None = None
    """The user's own, where the failing call went to one."""
    fails_without_function: bool | None = None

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
    trial = next(each for each in result.trials if (each.arm, each.number) == (target.arm, target.trial))
    if target.program is not None and not (trial.streamed and chosen.stress):
        raise UsageError(f"{result.path} has lost the record of what its programs were drawn from. Use `replay` first")
    where = target.case or ("no case" if target.program is None else f"program {target.program}")
    say(f"shrinking: {target.outcome} in {where}, under arm {target.arm}")
    with local_cluster(result.plan.nproc) as cluster, TemporaryDirectory(prefix="collective-truth-") as scratch:
        stack = choose_stack(cluster, request)
        shared = max(stack.sharers(cluster, result.plan.nproc)) > 1
        lab = Lab(
            cluster, stack, request, chosen, target.outcome, bool(target.case), Path(scratch), deadline, target.trial
        )
        if target.program is None:
            shrunk = Shrinker(lab, target, [result.plan.cases[n] for n in result.plan.order(target.trial)], say).run()
        else:
            shrunk = ProgramShrinker(lab, target, trial, result.plan, say).run()
        made = (shrunk.setup.case, *(shrunk.setup.earlier if shrunk.setup.program else ()))
        own = (result.function_in(target.arm, each.id) for each in made if target.case or shrunk.setup.program)
        function = next(filter(None, own), None) if shrunk.reproduced else None
        fails_without = _try_without_function(lab, shrunk, say) if function else None
    if not shrunk.reproduced:
        return Investigation(shrunk, chosen.inject)
    folder.mkdir(parents=True, exist_ok=True)
    script, backend = folder / "repro.py", backend_for(stack.backend, stack.device)
    overridden = any(record.overrides for record in result.software)
    script.write_text(standalone_script(shrunk.setup, backend, chosen, request.imports, shared, overridden), "utf-8")
    say("running the standalone script")
    patience = min(result.plan.timeout, 30) + (3 * (lab.seconds or 0) if shrunk.setup.calls > 1 else 0)
    for _ in range(1 if chosen.inject else min(lab.repeats, _MOST_SCRIPT_RUNS)):
        ran = run_script(script, shrunk.setup, patience, request.unset)
        if ran.outcome == target.outcome:
            break
    says = next((line for line in ran.output.splitlines() if "WRONG" in line), ran.outcome)
    command = None if function and not fails_without else perf_command(shrunk.setup, stack.backend)
    fails = ran.outcome == target.outcome
    return Investigation(shrunk, chosen.inject, script, fails, says, command, function, fails_without)


def _try_without_function(lab: Lab, shrunk: Shrunk, say: Callable[[str], None]) -> bool | None:
    """Whether the library fails by itself. Until now every probe went through the function, that of Gloo too."""
    say("trying it with torch's own call")
    bare, fails = replace(lab, request=replace(lab.request, imports=())), None
    asked_of_gloo, shrunk.fails_on_gloo = shrunk.fails_on_gloo is not None, None
    with suppress(OutOfTime):
        fails = bare.fails(shrunk.setup)
        if lab.stack.backend == "gloo":
            shrunk.fails_on_gloo = fails
        elif asked_of_gloo:
            shrunk.fails_on_gloo = bare.fails(
                shrunk.setup, stack=choose_stack(lab.cluster, Request(backends=("gloo",)))
            )
    shrunk.trials = bare.trials_run
    return fails
