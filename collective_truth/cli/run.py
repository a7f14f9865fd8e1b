"""The `run`, `report` and `selftest` commands."""

import json
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from collective_truth.cli import options
from collective_truth.cli.options import one, option
from collective_truth.errors import UsageError, require_known

if TYPE_CHECKING:
    from collective_truth.analysis.result import Result
    from collective_truth.conductor.cluster import Cluster
    from collective_truth.conductor.job import Job


def printer(format: str) -> Callable[[Sequence["Result"]], int]:
    """Prints results and gives their exit code. The format is checked now, before any slow work."""
    from collective_truth.report.data import worst_verdict
    from collective_truth.report.formats import FORMATS

    render = FORMATS[require_known("format", format, FORMATS)]

    def show(results: Sequence["Result"]) -> int:
        sys.stdout.write(render(results) + "\n")
        sys.stdout.flush()
        return worst_verdict(results).exit_code

    return show


def run(
    plan: options.PlanName = None,
    nproc: options.Nproc = None,
    backend: options.BackendName = None,
    suite: Annotated[
        list[str] | None,
        option(help="quick (default), upstream, standard, ordering, layouts, numerics, large, or all (but large)."),
    ] = None,
    repeats: options.Repeats = None,
    arm: Annotated[list[str] | None, option(help="An arm, in place of the plan's.", metavar="'NAME:K=V K=V'")] = None,
    route: Annotated[list[str] | None, option(help="The way to reach the library. Default: torch.")] = None,
    collective: Annotated[list[str] | None, option(help="Only this collective.")] = None,
    dtype: Annotated[list[str] | None, option(help="This dtype, in place of the suite's.")] = None,
    count: Annotated[
        list[str] | None, option(help="Elements per slot, such as 1000 or 4Ki, in place of the suite's.", metavar="N")
    ] = None,
    case: Annotated[list[str] | None, option(help="Exactly this case, by its id.")] = None,
    inject: options.Inject = None,
    imports: options.Imports = None,
    device: options.DeviceType = None,
    cold: Annotated[str | None, option(help="fork (CPU only, and its default) or exec.")] = None,
    timeout: options.Timeout = None,
    duration: Annotated[str | None, option(help="Keep cycling through the arms for this long, such as 10m.")] = None,
    seed: Annotated[int | None, option(help="Default: random, and recorded.")] = None,
    unsafe: Annotated[bool, option("--unsafe", help="Also run arms that may corrupt data by design.")] = False,
    out: options.Out = None,
    resume: Annotated[bool, option("--resume", help="Finish the run in --out.")] = False,
    trust: options.Trust = False,
    dry_run: Annotated[bool, option("--dry-run", help="Show what would run.")] = False,
    format: options.ReportFormat = "text",
) -> None:
    """Sweep arms over cold starts, and check every rank. Exits 0 if clean, 1 if corrupt, 3 if inconclusive."""
    from collective_truth.plan.files import load_request
    from collective_truth.plan.request import Request, parse_arm, parse_seconds
    from collective_truth.plan.spelling import collective_names, dtype_names, parse_counts
    from collective_truth.plan.suites import suite_name

    flags = Request(
        backends=one(backend),
        device=device,
        nproc=nproc,
        suite=suite_name(suite),
        repeats=repeats,
        arms=tuple(map(parse_arm, arm or ())),
        routes=tuple(dict.fromkeys(route or ())),
        collectives=collective_names(collective),
        dtypes=dtype_names(dtype),
        counts=parse_counts(count),
        cases=tuple(case or ()),
        inject=tuple(inject or ()),
        imports=tuple(imports or ()),
        cold=cold,
        timeout=timeout,
        duration=None if duration is None else parse_seconds(duration),
        seed=seed,
        unsafe=unsafe or None,
    )
    request = load_request(plan, flags)

    from collective_truth.conductor.job import Job
    from collective_truth.conductor.launchers import outer_place, take_part
    from collective_truth.conductor.progress import for_terminal

    show, place = printer(format), outer_place()
    job = Job(request, out, resume, for_terminal(), repeatable(sys.argv[1:]), trust)
    if place and nproc not in (None, place.world, place.local_ranks):
        raise UsageError(f"--nproc is {nproc}, but the launcher started {place.world} ranks. Leave --nproc out")
    if dry_run:
        from collective_truth.report.run import preview

        if not place or place.rank == 0:
            print(preview(job.preview(place.world if place else None), format))
    elif place:
        raise typer.Exit(take_part(place, request, out, lambda cluster: _conduct(job, cluster, show)))
    else:
        raise typer.Exit(show([job.run_here()]))


def _conduct(job: "Job", cluster: "Cluster", show: Callable[[Sequence["Result"]], int]) -> int:
    """On rank 0, under the user's launcher. The other ranks wait for this exit code."""
    from collective_truth.cli.failures import exit_code_of

    def work() -> int:
        cluster.require_agreement()
        return show([job.conduct(cluster)])

    return exit_code_of(work)


def repeatable(words: list[str]) -> list[str]:
    """The command, without what must differ when it is run again."""
    dropped = ("--out", "--seed", "--format")
    pairs = zip(["", *words], words, strict=False)
    return [word for before, word in pairs if before not in dropped and word.partition("=")[0] not in dropped]


def report(folders: options.Folders, format: options.ReportFormat = "text") -> None:
    """Recompute the verdict from raw records. Folders of the same run, such as its nodes', are merged."""
    from collective_truth.analysis.verdict import load_all

    raise typer.Exit(printer(format)(load_all(folders)))


def selftest(
    nproc: options.Nproc = None,
    backend: options.BackendName = None,
    device: options.DeviceType = None,
    imports: options.Imports = None,
    out: options.Out = None,
    format: options.TextOrJson = "text",
) -> None:
    """Prove the checker: plant every fault on every rank. Exits 0 if all are caught and named, else 3."""
    from collective_truth.conductor.choice import local_ranks
    from collective_truth.conductor.job import Job
    from collective_truth.conductor.progress import for_terminal
    from collective_truth.plan.request import Request, selftest_request
    from collective_truth.report.document import as_text
    from collective_truth.report.selftest import selftest_document, selftest_json

    require_known("format", format, ("text", "json"))
    request = Request(backends=options.one(backend), device=device, nproc=nproc, imports=tuple(imports or ()))
    request.check()
    request = selftest_request(request, local_ranks(request))
    result = Job(request, out, resume=False, progress=for_terminal(failures_expected=True)).run_here()
    summary = selftest_json(result)
    print(json.dumps(summary) if format == "json" else as_text(selftest_document(result)))
    raise typer.Exit(0 if summary["passed"] else 3)
