"""The trials of somebody else's script, judged by what it printed. An outcome here is its claim, not our check."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence

from collective_truth.analysis.launches import LaunchView, launch_views
from collective_truth.analysis.result import Break, Finding, Result, Trial
from collective_truth.analysis.trials import observe
from collective_truth.backends import Backend
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import COPY
from collective_truth.evidence.reader import Evidence, RankLaunch
from collective_truth.evidence.sources import open_source
from collective_truth.records.run import ClaimedWrong, Pin

_CPU_SECONDS = 2.0
_CHARACTERS_PER_SECOND = 5_000_000
_LONGEST_LINE = 200

# Python quotes source lines under warnings and traceback frames. Those hold a script's words, but are not its claim.
_RANK = r"(?:\[rank[0-9]+\]: )?"
_FRAME = rf'{_RANK}  File ".*\n(?:{_RANK}    .*\n)+'
_WARNING = r"(?=.*:[0-9]+: \w{0,60}Warning: )(.*\n)  .*\n"
_QUOTED_SOURCE = re.compile(f"(?m)^(?:{_FRAME}|{_WARNING})")

# `re` has no time limit, so the search runs in a process that the kernel ends.
_SEARCH = """
import json, re, signal, sys
pattern, texts, seconds = json.load(sys.stdin)
signal.setitimer(signal.ITIMER_PROF, seconds)
search = re.compile(pattern, re.MULTILINE).search
json.dump([match and match.span() for match in map(search, texts)], sys.stdout)
"""


def check_pattern(pattern: str) -> None:
    try:
        matches_nothing = re.search(pattern, "")
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"{pattern!r} is not a regular expression: {error}") from None
    if matches_nothing:
        raise UsageError(f"the pattern {pattern!r} matches even when a script prints nothing")


def matching_lines(pattern: str, outputs: Sequence[str]) -> dict[str, str] | None:
    """Each output that matches -> the line of its first match. None if the pattern is broken or too slow."""
    said = {output: _QUOTED_SOURCE.sub(r"\1", output) for output in outputs}
    seconds = _CPU_SECONDS + sum(map(len, said.values())) / _CHARACTERS_PER_SECOND
    question = json.dumps([pattern, list(said.values()), seconds])
    done = subprocess.run([sys.executable, "-I", "-S", "-c", _SEARCH], input=question, capture_output=True, text=True)
    if done.returncode:
        return None
    spans = zip(said.items(), json.loads(done.stdout), strict=True)
    return {output: _line_at(text, span[0]) for (output, text), span in spans if span and span[0] < len(text)}


def _line_at(text: str, position: int) -> str:
    start = max(text.rfind("\n", 0, position) + 1, position - _LONGEST_LINE // 2)
    return text[start : start + _LONGEST_LINE].strip().partition("\n")[0]


Matches = dict[str, str]
"""A rank's whole output -> the line in it that matched."""


def outcome_of(ending: str, says_fail: bool, says_pass: bool) -> str:
    """`ending` is `finished` only if every rank exited with 0."""
    if says_fail:
        return "wrong"
    if ending == "finished":
        return "pass" if says_pass else "error"
    return "missing" if ending == "abandoned" else ending


def script_trials(evidence: Evidence, script: Pin, backend: Backend, problems: list[str]) -> list[Trial]:
    views = launch_views(evidence, problems)
    source = open_source(evidence.path)
    if COPY in source.names and (how := mismatch(source.read(COPY), script.md5, script.sha256)):
        problems.append(f"{COPY} is not the script that this run names: {how}")
    outputs = [_output(part) for view in views for part in view.parts.values()]
    failed, passed = matching_lines(script.fail_pattern, outputs), matching_lines(script.pass_pattern, outputs)
    if failed is None or passed is None:
        problems.append(f"the script's {'fail' if failed is None else 'pass'} pattern is invalid or too slow")
        failed, passed = failed or {}, {}
    by_trial: dict[tuple[str, int], list[LaunchView]] = defaultdict(list)
    for view in views:
        by_trial[view.start.arm, view.start.trial].append(view)
    trials = []
    for (arm, number), launches in by_trial.items():
        trials.append(trial := Trial(arm, number, starts=len(launches)))
        gaps = list(_gaps(launches, evidence.plan.nproc))
        problems += [f"arm {arm}, trial {number}: {gap}" for gap in gaps[:1]]
        _judge(trial, launches, "abandoned" if gaps else launches[0].outcome, failed, passed)
        if not trial.findings and ClaimedWrong(arm, number) in evidence.journal:
            said = "the script printed a failure on some rank, in words that are withheld from the log"
            trial.outcome, trial.findings = "wrong", [Finding(arm, number, 0, "script", ("unexplained",), said)]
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
        if part.software is None or (end.outcome == "finished" and part.software.exit != 0):
            yield f"rank {rank}'s records are incomplete"
        if launch.lost_log_lines(rank):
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
    trial.seconds = max((part.end.seconds for _, part in parts if part.end), default=0)
    trial.outcome = outcome_of(ending, bool(trial.findings), any(_output(part) in passed for _, part in parts))
    if trial.outcome == "error" and ending == "finished":
        message = "the script exited with 0, but its output matches neither pattern"
        trial.breaks = [
            Break(trial.arm, trial.number, "error", "script", None, tuple(launches[0].members), message, {})
        ]
    elif trial.outcome in ("hang", "error"):
        trial.breaks = [launches[0].as_break()]


def describe_script(result: Result) -> None:
    """Notes what qualifies the script's claim."""
    passes = (trial for trial in result.trials if trial.outcome == "pass")
    if unseen := sum(not all(record.started for record in trial.software) for trial in passes):
        result.notes.append(
            f"In {unseen} passing trials the script was not seen to call torch.distributed.init_process_group, "
            "so it may not have used the library named here."
        )


def mismatch(content: bytes, md5: str, sha256: str | None = None) -> str | None:
    """How `content` differs from the script with these hashes; None if it is that script."""

    def fits(candidate: bytes) -> bool:
        found = Pin.of("", candidate)
        return found.md5 == md5 and sha256 in (None, found.sha256)

    if fits(content):
        return None
    found, unix = Pin.of("", content), content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if found.md5 == md5:
        return f"its sha256 is {found.sha256}, not {sha256}"
    variants = (unix, unix + b"\n", unix.removesuffix(b"\n"), unix.replace(b"\n", b"\r\n"))
    hint = "; only the line ends differ" if any(map(fits, variants)) else ""
    return f"its md5 is {found.md5}, not {md5}{hint}"
