"""What a report says of a run of somebody else's script."""

from collections import defaultdict
from collections.abc import Iterator

from collective_truth.analysis.result import Finding, Result
from collective_truth.report import words
from collective_truth.report.document import Section, bullets


def script_headline(result: Result, starts: str) -> str:
    script, wrong = result.header["script"], sum(arm.counts["wrong"] for arm in result.arms)
    claim = f"failures in {wrong} of {starts}" if wrong else f"no failure in {starts}"
    said = f"{script['name']} reported {claim} (sees: {script['sees']})"
    return f"{result.verdict.upper()}, by the script's own claim: {said}"


def script_lines(result: Result) -> Iterator[str]:
    script = result.header["script"]
    yield f"{script['name']}, run unmodified: md5 {script['md5']}, sha256 {script['sha256']}"
    if script.get("origin"):
        yield f"Origin: {script['origin']}"
    yield f"It sees: {script['sees']}."
    yield f"Wrong: any rank prints /{script['fail_pattern']}/."
    yield f"Pass: none does, any prints /{script['pass_pattern']}/, and all exit with 0."
    yield f"Mapped from outside the file: {'; '.join(script['mapped']) or 'nothing'}."


def script_sections(result: Result) -> list[Section]:
    alike: dict[str, list[Finding]] = defaultdict(list)
    for finding in result.findings:
        alike[finding.summary].append(finding)
    claims = [
        f"On {words.ranks(f.rank for f in like)}, {words.count(len(like), 'time')}, "
        f"under {words.some(list(dict.fromkeys(f.arm for f in like)))}, {summary}"
        for summary, like in alike.items()
    ]
    unnoticed = [trial for trial in result.trials if trial.firings and trial.outcome == "pass"]
    if ranks := [firing.rank for trial in unnoticed for firing in trial.firings]:
        trials = words.count(len(unnoticed), "trial")
        claims.append(f"MISSED: it claimed a pass in {trials} in which a planted fault fired on {words.ranks(ranks)}.")
    lines = list(script_lines(result))
    if result.shared_device:
        lines.append("Ranks shared a GPU, so no transport between two GPUs was tested.")
    return [Section("The script", bullets(lines)), Section("What it claimed", bullets(claims))]
