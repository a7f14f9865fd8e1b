"""The tables that a page may state."""

from collections.abc import Callable, Sequence

from collective_truth.analysis.benchmarks import read_benchmark
from collective_truth.analysis.summaries import group_findings
from collective_truth.claims.logs import Logs
from collective_truth.claims.values import Options, allow, narrowed
from collective_truth.errors import UsageError, require_known
from collective_truth.report.document import Table
from collective_truth.report.figures.plots import fault_matrix
from collective_truth.report.run import arms_section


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
