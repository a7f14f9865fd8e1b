"""What the launches that follow a failing trial add to it: its stages, and its failing cases at other sizes."""

from collections.abc import Iterator, Sequence

from collective_truth.analysis.launches import LaunchView
from collective_truth.analysis.result import ArmResult, Finding, Trial
from collective_truth.plan.model import Plan
from collective_truth.plan.stress import at_other_sizes, draws_any_size
from collective_truth.records.spans import from_mask


def other_sizes_owed(plan: Plan, arm: ArmResult) -> tuple[list[str], list[str]]:
    """The cases that show how far an arm's faults reach: for its wrong cases, and for those that hung or failed.

    Stress makes one isolated call of each kind, and leaves the other sizes to its programs. Those must keep off
    a known fault, so only these cases tell a baseline where the fault ends, and whether it has spread.
    """
    stress = arm.arm.stress
    if not stress or not draws_any_size(stress):
        return [], []
    planned = set(plan.cases)
    wrong = {plan.cases[number] for trial in arm.trials for number in from_mask(trial.wrong)}
    broken = {each.case for trial in arm.trials for each in trial.breaks if each.case and each.case in planned}
    of_wrong = at_other_sizes(sorted(wrong), plan.nproc)
    of_broken = at_other_sizes(sorted(broken - wrong), plan.nproc)
    taken = planned.union(of_wrong)
    return [case for case in of_wrong if case not in planned], [case for case in of_broken if case not in taken]


def add_stages(trials: Sequence[Trial], stages: Sequence[LaunchView]) -> None:
    """A stage repeats a failing call to place the blame. Damage to any other collective is a finding of its own."""
    already_wrong = {(finding.arm, finding.collective) for trial in trials for finding in trial.findings}
    for trial, stage in _with_their_trials(stages, trials):
        _add_findings(trial, [each for each in stage.findings if (each.arm, each.collective) not in already_wrong])


def add_other_sizes(trials: Sequence[Trial], launches: Sequence[LaunchView]) -> None:
    """Their findings, hangs and errors become those of the trial that they followed, which had failed already."""
    for trial, launch in _with_their_trials(launches, trials):
        for word in ("skipped", "unsupported"):
            for mask in launch.by_reason(word).values():
                trial.other_sizes |= {launch.cases[number]: word for number in from_mask(mask)}
        trial.other_sizes |= {launch.cases[number]: "pass" for number in from_mask(launch.passed)}
        if launch.outcome in ("hang", "error"):
            broken = launch.as_break()
            trial.breaks.append(broken)
            if broken.case:
                trial.other_sizes[broken.case] = "broke"
        _add_findings(trial, launch.findings)
        trial.other_sizes |= {finding.case: "wrong" for finding in launch.findings if finding.collective}


def _add_findings(trial: Trial, findings: Sequence[Finding]) -> None:
    if findings:
        trial.findings += findings
        trial.outcome = "wrong"


def _with_their_trials(launches: Sequence[LaunchView], trials: Sequence[Trial]) -> Iterator[tuple[Trial, LaunchView]]:
    """A launch is left out if the records of its trial are lost, which is a doubt already."""
    by_place = {(trial.arm, trial.number): trial for trial in trials}
    for launch in launches:
        if trial := by_place.get((launch.start.arm, launch.start.trial)):
            yield trial, launch
