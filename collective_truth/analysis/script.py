"""The trials of somebody else's script, judged by what it printed. An outcome here is its claim, not our check."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from collective_truth.analysis.launches import LaunchView, launch_views
from collective_truth.analysis.result import Break, Finding, Result, Trial
from collective_truth.analysis.trials import observe
from collective_truth.backends import Backend
from collective_truth.evidence.reader import Evidence, RankLaunch
from collective_truth.evidence.sources import open_source
from collective_truth.upstream.patterns import matching_lines
from collective_truth.upstream.pins import COPY, mismatch

Matches = dict[str, str]
"""A rank's whole output -> the line in it that matched."""


def outcome_of(ending: str, says_fail: bool, says_pass: bool) -> str:
    """`ending` is `finished` only if every rank exited with 0."""
    if says_fail:
        return "wrong"
    if ending == "finished":
        return "pass" if says_pass else "error"
    return "missing" if ending == "abandoned" else ending


def script_trials(evidence: Evidence, backend: Backend, problems: list[str]) -> list[Trial]:
    script, views = evidence.header["script"], launch_views(evidence, problems)
    source = open_source(evidence.path)
    if COPY in source.names and (how := mismatch(source.read(COPY), script["md5"], script["sha256"])):
        problems.append(f"{COPY} is not the script that this run names: {how}")
    outputs = [_output(part) for view in views for part in view.parts.values()]
    failed, passed = (matching_lines(script[f"{word}_pattern"], outputs) for word in ("fail", "pass"))
    if failed is None or passed is None:
        problems.append(f"the script's {'fail' if failed is None else 'pass'} pattern is invalid or too slow")
        failed, passed = failed or {}, {}
    by_trial: dict[tuple[str, int], list[LaunchView]] = defaultdict(list)
    for view in views:
        by_trial[view.start["arm"], view.start["trial"]].append(view)
    trials = []
    for (arm, number), launches in by_trial.items():
        trials.append(trial := Trial(arm, number, starts=len(launches)))
        gaps = list(_gaps(launches, evidence.plan.nproc))
        problems += [f"arm {arm}, trial {number}: {gap}" for gap in gaps[:1]]
        _judge(trial, launches, "abandoned" if gaps else launches[0].outcome, failed, passed)
        trial.observed = observe(backend, trial, launches)
    return trials


def _output(part: RankLaunch) -> str:
    return part.logs.get("output", "")


def _gaps(launches: Sequence[LaunchView], world: int) -> Iterator[str]:
    """A lost line may have been the one that said "failed"."""
    launch = launches[0]
    if len(launches) > 1 or len(launch.members) != world:
        yield "it was not recorded once by every rank"
    for rank, end in launch.ends.items():
        part = launch.parts[rank]
        if part.software is None or (end["outcome"] == "finished" and part.software.get("exit") != 0):
            yield f"rank {rank}'s records are incomplete"
        if any(part.logs.get(stream, "").count("\n") < lines for stream, lines in end["logs"].items()):
            yield f"rank {rank}'s log has lost lines"


def _judge(trial: Trial, launches: Sequence[LaunchView], ending: str, failed: Matches, passed: Matches) -> None:
    parts = [(rank, part) for launch in launches for rank, part in sorted(launch.parts.items())]
    trial.findings = [
        Finding(trial.arm, trial.number, rank, "script", ("unexplained",), f"the script printed: {line}")
        for rank, part in parts
        if (line := failed.get(_output(part))) is not None
    ]
    trial.firings = [firing for launch in launches for firing in launch.firings]
    trial.software = [part.software for _, part in parts if part.software]
    trial.seconds = max((part.end["seconds"] for _, part in parts if part.end), default=0)
    trial.outcome = outcome_of(ending, bool(trial.findings), any(_output(part) in passed for _, part in parts))
    if trial.outcome == "error" and ending == "finished":
        message = "the script exited with 0, but its output matches neither pattern"
        trial.breaks = [
            Break(trial.arm, trial.number, "error", "script", None, tuple(launches[0].members), message, {})
        ]
    elif trial.outcome in ("hang", "error"):
        trial.breaks = [launches[0].as_break()]


def describe_script(result: Result) -> None:
    """Adds to the header what the ranks recorded as mapped, and notes what qualifies the script's claim."""
    mapped = {what for trial in result.trials for record in trial.software for what in record.get("mapped", ())}
    result.header = {**result.header, "script": {**result.header["script"], "mapped": sorted(mapped)}}
    passes = (trial for trial in result.trials if trial.outcome == "pass")
    if unseen := sum(not all(record.get("started") for record in trial.software) for trial in passes):
        result.notes.append(
            f"In {unseen} passing trials the script was not seen to call torch.distributed.init_process_group, "
            "so it may not have used the library named here."
        )
