"""A stored run, or a part of it, as a request to run it again with the same payloads."""

from dataclasses import replace

from collective_truth.analysis.result import Result
from collective_truth.errors import UsageError, require_known
from collective_truth.launch.resume import request_for, with_local_paths
from collective_truth.narrow.consent import require_consent
from collective_truth.plan.request import Request

_MOST_RANKS_FROM_MANY_NODES = 16


def replay_request(result: Result, arm: str | None, trial: int | None, case: str | None, trusted: bool) -> Request:
    if "script" in result.header:
        raise UsageError(f"{result.path} is the run of an upstream script. Repeat it with `upstream run`")
    if len(result.nodes) > 1 and result.plan.nproc > _MOST_RANKS_FROM_MANY_NODES:
        raise UsageError(f"{result.path} ran on {len(result.nodes)} nodes. Give its report's command to your launcher")
    plan = with_local_paths(result.plan)
    # A soak's repeats are however many it reached.
    arms = tuple(replace(planned, repeats=ran.planned) for planned, ran in zip(plan.arms, result.arms, strict=True))
    if arm is not None:
        require_known("arm", arm, [each.name for each in arms])
        arms = tuple(each for each in arms if each.name == arm)
    if trial is not None:
        arms = tuple(replace(each, first_trial=trial, repeats=1) for each in arms if trial in each.trials)
        if not arms:
            raise UsageError(f"{result.path} has no trial {trial}")
    if case is not None and case not in plan.cases:
        raise UsageError(f"{result.path} has no case {case}")
    require_consent(replace(plan, arms=arms), trusted)
    cases = plan.cases if case is None else (case,)
    request = replace(
        request_for(plan), name=f"replay-{plan.name}", arms=arms, cases=cases, seed=plan.seed, unsafe=True
    )
    request = replace(request, locate=plan.locate and case is None)
    request.check()
    return request
