"""What `shrink` prints."""

import shlex
from dataclasses import asdict
from typing import Any

from collective_truth.narrow.investigate import Investigation
from collective_truth.plan.schedule import describe
from collective_truth.report import words
from collective_truth.report.document import Block, Code, Document, Paragraph, Section, Table, bullets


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
        "function": investigation.function,
        "fails_without_function": investigation.fails_without_function,
        **{name: getattr(found, name) for name in answers + more},
        "blame": [each.sentence for each in found.elsewhere],
        "at_fault": next(filter(None, (each.at_fault for each in found.elsewhere)), None),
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
    lead += bullets([*(f"It is {each.sentence}." for each in found.elsewhere), *found.notes])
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
    if function := investigation.function:
        title = f"your function {function}, in {title}"
        answers = {"fails with torch's own call in its place": investigation.fails_without_function, **answers}
        title += "; torch's own call fails too" if investigation.fails_without_function else ""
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
