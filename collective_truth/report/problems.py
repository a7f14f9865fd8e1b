"""The sections on what went wrong: findings, hangs and errors, and who is at fault."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from collective_truth.analysis.blame import Comparison, blame
from collective_truth.analysis.result import Break, Finding, Result, Suspects
from collective_truth.analysis.summaries import (
    Fault,
    FindingGroup,
    bug_for,
    find_faults,
    group_findings,
    size_of,
    sole_sender,
)
from collective_truth.oracle.findings import KINDS
from collective_truth.plan.cases import parse_case
from collective_truth.report import words
from collective_truth.report.document import Block, Bullets, Code, Item, Paragraph, Section, Table, bullets

_MAX_GROUPS = 20
_MAX_STACKS = 4
_MAX_TABLE_RANKS = 16
_MAX_FAULTS = 8
_DAMAGE = KINDS | {"unexplained": "the output holds values that no known mistake would give"}


def faults_section(result: Result) -> Section:
    items = [*fault_items(result, result.findings)[:_MAX_FAULTS], *blame_items(result)[:_MAX_FAULTS]]
    return Section("What is wrong", [Bullets(items)] if items else [])


def blame_items(result: Result) -> list[Item]:
    def cases(each: Comparison) -> str:
        return f"{each.cases[0].id}{f' and {len(each.cases) - 1:,} more are' if each.cases[1:] else ' is'}"

    return [Item(f"{cases(each)} {each.sentence}.") for each in blame(result)]


def fault_items(result: Result, findings: Sequence[Finding]) -> list[Item]:
    """Each fault once, however many calls it spoils."""
    return [_fault_item(result, fault) for fault in find_faults(result, findings)]


def _fault_item(result: Result, fault: Fault) -> Item:
    findings, smallest = fault.findings, min(fault.findings, key=lambda finding: (not finding.parts, size_of(finding)))
    ranks, source = {finding.rank for finding in findings}, sole_sender(findings)
    sender = f", in data from rank {source}" if source is not None and {source} != ranks else ""
    who = f"In your function {fault.function}, on" if fault.function else "On"
    text = f"{who} {words.ranks(ranks)}{sender}: {_DAMAGE[fault.kind]}."
    kinds = fault.kind if all(fault.kind in finding.kinds for finding in findings) else f"mostly {fault.kind}"
    details = [
        f"{words.count(len(findings), 'finding')} ({kinds}) {'; '.join(_extent(result, findings))}.",
        f"Smallest: {smallest.case}"
        + (f", call {smallest.place.call} of program {smallest.place.program}" if smallest.place else ""),
    ]
    own, others = bug_for(result, smallest), (bug_for(result, finding) for finding in findings if finding.parts)
    if bug := own or next(filter(None, others), None):
        details.append(f"{'Looks' if own else 'Some look'} like a public report: {bug.title}")
    return Item(text, details, bug.url if bug else None)


def _extent(result: Result, findings: Sequence[Finding]) -> Iterator[str]:
    """Where they are, and what they share that the plan's other cases do not."""
    cases = [parse_case(case) for case in dict.fromkeys(finding.case for finding in findings if finding.collective)]
    collectives = list(dict.fromkeys(case.collective for case in cases))
    few = ", ".join(collectives) if len(collectives) <= 3 else words.count(len(collectives), "collective")
    yield f"in {few}" if cases else "outside the cases"
    planned = list(map(parse_case, result.plan.cases))
    for name in ("dtype", "op", "layout", "values", "mode", "group") if len(cases) > 1 else ():
        seen = dict.fromkeys(getattr(case, name) for case in cases)
        most = 1 if name in ("dtype", "op") else 3
        if None not in seen and len(seen) <= most and any(getattr(case, name) not in seen for case in planned):
            yield f"{name} {' or '.join(seen)}"
    if len(result.arms) > 1:
        arms = list(dict.fromkeys(finding.arm for finding in findings))
        yield "under every arm" if len(arms) == len(result.arms) else f"under {words.some(arms, 3)}"


def findings_section(result: Result, most: int = _MAX_GROUPS) -> Section:
    groups = group_findings(result)
    blocks: list[Block] = [Bullets([_finding_item(result, group) for group in groups[:most]])] if groups else []
    if len(groups) > most:
        blocks.append(Paragraph(f"And {len(groups) - most} more groups; --format json lists them."))
    return Section("Findings, the smallest failing case first", blocks, figure="corruption")


def _finding_item(result: Result, group: FindingGroup) -> Item:
    findings, smallest = group.findings, group.smallest
    arms = words.some(list(dict.fromkeys(finding.arm for finding in findings)))
    cases = len({finding.case for finding in findings})
    text = (
        f"{smallest.case.partition('/')[0]}: {', '.join(smallest.kinds)}. {words.count(len(findings), 'finding')} "
        f"in {words.count(cases, 'case')}, on {words.ranks(finding.rank for finding in findings)}, under {arms}"
    )
    details = [f"{smallest.case}, rank {smallest.rank}: {smallest.summary}", *_evidence(smallest)]
    if place := smallest.place:
        details.append(f"It was call {place.call} of program {place.program}: {place.how}")
        details += [f"{back} before: {call}" for back, call in enumerate(reversed(place.before[-3:]), 1)]
    if function := result.function_in(smallest.arm, smallest.case):
        details.append(f"The call went to your function {function}.")
    if smallest.kind == "copy-broken" and smallest.collective:
        details.append(f"On this rank {KINDS['copy-broken']}.")
    if group.bug:
        details.append(f"Looks like a public report: {group.bug.title}")
    return Item(text, details, group.bug.url if group.bug else None, words.replay(result, smallest))


def _evidence(finding: Finding) -> list[str]:
    lines = []
    for part in finding.parts[:2]:
        where = f"slot {part.slot}" if part.role == "output" else part.role
        ranges = words.some([str(a) if b == a + 1 else f"{a}-{b - 1}" for a, b in part.ranges], 4)
        sample = "".join(f"; [{s.index}] is {s.got}, expected {s.expected}" for s in part.samples[:1])
        lines.append(f"{where}: {part.wrong:,} of {part.elements:,} wrong, at {ranges}{sample}")
    return lines


def _like_breaks(breaks: Sequence[Break]) -> list[list[Break]]:
    groups: dict[object, list[Break]] = defaultdict(list)
    for broken in breaks:
        groups[broken.outcome, broken.phase, (broken.case or "").partition("/")[0], broken.origin].append(broken)
    return list(groups.values())


def _break_item(result: Result, like: list[Break]) -> Item:
    first, arms = like[0], words.some(list(dict.fromkeys(broken.arm for broken in like)))
    place = f"case {first.case}" if first.case else f"phase {first.phase}"
    if function := result.function_in(first.arm, first.case):
        place = f"your function {function}, {place}"
    text = (
        f"{first.outcome} in {place}, from {words.ranks(first.origin)}: {words.count(len(like), 'time')}, under {arms}"
    )
    return Item(text, list(dict.fromkeys([*first.reason.splitlines(), *first.message.splitlines()[:3]])))


def break_items(result: Result, breaks: Sequence[Break]) -> list[Item]:
    """With only the telling part of each message."""
    return [replace(_break_item(result, like), details=like[0].reason.splitlines()) for like in _like_breaks(breaks)]


def breaks_section(result: Result) -> Section:
    blocks: list[Block] = []
    for like in _like_breaks(result.breaks)[:_MAX_GROUPS]:
        blocks += [Bullets([_break_item(result, like)]), *(_stacks(like[0]) if like[0].outcome == "hang" else [])]
    return Section("Hangs and errors", blocks)


def _stacks(broken: Break) -> list[Block]:
    by_stack: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(broken.ranks, key=lambda rank: rank not in broken.origin):
        frames = broken.ranks[rank].stack.rpartition("(most recent call first):\n")[2].splitlines()
        by_stack["\n".join(frames[:6]) or "  no Python stack: the process had not started or did not answer"].append(
            rank
        )
    return [Code(f"{words.ranks(ranks)}:\n{stack}") for stack, ranks in list(by_stack.items())[:_MAX_STACKS]]


def suspect_lines(suspects: Suspects) -> list[str]:
    how = "confirmed in groups of two" if suspects.confirmed else "not confirmed in groups of two"
    return [*(f"{suspect.description}, {how}" for suspect in suspects.named), *suspects.notes]


def suspect_items(result: Result) -> list[Item]:
    if not (lines := suspect_lines(result.suspects)):
        return []
    hosts = [f"Hosts to look at: {','.join(result.suspects.hosts)}"] if result.suspects.hosts else []
    return [Item(f"At fault: {lines[0]}" if result.suspects.named else lines[0], [*lines[1:3], *hosts])]


def suspects_section(result: Result) -> Section:
    suspects, world = result.suspects, result.plan.nproc
    blocks = bullets(suspect_lines(suspects))
    if suspects.hosts:
        blocks += [Paragraph("Hosts to look at (nothing has been drained):"), Code(",".join(suspects.hosts))]
    if suspects.edges and 2 < world <= _MAX_TABLE_RANKS:
        rows = [[str(s), *(str(suspects.edges.get((s, r), ".")) for r in range(world))] for s in range(world)]
        blocks += [
            Paragraph("Wrong slots, by sender (rows) and receiver (columns):"),
            Table(["", *map(str, range(world))], rows),
        ]
    return Section("Who is at fault", blocks, figure="links")
