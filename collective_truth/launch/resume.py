"""What a run must still be for `--resume` to go on with it."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from collective_truth.backends import backend_for
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import HEADER, JOURNAL, RANKS, Record
from collective_truth.evidence.origin import Origin, with_values_from_environment
from collective_truth.evidence.portable import Portable
from collective_truth.evidence.reader import read_header
from collective_truth.evidence.seal import seal_problems
from collective_truth.evidence.sources import Folder
from collective_truth.evidence.withheld import without_secrets
from collective_truth.launch.consent import require_consent
from collective_truth.launch.outer import outer_place
from collective_truth.plan.model import Arm, Plan
from collective_truth.plan.request import Request
from collective_truth.version import __version__

_SOFTWARE = re.compile(
    r"(python|torch|triton|flagcx)\.\w+|flaggems|library\..*sha256|gpu\..*driver.*|device\.\d+\.name"
    # Which devices a scheduler hands out may change; how the library is set may not.
    r"|(env|conf)\.(?!.*(VISIBLE_DEVICES|DEVICE_ORDINAL|LD_LIBRARY_PATH|OMP_NUM_THREADS)$).*"
)


def request_for(plan: Plan, unset: tuple[str, ...] = ()) -> Request:
    """Enough to find the same stack again."""
    return Request(
        backends=(plan.backend,),
        device=plan.device,
        nproc=plan.nproc,
        imports=plan.imports,
        cold=plan.cold,
        timeout=plan.timeout,
        start_timeout=plan.start_timeout,
        unset=unset,
    )


class StoredRun(NamedTuple):
    header: Record
    plan: Plan
    """With this machine's paths, and the values that the header withholds."""
    unset: tuple[str, ...]


def stored_run(folder: Path, request: Request, trusted: bool = False) -> StoredRun:
    """Whatever `request` says must agree with the folder. What only the folder says may be a stranger's word."""
    if not (folder / HEADER).is_file():
        raise UsageError(f"there is no run to resume in {folder}. If it ended before it began, leave --resume out")
    source = Folder(folder)
    header, plan = read_header(source)
    if problems := seal_problems(source):
        raise UsageError(f"cannot resume {folder}: {problems[0]}")
    if "script" in header:
        raise UsageError(f"cannot resume {folder}: it is the run of an upstream script")
    if JOURNAL not in source.names and any(name.startswith(f"{RANKS}/") for name in source.names):
        # Going on here would start the plan again, blind to what the other nodes had found.
        raise UsageError(f"cannot resume {folder}: it has no {JOURNAL}. Rank 0 needs the folder that was rank 0's")
    if header["version"] != __version__:
        raise UsageError(f"cannot resume {folder}: it was started by version {header['version']}, not {__version__}")
    origin = Origin(plan, header.get("origin"), folder)
    plan = origin.with_paths()
    asked = _asked_arms(plan, request)
    if changed := _changes(plan, request, asked, origin) + list(map(str, origin.changed)):
        raise UsageError(f"cannot resume {folder}: the plan has changed ({', '.join(changed)})")
    unasked = replace(plan, arms=() if request.arms else plan.arms, imports=() if request.imports else plan.imports)
    require_consent(unasked, trusted)
    if request.arms:
        arms = tuple(replace(own, name=arm.name) for arm, own in zip(plan.arms, asked, strict=True))
        return StoredRun(header, replace(plan, arms=arms), ())
    whole = with_values_from_environment(plan, "Repeat the run's own command, with --resume")
    return StoredRun(header, whole, origin.borrowed(plan))


def _asked_arms(plan: Plan, request: Request) -> tuple[Arm, ...]:
    if request.arms:
        kept = replace(request, repeats=request.repeats or (None if request.name else plan.arms[0].repeats))
        return backend_for(plan.backend).as_they_start(kept.resolved_arms(plan.nproc))
    return tuple(replace(a, repeats=request.repeats or a.repeats, inject=request.inject or a.inject) for a in plan.arms)


def _changes(plan: Plan, request: Request, asked: tuple[Arm, ...], origin: Origin) -> list[str]:
    def recorded(arms: tuple[Arm, ...], restore: Callable[[str], str]) -> str:
        return origin.portable(repr([replace(arm, name=restore(arm.name)) for arm in without_secrets(arms)]))

    from_file, restore = request.name is not None, Portable().restore if request.arms else str
    chooses_cases = (
        from_file or request.suite or request.cases or request.collectives or request.dtypes or request.counts
    )
    differs = {
        "arms": recorded(asked, restore) != recorded(plan.arms, str),
        "cases": chooses_cases and request.case_ids(plan.nproc) != plan.cases,
        "backend": request.backends
        and plan.backend not in {*request.backends, *("rccl" for b in request.backends if b == "nccl")},
        "imports": request.imports and request.imports != plan.imports,
    }
    # The user's launcher overrules a plan's nproc, and its own count is checked apart.
    said = ("device", "cold", "seed", "timeout", "duration", "locate", *(() if outer_place() else ("nproc",)))
    differs |= {name: getattr(request, name) not in (None, getattr(plan, name)) for name in said}
    return [name for name, changed in differs.items() if changed]


def require_same_software(earlier: list[Record], now: list[Record]) -> None:
    """Nodes may be others than before, as after pre-emption, but each must match one of the earlier ones."""

    def software(node: Record) -> dict[str, str]:
        return {key: value for key, value in node["fingerprint"].items() if _SOFTWARE.fullmatch(key)}

    known = [software(node) for node in earlier]
    for node in json.loads(Portable()(json.dumps(now, ensure_ascii=False))):
        if (own := software(node)) not in known:
            keys = sorted({key for key, _ in own.items() ^ known[0].items()})
            changes = "; ".join(
                f"{key} was {known[0].get(key, 'unset')}, is {own.get(key, 'unset')}" for key in keys[:4]
            )
            raise UsageError(f"cannot resume: the software on {node['name']} has changed: {changes}")
