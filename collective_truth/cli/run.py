"""The `run`, `stress`, `report` and `selftest` commands."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from collective_truth.cli import options
from collective_truth.cli.options import one, option
from collective_truth.cli.output import Printer
from collective_truth.errors import UsageError, require_known

if TYPE_CHECKING:
    from collective_truth.conductor.cluster import Cluster
    from collective_truth.conductor.job import Job


def run(
    plan: options.PlanName = None,
    nproc: options.Nproc = None,
    backend: options.BackendName = None,
    suite: Annotated[
        list[str] | None,
        option(help="quick (default), upstream, standard, ordering, layouts, numerics, large, or all (but large)."),
    ] = None,
    duration: Annotated[str | None, option(help="Keep cycling through the arms for this long, such as 10m.")] = None,
    repeats: options.Repeats = None,
    arm: options.Arms = None,
    route: options.Routes = None,
    library: options.Libraries = None,
    memory: options.Memories = None,
    process: options.Process = None,
    collective: options.Collectives = None,
    dtype: options.Dtypes = None,
    count: options.Counts = None,
    case: options.Cases = None,
    inject: options.Inject = None,
    imports: options.Imports = None,
    device: options.DeviceType = None,
    cold: options.Cold = None,
    timeout: options.Timeout = None,
    seed: options.Seed = None,
    unsafe: options.Unsafe = False,
    out: options.Out = None,
    resume: options.Resume = False,
    trust: options.Trust = False,
    dry_run: options.DryRun = False,
    baseline: options.BaselinePath = None,
    format: options.ReportFormat = "text",
    verbose: options.Verbose = False,
    write: options.Write = None,
    hide: options.Hide = None,
) -> None:
    """Sweep arms over cold starts, and check every rank. Exits 0 if clean, 1 if corrupt, 3 if inconclusive."""
    given = SimpleNamespace(**locals())
    from collective_truth.plan.request import parse_seconds
    from collective_truth.plan.suites import suite_name

    _sweep(given, suite=suite_name(suite), duration=None if duration is None else parse_seconds(duration))


def stress(
    plan: options.PlanName = None,
    duration: Annotated[str | None, option(help="Of back-to-back calls, in all, such as 10m. Default: 60s.")] = None,
    calls: Annotated[str | None, option(help="End after this many, in all.", metavar="N")] = None,
    like: Annotated[
        Path | None,
        option(
            help="Make a job's own calls: from a watch folder, a flight recorder's JSON or a COLL log.", metavar="PATH"
        ),
    ] = None,
    keep_going: Annotated[bool, option("--keep-going", help="Do not stop at the first findings.")] = False,
    nproc: options.Nproc = None,
    backend: options.BackendName = None,
    repeats: options.Repeats = None,
    arm: options.Arms = None,
    route: options.Routes = None,
    library: options.Libraries = None,
    memory: options.Memories = None,
    process: options.Process = None,
    collective: options.Collectives = None,
    dtype: options.Dtypes = None,
    count: options.Counts = None,
    case: options.Cases = None,
    inject: options.Inject = None,
    imports: options.Imports = None,
    device: options.DeviceType = None,
    cold: options.Cold = None,
    timeout: options.Timeout = None,
    seed: options.Seed = None,
    unsafe: options.Unsafe = False,
    out: options.Out = None,
    resume: options.Resume = False,
    trust: options.Trust = False,
    dry_run: options.DryRun = False,
    baseline: options.BaselinePath = None,
    format: options.ReportFormat = "text",
    verbose: options.Verbose = False,
    write: options.Write = None,
    hide: options.Hide = None,
) -> None:
    """Make random calls back to back, and check every one. Exits 0 if clean, 1 if corrupt, 3 if inconclusive."""
    given = SimpleNamespace(**locals())
    from collective_truth.inspect.traffic import read_traffic
    from collective_truth.plan.model import Stress
    from collective_truth.plan.request import parse_calls, parse_seconds

    seconds = None if duration is None else parse_seconds(duration)
    limits = Stress(seconds, None if calls is None else parse_calls(calls), keep_going=keep_going)
    _sweep(given, stress=limits, traffic=like and read_traffic(like))


def _sweep(given: SimpleNamespace, **own: Any) -> None:
    """`given` has the options that `run` and `stress` share, and `own` the rest of the request."""
    from collective_truth.plan.files import load_request
    from collective_truth.plan.multiply import ways_asked
    from collective_truth.plan.request import Request, parse_arm
    from collective_truth.plan.spelling import collective_names, dtype_names, parse_counts

    show = Printer(given.format, given.verbose, given.write, given.baseline, given.hide)
    flags = Request(
        backends=one(given.backend),
        arms=tuple(map(parse_arm, given.arm or ())),
        **ways_asked(given.route, given.library, given.memory, given.process),
        collectives=collective_names(given.collective),
        dtypes=dtype_names(given.dtype),
        counts=parse_counts(given.count),
        cases=tuple(given.case or ()),
        inject=tuple(given.inject or ()),
        imports=tuple(given.imports or ()),
        unsafe=given.unsafe or None,
        expects_faults=True if show.baseline else None,
        known_wrong=show.baseline.wrong_cases() if show.baseline else {},
        **{name: getattr(given, name) for name in ("device", "nproc", "repeats", "cold", "timeout", "seed")},
        **own,
    )
    request, nproc, out = load_request(given.plan, flags), given.nproc, given.out

    from collective_truth.conductor.job import Job
    from collective_truth.conductor.launchers import outer_place, take_part
    from collective_truth.conductor.progress import for_terminal

    place = outer_place()
    job = Job(request, out, given.resume, for_terminal(), repeatable(sys.argv[1:]), given.trust)
    if place and nproc not in (None, place.world, place.local_ranks):
        raise UsageError(f"--nproc is {nproc}, but the launcher started {place.world} ranks. Leave --nproc out")
    if given.dry_run:
        from collective_truth.report.run import preview

        if not place or place.rank == 0:
            print(preview(job.preview(place.world if place else None), given.format))
    elif place:
        raise typer.Exit(take_part(place, request, out, lambda cluster: _conduct(job, cluster, show)))
    else:
        raise typer.Exit(show([job.run_here()]))


def _conduct(job: "Job", cluster: "Cluster", show: Printer) -> int:
    """On rank 0, under the user's launcher. The other ranks wait for this exit code."""
    from collective_truth.cli.failures import exit_code_of

    def work() -> int:
        cluster.require_agreement()
        return show([job.conduct(cluster)])

    return exit_code_of(work)


_VERBOSE = ("--verbose", "-v")


def repeatable(words: list[str]) -> list[str]:
    """The command, without what must differ when it is run again."""
    dropped = ("--out", "--seed", "--format", "--write", "--hide")
    words = [word for word in words if word not in _VERBOSE]
    pairs = zip(["", *words], words, strict=False)
    return [word for before, word in pairs if before not in dropped and word.partition("=")[0] not in dropped]


def report(
    folders: options.Folders,
    baseline: options.BaselinePath = None,
    format: options.ReportFormat = "text",
    verbose: options.Verbose = False,
    write: options.Write = None,
    hide: options.Hide = None,
) -> None:
    """Recompute the verdict from raw records. Folders of the same run, such as its nodes', are merged."""
    from collective_truth.analysis.verdict import is_from_doctor, load_all
    from collective_truth.narrow.doctor_pages import DOCTOR_FORMATS

    show, results = Printer(format, verbose, write, baseline, hide), load_all(folders)
    raise typer.Exit(show(results, DOCTOR_FORMATS if is_from_doctor(folders, results) and not baseline else None))


def selftest(
    nproc: options.Nproc = None,
    backend: options.BackendName = None,
    device: options.DeviceType = None,
    route: Annotated[str | None, option(help="The way to reach the library. Default: torch.")] = None,
    library: Annotated[str | None, option(help="A build of it, for the route c.", metavar="FILE")] = None,
    memory: Annotated[str | None, option(help="default, registered or symmetric, for the route c.")] = None,
    process: options.Process = None,
    imports: options.Imports = None,
    out: options.Out = None,
    format: options.TextOrJson = "text",
) -> None:
    """Prove the checker: plant every fault on every rank. Exits 0 if all are caught and named, else 3."""
    from collective_truth.conductor.choice import local_ranks
    from collective_truth.conductor.job import Job
    from collective_truth.conductor.progress import for_terminal
    from collective_truth.plan.multiply import ways_asked
    from collective_truth.plan.request import Request, selftest_request
    from collective_truth.report.document import as_text
    from collective_truth.report.selftest import selftest_document, selftest_json
    from collective_truth.watcher.selftest import selftest_of_watch

    require_known("format", format, ("text", "json"))
    ways = ways_asked(route, library, memory, process)
    request = Request(backends=options.one(backend), device=device, nproc=nproc, imports=tuple(imports or ()), **ways)
    request.check()
    request = selftest_request(request, local_ranks(request))
    result = Job(request, out, resume=False, progress=for_terminal(failures_expected=True)).run_here()
    watch = selftest_of_watch(result)
    summary = selftest_json(result, watch)
    print(json.dumps(summary) if format == "json" else as_text(selftest_document(result, watch)))
    raise typer.Exit(0 if summary["passed"] else 3)
