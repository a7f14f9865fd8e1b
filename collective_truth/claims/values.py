"""The values, tables and pairs of runs that a page may state."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from collective_truth.analysis.result import OUTCOMES, Result
from collective_truth.analysis.selftest import FaultRow, fault_rows
from collective_truth.analysis.summaries import group_findings
from collective_truth.claims.benchmarks import benchmark_hardware, read_benchmark
from collective_truth.claims.logs import Logs
from collective_truth.errors import UsageError, require_known
from collective_truth.oracle.findings import KINDS
from collective_truth.plan.collectives import COLLECTIVE_NAMES
from collective_truth.report import words
from collective_truth.report.document import Table
from collective_truth.report.figures.plots import fault_matrix
from collective_truth.report.run import arms_section

Options = Mapping[str, str]


def allow(options: Options, *known: str) -> None:
    """An option that was ignored would let a page state one thing and check another."""
    if unknown := [name for name in options if name not in known]:
        raise UsageError(f"{unknown[0]}= does not apply here. Options: {', '.join(known) or 'none'}")


def _outcome(name: str) -> Callable[[Result], int]:
    return lambda run: sum(arm.counts[name] for arm in run.arms)


def _bound(run: Result) -> str:
    return words.percent(run.bound)


def _seconds(run: Result) -> str:
    if run.seconds is None:
        raise UsageError("the run did not finish, so it has no duration")
    return f"{run.seconds:,.0f}" if run.seconds >= 10 else f"{run.seconds:.2g}"


def _listed(seen: Iterable[str | int | None]) -> str:
    return ", ".join(map(str, sorted({each for each in seen if each}))) or "not logged"


_RUN: dict[str, Callable[[Result], str | int]] = {
    "verdict": lambda run: run.verdict,
    "arms": lambda run: len(run.arms),
    "trials": lambda run: sum(arm.ran for arm in run.arms),
    **{name: _outcome(name) for name in OUTCOMES},
    "cases": lambda run: len(run.plan.cases),
    "cases-checked": lambda run: run.cases_checked,
    "calls": lambda run: run.calls,
    "bytes-checked": lambda run: words.size(run.bytes_checked),
    "bound": _bound,
    "library": words.library,
    "torch": lambda run: run.fingerprint.get("torch.version", "unknown"),
    "hardware": words.hardware,
    "ranks": lambda run: run.plan.nproc,
    "seconds": _seconds,
    "channels": lambda run: _listed(arm.observed.channels for arm in run.arms),
    "transports": lambda run: _listed(name for arm in run.arms for name in arm.observed.transports),
    "runners": lambda run: _listed(name for arm in run.arms for name in arm.observed.runners),
}
_FAULTS: dict[str, Callable[[FaultRow], bool]] = {
    "faults-planted": lambda row: True,
    "faults-fired": lambda row: row.fired,
    "faults-caught": lambda row: row.caught,
    "faults-missed": lambda row: row.fired and not row.caught,
    "faults-named": lambda row: row.ok,
}
_OURS_ONLY = ("cases", "cases-checked", "calls", "bytes-checked", "findings", "faults-named")


def narrowed(run: Result, options: Options) -> Result:
    """The run, or the one arm that `arm=` names. An arm keeps the doubts about its run."""
    if "arm" not in options:
        return run
    arms = {arm.name: arm for arm in run.arms}
    arm = arms[require_known("arm", options["arm"], arms)]
    return replace(run, arms=[arm], seconds=sum(trial.seconds for trial in arm.trials))


def _matches(run: Result, options: Options, *fields: str) -> Callable[[object], bool]:
    """A misspelt filter is refused: it would count nothing, and agree with a page that says 0."""
    allow(options, "arm", *fields)
    known = {"kind": KINDS, "collective": COLLECTIVE_NAMES, "rank": list(map(str, range(run.plan.nproc)))}
    wanted = {name: require_known(name, options[name], known[name]) for name in fields if name in options}
    return lambda record: all(str(getattr(record, name)) == value for name, value in wanted.items())


def run_value(run: Result, what: str, options: Options) -> str:
    require_known("value", what, [*_RUN, "findings", *_FAULTS])
    if run.header.script and what in _OURS_ONLY:
        raise UsageError(f"a script's run records only the script's own verdicts, so it has no {what}")
    run = narrowed(run, options)
    if what == "findings":
        value: str | int = sum(map(_matches(run, options, "kind", "collective", "rank"), run.findings))
    elif what in _FAULTS:
        if not (rows := fault_rows(run)):
            raise UsageError("no arm of this run plants one fault on one rank")
        value = sum(map(_FAULTS[what], filter(_matches(run, options, "rank"), rows)))
    else:
        allow(options, "arm")
        value = _RUN[what](run)
    return f"{value:,}" if isinstance(value, int) else value


def benchmark_value(folder: Path, what: str, options: Options) -> str:
    allow(options)
    values = {row.name: row.shown for row in read_benchmark(folder)} | {"hardware": benchmark_hardware(folder)}
    return values[require_known("benchmark", what, values)]


def _design(run: Result, counts: bool) -> dict[str, object]:
    design: dict[str, object] = {"arms": sorted(arm.name for arm in run.arms)}
    facts = run.fingerprint
    design |= {f"inherited {key}": value for key, value in facts.items() if key.startswith(("env.", "conf."))}
    if counts:
        design["ranks"] = run.plan.nproc
    for arm in run.arms:
        design[f"arm {arm.name}'s variables"] = arm.arm.env
        design[f"arm {arm.name}'s options"] = arm.arm.options
        design[f"arm {arm.name}'s injected faults"] = list(arm.arm.inject)
        if counts:
            design[f"arm {arm.name}'s trials"] = f"{arm.ran} of {arm.planned}"
    return design


def pair_differences(first: Result, second: Result, options: Options) -> list[str]:
    allow(options, "counts")
    counts = require_known("counts", options.get("counts", "same"), ("same", "any")) == "same"
    a, b = _design(first, counts), _design(second, counts)
    keys = ["arms"] if a["arms"] != b["arms"] else dict.fromkeys([*a, *b])
    return [f"{key}: {a.get(key, 'unset')} against {b.get(key, 'unset')}" for key in keys if a.get(key) != b.get(key)]


def _only(names: Sequence[str]) -> str:
    if len(names) != 1:
        raise UsageError(f"this table is made from one folder, not {len(names)}")
    return names[0]


def _arms(logs: Logs, names: Sequence[str], options: Options) -> Table:
    allow(options)
    return next(block for block in arms_section(logs.run(_only(names))).blocks if isinstance(block, Table))


def _findings(logs: Logs, names: Sequence[str], options: Options) -> Table:
    allow(options, "arm")
    rows = [
        [
            group.smallest.case.partition("/")[0],
            ", ".join(group.smallest.kinds),
            f"{len(group.findings):,}",
            group.smallest.case,
        ]
        for group in group_findings(narrowed(logs.run(_only(names)), options))
    ]
    return Table(["call", "kinds", "findings", "smallest case"], rows)


def _faults(logs: Logs, names: Sequence[str], options: Options) -> Table:
    allow(options)
    matrix = fault_matrix([logs.run(name) for name in names])
    faults = dict.fromkeys(fault for column in matrix.values() for fault in column)
    rows = [[fault, *(column.get(fault, "-") for column in matrix.values())] for fault in faults]
    return Table(["fault", *matrix], rows)


def _benchmark(logs: Logs, names: Sequence[str], options: Options) -> Table:
    allow(options, "prefix")
    if not logs.is_benchmark(_only(names)):
        raise UsageError(f"{names[0]} is not a benchmark")
    rows = [row for row in read_benchmark(logs.folder(names[0])) if row.name.startswith(options.get("prefix", ""))]
    if all(row.target is None for row in rows):
        return Table(["what", "measured"], [[row.what, row.shown] for row in rows])
    met = {True: "yes", False: "NO", None: "-"}
    cells = [[row.what, row.shown, row.target_shown or "-", met[row.met]] for row in rows]
    return Table(["what", "measured", "target", "met"], cells)


_TABLES: dict[str, Callable[[Logs, Sequence[str], Options], Table]] = {
    "arms": _arms,
    "findings": _findings,
    "faults": _faults,
    "benchmark": _benchmark,
}


def table_of(kind: str, logs: Logs, names: Sequence[str], options: Options) -> Table:
    table = _TABLES[require_known("table", kind, _TABLES)](logs, names, options)
    if not table.rows:
        raise UsageError("the logs give this table no rows")
    return table
