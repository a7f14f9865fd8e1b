"""Cold trials of one set-up after another, on a single torchrun, repeated as often as a fault's rarity needs."""

import math
import shutil
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from collective_truth.analysis.effects import path_not_taken
from collective_truth.analysis.result import Result, Trial
from collective_truth.analysis.verdict import load
from collective_truth.conductor.choice import Stack
from collective_truth.conductor.cluster import Cluster
from collective_truth.conductor.session import Launch, Session
from collective_truth.evidence.folder import JOURNAL, Appender, claim, new_header
from collective_truth.plan.cases import NO_CALL, PLAIN_GATHER, Case, parse_case
from collective_truth.plan.faults import parse_injection
from collective_truth.plan.model import Arm, Plan, PlannedCall, Stress
from collective_truth.plan.request import Request
from collective_truth.supervisor.pool import MAX_AHEAD

MISS_CHANCE = 0.005
"""How often one probe may take a failing set-up for a passing one."""
MAX_REPEATS = 300
CALIBRATION_TRIALS = 6
_HANG_SECONDS = 10.0


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Setup:
    case: Case
    nproc: int
    variables: tuple[tuple[str, str], ...]
    earlier: tuple[Case, ...] = ()
    """Calls made first, in the same processes."""
    program: tuple[PlannedCall, ...] = ()
    """How all of those calls are made, where they are a stress program."""
    calls: int = 1
    """The program is made again and again until there have been this many."""
    is_loop: bool = False
    """On the same memory and graphs each time."""

    def with_program(self, program: Sequence[PlannedCall]) -> "Setup":
        *earlier, case = (parse_case(call.case) for call in program)
        return replace(self, case=case, earlier=tuple(earlier), program=tuple(program))

    @property
    def possible(self) -> bool:
        return not any(case.obstacle(self.nproc) for case in (*self.earlier, self.case))

    def with_count(self, count: int) -> "Setup":
        return replace(self, case=replace(self.case, count=count))


def repeats_for(failures: int, trials: int) -> int:
    """Trials that a set-up must pass before it is called passing. Six failures in six do not prove a rate of 1."""
    return math.ceil(math.log(MISS_CHANCE) / math.log1p(-failures / (trials + 1)))


@dataclass
class Lab:
    cluster: Cluster
    stack: Stack
    request: Request
    arm: Arm
    outcome: str
    """wrong, hang or error: a different failure is not the one being shrunk."""
    in_a_case: bool
    scratch: Path
    deadline: float
    next_trial: int
    repeats: int = 1
    trials_run: int = 0
    seconds: float | None = None
    """For which one trial may repeat a program."""

    def through(self, arm: Arm) -> "Lab":
        """The same, by that arm's route and library."""
        way = {name: getattr(arm, name) for name in ("route", "library", "backend", "memory", "process")}
        return replace(self, arm=replace(self.arm, **way), trials_run=0)

    def failures(self, setup: Setup, trials: int, stack: Stack | None = None) -> tuple[int, int]:
        """How many of `trials` cold starts failed in the same way, and how many passed."""
        if time.monotonic() > self.deadline:
            raise OutOfTime
        stack = stack or self.stack
        planted = [spec for spec in self.arm.inject if _fits(spec, setup.nproc)]
        patience = min(self.request.timeout or _HANG_SECONDS, _HANG_SECONDS) if self.outcome == "hang" else None
        arm = replace(self.arm, env=dict(setup.variables), inject=tuple(planted), repeats=trials)
        arm = replace(arm, first_trial=self.next_trial, case_timeout=patience)
        cases = tuple(case.id for case in (*setup.earlier, setup.case))
        stress = Stress(self.seconds, setup.calls, script=setup.program, loops=int(setup.is_loop))
        arm = replace(arm, stress=stress if setup.program else None)
        if setup.program:
            cases = (replace(PLAIN_GATHER, mode=NO_CALL).id,)
        cold = self.request.cold if stack is self.stack else None
        plan = replace(self.request, arms=(arm,), cases=cases, cold=cold).resolve(
            stack.backend, stack.device, setup.nproc
        )
        result = self._run(stack, replace(plan, cases=cases, rotate=False))  # an earlier call may be the very same case
        self.next_trial += trials
        self.trials_run += len(result.trials)
        # A pass counts only if the calls were really made, and by the path that the arm asks for.
        tried = [t for t in result.trials if setup.case.mode == NO_CALL or not path_not_taken(result, arm, t.observed)]
        if setup.program:
            failed = sum(trial.outcome == self.outcome for trial in result.trials if trial.stress.calls or trial.breaks)
            return failed, sum(t.outcome == "pass" and t.stress.calls > 0 and not t.stress.refused for t in tried)
        failed = sum(self._failed(trial, setup.case.id) for trial in result.trials)
        if not self.in_a_case:  # it may lie after the last case
            return failed, sum(trial.outcome == "pass" for trial in tried)
        return failed, sum(trial.passed >> (len(plan.cases) - 1) & 1 for trial in tried)

    def _run(self, stack: Stack, plan: Plan) -> Result:
        """Bare trials: no control, no going on after a break, and the next interpreters always started ahead."""
        folder, header, arm = self.scratch / "probe", new_header(plan), plan.arms[0]
        claim(folder, header)
        with (
            closing(Appender(folder / JOURNAL)) as journal,
            closing(Session(self.cluster, plan, folder, journal, 0)) as session,
        ):
            session.open(header, stack)
            for number in arm.trials:
                launch = Launch("trial", arm.name, number, session.everyone, range(len(plan.cases)), arm.inject)
                session.launch([launch], [arm.name] * MAX_AHEAD)
            session.close_everywhere()
        result = load(folder)
        shutil.rmtree(folder)
        return result

    def _failed(self, trial: Trial, case: str) -> bool:
        if self.outcome == "wrong":
            return any(finding.case == case or not self.in_a_case for finding in trial.findings)
        return any(b.outcome == self.outcome and b.case == (case if self.in_a_case else None) for b in trial.breaks)

    def fails(self, setup: Setup, at_least: int = 1, stack: Stack | None = None) -> bool | None:
        """Stops at the first failure. None where the set-up neither fails so nor passes: it cannot be tried."""
        left, batch, passed = max(self.repeats, at_least) if setup.possible else 0, 1, 0
        while left > 0:
            failures, passes = self.failures(setup, min(batch, left), stack)
            if failures:
                return True
            left, batch, passed = left - batch, min(2 * batch, 8), passed + passes
        return False if passed else None


def _fits(spec: str, nproc: int) -> bool:
    injection = parse_injection(spec)
    return max(injection.rank or 0, injection.source or 0) < nproc
