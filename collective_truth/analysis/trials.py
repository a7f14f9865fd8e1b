"""A trial's outcome, from its launches."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from collective_truth.analysis.launches import LaunchView
from collective_truth.analysis.result import Break, Trial
from collective_truth.backends import Backend
from collective_truth.backends.observed import Observed
from collective_truth.evidence.spans import from_mask
from collective_truth.plan.model import Plan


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
        elif launch.outcome != "finished":
            trial.breaks.append(launch.as_break())
            _add(trial, launch)
        elif gaps := launch.gaps():
            problems.append(f"{place}: {gaps[0]}")
        elif launch.start["attempt"] > 0:
            _add(trial, launch)
        else:
            whole.append(launch)
    # A resumed run repeats a trial whose records had not all reached rank 0. It counts once.
    if len({launch.name.partition(".")[0] for launch in whole}) < len(whole):
        problems.append(f"{place} was recorded twice")
    if whole:
        _add(trial, whole[0])
    trial.passed &= ~trial.wrong
    if any(launch.says_wrong for launch in launches):
        trial.outcome = "wrong"
    elif trial.breaks:
        trial.outcome = "hang" if any(broken.outcome == "hang" for broken in trial.breaks) else "error"
    elif whole:
        trial.outcome = "pass" if trial.nbytes > 0 and trial.passed else "empty"
    return trial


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
    trial.nbytes += sum(end["bytes"] for end in launch.ends.values())
    trial.seconds += max(end["seconds"] for end in launch.ends.values())
    for masks, word in ((trial.unsupported, "unsupported"), (trial.skipped, "skipped")):
        for reason, mask in launch.by_reason(word).items():
            masks[reason] = masks.get(reason, 0) | mask
    for rank, part in launch.parts.items():
        trial.digests |= {(record["case"], rank): record["digest"] for record in part.digest}
        trial.software += [part.software] if part.software else []


def observe(backend: Backend, trial: Trial, launches: Sequence[LaunchView]) -> Observed:
    """What the trial's own logs say."""
    parts = [part for launch in launches for _, part in sorted(launch.parts.items())]
    observed = backend.read_log("".join(text for part in parts for text in part.logs.values()))
    asked = next(iter(trial.software), {})
    return replace(observed, **{name: asked[name] for name in ("library", "channels") if name in asked})
