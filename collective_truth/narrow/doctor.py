"""For someone whose model gives garbage across GPUs: is it the communication, and does a known switch avoid it?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from collective_truth.analysis.result import ArmResult, Break, Result, chance_of_no_failure
from collective_truth.backends import backend_for
from collective_truth.conductor.choice import candidates, choose_stack, local_ranks, plan_for
from collective_truth.conductor.launchers import local_cluster
from collective_truth.conductor.progress import Progress
from collective_truth.conductor.sweep import Sweep
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import FIRST_OF_DOCTOR, require_unused
from collective_truth.plan.model import DEFAULT_START_TIMEOUT, HUNG_EARLIER, Arm, Stress
from collective_truth.plan.request import Request
from collective_truth.plan.suites import serving_cases
from collective_truth.records.trial import program_in

TRIALS = 8
SIGNIFICANCE = 0.01
_MOST_TRIALS = 120
TIMEOUT = 30.0
_STRESS = Stress(seconds=0.3, brief=True)
"""In each trial."""


@dataclass
class Diagnosis:
    folder: Path
    first: Result | None = None
    obstacle: str | None = None
    comparisons: list[Result] = field(default_factory=list)

    @staticmethod
    def of(runs: Sequence[Result]) -> "Diagnosis":
        """From its folder's runs: it rests on nothing else."""
        return Diagnosis(runs[0].path.parent, runs[0], comparisons=list(runs[1:]))

    @property
    def runs(self) -> list[Result]:
        return [self.first, *self.comparisons] if self.first else []

    @property
    def workaround(self) -> Mapping[str, str] | None:
        duels = (run for run in self.comparisons if run.plan.name.startswith("doctor-confirm") and not run.stopped)
        return next((duel.arms[1].arm.env for duel in duels if _supports_switch(duel)), None)

    @property
    def verdict(self) -> str:
        verdicts = [result.verdict for result in self.runs]
        return "corrupt" if "corrupt" in verdicts else verdicts[0] if verdicts else "inconclusive"

    @property
    def hang(self) -> Break | None:
        """One that is the communication's: a slow import of torch is not."""
        breaks = self.first.breaks if self.first else []
        return next((b for b in breaks if b.outcome == "hang" and b.phase not in ("start", "import")), None)


def failed(arm: ArmResult) -> int:
    return arm.ran - arm.counts["pass"]


def _failed_in_programs(result: Result) -> bool:
    return bool(result.stress.wrong) or any(program_in(broken.phase) is not None for broken in result.breaks)


def examine(
    request: Request, more_switches: Sequence[Mapping[str, str]], folder: Path, progress: Progress
) -> Diagnosis:
    require_unused(folder)
    diagnosis = Diagnosis(folder)
    try:
        # No falling back to Gloo: where torch was built for a GPU, only the GPU's library answers the question.
        request = replace(request, backends=tuple(candidates(request)[:1]))
        nproc = local_ranks(request)
    except UsageError as missing:
        return replace(diagnosis, obstacle=str(missing))
    if nproc < 2:
        return replace(diagnosis, obstacle="one rank communicates with nobody")
    request = replace(request, cases=tuple(case.id for case in serving_cases()), locate=False)
    if request.timeout is None:
        request = replace(request, timeout=TIMEOUT, start_timeout=DEFAULT_START_TIMEOUT)
    request.resolved_arms(nproc)
    with local_cluster(nproc) as cluster:
        try:
            stack = choose_stack(cluster, request)
        except UsageError as missing:
            return replace(diagnosis, obstacle=str(missing))

        def run(name: str, switches: Sequence[Mapping[str, str]], trials: int) -> Result:
            # Once a hang is the answer, the full timeout is not spent on it again.
            patience = max(1.0, (request.timeout or TIMEOUT) / 10) if diagnosis.hang else None
            arms = [
                Arm(
                    " ".join(map("=".join, switch.items())) or FIRST_OF_DOCTOR,
                    trials,
                    dict(switch),
                    case_timeout=patience,
                )
                for switch in switches
            ]
            if not diagnosis.first or _failed_in_programs(diagnosis.first):
                arms = [replace(arm, stress=_STRESS) for arm in arms]
            plan = plan_for(
                replace(request, name=f"doctor-{name}", arms=tuple(arms)), stack.backend, stack.device, nproc
            )
            return Sweep(cluster, stack, plan, progress, until_hang=not name.startswith("confirm")).run(folder / name)

        diagnosis.first = first = run(FIRST_OF_DOCTOR, [{}], TRIALS)
        if first.stopped or not failed(first.arms[0]):
            return diagnosis
        if hang := diagnosis.hang:
            progress.say("communication hangs" + (". Looking for a switch that avoids it" if hang.case else ""))
            if not first.findings and hang.case is None and not _failed_in_programs(first):
                return diagnosis  # a start may be slow, so each switch would take the whole timeout
            if not first.findings and hang.case:
                order = [first.plan.cases[number] for number in first.plan.order(hang.trial)]
                request = replace(request, cases=tuple(order[: order.index(str(hang.case)) + 1]), rotate=False)
        rarity = first.arms[0].ran / failed(first.arms[0])
        known = {tuple(s.items()): s for s in (*more_switches, *backend_for(stack.backend).safe_switches)}
        if not known:
            return diagnosis
        diagnosis.comparisons.append(screen := run("screen", list(known.values()), math.ceil(2 * rarity)))
        promising = [switch for switch, arm in zip(known.values(), screen.arms, strict=True) if not failed(arm)]
        for number, switch in enumerate(() if screen.stopped else promising):
            # Fresh trials, in turns with the baseline: the screen chose this switch, so it cannot also vouch for it.
            duel = run(
                f"confirm-{number}",
                [{}, switch],
                min(_MOST_TRIALS, math.ceil(TRIALS * rarity * (1 if rarity == 1 else 1.5))),
            )
            diagnosis.comparisons.append(duel)
            if duel.stopped or _supports_switch(duel):
                break
    return diagnosis


def _supports_switch(duel: Result) -> bool:
    baseline, switched = duel.arms
    proven = bool(duel.controls) and all(control.caught for control in duel.controls)
    # A switch under which the failing call is merely refused has mended nothing.
    failing = {finding.case for finding in duel.findings} | {broken.case for broken in duel.breaks}
    needed = sum(1 << number for number, case in enumerate(duel.plan.cases) if case in failing)
    whole = switched.counts["pass"] == switched.planned and all(t.passed & needed == needed for t in switched.trials)
    spared = sum(trial.outcome == "pass" and HUNG_EARLIER in trial.skipped for trial in baseline.trials)
    chance = chance_of_no_failure(failed(baseline), baseline.ran - spared, switched.ran)
    return proven and whole and chance < SIGNIFICANCE
