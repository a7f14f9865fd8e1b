"""The whole of `shrink`: choosing a failure, reducing it, and writing and running its script."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from collective_truth.analysis.blame import Way, build_names
from collective_truth.analysis.result import Result
from collective_truth.backends import backend_for
from collective_truth.conductor.choice import choose_stack
from collective_truth.conductor.launchers import local_cluster
from collective_truth.conductor.routing import Routing
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import default_folder, require_unused
from collective_truth.narrow.lab import Lab, OutOfTime
from collective_truth.narrow.replay import replay_request
from collective_truth.narrow.shrink import Shrunk, choose_target, shrinker_for
from collective_truth.narrow.spelling import can_spell
from collective_truth.narrow.standalone import perf_command, run_script, standalone_script
from collective_truth.plan.model import C_ROUTE, DEFAULT_MEMORY, DEFAULT_ROUTE, PER_RANK, Arm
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
    builds = list(_other_builds(result, target.arm, trusted))
    where = target.case or ("no case" if target.program is None else f"program {target.program}")
    say(f"shrinking: {target.outcome} in {where}, under arm {target.arm}")
    with local_cluster(result.plan.nproc) as cluster, TemporaryDirectory(prefix="collective-truth-") as scratch:
        stack = choose_stack(cluster, request)
        shared = max(stack.sharers(cluster, result.plan.nproc)) > 1
        routing = Routing(cluster, stack, request, result.plan.nproc)
        chosen = routing.fitted(chosen)
        lab = Lab(
            cluster, stack, request, chosen, target.outcome, bool(target.case), Path(scratch), deadline, target.trial
        )
        own_functions = result.functions and chosen.route == DEFAULT_ROUTE  # which are neither torch nor the library
        ways = (
            [] if own_functions or chosen.inject else _ways(routing, chosen, builds, backend_for(stack.backend).title)
        )
        shrunk = shrinker_for(result, target, lab, say).run(ways)
        made = (shrunk.setup.case, *(shrunk.setup.earlier if shrunk.setup.program else ()))
        own = (result.function_in(target.arm, each.id) for each in made if target.case or shrunk.setup.program)
        function = next(filter(None, own), None) if shrunk.reproduced else None
        fails_without = _try_without_function(lab, shrunk, say) if function else None
    if not shrunk.reproduced:
        return Investigation(shrunk, chosen.inject)
    folder.mkdir(parents=True, exist_ok=True)
    script, backend = folder / "repro.py", backend_for(chosen.backend or stack.backend, stack.device)
    # A third party's route has no text of its own, and may well make the calls that torch does.
    scripted = chosen if can_spell(chosen.route) else replace(chosen, route=DEFAULT_ROUTE)
    overridden = chosen.route == DEFAULT_ROUTE and any(record.overrides for record in result.software)
    fnuz = any(record.fnuz for trial in result.trials if trial.arm == chosen.name for record in trial.software)
    text = standalone_script(shrunk.setup, backend, scripted, request.imports, shared, overridden, fnuz)
    script.write_text(text, "utf-8")
    say("running the standalone script")
    patience = min(result.plan.timeout, 30) + (3 * (lab.seconds or 0) if shrunk.setup.calls > 1 else 0)
    for _ in range(1 if chosen.inject else min(lab.repeats, _MOST_SCRIPT_RUNS)):
        ran = run_script(script, shrunk.setup, patience, request.unset)
        if ran.outcome == target.outcome:
            break
    says = next((line for line in ran.output.splitlines() if "WRONG" in line), ran.outcome)
    above_the_library = (function and not fails_without) or any(each.at_fault == "torch" for each in shrunk.elsewhere)
    command = None if above_the_library else perf_command(shrunk.setup, backend.name, chosen)
    fails = ran.outcome == target.outcome
    return Investigation(shrunk, chosen.inject, script, fails, says, command, function, fails_without)


def _other_builds(result: Result, arm: str, trusted: bool) -> Iterator[str]:
    """Those of the run's other arms that are still here, and that the user allows."""
    names = {each.library: each.name for each in result.plan.arms if each.library != result.plan.arm(arm).library}
    for name in (name for library, name in names.items() if library):
        with suppress(UsageError):
            yield str(replay_request(result, name, None, None, trusted).arms[0].library)


def _ways(routing: Routing, own: Arm, builds: Sequence[str], title: str) -> list[tuple[Way, Arm]]:
    """The arm's own, then torch's library by the other routes, then the other builds. `title` is torch's library."""
    plain = replace(own, library=None, backend=None, memory=DEFAULT_MEMORY, process=None)
    through_c = replace(own, route=C_ROUTE, process=own.process or PER_RANK)
    arms, names = [], {"": (title, "")}
    for arm in (own, replace(plain, route=DEFAULT_ROUTE), through_c, *(replace(through_c, library=b) for b in builds)):
        key = ""
        with suppress(UsageError):  # torch's own library may have no C API
            build = routing.build(arm)
            key = build.sha256
            names.setdefault(key, (f"{backend_for(build.backend).title} {build.number}", arm.library or "torch's"))
        with suppress(UsageError):
            arms.append((routing.fitted(arm), key))
    named = build_names(names)
    return list({Way.of(arm, named[key]): arm for arm, key in arms}.items())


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
