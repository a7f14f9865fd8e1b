"""The report on a watched job."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec import to_builtins

from collective_truth.analysis.result import Result
from collective_truth.analysis.watch import known_bugs_in, may_follow_a_wrong_result, nonfinite_sentence
from collective_truth.analysis.watch_coverage import group_words
from collective_truth.records.watch import NONFINITE_INPUTS
from collective_truth.report import words
from collective_truth.report.document import Bullets, Command, Item, Section, Table, bullets
from collective_truth.report.problems import suspect_items, suspects_section

NEVER_SEEN = {
    "direct C calls": "Calls that an engine makes to the library directly, and torch's symmetric-memory kernels.",
    "graph replays": "Replays of captured graphs.",
    "messages from any rank": "Messages received from any rank, and later ones with that tag.",
    "buffers of isend": "Whether the buffer of an isend is still intact afterwards. What arrives is checked.",
    "errors within rounding": "In a float sum, an error within the rounding bound, if no two ranks differ in it.",
}


def _total(result: Result, name: str) -> int:
    return sum(getattr(world, name) for world in result.watched)


def _merged(result: Result, name: str) -> list[tuple[str, int]]:
    return sum((Counter(getattr(world, name)) for world in result.watched), Counter[str]()).most_common()


def watch_headline(result: Result) -> str:
    checked, calls = words.count(result.calls, "watched call"), _total(result, "calls")
    if result.verdict == "corrupt":
        return f"CORRUPT: wrong data in {_total(result, 'wrong'):,} of {checked}"
    if result.verdict == "inconclusive":
        return f"INCONCLUSIVE: {result.doubts[0]}"
    return f"CLEAN: corruption was not observed in {checked}" + f", of {calls:,} that were made" * (
        calls > result.calls
    )


def _findings(result: Result) -> list[Item]:
    bugs = {sentence: bug for world in result.watched for sentence, bug in known_bugs_in(world).items()}
    items = []
    for sentence in dict.fromkeys(finding.summary for finding in result.findings):
        if bug := bugs.get(sentence):
            items.append(
                Item(sentence, [f"Looks like a public report: {bug.title}", f"{bug.workaround} avoids it."], bug.url)
            )
        else:
            items.append(Item(sentence))
    return items


def _nonfinite(result: Result) -> list[str]:
    return [nonfinite_sentence(world, note) for world in result.watched for note in world.nonfinite]


def _nonfinite_with_causes(result: Result) -> list[str]:
    """Says of each NaN or infinity whether an earlier call could be its cause, which is what the user wants to know."""
    gaps = dict(_merged(result, "unchecked") + _merged(result, "partly"))
    gaps.pop(NONFINITE_INPUTS, None)
    is_all_checked = not (gaps or _total(result, "not_sampled") or any(world.bypasses for world in result.watched))
    is_all_checked &= not any(trial.outcome == "error" for trial in result.trials)
    lines = []
    for restart, world in enumerate(result.watched):
        for note in world.nonfinite:
            if may_follow_a_wrong_result(result.watched, restart, note):
                cause = "Perhaps caused by the wrong result"
            elif is_all_checked:
                cause = "Not the library's doing"
            else:
                cause = "Made by the job, or by a call that was not checked"
            lines.append(f"{cause}: {nonfinite_sentence(world, note)}")
    return lines


def _bounds(result: Result) -> dict[str, float]:
    pairs = sorted((pair for world in result.watched for pair in world.bounds.items()), key=lambda pair: pair[1])
    return dict(pairs)


def _gaps(result: Result) -> Iterator[str]:
    for name, what in (("unchecked", "not checked"), ("partly", "checked only in part")):
        yield from (f"{words.count(calls, 'call')} {what}: {why}." for why, calls in _merged(result, name))
    if kinds := sorted({kind for world in result.watched for kind in world.never_sampled}):
        yield f"Never checked, since --every left them out: {words.some(kinds, 12)}."


def _groups_table(result: Result) -> list[Table]:
    rows = [
        [
            group_words(group, restart),
            f"{group.checked:,} of {group.calls:,}",
            f"{group.bytes_checked:,} of {group.bytes:,}",
            ", ".join(group.never_checked),
        ]
        for restart, world in enumerate(result.watched)
        for group in world.groups
    ]
    return [Table(["group", "sampled calls", "bytes", "never checked"], rows)] if rows else []


def _coverage(result: Result) -> Iterator[str]:
    if bounds := ", ".join(f"{bound:.2g} ({dtype})" for dtype, bound in _bounds(result).items()):
        yield f"Float sums were held to a rounding bound, as a share of the inputs' norm in each block: {bounds}."
    if twice := _total(result, "made_twice"):
        yield f"{words.count(twice, 'sum')} were made twice, and compared bit for bit."
    if caught := [rank for world in result.watched for rank in world.caught]:
        yield f"Bits flipped on purpose, in memory of our own, were caught on {words.ranks(caught)}."


def watch_items(result: Result) -> Iterator[Item]:
    findings = _findings(result)
    yield from (
        *findings[:1],
        *suspect_items(result),
        *map(Item, result.doubts[result.verdict == "inconclusive" :]),
    )
    yield from map(Item, _nonfinite_with_causes(result)[:2])
    yield from findings[1:]
    yield from map(Item, [*_gaps(result), *(_coverage(result) if result.verdict == "clean" else ())])


def stress_command(result: Result) -> list[Command]:
    command = words.ours("stress", "--like", words.path_word(result.path), purpose="its calls, against truth")
    return [command] if any(world.traffic and world.traffic.order for world in result.watched) else []


def watch_sections(result: Result) -> list[Section]:
    covered = [f"{sort}: {calls:,}" for sort, calls in _merged(result, "covered")]
    nonfinite = words.count(_total(result, "nonfinite_calls"), "call")
    findings = _findings(result)
    causes = _nonfinite_with_causes(result)
    return [
        Section("What is wrong (a block is 65,536 elements of a slot)", [Bullets(findings)] if findings else []),
        suspects_section(result),
        Section("Also" if result.findings else "Why this job cannot be called clean", bullets(result.doubts)),
        Section(f"NaN and infinity that went into calls: the first of {nonfinite}", bullets(causes)),
        Section("What was checked", bullets([*_coverage(result), *covered])),
        Section("Checked in full, by group, the worst first", _groups_table(result)),
        Section("What was not seen", bullets(unseen(result))),
        Section("To make the same calls against constructed truth", stress_command(result)),
    ]


def unseen(result: Result) -> list[str]:
    left_out = _total(result, "not_sampled")
    return [*_gaps(result), *[f"{words.count(left_out, 'call')} left out by --every."][:left_out], *NEVER_SEEN.values()]


def watch_json(result: Result) -> dict[str, Any]:
    totals = ("calls", "checked", "not_sampled", "made_twice", "wrong", "captured", "nonfinite_calls")
    worlds = to_builtins(result.watched)
    return {
        **to_builtins(result.header.watch),
        "job_exit_code": result.job_code,
        **{name: _total(result, name) for name in totals},
        **{name: dict(_merged(result, name)) for name in ("unchecked", "partly", "covered")},
        "rounding_bounds": _bounds(result),
        "nonfinite": _nonfinite(result),
        "worlds": [{key: value for key, value in world.items() if key not in ("type", "traffic")} for world in worlds],
    }
