"""Running and reading sweeps from Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from collective_truth.analysis import result as judged
from collective_truth.analysis import verdict
from collective_truth.analysis.baseline_file import load_baseline
from collective_truth.analysis.news import against
from collective_truth.analysis.result import Finding, Suspects
from collective_truth.conductor.job import Job
from collective_truth.conductor.progress import Progress, for_terminal
from collective_truth.errors import UsageError
from collective_truth.inspect.traffic import read_traffic
from collective_truth.plan.files import load_request
from collective_truth.plan.model import Arm, Stress
from collective_truth.plan.multiply import ways_asked
from collective_truth.plan.request import Request, check_arm_name, parse_calls, parse_seconds
from collective_truth.plan.spelling import check_variable, collective_names, dtype_names, parse_counts, texts
from collective_truth.plan.suites import suite_name
from collective_truth.plan.traffic import Traffic
from collective_truth.report.data import frame, result_json

if TYPE_CHECKING:
    import pandas as pd


class Result(judged.Result):
    def to_json(self) -> dict[str, Any]:
        """What `report --format json` prints."""
        return result_json(self)

    def frame(self, table: str = "arms") -> "pd.DataFrame":
        """One of `arms`, `trials`, `findings` and `cases`."""
        return frame(self, table)


def _public(result: judged.Result) -> Result:
    return Result(**{each.name: getattr(result, each.name) for each in fields(result)})


@dataclass(frozen=True)
class Check:
    """What `check` found. It is the same on every rank that is alive."""

    findings: tuple[Finding, ...]
    doubts: tuple[str, ...]
    passed: int
    """Cases that passed on every rank."""
    suspects: Suspects = field(default_factory=Suspects)
    """The senders, receivers or links at fault, and their hosts, as in a Result."""

    @property
    def verdict(self) -> str:
        return "corrupt" if self.findings else "inconclusive" if self.doubts else "clean"


class _NotClean(RuntimeError):
    def __init__(self, message: str, check: Check) -> None:
        super().__init__(message)
        self.check = check


class CorruptionError(_NotClean):
    """Raised by `check` on every rank when any rank saw wrong data."""


class InconclusiveError(_NotClean):
    """Raised by `check` on every rank when it could not tell."""


def load(*paths: Path | str, baseline: Path | str | None = None) -> Result:
    """One run, from its folder or bundle, or from all its nodes' folders."""
    return _public(against(verdict.load(*paths), load_baseline(Path(baseline)) if baseline else None))


def run(
    plan: str | Path | None = None,
    *,
    backend: str | None = None,
    device: str | None = None,
    nproc: int | None = None,
    suite: str | Sequence[str] | None = None,
    repeats: int | None = None,
    arms: Mapping[str, Mapping[str, str | int]] | None = None,
    routes: Sequence[str] = (),
    libraries: Sequence[str | Path] = (),
    memories: Sequence[str] = (),
    process: str | None = None,
    collectives: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    counts: Sequence[int | str] = (),
    cases: Sequence[str] = (),
    inject: Sequence[str] = (),
    imports: Sequence[str | Path] = (),
    cold: str | None = None,
    timeout: float | None = None,
    duration: float | None = None,
    seed: int | None = None,
    unsafe: bool = False,
    out: str | Path | None = None,
    resume: bool = False,
    trust: bool = False,
    baseline: str | Path | None = None,
    progress: bool = False,
    _stress: Stress | None = None,
    _traffic: Traffic | None = None,
) -> Result:
    """What `collective-truth run` does, in processes of its own. Bad input raises UsageError; no verdict raises."""
    for name, switch in (("unsafe", unsafe), ("resume", resume), ("trust", trust)):
        if isinstance(switch, str):  # "no" would count as true
            raise UsageError(f"{name} must be True or False, not {switch!r}")
    known = load_baseline(Path(baseline)) if baseline else None
    flags = Request(
        backends=(backend,) if backend else (),
        device=device,
        nproc=nproc,
        suite=suite_name(suite),
        repeats=repeats,
        arms=tuple(_arm(name, env) for name, env in (arms or {}).items()),
        **ways_asked(routes, libraries, memories, process),
        collectives=collective_names(collectives),
        dtypes=dtype_names(dtypes),
        counts=parse_counts(counts),
        cases=texts(cases),
        inject=texts(inject),
        imports=texts(imports),
        cold=cold,
        timeout=timeout,
        duration=duration,
        seed=seed,
        unsafe=unsafe or None,
        stress=_stress,
        traffic=_traffic,
        expects_faults=True if known else None,
        known_wrong=known.wrong_cases() if known else {},
    )
    request = load_request(None if plan is None else str(plan), flags)
    shown = for_terminal() if progress else Progress()
    return _public(against(Job(request, Path(out) if out else None, resume, shown, trusted=trust).run_here(), known))


def stress(
    plan: str | Path | None = None,
    *,
    duration: float | None = None,
    calls: int | None = None,
    like: str | Path | None = None,
    keep_going: bool = False,
    **options: Any,
) -> Result:
    """What `collective-truth stress` does. The other options are those of `run`, but for `suite`."""
    if "suite" in options:
        raise UsageError("stress draws its own calls. Narrow them with collectives, dtypes, counts or cases")
    if not isinstance(keep_going, bool):
        raise UsageError(f"keep_going must be True or False, not {keep_going!r}")
    seconds = parse_seconds(duration) if isinstance(duration, str) else duration
    most = None if calls is None else parse_calls(str(calls).removesuffix(".0"))
    traffic = read_traffic(Path(like)) if like else None
    return run(plan, _stress=Stress(seconds, most, keep_going=keep_going), _traffic=traffic, **options)


def _arm(name: str, env: Mapping[str, object]) -> Arm:
    if not isinstance(env, Mapping):
        raise UsageError(f"arm {name!r} must be a dict of variables, not {env!r}")
    for key, value in env.items():
        if value is None or isinstance(value, list | tuple | set):
            raise UsageError(f"{key} in arm {name!r} needs a single value, not {value!r}")
    return Arm(check_arm_name(name), 0, {key: check_variable(key, str(value)) for key, value in env.items()})
