"""Running and reading sweeps from Python."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from collective_truth.analysis.result import Result
from collective_truth.errors import UsageError
from collective_truth.launch.progress import Progress, for_terminal
from collective_truth.launch.running import Job
from collective_truth.plan.files import load_request
from collective_truth.plan.model import Arm
from collective_truth.plan.request import Request, check_arm_name
from collective_truth.plan.spelling import check_variable, collective_names, dtype_names, parse_counts, texts
from collective_truth.plan.suites import suite_name


def run(
    plan: str | Path | None = None,
    *,
    backend: str | None = None,
    device: str | None = None,
    nproc: int | None = None,
    suite: str | Sequence[str] | None = None,
    repeats: int | None = None,
    arms: Mapping[str, Mapping[str, str | int]] | None = None,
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
    progress: bool = False,
) -> Result:
    """What `collective-truth run` does, in processes of its own. Bad input raises UsageError; no verdict raises."""
    for name, switch in (("unsafe", unsafe), ("resume", resume), ("trust", trust)):
        if isinstance(switch, str):  # "no" would count as true
            raise UsageError(f"{name} must be True or False, not {switch!r}")
    flags = Request(
        backends=(backend,) if backend else (),
        device=device,
        nproc=nproc,
        suite=suite_name(suite),
        repeats=repeats,
        arms=tuple(_arm(name, env) for name, env in (arms or {}).items()),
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
    )
    request = load_request(None if plan is None else str(plan), flags)
    shown = for_terminal() if progress else Progress()
    return Job(request, Path(out) if out else None, resume, shown, trusted=trust).run_here()


def _arm(name: str, env: Mapping[str, object]) -> Arm:
    if not isinstance(env, Mapping):
        raise UsageError(f"arm {name!r} must be a dict of variables, not {env!r}")
    for key, value in env.items():
        if value is None or isinstance(value, list | tuple | set):
            raise UsageError(f"{key} in arm {name!r} needs a single value, not {value!r}")
    return Arm(check_arm_name(name), 0, {key: check_variable(key, str(value)) for key, value in env.items()})
