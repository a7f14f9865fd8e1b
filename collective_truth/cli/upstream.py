"""The `upstream` commands."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from collective_truth.cli import options
from collective_truth.cli.failures import guarded
from collective_truth.cli.options import one, option
from collective_truth.cli.output import Printer
from collective_truth.cli.run import repeatable
from collective_truth.errors import UsageError, require_known

if TYPE_CHECKING:
    from collective_truth.upstream.store import Script

Name = Annotated[str, typer.Argument(metavar="NAME", help="A script's name, as `upstream list` shows it.")]
Replace = Annotated[bool, option("--replace", help="Replace other bytes that are kept under this name.")]


def add(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A Python script that runs under torchrun.")],
    name: Annotated[str, option(help="What to call it. A shipped pin's name accepts only that pin's bytes.")],
    md5: Annotated[str | None, option(help="Refuse the file unless it has this md5.", metavar="HEX")] = None,
    pass_pattern: Annotated[str | None, option(help="Default: ALL CORRECT.", metavar="REGEX")] = None,
    fail_pattern: Annotated[
        str | None, option(help="Default: N FAILING CASES, for N above 0.", metavar="REGEX")
    ] = None,
    sees: Annotated[str | None, option(help="Whose results it can see, such as 'rank 0 only'.")] = None,
    replace: Replace = False,
) -> None:
    """Keep a script byte for byte, in .collective-truth/ in this folder."""
    from collective_truth.upstream.store import identify, read_script

    stated = {"pass_pattern": pass_pattern, "fail_pattern": fail_pattern, "sees": sees}
    _keep(identify(name, read_script(file), md5, **stated), replace)


def fetch(
    name: Name,
    url: Annotated[str | None, option(help="A mirror, in place of the pin's address.")] = None,
    replace: Replace = False,
) -> None:
    """Download a pinned script, and keep it if its hashes match."""
    from collective_truth.upstream.store import PINS, download, identify

    pin = PINS[require_known("pin", name, PINS)]
    _keep(identify(name, download(str(pin.url) if url is None else url)), replace)


def _keep(script: "Script", replace: bool) -> None:
    from collective_truth.upstream.store import keep

    keep(script, replace)
    pin = script.pin
    print(f"kept {pin.name}: {pin.size:,} bytes, md5 {pin.md5}, sha256 {pin.sha256}; sees: {pin.sees}")


def list_scripts(format: options.TextOrJson = "text") -> None:
    """Show the shipped pins and the kept scripts, checking each against its hashes."""
    from collective_truth.report.document import Document, Table, as_text
    from collective_truth.upstream.store import PINS, kept, names

    require_known("format", format, ("text", "json"))
    rows: dict[str, dict[str, Any]] = {name: {**asdict(pin), "state": "not fetched"} for name, pin in PINS.items()}
    for name in names():
        try:
            rows[name] = {**asdict(kept(name).pin), "state": "kept"}
        except UsageError as error:
            rows[name] = {"name": name, "state": f"damaged: {error}"}
    columns = ("name", "md5", "sees", "state")
    table = Table(columns, [[row.get(column, "-") for column in columns] for row in rows.values()])
    print(json.dumps(list(rows.values())) if format == "json" else as_text(Document("Scripts", [table], [])))


def run(
    name: Name,
    plan: options.PlanName = None,
    nproc: options.Nproc = None,
    backend: options.BackendName = None,
    repeats: options.Repeats = None,
    arm: Annotated[list[str] | None, option(help="An arm, in place of the plan's.", metavar="'NAME:K=V K=V'")] = None,
    inject: options.Inject = None,
    timeout: options.Timeout = None,
    unsafe: Annotated[bool, option("--unsafe", help="Also run arms that may corrupt data by design.")] = False,
    out: options.Out = None,
    format: options.ReportFormat = "text",
    verbose: options.Verbose = False,
    write: options.Write = None,
    hide: options.Hide = None,
) -> int:
    """Run a kept script, unmodified, over a plan's arms. The verdict and the exit code are the script's own claim."""
    from collective_truth.conductor.progress import for_terminal
    from collective_truth.plan.files import load_request
    from collective_truth.plan.request import Request, parse_arm
    from collective_truth.upstream.runner import run_script
    from collective_truth.upstream.store import kept

    flags = Request(
        backends=one(backend),
        nproc=nproc,
        repeats=repeats,
        arms=tuple(map(parse_arm, arm or ())),
        inject=tuple(inject or ()),
        timeout=timeout,
        unsafe=unsafe or None,
    )
    script, request, show = kept(name), load_request(plan, flags), Printer(format, verbose, write, hide=hide)
    return show([run_script(script, request, out, for_terminal(), repeatable(sys.argv[1:]))])


def audit(
    name: Name,
    nproc: options.Nproc = None,
    backend: options.BackendName = None,
    timeout: options.Timeout = None,
    ours: Annotated[Path | None, option(help="A self-test's run folder, in place of a new one.", metavar="DIR")] = None,
    out: Annotated[Path | None, option(help="Where script/ and ours/ go. Default: a new folder under runs/.")] = None,
    format: options.TextOrJson = "text",
) -> int:
    """Tabulate which planted faults a script catches, beside ours. Exits 0 if the table is whole, else 3."""
    from collective_truth.conductor.progress import for_terminal
    from collective_truth.plan.request import Request
    from collective_truth.report.document import as_text
    from collective_truth.upstream.audit import audit_document, audit_json, run_audit
    from collective_truth.upstream.store import kept

    require_known("format", format, ("text", "json"))
    request = Request(backends=one(backend), nproc=nproc, timeout=timeout)
    request.check()
    results = run_audit(kept(name), request, out, ours, for_terminal(failures_expected=True))
    summary = audit_json(*results)
    print(json.dumps(summary) if format == "json" else as_text(audit_document(*results)))
    return 3 if summary["doubts"] else 0


app = typer.Typer(no_args_is_help=True, help="Keep somebody else's checking script, run it unmodified, and audit it.")

for word, command in {"add": add, "fetch": fetch, "list": list_scripts, "run": run, "audit": audit}.items():
    app.command(word)(guarded(command))  # type: ignore[arg-type]
