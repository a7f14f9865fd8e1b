"""What a stored run must still be for `--resume` to go on with it, and consent for what it would run."""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from collective_truth.backends import backend_for
from collective_truth.conductor.choice import with_known_routes
from collective_truth.conductor.launchers import outer_place
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import HEADER, JOURNAL, RANKS
from collective_truth.evidence.origin import StoredPlan, with_values_from_environment
from collective_truth.evidence.reader import read_header
from collective_truth.evidence.sources import Folder, seal_problems
from collective_truth.machine.settings import LIBRARY_PREFIXES
from collective_truth.plan.model import C_ROUTE, Arm, Plan
from collective_truth.plan.privacy import Portable, is_withheld, without_secrets
from collective_truth.plan.request import Request
from collective_truth.records.common import Node
from collective_truth.records.run import Header
from collective_truth.report.document import printable
from collective_truth.version import __version__

_NAMES_CODE = re.compile(
    r"^(LD_|DYLD_|PYTHON|HOME$|CC$|CXX$)|PATH|PLUGIN|PRELOAD|LIB|FILE|DIR|DUMP|CONF|TOOL|INJECT|COMM_ID"
)


def _is_harmless(name: str, value: str) -> bool:
    """Only a number, or a plain word for a library, is known not to name a file or a host."""
    plain = r"[\w,^=+-]*" if name.startswith(LIBRARY_PREFIXES) else r"[0-9,-]*"
    return bool(re.fullmatch(r"[A-Za-z_]\w*", name) and re.fullmatch(plain, value)) and not _NAMES_CODE.search(
        name.upper()
    )


def risks(plan: Plan) -> Iterator[str]:
    yield from (f"import {module}" for module in plan.imports)
    yield from (f"load {library}" for library in dict.fromkeys(arm.library for arm in plan.arms) if library)
    variables = dict.fromkeys(pair for arm in plan.arms for pair in arm.env.items())
    # A withheld value comes from this user's own environment.
    yield from (f"{k}={v}" for k, v in variables if not _is_harmless(k, v) and not is_withheld(v))


def require_consent(plan: Plan, trusted: bool) -> None:
    listing = "".join(f"\n  {printable(risk)}" for risk in risks(plan))
    if not listing:
        return
    warning = f"this run names things that can run code on your machine:{listing}\n"
    if not trusted and not sys.stdin.isatty():
        raise UsageError(f"{warning}If you trust them, add --trust")
    print(warning + ("" if trusted else "Use them? [y/N] "), end="", file=sys.stderr, flush=True)
    if not trusted and sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("nothing was run")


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
    header: Header
    plan: Plan
    """With this machine's paths, and the values that the header withholds."""
    unset: tuple[str, ...]


def stored_run(folder: Path, request: Request, trusted: bool = False) -> StoredRun:
    """Whatever `request` says must agree with the folder. What only the folder says may be a stranger's word."""
    if not (folder / HEADER).is_file():
        raise UsageError(f"there is no run to resume in {folder}. If it ended before it began, leave --resume out")
    source = Folder(folder)
    header = read_header(source)
    if problems := seal_problems(source):
        raise UsageError(f"cannot resume {folder}: {problems[0]}")
    if header.script or header.watch:
        what = "a watched job" if header.watch else "an upstream script"
        raise UsageError(f"cannot resume {folder}: it is the run of {what}")
    if JOURNAL not in source.names and any(name.startswith(f"{RANKS}/") for name in source.names):
        # Going on here would start the plan again, blind to what the other nodes had found.
        raise UsageError(f"cannot resume {folder}: it has no {JOURNAL}. Rank 0 needs the folder that was rank 0's")
    if header.version != __version__:
        raise UsageError(f"cannot resume {folder}: it was started by version {header.version}, not {__version__}")
    origin = StoredPlan(header.plan, header.origin, folder)
    plan = origin.with_paths()
    request = replace(with_known_routes(request), skipped_routes=plan.skipped_routes)
    asked = _asked_arms(plan, request)
    if changed := _changes(plan, request, asked, origin) + list(map(str, origin.changed)):
        raise UsageError(f"cannot resume {folder}: the plan has changed ({', '.join(changed)})")
    arms = () if request.arms else tuple(replace(a, library=None) if request.libraries else a for a in plan.arms)
    require_consent(replace(plan, arms=arms, imports=() if request.imports else plan.imports), trusted)
    if request.arms:
        arms = tuple(replace(own, name=arm.name, stress=arm.stress) for arm, own in zip(plan.arms, asked, strict=True))
        return StoredRun(header, replace(plan, arms=arms), ())
    whole = with_values_from_environment(plan, "Repeat the run's own command, with --resume")
    return StoredRun(header, whole, origin.borrowed(plan))


def _asked_arms(plan: Plan, request: Request) -> tuple[Arm, ...]:
    if request.arms:
        kept = replace(request, repeats=request.repeats or (None if request.name else plan.arms[0].repeats))
        arms = backend_for(plan.backend).as_they_start(kept.resolved_arms(plan.nproc))
        # What the machine decided stays as it was.
        pairs = zip(arms, cycle(plan.arms))
        return tuple(replace(own, backend=old.backend, process=own.process or old.process) for own, old in pairs)
    return tuple(replace(a, repeats=request.repeats or a.repeats, inject=request.inject or a.inject) for a in plan.arms)


def _changes(plan: Plan, request: Request, asked: tuple[Arm, ...], origin: StoredPlan) -> list[str]:
    def recorded(arms: tuple[Arm, ...], restore: Callable[[str], str]) -> str:
        return origin.portable(
            repr([replace(arm, name=restore(arm.name), stress=None) for arm in without_secrets(arms)])
        )

    from_file, restore = request.name is not None, Portable().restore if request.arms else str
    chooses_cases = (
        from_file or request.suite or request.cases or request.collectives or request.dtypes or request.counts
    )
    through_c = [arm for arm in plan.arms if arm.route == C_ROUTE]
    implied = [C_ROUTE] if through_c and (request.libraries or request.memories or request.process) else []
    differs = {
        "arms": recorded(asked, restore) != recorded(plan.arms, str),
        "cases": chooses_cases and request.case_ids(plan.nproc) != plan.cases,
        "backend": request.backends
        and plan.backend not in {*request.backends, *("rccl" for b in request.backends if b == "nccl")},
        "stress": _changes_stress(plan, request),
        "routes": request.routes
        and {*request.routes, *implied} != {*plan.skipped_routes, *(a.route for a in plan.arms)},
        "libraries": request.libraries and set(request.libraries) != {arm.library for arm in through_c},
        "memory": request.memories and set(request.memories) != {arm.memory for arm in through_c},
        "process": request.process and any(arm.process != request.process for arm in through_c),
        "imports": request.imports and request.imports != plan.imports,
    }
    # The user's launcher overrules a plan's nproc, and its own count is checked apart.
    said = ("device", "cold", "seed", "timeout", "duration", "locate", *(() if outer_place() else ("nproc",)))
    differs |= {name: getattr(request, name) not in (None, getattr(plan, name)) for name in said}
    return [name for name, changed in differs.items() if changed]


def _changes_stress(plan: Plan, request: Request) -> bool:
    if not request.stress:
        return False
    stored = plan.arms[0].stress
    if not (stored and plan.arms[0].is_for_stress) or request.stress.keep_going > stored.keep_going:
        return True
    asked = request.shared_out(request.stress, plan.arms, plan.nproc)
    if request.traffic and asked.like != stored.like:
        return True
    return bool(request.stress.seconds or request.stress.calls) and (asked.seconds, asked.calls) != (
        stored.seconds,
        stored.calls,
    )


def require_same_software(earlier: list[Node], now: list[Node]) -> None:
    """Nodes may be others than before, as after pre-emption, but each must match one of the earlier ones."""

    def software(node: Node) -> dict[str, str]:
        return {key: value for key, value in node.fingerprint.items() if _SOFTWARE.fullmatch(key)}

    known = [software(node) for node in earlier]
    portable = Portable()
    for node in now:
        if (own := {key: portable(value) for key, value in software(node).items()}) not in known:
            keys = sorted({key for key, _ in own.items() ^ known[0].items()})
            changes = "; ".join(
                f"{key} was {known[0].get(key, 'unset')}, is {own.get(key, 'unset')}" for key in keys[:4]
            )
            raise UsageError(f"cannot resume: the software on {node.name} has changed: {changes}")
