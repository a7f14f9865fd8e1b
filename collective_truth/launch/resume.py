"""What a run must still be for `--resume` to go on with it."""

import json
import re
from dataclasses import replace
from pathlib import Path

from collective_truth.errors import UsageError
from collective_truth.evidence.folder import HEADER, JOURNAL, RANKS, Record
from collective_truth.evidence.portable import Portable
from collective_truth.evidence.reader import read_header
from collective_truth.evidence.seal import seal_problems
from collective_truth.evidence.sources import Folder
from collective_truth.launch.outer import outer_place
from collective_truth.plan.model import Plan
from collective_truth.plan.request import Request
from collective_truth.version import __version__

_SOFTWARE = re.compile(
    r"(python|torch|triton|flagcx)\.\w+|flaggems|library\..*sha256|gpu\..*driver.*|device\.\d+\.name"
    # Which devices a scheduler hands out may change; how the library is set may not.
    r"|(env|conf)\.(?!.*(VISIBLE_DEVICES|DEVICE_ORDINAL|LD_LIBRARY_PATH|OMP_NUM_THREADS)$).*"
)


def with_local_paths(plan: Plan) -> Plan:
    restore = Portable().restore
    arms = tuple(replace(arm, env={name: restore(value) for name, value in arm.env.items()}) for arm in plan.arms)
    return replace(plan, arms=arms, imports=tuple(map(restore, plan.imports)))


def request_for(plan: Plan) -> Request:
    """Enough to find the same stack again."""
    return Request(
        backends=(plan.backend,),
        device=plan.device,
        nproc=plan.nproc,
        imports=plan.imports,
        cold=plan.cold,
        timeout=plan.timeout,
    )


def stored_run(folder: Path, request: Request) -> tuple[Record, Plan]:
    """The folder's header and plan. Whatever `request` says must agree with them."""
    if not (folder / HEADER).is_file():
        raise UsageError(f"there is no run to resume in {folder}. If it ended before it began, leave --resume out")
    source = Folder(folder)
    header, plan = read_header(source)
    plan = with_local_paths(plan)
    if problems := seal_problems(source):
        raise UsageError(f"cannot resume {folder}: {problems[0]}")
    if "script" in header:
        raise UsageError(f"cannot resume {folder}: it is the run of an upstream script")
    if JOURNAL not in source.names and any(name.startswith(f"{RANKS}/") for name in source.names):
        # Going on here would start the plan again, blind to what the other nodes had found.
        raise UsageError(f"cannot resume {folder}: it has no {JOURNAL}. Rank 0 needs the folder that was rank 0's")
    if header["version"] != __version__:
        raise UsageError(f"cannot resume {folder}: it was started by version {header['version']}, not {__version__}")
    if changed := _changes(plan, request):
        raise UsageError(f"cannot resume {folder}: the plan has changed ({', '.join(changed)})")
    return {**header, "plan": plan.to_json()}, plan


def _changes(plan: Plan, request: Request) -> list[str]:
    from_file = request.name is not None
    arms = plan.arms
    if request.arms:
        kept = replace(request, repeats=request.repeats or (None if from_file else plan.arms[0].repeats))
        arms = kept.resolved_arms(plan.nproc)
    elif request.repeats or request.inject:
        arms = tuple(replace(a, repeats=request.repeats or a.repeats, inject=request.inject or a.inject) for a in arms)
    chooses_cases = (
        from_file or request.suite or request.cases or request.collectives or request.dtypes or request.counts
    )
    differs = {
        "arms": arms != plan.arms,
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
