"""The single values that a page may state."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from collective_truth.analysis.benchmarks import benchmark_hardware, read_benchmark
from collective_truth.analysis.result import OUTCOMES, Result
from collective_truth.analysis.selftest import FaultRow, fault_rows
from collective_truth.errors import UsageError, require_known
from collective_truth.oracle.kinds import KINDS
from collective_truth.plan.collectives import COLLECTIVE_NAMES
from collective_truth.report import words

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
_OURS_ONLY = ("cases", "cases-checked", "bytes-checked", "findings", "faults-named")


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
    if "script" in run.header and what in _OURS_ONLY:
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
