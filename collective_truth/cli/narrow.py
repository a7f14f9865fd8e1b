"""The `replay`, `shrink`, `bisect` and `doctor` commands."""

import json
from pathlib import Path
from typing import Annotated

import typer

from collective_truth.cli import options
from collective_truth.cli.options import option
from collective_truth.cli.output import Printer
from collective_truth.errors import UsageError, require_known

ArmName = Annotated[str | None, option("--arm", help="Only this arm.")]
CaseId = Annotated[str | None, option("--case", help="This case; a replay also makes the calls before it.")]


def replay(
    folder: options.Folder,
    arm: ArmName = None,
    trial: Annotated[int | None, option(help="Only this trial.")] = None,
    case: CaseId = None,
    program: Annotated[int | None, option(help="The stress programs up to this one.")] = None,
    alone: Annotated[bool, option("--alone", help="Without the programs before it.")] = False,
    trust: options.Trust = False,
    out: options.Out = None,
    format: options.ReportFormat = "text",
    verbose: options.Verbose = False,
    write: options.Write = None,
    hide: options.Hide = None,
) -> None:
    """Repeat a run, or one finding, with the same seed, arm and case."""
    from collective_truth.analysis.verdict import load
    from collective_truth.conductor.job import Job
    from collective_truth.conductor.progress import for_terminal
    from collective_truth.narrow.replay import replay_request

    if (program is None and alone) or (program or 0) < 0:
        raise UsageError("--program takes a program's number, from 0; and --alone goes with it")
    programs = None if program is None else range(program if alone else 0, program + 1)
    show = Printer(format, verbose, write, hide=hide)
    request = replay_request(load(folder), arm, trial, case, trust, programs)
    raise typer.Exit(show([Job(request, out, resume=False, progress=for_terminal()).run_here()]))


def shrink(
    folder: options.Folder,
    arm: ArmName = None,
    case: CaseId = None,
    budget: Annotated[str, typer.Option(help="Time allowed for the search.")] = "10m",
    trust: options.Trust = False,
    out: Annotated[Path | None, option(help="A new folder for the script. Default: one under runs/.")] = None,
    format: options.TextOrJson = "text",
) -> None:
    """Reduce a failure to the least that shows it, and to a script. Exits 0 once done, 3 if it could not finish."""
    from collective_truth.analysis.verdict import load
    from collective_truth.conductor.progress import Lines
    from collective_truth.narrow.investigate import investigate
    from collective_truth.narrow.pages import shrink_document, shrink_json
    from collective_truth.plan.request import parse_seconds
    from collective_truth.report.document import as_text

    require_known("format", format, ("text", "json"))
    found = investigate(load(folder), arm, case, parse_seconds(budget), out, trust, Lines().say)
    print(json.dumps(shrink_json(found)) if format == "json" else as_text(shrink_document(found)))
    raise typer.Exit(0 if found.complete else 3)


def bisect(
    folder: options.Folder,
    library: Annotated[list[str], option(help="A build to try. Give the oldest first.", metavar="FILE")],
    arm: ArmName = None,
    case: CaseId = None,
    budget: Annotated[str, typer.Option(help="Time allowed for the search.")] = "30m",
    trust: options.Trust = False,
    format: options.TextOrJson = "text",
) -> None:
    """Find the first build in which a finding appears or vanishes. Exits 0 once found, else 3; of one build, as run."""
    from collective_truth.analysis.verdict import load
    from collective_truth.conductor.progress import Lines
    from collective_truth.narrow import bisect as search
    from collective_truth.plan.multiply import library_path
    from collective_truth.plan.request import parse_seconds
    from collective_truth.report.document import as_text

    require_known("format", format, ("text", "json"))
    builds, seconds = list(map(library_path, library)), parse_seconds(budget)
    found = search.bisect(load(folder), builds, arm, case, seconds, trust, Lines().say)
    print(json.dumps(search.bisect_json(found)) if format == "json" else as_text(search.bisect_document(found)))
    raise typer.Exit(found.exit_code)


def doctor(
    nproc: options.Nproc = None,
    backend: options.BackendName = None,
    switch: Annotated[list[str] | None, option(help="Another setting to try on a fault.", metavar="'K=V K=V'")] = None,
    inject: options.Inject = None,
    imports: options.Imports = None,
    device: options.DeviceType = None,
    timeout: Annotated[float | None, option(help="Seconds allowed for each step of a trial. Default: 30.")] = None,
    out: options.Out = None,
    format: options.TextOrJson = "text",
    verbose: options.Verbose = False,
    hide: options.Hide = None,
) -> None:
    """Garbage output across GPUs? Find out in about a minute whether communication is to blame."""
    from collective_truth.analysis.result import EXIT_CODES
    from collective_truth.conductor.progress import for_terminal
    from collective_truth.evidence.folder import default_folder
    from collective_truth.narrow.doctor import examine
    from collective_truth.narrow.doctor_pages import doctor_brief, doctor_document, doctor_json, write_issue
    from collective_truth.plan.request import Request, parse_arm
    from collective_truth.report.brief import as_screen
    from collective_truth.report.document import as_text

    require_known("format", format, ("text", "json"))
    request = Request(
        None,
        options.one(backend),
        device,
        nproc,
        inject=tuple(inject or ()),
        imports=tuple(imports or ()),
        timeout=timeout,
    )
    request.check()
    switches = [parse_arm(f"switch:{text}").env for text in switch or () if text.strip()]
    diagnosis = examine(request, switches, out or default_folder("doctor"), for_terminal(failures_expected=True))
    for run in diagnosis.runs:
        run.hide = tuple(hide or ())
    issue = write_issue(diagnosis)
    if format == "json":
        print(json.dumps(doctor_json(diagnosis, issue)))
    else:
        print(as_text(doctor_document(diagnosis, issue)) if verbose else as_screen(doctor_brief(diagnosis, issue)))
    raise typer.Exit(EXIT_CODES[diagnosis.verdict])
