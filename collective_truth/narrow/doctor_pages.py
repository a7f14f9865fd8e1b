"""What `doctor` prints, and what `report` prints of its folder."""

import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from collective_truth.analysis.result import Result
from collective_truth.backends import backend_for
from collective_truth.narrow.doctor import TIMEOUT, Diagnosis
from collective_truth.report import words
from collective_truth.report.brief import Brief, as_screen, next_commands, problem_items
from collective_truth.report.coverage import (
    known_fault_items,
    known_faults_section,
    not_tested,
    tuning_section,
    untested_topics,
)
from collective_truth.report.data import result_json, results_json
from collective_truth.report.document import Block, Command, Document, Item, Paragraph, Section, Table, as_text, bullets
from collective_truth.report.formats import BRIEF, FORMATS, Renderer, as_html, as_issue, without_old_secrets
from collective_truth.report.problems import breaks_section, faults_section, findings_section, suspects_section
from collective_truth.report.run import control_lines, injection_notice, stack_section

ISSUE = "issue.md"
_ANSWERS = {"corrupt": "communication corrupts data", "clean": "no fault seen", "inconclusive": "could not test"}
_NOT_COVERED = (
    "An engine's own all-reduce, which bypasses the library: try vLLM's or SGLang's --disable-custom-all-reduce.",
    "The model's kernels, quantisation and graphs, and faults that need hours or a loaded GPU.",
)
_NO_WORKAROUND = "The counts show no known switch to avoid it, so none is offered."
_PASTE = "To paste into an issue, with host and user names replaced:"


def _hangs(diagnosis: Diagnosis) -> bool:
    return diagnosis.verdict == "inconclusive" and diagnosis.hang is not None


def _function(diagnosis: Diagnosis) -> str | None:
    """The user's own, where the calls that went straight to the library were all right."""
    failing = [
        (run, each.arm, each.case)
        for run in diagnosis.runs
        for each in (run.breaks if _hangs(diagnosis) else [finding for finding in run.findings if finding.collective])
    ]
    functions = dict.fromkeys(run.function_in(arm, case) for run, arm, case in failing)
    return None if None in functions else " and ".join(filter(None, functions)) or None


def _diagnosed(diagnosis: Diagnosis) -> str:
    answer = "communication hangs" if _hangs(diagnosis) else _ANSWERS[diagnosis.verdict]
    return answer.replace("communication", f"your function {own}") if (own := _function(diagnosis)) else answer


def _reason(diagnosis: Diagnosis) -> str | None:
    if diagnosis.verdict != "inconclusive" or diagnosis.first is None:
        return diagnosis.obstacle
    if broken := diagnosis.hang or next(iter(diagnosis.first.breaks), None):
        place = f"in {broken.case}" if broken.case else f"in the phase {broken.phase}"
        function = diagnosis.first.function_in(broken.arm, broken.case)
        who = f"your function {function}" if function else "it"
        return f"{place}: {broken.reason}" if diagnosis.hang else f"{who} failed {place}: {broken.reason}"
    return diagnosis.first.doubts[0]


def _title(diagnosis: Diagnosis) -> str:
    answer, reason, joint = _diagnosed(diagnosis), _reason(diagnosis), ", " if _hangs(diagnosis) else ", because "
    return answer[0].upper() + answer[1:] + (joint + reason.removesuffix(".") if reason else "") + "."


def _settings(switch: dict[str, str]) -> list[str]:
    return words.with_paths(map("=".join, switch.items()))


def _export(diagnosis: Diagnosis) -> Command | None:
    return Command(["export", *_settings(dict(diagnosis.workaround))], "a workaround") if diagnosis.workaround else None


def _repeat(diagnosis: Diagnosis) -> Command:
    """From the plans, which doctor's folders have always held. It needs none of their files."""
    plan = diagnosis.runs[0].plan
    backend, options = backend_for(plan.backend), [f"--backend={plan.backend}", f"--nproc={plan.nproc}"]
    options += [f"--device={plan.device}"] * (plan.device != backend.device)
    options += [f"--timeout={plan.timeout:g}"] * (plan.timeout != TIMEOUT)
    options += [f"--import={module}" for module in words.with_paths(plan.imports)]
    options += [f"--inject={spec}" for spec in plan.injections]
    screened = (arm.env for run in diagnosis.runs if run.plan.name == "doctor-screen" for arm in run.plan.arms)
    options += [f"--switch={shlex.join(_settings(env))}" for env in screened if env not in backend.safe_switches]
    return words.ours("doctor", *options)


def _not_covered(diagnosis: Diagnosis) -> list[str]:
    return [*_NOT_COVERED, *not_tested(diagnosis.first)] if diagnosis.first else []


def doctor_json(diagnosis: Diagnosis, issue: Path | None = None) -> dict[str, Any]:
    export = _export(diagnosis)
    return {
        "verdict": diagnosis.verdict,
        "answer": _diagnosed(diagnosis),
        "reason": _reason(diagnosis),
        "function": _function(diagnosis),
        "workaround": dict(word.split("=", 1) for word in export.words[1:]) if export else None,
        "export": export and export.text,
        "repeat": _repeat(diagnosis).text if diagnosis.first else None,
        "issue": issue and str(issue),
        "not_covered": _not_covered(diagnosis),
        "runs": list(map(result_json, diagnosis.runs)),
    }


def _telling_run(diagnosis: Diagnosis) -> Result:
    """Wrong data may first show under a switch that gets past a hang."""
    return next(run for run in diagnosis.runs if run.verdict == diagnosis.verdict)


def doctor_brief(diagnosis: Diagnosis, issue: Path | None = None) -> Brief:
    if diagnosis.first is None:
        return Brief([_title(diagnosis)], [], [], [])
    run, export, path = _telling_run(diagnosis), _export(diagnosis), words.path_word(diagnosis.folder)
    items = list(problem_items(run))
    if diagnosis.verdict == "clean":
        trials = f"{words.count(run.arms[0].ran, 'cold start')} passed, which at 95% confidence still allows"
        items = [
            Item(f"{trials} {words.percent(run.bound)} to fail."),
            *known_fault_items(run),
            Item(f"Not covered: {_NOT_COVERED[0]}"),
        ]
    elif diagnosis.comparisons and not export:
        items.append(Item(_NO_WORKAROUND))
    failed = run.findings or run.breaks
    commands = (
        [*next_commands(diagnosis.folder, [])][bool(issue) :] if failed else [words.ours("report", path, "--verbose")]
    )
    return Brief(
        [_title(diagnosis), words.caption(run)],
        items,
        ["the engine's own all-reduce", "the model", *untested_topics(run)],
        [export, *commands] if export else commands,
        [_PASTE, f"  {issue}"] if issue else [],
    )


def doctor_document(diagnosis: Diagnosis, issue: Path | None = None) -> Document:
    if diagnosis.first is None:
        return Document(_title(diagnosis), [], [])
    run, export = _telling_run(diagnosis), _export(diagnosis)
    rows = [
        [result.path.name, arm.name, str(arm.ran), str(arm.ran - arm.counts["pass"]), words.percent(arm.bound)]
        for result in diagnosis.runs
        for arm in result.arms
    ]
    advice: list[Block] = [Paragraph(_NO_WORKAROUND)] if diagnosis.comparisons else []
    if export:
        advice = [
            Paragraph("The fault was not observed with this set, in turns with trials that failed without it:"),
            export,
        ]
    table = Table(["run", "settings", "trials", "failed", "wrong at most (95%)"], rows)
    return Document(
        _title(diagnosis),
        [*injection_notice(run), Paragraph(words.caption(run)), Paragraph(f"Evidence: {diagnosis.folder}")],
        [
            faults_section(run),
            suspects_section(run),
            Section("Workaround", advice),
            Section("To repeat it", [_repeat(diagnosis)]),
            Section("Cold starts", [table, *bullets([*control_lines(run), *run.doubts])]),
            findings_section(run, most=3),
            breaks_section(diagnosis.first),
            known_faults_section(run),
            tuning_section(run),
            stack_section(run),
            Section("Not covered", bullets(_not_covered(diagnosis))),
            Section(_PASTE.removesuffix(":"), [Paragraph(str(issue))] if issue else []),
        ],
    )


def _page(runs: Sequence[Result]) -> Document:
    return doctor_document(Diagnosis.of(runs))


_RENDERERS: dict[str, Renderer] = {
    BRIEF: lambda runs: as_screen(doctor_brief(Diagnosis.of(runs))),
    "text": lambda runs: as_text(_page(runs)),
    "json": lambda runs: json.dumps(results_json(runs) | doctor_json(Diagnosis.of(runs))),
    "markdown": lambda runs: as_issue(runs, [_page(runs)]),
    "html": lambda runs: as_html(runs, _page(runs)),
}
DOCTOR_FORMATS = FORMATS | {name: partial(without_old_secrets, render) for name, render in _RENDERERS.items()}


def write_issue(diagnosis: Diagnosis) -> Path | None:
    """None where nothing ran, or where the disk is full: the answer must still be given."""
    with suppress(OSError):
        if diagnosis.first:
            (path := diagnosis.folder / ISSUE).write_text(DOCTOR_FORMATS["markdown"](diagnosis.runs) + "\n", "utf-8")
            return path
    return None
