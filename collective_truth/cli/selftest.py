"""The `selftest` command."""

import json

import typer

from collective_truth.cli import options
from collective_truth.errors import require_known


def selftest(
    nproc: options.Nproc = None,
    backend: options.BackendName = None,
    device: options.DeviceType = None,
    imports: options.Imports = None,
    out: options.Out = None,
    format: options.TextOrJson = "text",
) -> None:
    """Prove the checker: plant every fault on every rank. Exits 0 if all are caught and named, else 3."""
    from collective_truth.launch.choice import local_ranks
    from collective_truth.launch.progress import for_terminal
    from collective_truth.launch.running import Job
    from collective_truth.plan.request import Request
    from collective_truth.plan.selftest import selftest_request
    from collective_truth.report.selftest import selftest_document, selftest_json
    from collective_truth.report.text import as_text

    require_known("format", format, ("text", "json"))
    request = Request(backends=options.one(backend), device=device, nproc=nproc, imports=tuple(imports or ()))
    request.check()
    request = selftest_request(request, local_ranks(request))
    result = Job(request, out, resume=False, progress=for_terminal(failures_expected=True)).run_here()
    summary = selftest_json(result)
    print(json.dumps(summary) if format == "json" else as_text(selftest_document(result)))
    raise typer.Exit(0 if summary["passed"] else 3)
