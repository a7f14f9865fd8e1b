"""What `shrink` and `doctor` print."""

import shlex
from dataclasses import asdict
from typing import Any

from collective_truth.narrow.doctor import Diagnosis
from collective_truth.narrow.investigate import Investigation
from collective_truth.plan.privacy import recorded_value
from collective_truth.plan.schedule import describe
from collective_truth.report import words
from collective_truth.report.coverage import not_tested
from collective_truth.report.data import result_json
from collective_truth.report.document import Block, Code, Document, Paragraph, Section, Table, bullets
from collective_truth.report.problems import breaks_section, findings_section

_ANSWERS = {"corrupt": "communication corrupts data", "clean": "no fault seen", "inconclusive": "could not test"}
_NOT_COVERED = (
    "An engine's own all-reduce, which bypasses the library: try vLLM's or SGLang's --disable-custom-all-reduce.",
    "The model's kernels, quantisation and graphs, and faults that need hours or a loaded GPU.",
)


def shrink_json(investigation: Investigation) -> dict[str, Any]:
    found, larger = investigation.shrunk, investigation.shrunk.larger_sizes_that_pass
    answers = ("reproduced", "finished", "rate", "largest_passing", "smallest_failing", "larger_sizes_that_pass")
    more = (
        "fewest_ranks",
        "variables",
        "needs_earlier_calls",
        "fails_on_gloo",
        "fails_without_collective",
        "trials",
        "notes",
    )
    return {
        "outcome": found.target.outcome,
        "arm": found.target.arm,
        "case": found.setup.case.id if found.target.case or found.setup.program else None,
        "injected": investigation.injected,
        **{name: getattr(found, name) for name in answers + more},
        "monotonic": None if larger is None else not larger,
        "earlier_calls": [case.id for case in found.setup.earlier],
        "calls": [asdict(call) for call in found.setup.program],
        "repeated_until": found.setup.calls if found.setup.calls > 1 else None,
        "script": investigation.script and str(investigation.script),
        "script_fails": investigation.script_fails,
        "nccl_tests": investigation.perf_command,
    }


def _answer(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {None: "not found", True: "yes", False: "no"}[value]
    return f"{value:,}" if isinstance(value, int) else str(value)


def shrink_document(investigation: Investigation) -> Document:
    found, setup = investigation.shrunk, investigation.shrunk.setup
    lead: list[Block] = (
        [Paragraph(f"INJECTED: {', '.join(investigation.injected)}", strong=True)] if investigation.injected else []
    )
    lead += bullets(found.notes)
    if not found.reproduced:
        return Document(f"NOT REPRODUCED in {words.count(found.trials, 'cold start')}", lead, [])
    variables = None if found.variables is None else shlex.join(map("=".join, found.variables.items())) or "none"
    answers = {
        "failure rate": words.percent(found.rate),
        "smallest failing size, in elements per rank": found.smallest_failing,
        "largest passing size below it": "none" if found.smallest_failing in (0, 1) else found.largest_passing,
        "fewest ranks": found.fewest_ranks,
        "variables needed": variables,
        "earlier calls needed": ", ".join(case.id for case in setup.earlier) or found.needs_earlier_calls,
        "fails on Gloo": "Gloo cannot run it"
        if found.finished and found.fails_on_gloo is None
        else found.fails_on_gloo,
        "fails with no collective": found.fails_without_collective,
    }
    title = setup.case.id if found.target.case else "outside any case"
    if setup.program:
        title = words.count(len(setup.program), "call") + (", again and again" if setup.calls > 1 else "")
        answers = {question: answers[question] for question in ("fewest ranks", "variables needed")}
        lead += bullets(list(map(describe, setup.program)), most=20)
    why = "the fault was planted by this tool" if investigation.injected else "it needs more than the script does"
    said = f"It was run, and fails: {investigation.script_says}"
    script: list[Block] = [
        Code(f"torchrun --standalone --nproc-per-node {setup.nproc} {shlex.quote(str(investigation.script))}"),
        Paragraph(said if investigation.script_fails else f"It was run, and does NOT fail in the same way: {why}."),
    ]
    table = Table(["question", "answer"], [[question, _answer(value)] for question, value in answers.items()])
    return Document(
        f"{found.target.outcome.upper()}: {title}",
        lead,
        [
            Section(f"From {words.count(found.trials, 'cold start')}", [table]),
            Section("Standalone script", script),
            Section(
                "In nccl-tests or rccl-tests", [Code(investigation.perf_command)] if investigation.perf_command else []
            ),
        ],
    )


def _hangs(diagnosis: Diagnosis) -> bool:
    return diagnosis.verdict == "inconclusive" and diagnosis.hang is not None


def _diagnosed(diagnosis: Diagnosis) -> str:
    return "communication hangs" if _hangs(diagnosis) else _ANSWERS[diagnosis.verdict]


def _reason(diagnosis: Diagnosis) -> str | None:
    if diagnosis.verdict != "inconclusive" or diagnosis.first is None:
        return diagnosis.obstacle
    if broken := diagnosis.hang or next(iter(diagnosis.first.breaks), None):
        place = f"in {broken.case}" if broken.case else f"in the phase {broken.phase}"
        return f"{place}: {broken.reason}" if diagnosis.hang else f"it failed {place}: {broken.reason}"
    return diagnosis.first.doubts[0]


def _workaround(diagnosis: Diagnosis) -> dict[str, str] | None:
    return {name: recorded_value(name, value) for name, value in (diagnosis.workaround or {}).items()} or None


def _export(diagnosis: Diagnosis) -> str | None:
    switch = _workaround(diagnosis)
    return f"export {shlex.join(map('='.join, switch.items()))}" if switch else None


def _not_covered(diagnosis: Diagnosis) -> list[str]:
    return [*_NOT_COVERED, *not_tested(diagnosis.first)] if diagnosis.first else []


def doctor_json(diagnosis: Diagnosis) -> dict[str, Any]:
    return {
        "verdict": diagnosis.verdict,
        "answer": _diagnosed(diagnosis),
        "reason": _reason(diagnosis),
        "workaround": _workaround(diagnosis),
        "export": _export(diagnosis),
        "not_covered": _not_covered(diagnosis),
        "runs": [result_json(result) for result in (diagnosis.first, *diagnosis.comparisons) if result],
    }


def doctor_document(diagnosis: Diagnosis) -> Document:
    reason, first, export = _reason(diagnosis), diagnosis.first, _export(diagnosis)
    joint = ", " if _hangs(diagnosis) else ", because "
    title = _diagnosed(diagnosis).capitalize() + (joint + reason.removesuffix(".") if reason else "") + "."
    if first is None:
        return Document(title, [], [])
    rows = [
        [result.path.name, arm.name, str(arm.ran), str(arm.ran - arm.counts["pass"]), words.percent(arm.bound)]
        for result in (first, *diagnosis.comparisons)
        for arm in result.arms
    ]
    advice: list[Block] = (
        [Paragraph("The counts show no known switch to avoid it, so none is offered.")] if diagnosis.comparisons else []
    )
    if export:
        advice = [
            Paragraph("The fault was not observed with this set, in turns with trials that failed without it:"),
            Code(export),
        ]
    findings = findings_section(first, most=3)
    return Document(
        title,
        [Paragraph(words.caption(first)), Paragraph(f"Evidence: {diagnosis.folder}")],
        [
            Section("Workaround", advice),
            Section("Cold starts", [Table(["run", "settings", "trials", "failed", "wrong at most (95%)"], rows)]),
            findings,
            breaks_section(first),
            Section("Not covered", bullets(_not_covered(diagnosis))),
        ],
    )
