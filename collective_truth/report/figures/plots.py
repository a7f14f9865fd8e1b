"""The data to plot. It depends on the records alone: not on where they lie, nor on matplotlib."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from collective_truth.analysis.result import OUTCOMES, ArmResult, Finding, Result, Trial
from collective_truth.analysis.selftest import FaultRow, audit_doubts, fate, fault_rows
from collective_truth.analysis.summaries import group_findings, support_matrix
from collective_truth.machine.compare import compare, is_identity
from collective_truth.plan.cases import parse_case
from collective_truth.plan.dtypes import DTYPES
from collective_truth.report import words
from collective_truth.report.run import headline

_MAX_ARMS = 24
_MAX_PANELS = 4
_MAX_SIDE = 64
"""Cells along a heat map's side. With more, a single bad link would be too small to see."""
_MAX_FAULT_RANKS = 8
_MAX_FACTS = 24


@dataclass(frozen=True)
class Plot:
    kind: str
    title: str
    data: dict[str, Any]
    """Only what JSON can hold."""
    notes: list[str]
    """Printed under the figure; the captions come last."""

    @property
    def alt(self) -> str:
        return " ".join(f"{sentence.rstrip('.')}." for sentence in [self.title, *self.notes])


def script_name(run: Result) -> str | None:
    return run.header.script.name if run.header.script else None


def _checker(run: Result) -> str:
    return f"script {name}" if (name := script_name(run)) else "collective-truth"


def _captions(runs: Sequence[Result]) -> list[str]:
    captions = [words.caption(run) for run in runs]
    if len(set(captions)) == 1:
        return captions[:1]
    return [f"{_checker(run)}: {caption}" for run, caption in zip(runs, captions, strict=True)]


def plants_each_fault(run: Result) -> bool:
    """A self-test or an audit."""
    return any(arm.inject == (arm.name,) for arm in run.plan.arms)


def _tally(outcomes: Counter[str]) -> dict[str, int]:
    return {**{name: outcomes[name] for name in OUTCOMES}, "no result": outcomes["missing"] + outcomes["empty"]}


def _worst_arms(arms: Sequence[ArmResult]) -> tuple[list[ArmResult], list[str]]:
    """In the plan's order. Where there are too many, those that passed give way."""
    worst = sorted(arms, key=lambda arm: (not arm.counts["wrong"], arm.counts["pass"] == arm.planned))[:_MAX_ARMS]
    names, left_out = {arm.name for arm in worst}, len(arms) - len(worst)
    notes = [f"{words.count(left_out, 'more arm')} not drawn."] if left_out else []
    return [arm for arm in arms if arm.name in names], notes


def arms(run: Result) -> Plot | None:
    shown, notes = _worst_arms(run.arms)
    rows = [
        {
            "arm": arm.name + (" †" if arm.notes else ""),
            "asked": arm.arm.asked,
            **_tally(arm.counts),
            "bound": words.percent(arm.bound),
            "channels": str(arm.observed.channels or "-"),
            "transport": "+".join([*arm.observed.runners, *arm.observed.transports]) or "-",
        }
        for arm in shown
    ]
    total = sum((arm.counts for arm in run.arms), Counter[str]())
    bound = words.percent(run.bound)
    unit = "devices" if any(arm.observed.library == "Gloo" for arm in shown) else "channels"
    data = {"rows": rows, "total": {**_tally(total), "bound": bound}, "unit": unit}
    legend = "Rate: the 95% upper bound on the share of cold starts that go wrong. A dash: not recorded."
    if any(arm.notes for arm in shown):
        notes.append("† The log does not confirm that the arm ran as asked, or unlike the others; the report says why.")
    return Plot("arms", headline(run), data, [*notes, legend, words.caption(run)])


def _seen_by_rank_0(trial: Trial) -> str:
    if trial.outcome != "wrong" or any(finding.rank == 0 for finding in trial.findings):
        return trial.outcome
    return trial.breaks[0].outcome if trial.breaks else "pass"


def _verdicts(ours: Result, label: str, other: dict[str, Counter[str]], notes: list[str]) -> Plot:
    shown, left_out = _worst_arms(ours.arms)
    views = ((label, other), ("cross-rank verdict", {arm.name: arm.counts for arm in ours.arms}))
    panels = [
        {"label": name, "rows": [{"arm": arm.name, **_tally(counts[arm.name])} for arm in shown]}
        for name, counts in views
    ]
    totals = [sum(counts.values(), Counter[str]()) for _, counts in views]
    left, right = (f"{total['wrong']:,} of {total.total():,}" for total in totals)
    title = f"The same arms, two verdicts: {left} trials called wrong, against {right}"
    return Plot("verdicts", title, {"panels": panels}, [*left_out, *notes])


def verdicts(*runs: Result) -> Plot | None:
    """A script's run beside ours; or one run of ours, beside what its rank 0 alone saw."""
    scripts, ours = [run for run in runs if script_name(run)], [run for run in runs if not script_name(run)]
    if len(ours) != 1 or any(map(plants_each_fault, runs)):
        return None
    run = ours[0]
    if scripts:
        if len({frozenset((a.name, frozenset(a.env.items()), a.inject) for a in each.plan.arms) for each in runs}) > 1:
            return None
        (script,) = scripts
        pin = script.header.script
        assert pin
        counts = {arm.name: arm.counts for arm in script.arms}
        note = f"Two sweeps. The left one is the script's own claim (it sees: {pin.sees})."
        return _verdicts(run, _checker(script), counts, [note, *_captions([script, run])])
    if not run.findings or run.plan.nproc < 2:
        return None
    counts = {
        arm.name: Counter(map(_seen_by_rank_0, arm.trials)) + Counter(missing=arm.planned - len(arm.trials))
        for arm in run.arms
    }
    note = "Both panels are the same trials; the left one counts only what rank 0 found."
    return _verdicts(run, "rank-0-only verdict", counts, [note, words.caption(run)])


def _fate(run: Result, row: FaultRow) -> str:
    return "named" if row.ok and not script_name(run) else fate(row)


def fault_matrix(runs: Sequence[Result]) -> dict[str, dict[str, str]]:
    """Column (checker and rank) -> fault -> named, caught, missed or did not fire."""
    columns: dict[str, dict[str, str]] = {}
    for number, run in enumerate(runs, 1):
        twin = [_checker(other) for other in runs].count(_checker(run)) > 1
        for row in fault_rows(run):
            column = f"{_checker(run)}{f' ({number})' if twin else ''}, rank {row.rank}"
            columns.setdefault(column, {})[row.fault] = _fate(run, row)
    return columns


def faults(*runs: Result) -> Plot | None:
    if not all(map(plants_each_fault, runs)):
        return None
    ordered = sorted(runs, key=lambda run: not script_name(run))
    matrix = fault_matrix(ordered)
    if not matrix:
        return None
    names = list(dict.fromkeys(fault for column in matrix.values() for fault in column))
    columns = sorted(matrix, key=lambda column: "missed" not in matrix[column].values())[:_MAX_FAULT_RANKS]
    columns = [column for column in matrix if column in columns]
    cells = [[matrix[column].get(fault, "") for column in columns] for fault in names]
    scores = []
    for run in ordered:
        rows = fault_rows(run)
        scores.append(f"{_checker(run)} caught {sum(r.caught for r in rows)} of {sum(r.fired for r in rows)}")
    notes = [
        *([f"{len(matrix) - len(columns)} more columns not drawn."] if len(matrix) > len(columns) else []),
        "Each column plants the fault on that rank. Named: caught, with the right rank and kind.",
        *(
            ["A fault fires only in a call that it can damage."]
            if any("did not fire" in line for line in cells)
            else []
        ),
    ]
    if len(ordered) == 2 and script_name(ordered[0]) and not script_name(ordered[1]):
        notes += [f"Doubtful: {doubt}." for doubt in audit_doubts(*ordered)[-2:]]
    data = {"rows": names, "columns": columns, "cells": cells}
    return Plot("faults", f"Injected faults that fired: {'; '.join(scores)}", data, [*notes, *_captions(ordered)])


def _damage(run: Result, worst: Finding) -> dict[str, Any]:
    """What every rank got from the call in which `worst` was found."""
    case, call = parse_case(worst.case), (worst.arm, worst.trial, worst.case)
    marks: list[dict[str, Any]] = [
        {
            "rank": finding.rank,
            "slot": part.slot if part.role == "output" else None,
            "start": start,
            "stop": stop,
            "of": max(1, part.elements),
            "kind": next(iter(part.kinds), finding.kind),
        }
        for finding in run.findings
        if (finding.arm, finding.trial, finding.case) == call
        for part in finding.parts
        for start, stop in part.ranges[: None if part.role == "output" else 1]
    ]
    root = case.root or 0
    received = 1 if case.group else len(case.row.receives(case.shape(root, run.plan.nproc)))
    slots = max(1, received, *(mark["slot"] + 1 for mark in marks if mark["slot"] is not None))
    label = f"{worst.case}, arm {worst.arm}, trial {worst.trial}"
    return {"label": label, "slots": slots, "count": case.count, "marks": marks}


def corruption(run: Result) -> Plot | None:
    worst = [
        max(located, key=lambda finding: (finding.wrong, parse_case(finding.case).count))
        for group in group_findings(run)
        if (located := [finding for finding in group.findings if finding.parts and finding.collective])
    ]
    if not worst:
        return None
    first_of_kind = {finding.kind: finding for finding in reversed(worst)}
    shown = sorted(worst, key=lambda finding: first_of_kind[finding.kind] is not finding)[:_MAX_PANELS]
    note = (
        f"The most damaged call in {len(shown)} of {words.count(len(worst), 'group')} of findings. Narrow damage is "
        "widened to be seen, and scattered damage is drawn as one span. A finding locates only its first few slots. "
        "Other: an input or a guard zone."
    )
    data = {"ranks": run.plan.nproc, "panels": [_damage(run, finding) for finding in shown]}
    return Plot("corruption", "Where the data is wrong, by rank and offset", data, [note, words.caption(run)])


def support(run: Result) -> Plot | None:
    if script_name(run) or plants_each_fault(run):
        return None
    matrix = support_matrix(run)
    dtypes = [name for name in DTYPES if any(name in row for row in matrix.values())]
    ops_by_line: dict[tuple[str, ...], list[str]] = {}
    for (call, op), row in matrix.items():
        ops_by_line.setdefault((call, *(row.get(dtype, "") for dtype in dtypes)), []).append(op)
    rows = [" ".join([line[0], *filter(None, ops)]) for line, ops in ops_by_line.items()]
    data = {"rows": rows, "columns": dtypes, "cells": [list(line[1:]) for line in ops_by_line]}
    note = "Each cell is the worst outcome of its cases. Blank: not in the plan."
    return Plot("support", f"{words.library(run)}, by collective and dtype", data, [note, words.caption(run)])


def links(run: Result) -> Plot | None:
    world, suspects = run.plan.nproc, run.suspects
    if not suspects.edges or world < 3:
        return None
    step = -(-world // _MAX_SIDE)
    cells: Counter[tuple[int, int]] = Counter()
    for (sender, receiver), wrong in suspects.edges.items():
        cells[sender // step, receiver // step] += wrong
    named = words.some([suspect.description for suspect in suspects.named], 3)
    how = "confirmed" if suspects.confirmed else "not confirmed"
    notes = [
        *([f"Suspected, and {how} in groups of two: {named}."] if named else []),
        *suspects.notes,
        "A row is a bad sender, a column a bad receiver, and a lone cell a bad link."
        + (f" Each cell sums {step} by {step} ranks." if step > 1 else ""),
        words.caption(run),
    ]
    data = {"ranks": world, "step": step, "cells": sorted([*cell, wrong] for cell, wrong in cells.items())}
    return Plot("links", "Wrong slots by sender and receiver", data, notes)


def machines(first: Result, second: Result) -> Plot | None:
    comparison = compare(first.fingerprint, second.fingerprint)
    differs = [[key, *values] for key, values in comparison.differs.items() if not is_identity(key)]
    one_sided = [[key, *values] for key, values in comparison.unknown.items() if values[0] != values[1]]
    run_facts = [
        [title, *(tell(run) for run in (first, second))]
        for title, tell in (
            ("verdict", lambda run: run.verdict),
            ("wrong trials", lambda run: f"{sum(t.outcome == 'wrong' for t in run.trials)} of {len(run.trials)}"),
            ("checked by", _checker),
            ("ranks", lambda run: str(run.plan.nproc)),
            ("injected", lambda run: words.some(run.plan.injections, 2) or "nothing"),
            ("library", words.library),
        )
    ]
    same = [[key, value, value] for key, value in comparison.same.items() if not is_identity(key)]
    groups = [{"label": "runs", "rows": run_facts}]
    for label, rows, most in (("differs", differs, _MAX_FACTS), ("unknown", one_sided, 6), ("the same", same, 8)):
        total = len(comparison.unknown) if label == "unknown" else len(rows)
        part = f", {len(rows[:most])} shown" if total > len(rows[:most]) else ""
        groups.append({"label": f"{label}: {words.count(total, 'field')}{part}", "rows": rows[:most]})
    title = f"Two machines: they differ in {words.count(len(differs), 'field')}, and agree in {len(same)}"
    captions = [f"{side}: {words.caption(run)}" for side, run in zip("AB", (first, second), strict=True)]
    return Plot("machines", title, {"groups": groups}, captions)


FIGURES: dict[str, tuple[Callable[..., Plot | None], Sequence[int]]] = {
    "arms": (arms, [1]),
    "verdicts": (verdicts, [1, 2]),
    "faults": (faults, range(1, _MAX_FAULT_RANKS + 1)),
    "corruption": (corruption, [1]),
    "support": (support, [1]),
    "links": (links, [1]),
    "machines": (machines, [2]),
}
"""Kind -> how it is made, and from how many runs."""


def plot_of(kind: str, runs: Sequence[Result]) -> Plot | None:
    """None if these runs do not allow that figure."""
    make, sizes = FIGURES[kind]
    return make(*runs) if len(runs) in sizes and not any(run.header.watch for run in runs) else None


def all_plots(runs: Sequence[Result]) -> dict[str, Plot]:
    """By file stem, which names the runs by their place in `runs` where there are several."""
    places = range(len(runs))
    planted = tuple(place for place in places if plants_each_fault(runs[place]))
    plots = {}
    for kind in FIGURES:
        for chosen in [planted] if kind == "faults" else [*combinations(places, 1), *combinations(places, 2)]:
            if plot := plot_of(kind, [runs[place] for place in chosen]):
                suffix = "".join(f"-{place + 1}" for place in chosen) if len(chosen) < len(runs) else ""
                plots[kind + suffix] = plot
    return plots
