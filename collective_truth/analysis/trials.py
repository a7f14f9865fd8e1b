"""The outcomes of trials, from their launches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from collective_truth.analysis.launches import LaunchView
from collective_truth.analysis.result import Break, StressTotals, Trial
from collective_truth.backends import Backend
from collective_truth.backends.base import Observed
from collective_truth.plan.model import Plan, Stress
from collective_truth.records.spans import from_mask


def judge_trial(plan: Plan, arm: str, number: int, launches: Sequence[LaunchView], problems: list[str]) -> Trial:
    trial, place = Trial(arm, number), f"arm {arm}, trial {number}"
    whole = []
    for launch in launches:
        trial.findings += launch.findings
        trial.firings += launch.firings
        trial.discounted += launch.discounted
        if launch.outcome == "abandoned" or len(launch.members) != plan.nproc:
            trial.abandoned += 1
            trial.wrong |= launch.wrong
            if launch.discounted:
                problems.append(f"{place}: an output was wrong as the run was cut off, and that may not be the cause")
        elif launch.outcome != "finished":
            trial.breaks.append(launch.as_break())
            _add(trial, launch)
        elif gap := next(launch.gaps(), None):
            problems.append(f"{place}: {gap}")
        elif launch.start.attempt > 0:
            _add(trial, launch)
        else:
            whole.append(launch)
    # A resumed run repeats a trial whose records had not all reached rank 0. It counts once.
    if len({launch.name.partition(".")[0] for launch in whole}) < len(whole):
        problems.append(f"{place} was recorded twice")
    if whole:
        _add(trial, whole[0])
    trial.passed &= ~trial.wrong
    if stress := next((each.stress_in(number) for each in plan.arms if each.name == arm), None):
        _add_stress(trial, stress, launches, whole[:1], problems)
    if any(launch.says_wrong for launch in launches):
        trial.outcome = "wrong"
    elif trial.breaks:
        trial.outcome = "hang" if any(broken.outcome == "hang" for broken in trial.breaks) else "error"
    elif whole:
        trial.outcome = "pass" if trial.nbytes + trial.stress.bytes > 0 and trial.passed else "empty"
    return trial


def _add_stress(
    trial: Trial, stress: Stress, launches: Sequence[LaunchView], whole: Sequence[LaunchView], problems: list[str]
) -> None:
    """A trial that was resumed makes the same calls again, so only one launch counts."""
    place = f"arm {trial.arm}, trial {trial.number}"
    streams = [launch.streamed for launch in launches if launch.streamed]
    if records := max(streams, key=lambda each: (any(r.wrong for r in each), each[0].calls), default=None):
        trial.stress, trial.streamed = StressTotals.of_ranks(records, stress.first_program), records[0]
    stopped_at_a_finding = not stress.keep_going and any(launch.says_wrong for launch in launches)
    for launch in () if stopped_at_a_finding else whole:
        if len(launch.streamed) < len(launch.members):
            problems.append(f"{place}: the records of its stress programs are missing")
        elif not trial.stress.calls and not stress.brief:
            problems.append(f"{place}: no call of its stress programs was checked")
    if any(r.caught < r.planted or (r.bytes and not r.planted) for each in streams for r in each):
        problems.append(f"{place}: a control among its stress programs was missed")


def disbelieve_refusals(plan: Plan, trials: Sequence[Trial]) -> None:
    """A case that an arm checked in one trial is supported, so its refusal in another is an error."""
    checked: dict[str, int] = defaultdict(int)
    for trial in trials:
        checked[trial.arm] |= trial.passed | trial.wrong
    for trial in trials:
        for reason, refused in trial.unsupported.items():
            for number in from_mask(refused & checked[trial.arm])[:1]:
                message, everyone = f"it was refused ({reason}), but checked in another trial", tuple(range(plan.nproc))
                trial.breaks.append(
                    Break(trial.arm, trial.number, "error", "case", plan.cases[number], everyone, message, {}, message)
                )
                trial.outcome = "error" if trial.outcome in ("pass", "empty") else trial.outcome
        masks = {reason: refused & ~checked[trial.arm] for reason, refused in trial.unsupported.items()}
        trial.unsupported = {reason: mask for reason, mask in masks.items() if mask}


def _add(trial: Trial, launch: LaunchView) -> None:
    trial.starts += 1
    trial.passed |= launch.passed
    trial.wrong |= launch.wrong
    trial.nbytes += sum(end.bytes for end in launch.ends.values())
    trial.seconds += max(end.seconds for end in launch.ends.values())
    for masks, word in ((trial.unsupported, "unsupported"), (trial.skipped, "skipped")):
        for reason, mask in launch.by_reason(word).items():
            masks[reason] = masks.get(reason, 0) | mask
    for rank, part in launch.parts.items():
        trial.digests |= {(record.case, rank): record.digest for record in part.digests}
        trial.software += [part.software] if part.software else []


def observe(backend: Backend, trial: Trial, launches: Sequence[LaunchView]) -> Observed:
    """What the trial's own logs say."""
    parts = [part for launch in launches for _, part in sorted(launch.parts.items())]
    observed = backend.read_log("".join(text for part in parts for text in part.logs.values()))
    asked = next((record for record in trial.software if record.library), None)
    if asked is None:
        return observed
    said = {name: value for name in ("library", "version", "channels") if (value := getattr(asked, name))}
    return replace(observed, **said)
