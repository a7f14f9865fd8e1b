"""Running and reading sweeps from Python."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from collective_truth.analysis.result import Result
from collective_truth.launch.progress import Progress, for_terminal
from collective_truth.launch.running import Job
from collective_truth.plan.files import load_request
from collective_truth.plan.model import Arm
from collective_truth.plan.request import Request, check_arm_name, check_variable, texts


def run(
    plan: str | Path | None = None,
    *,
    backend: str | None = None,
    device: str | None = None,
    nproc: int | None = None,
    suite: str | None = None,
    repeats: int | None = None,
    arms: Mapping[str, Mapping[str, str | int]] | None = None,
    collectives: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    counts: Sequence[int] = (),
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
    progress: bool = False,
) -> Result:
    """What `collective-truth run` does, in processes of its own. Bad input raises UsageError; no verdict raises."""
    flags = Request(
        backends=(backend,) if backend else (),
        device=device,
        nproc=nproc,
        suite=suite,
        repeats=repeats,
        arms=tuple(
            Arm(check_arm_name(name), 0, {key: check_variable(key, str(value)) for key, value in env.items()})
            for name, env in (arms or {}).items()
        ),
        collectives=texts(collectives),
        dtypes=texts(dtypes),
        counts=tuple(counts),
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
    return Job(request, Path(out) if out else None, resume, for_terminal() if progress else Progress()).run_here()
