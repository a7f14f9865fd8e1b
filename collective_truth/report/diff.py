"""A comparison of two machines or runs, as a document and as JSON."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from collective_truth.analysis.diff import CaseChange, Diff, Side
from collective_truth.analysis.result import ArmResult
from collective_truth.analysis.summaries import arm_verdict
from collective_truth.report import words
from collective_truth.report.document import Block, Bullets, Document, Item, Paragraph, Section, Table, as_text, bullets
from collective_truth.report.formats import as_issue
from collective_truth.report.run import headline, observed_words

_SIGNIFICANT = 0.05
_WIDEST_CELL = 60
_MOST_CASES = 20
"""Of each change."""


def diff_document(diff: Diff) -> Document:
    facts = diff.facts
    tally = f"Facts: {len(facts.differs)} different, {len(facts.same)} the same, {len(facts.unknown)} unknown"
    lead: list[Block] = [Paragraph(_introduction(name, side)) for name, side in (("A", diff.a), ("B", diff.b))]
    if any(side.result and side.result.plan.injections for side in (diff.a, diff.b)):
        lead.append(Paragraph("INJECTED: faults were planted, so this comparison shows no real bug.", strong=True))
    arms = [[pair.name, _arm(pair.a), _arm(pair.b), ("CHANGED" if pair.changed else "")] for pair in diff.arms]
    support = [[*cell, *outcomes] for cell, outcomes in diff.support.items()]
    sections = [
        Section("Cases that ended differently", _cases(diff)),
        Section("Why the outcomes may differ", [*map(Paragraph, _reading(diff))]),
        Section("Runs that would separate the causes", _experiments(diff)),
        Section("Arms", _table(["arm", "A", "B", ""], arms)),
        Section("Changed support", _table(["collective", "op", "dtype", "A", "B"], support)),
        Section("Result digests (another order of addition is legitimate)", bullets(list(_digests(diff)))),
        Section("Different", _pairs(facts.differs)),
        Section("Unknown on either side", _pairs(facts.unknown)),
        Section("The same", _table(["fact", "both"], [list(fact) for fact in facts.same.items()])),
    ]
    return Document(_outcomes(diff) + tally, lead, [section for section in sections if section.blocks])


def _by_change(diff: Diff) -> dict[str, list[CaseChange]]:
    """What broke comes first."""
    grouped: dict[str, list[CaseChange]] = defaultdict(list)
    for each in sorted(diff.cases, key=lambda each: (each.change != "broke", each.change != "mended")):
        grouped[each.change].append(each)
    return grouped


def _outcomes(diff: Diff) -> str:
    if diff.outcomes_differ is None:
        return ""
    if not diff.outcomes_differ:
        shared = f", in the {words.count(diff.cases_compared, 'case')} that both planned"
        return f"The outcomes are the same{shared if diff.cases_compared else ', but no case can be compared'}. "
    changes = [f"{words.count(len({c.case for c in alike}), 'case')} {how}" for how, alike in _by_change(diff).items()]
    return f"The outcomes differ{'. From A to B: ' if changes else ''}{'; '.join(changes)}. "


def _cases(diff: Diff) -> list[Block]:
    groups = _by_change(diff).values()
    rows = [
        [each.change, each.case, *each.outcomes, each.arm or "any"] for alike in groups for each in alike[:_MOST_CASES]
    ]
    left_out = len(diff.cases) - len(rows)
    more = [Paragraph(f"And {left_out:,} more; --format json lists them.")] if left_out else []
    return [*_table(["", "case", "A", "B", "arm"], rows), *more]


def _introduction(name: str, side: Side) -> str:
    if side.result is None:
        return f"{name} is {side.label}: a fingerprint, with no run."
    return f"{name} is {side.label}: {words.caption(side.result)}. {headline(side.result)}."


def _reading(diff: Diff) -> Iterator[str]:
    if not diff.outcomes_differ:
        return
    axes = [confound.axis for confound in diff.confounded]
    if len(axes) > 1:
        yield f"These axes are confounded, so none of them can be named as the cause: {', '.join(axes)}."
    elif axes:
        yield f"Of the recorded axes only one differs: {axes[0]}."
    else:
        yield "No recorded axis differs. The fault may be intermittent, or belong to one machine: repeat both runs."
    if diff.not_ruled_out:
        yield f"Partly unknown, and so not ruled out: {', '.join(diff.not_ruled_out)}."
    if diff.chance is not None and diff.chance > _SIGNIFICANT:
        yield (
            f"Were the sides alike, all the wrong trials would still fall on this one {words.percent(diff.chance)} "
            "of the time. Raise --repeats before blaming any axis."
        )
    for name, side in (("A", diff.a), ("B", diff.b)):
        if side.result and side.result.verdict == "inconclusive":
            yield f"{name} is inconclusive, which shows neither that it corrupts data nor that it does not."


def _experiments(diff: Diff) -> list[Block]:
    items = [Item(f"{each.axis} ({words.some(each.keys, 4)})", [each.experiment]) for each in diff.confounded]
    return [Bullets(items)] if items else []


def _arm(arm: ArmResult | None) -> str:
    if arm is None:
        return "not run"
    return f"{arm_verdict(arm)}, {arm.counts['wrong']} of {arm.ran} wrong; {observed_words(arm)}"


def _digests(diff: Diff) -> Iterator[str]:
    if diff.digests_compared:
        yield f"The bits differ in {len(diff.digests)} of {words.count(diff.digests_compared, 'sum')} that both ran."
    elif diff.arms:
        yield "None can be compared: that takes --suite numerics on both sides, with the same number of ranks."
    yield from (f"{case}: A {words.some(a, 2)}; B {words.some(b, 2)}" for case, (a, b) in diff.digests.items())


def _pairs(pairs: Mapping[str, tuple[str, str]]) -> list[Block]:
    """Long values go below the table, which they would stretch."""
    long = {key: pair for key, pair in pairs.items() if max(map(len, pair)) > _WIDEST_CELL}
    table = _table(["fact", "A", "B"], [[key, *pair] for key, pair in pairs.items() if key not in long])
    items = [Item(key, [f"A: {a}", f"B: {b}"]) for key, (a, b) in long.items()]
    return [*table, Bullets(items)] if items else table


def _table(headings: list[str], rows: list[list[str]]) -> list[Block]:
    return [Table(headings, rows)] if rows else []


def diff_json(diff: Diff) -> dict[str, Any]:
    return {
        "a": _side_json(diff.a),
        "b": _side_json(diff.b),
        **asdict(diff.facts),
        "outcomes_differ": diff.outcomes_differ,
        "confounded": [asdict(confound) for confound in diff.confounded],
        "not_ruled_out": diff.not_ruled_out,
        "chance": diff.chance,
        "arms": [{"name": pair.name, "verdicts": pair.verdicts, "changed": pair.changed} for pair in diff.arms],
        "cases_compared": diff.cases_compared,
        "cases": [{**asdict(each), "change": each.change} for each in diff.cases],
        "support": [
            {"collective": call, "op": op or None, "dtype": dtype, "outcomes": outcomes}
            for (call, op, dtype), outcomes in diff.support.items()
        ],
        "digests_compared": diff.digests_compared,
        "digests": diff.digests,
    }


def _side_json(side: Side) -> dict[str, Any]:
    result = side.result
    return {"label": side.label, "verdict": result and result.verdict, "injected": result and result.plan.injections}


def diff_as_issue(diff: Diff, hide: Sequence[str] = ()) -> str:
    sides = diff.a, diff.b
    # The saved output of `env` has no records to learn its host from.
    hosts = [side.fingerprint.get("host.name", "") for side in sides if not side.result]
    return as_issue([side.result for side in sides if side.result], [diff_document(diff)], [*hosts, *hide])


DIFF_FORMATS: dict[str, Callable[[Diff], str]] = {
    "text": lambda diff: as_text(diff_document(diff)),
    "json": lambda diff: json.dumps(diff_json(diff)),
    "markdown": diff_as_issue,
}
