"""Writes a set-up as a script that needs only torch, and runs that script."""

import inspect
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

import jinja2

from collective_truth.backends import Backend, loader
from collective_truth.backends.c_api import FLAGCX_API, NCCL_API
from collective_truth.conductor.launchers import outside_any_job, torchrun_command
from collective_truth.machine.processes import kill_tree
from collective_truth.machine.settings import base_environment
from collective_truth.narrow.lab import Setup
from collective_truth.narrow.spelling import Text, prelude, spell
from collective_truth.oracle.blueprint import Blueprint, Region, TensorPlace, footprint
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import ALL, FORMS, Call
from collective_truth.plan.dtypes import DTYPES, FNUZ_NAMES, PREMUL_SCALE
from collective_truth.plan.model import (
    DEFAULT_MEMORY,
    PER_NODE,
    REGISTERED,
    SYMM_MEM_ROUTE,
    SYMMETRIC,
    Arm,
    PlannedCall,
)
from collective_truth.plan.placements import shard_of
from collective_truth.plan.privacy import is_recordable, recorded_value
from collective_truth.plan.programs import GROUPED, MIXED, ROUNDS, Step
from collective_truth.plan.schedule import Schedule, describe, is_fed
from collective_truth.routes import route_for

_START_SECONDS = 30


def _content(blueprint: Blueprint, regions: list[Region], before: bool, feeder: Case | None) -> str:
    """The script's expression for what these slots hold before the call, or must hold after it."""
    case, me, world = blueprint.truth.case, blueprint.shape.me, blueprint.shape.world

    def one(region: Region) -> str:
        piece, size = region.piece, region.before.nbytes // DTYPES[case.dtype].itemsize
        if region.role == "guard":
            return f"blank({size})"
        if case.placed and not (before and region.role == "output"):
            shard = shard_of(
                str(case.to if region.role == "output" else case.placed), case.count, case.columns, me, world
            )
            whole = f"reduced({case.elements})" if region.role == "output" else f"data({shard.share}, {case.elements})"
            part = ", ".join(f"{span.start}:{span.stop}" for span in (shard.rows, shard.columns))
            return f"{whole}.view({case.count}, {case.columns})[{part}].flatten()"
        to = "" if piece is None or piece.destination == ALL else f", to={piece.destination}"
        mine = f"data({me}, {size}{to})"
        if before and region.role == "output":
            own_slot = case.in_place and (
                case.row.reduces or region.before.tile == (region.after or region.before).tile
            )
            return mine if case.row.overwrites or own_slot else f"blank({size})"
        if piece is None:
            return mine
        if feeder:
            return f"reduced({size}{'' if feeder.row.overwrites else f', to={piece.source}'})"
        return f"reduced({size}{to})" if piece.source == ALL else f"data({piece.source}, {size}{to})"

    parts = list(map(one, regions))
    return parts[0] if len(parts) == 1 else f"torch.cat([{', '.join(parts)}])"


class _Lines(NamedTuple):
    """One rank's, for one call."""

    tensors: list[str]
    names: list[str]
    call: list[tuple[Case, Call]]
    """Empty where the rank takes no part."""
    checks: list[str]
    outputs: list[str]


def _lines(case: Case, rank: int, nproc: int, suffix: str = "", fed: tuple[Case, list[str]] | None = None) -> _Lines:
    """`fed` is the call whose outputs are this one's inputs, and their names."""
    members = case.members(nproc)
    if rank not in members:
        return _Lines([], [], [], [], [])
    me, feeder = members.index(rank), fed[0] if fed else None
    blueprint = Blueprint(Truth("script", case, len(members)), me)
    itemsize, tensors, checks = blueprint.truth.elements.itemsize, [], []
    names: dict[int, str] = {}
    places = {id(place): place for place in (*(() if fed else blueprint.inputs), *blueprint.outputs)}
    for place in sorted(places.values(), key=lambda place: -place.shape[0] if case.in_place else 0):
        name = f"{'y' if any(place is output for output in blueprint.outputs) else 'x'}{len(names)}{suffix}"
        if case.in_place and names:
            tensors.append(f"{name} = {next(iter(names.values()))}[{me * case.count}:{(me + 1) * case.count}]")
        else:
            regions = _regions_of(blueprint, place, itemsize)
            view = f", {place.shape}, {place.strides}" if case.layout else ""
            view += f", offset={case.offset}" if case.offset else ""
            conj = ".conj()" if place.conjugate else ""
            tensors.append(f"{name} = tensor({_content(blueprint, regions, True, feeder)}{conj}{view}){conj}")
            if all(region.after for region in regions):
                checks.append(f"expect({name}, {_content(blueprint, regions, False, feeder)})")
        names[id(place)] = name
    outputs = [names[id(place)] for place in blueprint.outputs]
    inputs = fed[1] if fed else [names[id(place)] for place in blueprint.inputs]
    call = Call(blueprint.shape, list(map(Text, inputs)), list(map(Text, outputs)), members, case.group)
    return _Lines(tensors, list(names.values()), [(case, call)], checks, outputs)


def _by_rank(each: Iterable[Sequence[str]]) -> list[str]:
    """From every rank's own lines, those of a script that all of them run."""
    ranks: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, lines in enumerate(each):
        ranks[tuple(lines)].append(rank)
    if len(ranks) == 1:
        return list(*ranks)
    blocks = ([f"if rank in {own}:", *(f"    {line}" for line in lines)] for lines, own in ranks.items() if lines)
    return [line for block in blocks for line in block]


class _Block(NamedTuple):
    title: str
    case: Case | None
    """The one whose type and op the lines go by, unless they keep the last block's."""
    lines: list[str]


def _isolated(setup: Setup, route: str) -> Iterator[_Block]:
    for case in (*setup.earlier, setup.case):
        each = (_lines(case, rank, setup.nproc) for rank in range(setup.nproc))
        lines = _by_rank([*own.tensors, *spell(route, own.call), *own.checks] for own in each)
        yield _Block(case.id, case, [*lines, "expect_no_stray_writes()"])


def _program(setup: Setup, route: str, on_host: bool) -> Iterator[_Block]:
    calls, cases, schedule = setup.program, (*setup.earlier, setup.case), Schedule(setup.program, on_host)
    spares = {number: spare.buffer for spare, number in schedule.spares.items()}
    buffers = {step.operand: spares[step.other] for step in schedule.steps if step.do == "consume"}
    made: list[list[_Lines]] = []
    for at, (call, case) in enumerate(zip(calls, cases, strict=True)):
        fed = is_fed(calls, at)
        feeds = [(cases[at - 1], made[-1][rank].outputs) if fed else None for rank in range(setup.nproc)]
        made.append([_lines(case, rank, setup.nproc, f"_{at}", feed) for rank, feed in enumerate(feeds)])
        each = (
            [
                *own.tensors,
                *(check.replace("expect(", "expect_later(") for check in own.checks),
                *(f"{name} = reused({name}, {at}, {buffers[at]})" for name in own.names if at in buffers),
            ]
            for own in made[at]
        )
        yield _Block(describe(call), None if fed else case, ([] if fed else ["seed += 1"]) + _by_rank(each))
    yield _Block("The calls, with no wait on the host between them", None, list(_steps(schedule.steps, made, route)))


_STEPS = {
    "produce": "produce({})",
    "produce early": "produce({})  # it was a kernel that released its dependents before it wrote",
    "consume": "consume({})",
    "stream": "go_to_stream({})",
    "arrive late": "time.sleep(0.002 if rank == {} else 0)",
    "load": "torch.ones(1 << 22, device=device).sin_()",
    "capture": 'graph{0} = runtime.CUDAGraph()\nwith runtime.graph(graph{0}, capture_error_mode="thread_local"):',
    "replay": "graph{}.replay()",
    "sync": "synchronize()",
}


def _steps(steps: Sequence[Step], made: list[list[_Lines]], route: str) -> Iterator[str]:
    holder: dict[int, int] = {}  # spare -> the call that last passed through it
    captured, pending = 0, iter(steps)
    for do, number, other in pending:
        if do.startswith("produce"):
            holder[other] = number
        if do in _STEPS:
            yield from _STEPS[do].format(number).splitlines()
            captured = other if do == "capture" else 0
        elif do == "together":
            ranks = zip(*(made[step.operand] for step in islice(pending, other)), strict=True)
            yield from _by_rank(spell(route, [call for own in rank for call in own.call]) for rank in ranks)
        else:
            at = holder.get(number, number)
            form = {"issue": "{}", "start": f"work{at} = {{}}", "wait": f"work{at}.wait()"}[do]
            lines = _by_rank(list(map(form.format, spell(route, own.call, do == "issue"))) for own in made[at])
            yield from (f"    {line}" if captured else line for line in lines)
            captured = max(0, captured - 1)


def _contributors(case: Case, nproc: int) -> int:
    """To a reduction."""
    return shard_of(case.placed, 1, 1, 0, nproc).shares if case.placed else len(case.members(nproc))


def _regions_of(blueprint: Blueprint, place: TensorPlace, itemsize: int) -> list[Region]:
    start = place.offset * itemsize
    stop = start + (0 if blueprint.truth.case.layout else place.shape[0] * itemsize)
    within = [r for r in blueprint.regions if r.offset == start or start < r.offset < stop]
    inside = [r for r in within if r.role != "guard"] or within  # an idle tensor is all guard
    return [slot for region in inside for slot in region.inner or [region]]


def standalone_script(
    setup: Setup,
    backend: Backend,
    arm: Arm,
    imports: tuple[str, ...],
    shared_device: bool,
    overridden: bool = False,
    fnuz: bool = False,
) -> str:
    """`fnuz` says that the library reads float8 in that encoding."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["repr"] = repr
    if setup.case.mode in (GROUPED, MIXED) and not setup.program:
        group = (replace(setup.case.in_round(number), mode=None).id for number in range(ROUNDS))
        alone = (PlannedCall(replace(case, mode=None).id) for case in setup.earlier)
        setup = setup.with_program([*alone, *(PlannedCall(case, together=1) for case in group)])
    cases, route, in_one = (*setup.earlier, setup.case), arm.route, arm.process == PER_NODE
    sharing = {**route_for(route).on_one_device, **(backend.one_device if in_one else {})} if shared_device else {}
    return environment.get_template("standalone.py.jinja").render(
        blocks=list(_program(setup, route, backend.device == "cpu") if setup.program else _isolated(setup, route)),
        prelude=prelude(route),
        loader=inspect.getsource(loader).removeprefix(f'"""{loader.__doc__}"""').strip(),
        fnuz_names=FNUZ_NAMES if fnuz and any(case.depends_on_encoding for case in cases) else {},
        api=FLAGCX_API if backend.name == "flagcx" else NCCL_API,
        pooled=arm.memory != DEFAULT_MEMORY,
        symm_mem=route == SYMM_MEM_ROUTE,
        places=list(accumulate([0, *(2 * footprint(case, setup.nproc) + 8192 * setup.nproc for case in cases)])),
        buffers=list(dict.fromkeys(spare.buffer for spare in Schedule(setup.program, on_host=True).spares)),
        world_of=lambda case: _contributors(case, setup.nproc),
        setup=setup,
        buffer_bytes=max(2 * footprint(case, setup.nproc) + 4096 for case in cases),
        groups={case.group: list(case.members(setup.nproc)) for case in cases if case.group},
        nproc=setup.nproc,
        variables={**backend.loopback, **sharing, **{k: v for k, v in setup.variables if is_recordable(k, v)}},
        withheld=[name for name, value in setup.variables if not is_recordable(name, value)],
        host_ids=backend.host_id_variables if shared_device and setup.nproc > 1 and not in_one else (),
        imports=[*(() if arm.library else backend.imports), *imports],
        backend=backend,
        arm=arm,
        overridden=overridden,
        scale=PREMUL_SCALE,
        nan=any((case.values or "").startswith("nan_") for case in cases),
    )


@dataclass(frozen=True)
class ScriptRun:
    outcome: str
    """pass, wrong, hang or error."""
    output: str


def run_script(path: Path, setup: Setup, timeout: float, unset: Collection[str] = ()) -> ScriptRun:
    env = {name: value for name, value in outside_any_job(base_environment()).items() if name not in unset}
    env |= dict(setup.variables)  # the script cannot set those that the loader reads, or those that it withholds
    command = [*torchrun_command(setup.nproc), str(path)]
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        try:
            with suppress(subprocess.TimeoutExpired):
                output = process.communicate(timeout=timeout + _START_SECONDS)[0]
                return ScriptRun(
                    "pass" if process.returncode == 0 else "wrong" if "WRONG" in output else "error", output
                )
            return ScriptRun("hang", "")
        finally:
            if process.poll() is None:
                kill_tree(process.pid)


# Call -> the program, and whether its size counts every rank's slot. Those that do round slots down to 16 bytes.
_PROGRAMS = {
    "all_gather.list": ("all_gather_perf", True),
    "all_gather.single": ("all_gather_perf", True),
    "all_reduce": ("all_reduce_perf", False),
    "reduce": ("reduce_perf", False),
    "broadcast": ("broadcast_perf", False),
    "reduce_scatter.list": ("reduce_scatter_perf", True),
    "reduce_scatter.single": ("reduce_scatter_perf", True),
    "all_to_all.list": ("alltoall_perf", True),
    "all_to_all.single": ("alltoall_perf", True),
    "gather": ("gather_perf", True),
    "scatter": ("scatter_perf", True),
    "send_recv": ("sendrecv_perf", False),
}
_PROGRAMS |= {row.id: _PROGRAMS[row.sibling] for row in FORMS.values() if row.sibling}
_TYPES = {
    "float16": "half",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "f8e4m3",
    "float8_e5m2": "f8e5m2",
}
_OPS = {"sum": "sum", "product": "prod", "min": "min", "max": "max", "avg": "avg", "premul_sum": "mulsum"}


def perf_command(setup: Setup, backend: str, arm: Arm | None = None) -> str | None:
    case = setup.case
    special = (
        case.layout
        or case.mode
        or case.values
        or case.group
        or case.offset
        or case.via
        or setup.earlier
        or setup.program
    )
    if backend not in ("nccl", "rccl") or special or case.call not in _PROGRAMS or case.dtype in ("bool", "complex64"):
        return None
    program, all_slots = _PROGRAMS[case.call]
    nbytes = case.count * DTYPES[case.dtype].itemsize
    if (all_slots and nbytes % 16) or not nbytes or (case.op and case.op not in _OPS):
        return None
    nbytes *= setup.nproc if all_slots else 1
    # RCCL does not take DDA for ranks that share a process, so they must be started as the run's were.
    uses_mpi = backend == "rccl" and setup.nproc > 1 and not (arm and arm.process == PER_NODE)
    words: list[object] = ["mpirun", "-np", setup.nproc] if uses_mpi else []
    words += [program, "-b", nbytes, "-e", nbytes, "-g", 1 if uses_mpi else setup.nproc]
    words += ["-d", _TYPES.get(case.dtype, case.dtype), "-c", 1]
    words += ["-o", _OPS[case.op]] if case.op else []
    words += ["-r", case.root] if case.root is not None and not case.row.pairwise else []
    words += {REGISTERED: ["-R", 1], SYMMETRIC: ["-R", 2]}.get(arm.memory, []) if arm else []
    words += [" # built with MPI=1"] if uses_mpi else []
    settings = (*([("LD_PRELOAD", arm.library)] if arm and arm.library else []), *setup.variables)
    variables = (f"{name}={shlex.quote(recorded_value(name, value))}" for name, value in settings)
    return " ".join([*variables, *map(str, words)])
