"""The sections on what went wrong: findings, hangs and errors, and who is at fault."""

from collections import defaultdict

from collective_truth.analysis.result import Break, Finding, Result
from collective_truth.analysis.summaries import FindingGroup, group_findings
from collective_truth.oracle.findings import KINDS
from collective_truth.report import words
from collective_truth.report.document import Block, Bullets, Code, Item, Paragraph, Section, Table, bullets

_MAX_GROUPS = 20
_MAX_STACKS = 4
_MAX_TABLE_RANKS = 16


def findings_section(result: Result, most: int = _MAX_GROUPS) -> Section:
    groups = group_findings(result)
    blocks: list[Block] = [Bullets([_finding_item(result, group) for group in groups[:most]])] if groups else []
    if len(groups) > most:
        blocks.append(Paragraph(f"And {len(groups) - most} more groups; --format json lists them."))
    return Section("Findings, the smallest failing case first", blocks)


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
    if smallest.kind == "copy-broken" and smallest.collective:
        details.append(f"On this rank {KINDS['copy-broken']}.")
    if group.bug:
        details.append(f"Looks like a public report: {group.bug.title}")
    return Item(text, details, group.bug.url if group.bug else None, words.replay_command(result, smallest))


def _evidence(finding: Finding) -> list[str]:
    lines = []
    for part in finding.parts[:2]:
        where = f"slot {part.slot}" if part.role == "output" else part.role
        ranges = words.some([str(a) if b == a + 1 else f"{a}-{b - 1}" for a, b in part.ranges], 4)
        sample = "".join(f"; [{s.index}] is {s.got}, expected {s.expected}" for s in part.samples[:1])
        lines.append(f"{where}: {part.wrong:,} of {part.elements:,} wrong, at {ranges}{sample}")
    return lines


def breaks_section(result: Result) -> Section:
    groups: dict[object, list[Break]] = defaultdict(list)
    for broken in result.breaks:
        groups[broken.outcome, broken.phase, (broken.case or "").partition("/")[0], broken.origin].append(broken)
    blocks: list[Block] = []
    for like in list(groups.values())[:_MAX_GROUPS]:
        first = like[0]
        arms = words.some(list(dict.fromkeys(broken.arm for broken in like)))
        place = f"case {first.case}" if first.case else f"phase {first.phase}"
        times = words.count(len(like), "time")
        text = f"{first.outcome} in {place}, from {words.ranks(first.origin)}: {times}, under {arms}"
        blocks.append(
            Bullets([Item(text, list(dict.fromkeys([*first.reason.splitlines(), *first.message.splitlines()[:3]])))])
        )
        if first.outcome == "hang":
            blocks += _stacks(first)
    return Section("Hangs and errors", blocks)


def _stacks(broken: Break) -> list[Block]:
    by_stack: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(broken.ranks, key=lambda rank: rank not in broken.origin):
        frames = broken.ranks[rank].stack.rpartition("(most recent call first):\n")[2].splitlines()
        by_stack["\n".join(frames[:6]) or "  no Python stack: the process had not started or did not answer"].append(
            rank
        )
    return [Code(f"{words.ranks(ranks)}:\n{stack}") for stack, ranks in list(by_stack.items())[:_MAX_STACKS]]


def suspects_section(result: Result) -> Section:
    suspects, world = result.suspects, result.plan.nproc
    how = "confirmed in groups of two" if suspects.confirmed else "not confirmed in groups of two"
    blocks = bullets([*(f"{suspect.description}, {how}" for suspect in suspects.named), *suspects.notes])
    if suspects.hosts:
        blocks += [Paragraph("Hosts to look at (nothing has been drained):"), Code(",".join(suspects.hosts))]
    if suspects.edges and 2 < world <= _MAX_TABLE_RANKS:
        rows = [[str(s), *(str(suspects.edges.get((s, r), ".")) for r in range(world))] for s in range(world)]
        blocks += [
            Paragraph("Wrong slots, by sender (rows) and receiver (columns):"),
            Table(["", *map(str, range(world))], rows),
        ]
    return Section("Who is at fault", blocks)
