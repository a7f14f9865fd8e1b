"""A stored run, or a part of it, as a request to run it again with the same payloads."""

import os
import sys
from dataclasses import replace

from collective_truth.analysis.result import Result
from collective_truth.backends import backend_for
from collective_truth.conductor.resume import request_for, require_consent
from collective_truth.errors import UsageError, require_known
from collective_truth.evidence.origin import StoredPlan, with_values_from_environment
from collective_truth.machine.settings import repeatable_settings
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import Arm, Stress
from collective_truth.plan.request import Request
from collective_truth.records.trial import program_in
from collective_truth.report.document import printable

_MOST_RANKS_FROM_MANY_NODES = 16


def require_own_calls(result: Result) -> None:
    if result.header.watch:
        raise UsageError(f"{result.path} is a watched job's, whose data is not kept. Begin with `stress --like` on it")


def replay_request(
    result: Result, arm: str | None, trial: int | None, case: str | None, trusted: bool, programs: range | None = None
) -> Request:
    require_own_calls(result)
    if result.header.script:
        raise UsageError(f"{result.path} is the run of an upstream script. Repeat it with `upstream run`")
    if len(result.nodes) > 1 and result.plan.nproc > _MOST_RANKS_FROM_MANY_NODES:
        raise UsageError(f"{result.path} ran on {len(result.nodes)} nodes. Give its report's command to your launcher")
    plan = result.plan
    # A soak's repeats are however many it reached. A control that counted as a trial is no repeat.
    repeats = [ran.planned - sum(each.is_control for each in ran.trials) for ran in result.arms]
    arms = tuple(replace(planned, repeats=count) for planned, count in zip(plan.arms, repeats, strict=True))
    if arm is not None:
        require_known("arm", arm, [each.name for each in arms])
        arms = tuple(each for each in arms if each.name == arm)
    if trial is not None:
        arms = tuple(replace(each, first_trial=trial, repeats=1) for each in arms if trial in each.trials)
        if not arms:
            raise UsageError(f"{result.path} has no trial {trial}")
    if programs is not None and (case is not None or not any(each.stress for each in arms)):
        raise UsageError("--program goes with a run that had stress programs, and not with --case")
    arms = tuple(replace(each, stress=None if case else _same_programs(result, each, programs)) for each in arms)
    cases = plan.cases if case is None else tuple(cases_up_to(result, arms[0].first_trial, case))
    inherited = _inherited(result)
    plan = replace(plan, arms=tuple(replace(each, env=inherited | each.env) for each in arms))
    origin = StoredPlan(plan, result.header.origin, result.path)
    plan = origin.with_paths()
    unfamiliar = (replace(a, env={k: v for k, v in a.env.items() if os.environ.get(k) != v}) for a in plan.arms)
    require_consent(replace(plan, arms=tuple(unfamiliar)), trusted)
    if result.header.format == 1:
        print("that run is of 0.1.0, whose reductions had other payloads; only it can repeat those", file=sys.stderr)
    for file in origin.changed:
        print(printable(f"{file} has changed since that run, and is used as it is now"), file=sys.stderr)
    request = replace(
        # Inherited settings belong to the arms now, so that `shrink` can take them away.
        request_for(plan, unset=(*inherited, *origin.borrowed(plan))),
        name=f"replay-{plan.name}",
        arms=with_values_from_environment(plan, "Replay one arm at a time, with --arm").arms,
        first_call=plan.first_call,
        cases=cases,
        seed=plan.seed,
        unsafe=True,
        needs_every_route=True,
        locate=plan.locate and case is None,
        rotate=plan.rotate and case is None,
        required=plan.required if case is None else (parse_case(case).call,),
    )
    request.check()
    return request


def cases_up_to(result: Result, trial: int, case: str) -> list[str]:
    """That case, after those that the trial ran before it, since a fault may need them."""
    order = [result.plan.cases[number] for number in result.plan.order(trial)]
    if case in order:
        return order[: order.index(case) + 1]
    # Controls, stages and the calls at other sizes have cases that are not in the plan.
    failed = {finding.case for finding in result.findings if finding.collective and not finding.place}
    if case in failed or any(broken.case == case for broken in result.breaks):
        return [case]
    raise UsageError(f"{result.path} has no case {case}")


def _same_programs(result: Result, arm: Arm, programs: range | None) -> Stress | None:
    """As many as its trials got to, however long they now take. A fault may need all the calls that came before it."""
    if arm.stress is None:
        return None
    trials = [trial for trial in result.trials if trial.arm == arm.name and trial.number in arm.trials]
    finished = (trial.streamed.programs for trial in trials if trial.streamed)
    broken = (number + 1 for t in trials for b in t.breaks if (number := program_in(b.phase)) is not None)
    if programs is None and (reached := max([*finished, *broken], default=0)):
        programs = range(arm.stress.first_program, reached)
    if programs is None:
        return arm.stress
    return replace(arm.stress, first_program=programs.start, programs=programs.stop, seconds=None, calls=None)


def _inherited(result: Result) -> dict[str, str]:
    """The library settings that reached the run from its shell, less those that only describe its machine."""
    backend = backend_for(result.plan.backend)
    settings = {key.removeprefix("env."): value for key, value in result.fingerprint.items() if key.startswith("env.")}
    ours = {*result.variables, *backend.debug_variables, *backend.debug_file_variables.values()}
    return {name: value for name, value in repeatable_settings(settings).items() if name not in ours}
