"""Fits a plan's routes and libraries to the machine. Each library is first loaded in a process that may crash."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from collective_truth.backends import backend_for
from collective_truth.conductor.choice import Stack, plan_for
from collective_truth.conductor.cluster import Cluster
from collective_truth.errors import UsageError
from collective_truth.plan.model import C_ROUTE, DEFAULT_ROUTE, PER_NODE, PER_RANK, Arm, Plan
from collective_truth.plan.request import Request
from collective_truth.plan.stress import LOOP_EVERY
from collective_truth.records.messages import Refusal, Survey
from collective_truth.records.trial import Build, Probed

_SHARES_A_DEVICE_FROM = (2, 30, 0)
_MOST_ON_ONE_DEVICE = 8
"""Ranks of one process. More would have to share streams."""


class _Loading(NamedTuple):
    library: str | None
    loader: tuple[tuple[str, str], ...]
    """The arm's variables that decide which files are found."""

    @staticmethod
    def of(arm: Arm) -> "_Loading":
        return _Loading(arm.library, tuple(pair for pair in arm.env.items() if pair[0].startswith("LD_")))


class Routing:
    def __init__(self, cluster: Cluster, stack: Stack, request: Request, world: int) -> None:
        self._cluster, self._stack, self._request, self._world = cluster, stack, request, world
        self._sharers = 1 if stack.device == "cpu" else max(stack.sharers(cluster, world))
        self._loaded = cache(lambda loading: self._ask((C_ROUTE,), (), loading))

    def _ask(self, routes: tuple[str, ...], cases: tuple[str, ...], loading: _Loading) -> Probed:
        request, stack = self._request, self._stack
        cold, timeout = "exec" if request.cold == "exec" else None, request.timeout or 0
        question = Survey(stack.backend, stack.device, request.imports, cold, request.unset, timeout, routes)
        question.library, question.env = loading.library, dict(loading.loader)
        question.cases, question.world = cases, self._world
        # Every node, since each may have another file at that path.
        firsts = [node.ranks[0] for node in stack.nodes(self._cluster, self._world)]
        answers = dict(self._cluster.ask(dict.fromkeys(firsts, question)))
        for rank, answer in sorted(answers.items()):
            if isinstance(answer, Refusal):
                raise UsageError(f"rank {rank}: {answer.reason}" if len(firsts) > 1 else answer.reason)
        found = [answer for answer in answers.values() if isinstance(answer, Probed)]
        if len({answer.build for answer in found}) > 1 and loading.library:
            raise UsageError(f"the nodes have different files at {loading.library}")
        return max(found, key=lambda answer: len(answer.lacking))

    def lacking(self, routes: tuple[str, ...], cases: tuple[str, ...] = ()) -> dict[str, str]:
        return self._ask(routes, cases, _Loading(None, ())).lacking if routes else {}

    def plan(self) -> Plan:
        """Without the routes that the machine lacks, and with every choice of the c route made."""
        request, place = self._request, (self._stack.backend, self._stack.device, self._world)
        plan = plan_for(request, *place)
        others = tuple(dict.fromkeys(arm.route for arm in plan.arms if arm.route != DEFAULT_ROUTE and not arm.library))
        if lacking := self.lacking(others, plan.cases):
            if request.needs_every_route or all(arm.route in lacking and not arm.library for arm in plan.arms):
                raise UsageError("; ".join(f"route {route} is skipped: {why}" for route, why in lacking.items()))
            plan = plan_for(replace(request, skipped_routes=lacking), *place)
        return replace(plan, arms=tuple(map(self.fitted, plan.arms)))

    def build(self, arm: Arm) -> Build:
        found = self._loaded(_Loading.of(arm))
        if found.build is None:
            raise UsageError(found.lacking[C_ROUTE])
        return found.build

    def fitted(self, arm: Arm) -> Arm:
        if arm.route != C_ROUTE:
            return arm
        build, sharers = self.build(arm), self._sharers
        obstacle = None
        if build.backend == "flagcx":
            obstacle = "FlagCX needs a process for each rank"
        elif sharers > 1 and (build.backend != "nccl" or build.version < _SHARES_A_DEVICE_FROM):
            obstacle = f"they share a GPU, which needs NCCL 2.30 or later, and this is {build.number}"
        elif sharers > _MOST_ON_ONE_DEVICE:
            obstacle = f"at most {_MOST_ON_ONE_DEVICE} can share a GPU"
        if arm.process == PER_NODE and obstacle:
            raise UsageError(f"the ranks of arm {arm.name} cannot be in one process: {obstacle}")
        process = arm.process or (PER_NODE if sharers > 1 and not obstacle else PER_RANK)
        # Processes that share a GPU take turns on it, and are too slow for a loop to get round.
        if arm.stress and arm.is_for_stress and not arm.backend and (sharers == 1 or process == PER_NODE):
            arm = replace(arm, stress=replace(arm.stress, loops=LOOP_EVERY))
        env = {**backend_for(build.backend).memory_switches.get(arm.memory, {}), **arm.env}
        return replace(arm, env=env, backend=build.backend, process=process, init="eager")
