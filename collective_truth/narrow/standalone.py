"""Writes a set-up as a script that needs only torch, and runs that script."""

import shlex
import subprocess
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from collective_truth.backends import Backend
from collective_truth.conductor.launchers import outside_any_job, torchrun_command
from collective_truth.machine.processes import kill_tree
from collective_truth.machine.settings import base_environment
from collective_truth.narrow.lab import Setup
from collective_truth.oracle.blueprint import Blueprint, Region, TensorPlace, footprint
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import ALL, Call
from collective_truth.plan.dtypes import DTYPES, PREMUL_SCALE
from collective_truth.plan.model import Arm
from collective_truth.plan.privacy import is_recordable, recorded_value
from collective_truth.plan.programs import Step
from collective_truth.plan.schedule import Schedule, describe, is_fed

_START_SECONDS = 30


class _Text:
    """Stands for torch.distributed and its values. A collective's row, called on these, spells out its own call."""

    def __init__(self, text: str, calls: list["_Text"]) -> None:
        self._text, self._calls = text, calls

    def __repr__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> "_Text":
        return _Text(f"{self._text}.{name}", self._calls)

    def __call__(self, *args: Any, **kwargs: Any) -> "_Text":
        arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        self._calls.append(call := _Text(f"{self._text}({', '.join(arguments)})", self._calls))
        return call

    def __iter__(self) -> Iterator["_Text"]:
        self._text = f"for work in {self._text}: work.wait()"
        return iter(())


def _content(case: Case, me: int, regions: list[Region], before: bool, feeder: Case | None) -> str:
    """The script's expression for what these slots hold before the call, or must hold after it."""

    def one(region: Region) -> str:
        piece, size = region.piece, region.before.nbytes // DTYPES[case.dtype].itemsize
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
    calls: list[str]
    checks: list[str]
    outputs: list[str]


def _lines(
    case: Case, rank: int, nproc: int, suffix: str = "", fed: tuple[Case, list[str]] | None = None, **options: object
) -> _Lines:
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
            tensors.append(f"{name} = tensor({_content(case, me, regions, True, feeder)}{conj}{view}){conj}")
            if all(region.after for region in regions):
                checks.append(f"expect({name}, {_content(case, me, regions, False, feeder)})")
        names[id(place)] = name
    calls: list[_Text] = []
    outputs = [names[id(place)] for place in blueprint.outputs]
    inputs = fed[1] if fed else [names[id(place)] for place in blueprint.inputs]
    op = f"_make_nccl_premul_sum({PREMUL_SCALE}.0)" if case.op == "premul_sum" else f"ReduceOp.{str(case.op).upper()}"
    options |= {"op": _Text(f"dist.{op}", calls)} if case.op else {}
    options |= {"group": _Text(case.group, calls)} if case.group else {}
    sent, received = ([_Text(name, calls) for name in side] for side in (inputs, outputs))
    case.row.call(_Text("dist", calls), Call(blueprint.shape, sent, received, members), **options)
    made = [repr(call) for call in calls if not repr(call).startswith("dist.P2POp")]
    return _Lines(tensors, list(names.values()), made, checks, outputs)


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


def _isolated(setup: Setup) -> Iterator[_Block]:
    for case in (*setup.earlier, setup.case):
        each = (_lines(case, rank, setup.nproc) for rank in range(setup.nproc))
        lines = _by_rank([*own.tensors, *own.calls, *own.checks] for own in each)
        yield _Block(case.id, case, [*lines, "expect_no_stray_writes()"])


def _program(setup: Setup, on_host: bool) -> Iterator[_Block]:
    calls, cases, schedule = setup.program, (*setup.earlier, setup.case), Schedule(setup.program, on_host)
    spares = {number: spare.buffer for spare, number in schedule.spares.items()}
    buffers = {step.operand: spares[step.other] for step in schedule.steps if step.do == "consume"}
    made: list[list[_Lines]] = []
    for at, (call, case) in enumerate(zip(calls, cases, strict=True)):
        options, fed = {"async_op": True} if call.lag and not call.replay else {}, is_fed(calls, at)
        feeds = [(cases[at - 1], made[-1][rank].outputs) if fed else None for rank in range(setup.nproc)]
        made.append([_lines(case, rank, setup.nproc, f"_{at}", feed, **options) for rank, feed in enumerate(feeds)])
        each = (
            [
                *own.tensors,
                *(check.replace("expect(", "expect_later(") for check in own.checks),
                *(f"{name} = reused({name}, {at}, {buffers[at]})" for name in own.names if at in buffers),
            ]
            for own in made[at]
        )
        yield _Block(describe(call), None if fed else case, ([] if fed else ["seed += 1"]) + _by_rank(each))
    yield _Block("The calls, with no wait on the host between them", None, list(_steps(schedule.steps, made)))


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


def _steps(steps: Sequence[Step], made: list[list[_Lines]]) -> Iterator[str]:
    holder: dict[int, int] = {}  # spare -> the call that last passed through it
    captured = 0
    for do, number, other in steps:
        if do.startswith("produce"):
            holder[other] = number
        if do in _STEPS:
            yield from _STEPS[do].format(number).splitlines()
            captured = other if do == "capture" else 0
        else:
            at = holder.get(number, number)
            form = {"issue": "{}", "start": f"work{at} = {{}}", "wait": f"work{at}.wait()"}[do]
            lines = _by_rank(list(map(form.format, own.calls)) for own in made[at])
            yield from (f"    {line}" if captured else line for line in lines)
            captured = max(0, captured - 1)


def _regions_of(blueprint: Blueprint, place: TensorPlace, itemsize: int) -> list[Region]:
    start = place.offset * itemsize
    stop = start + (0 if blueprint.truth.case.layout else place.shape[0] * itemsize)
    inside = [r for r in blueprint.regions if r.role != "guard" and (r.offset == start or start < r.offset < stop)]
    return [slot for region in inside for slot in region.inner or [region]]


def standalone_script(
    setup: Setup, backend: Backend, arm: Arm, imports: tuple[str, ...], shared_device: bool, overridden: bool = False
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["repr"] = repr
    cases = (*setup.earlier, setup.case)
    return environment.get_template("standalone.py.jinja").render(
        blocks=list(_program(setup, backend.device == "cpu") if setup.program else _isolated(setup)),
        setup=setup,
        buffer_bytes=max(2 * footprint(case, setup.nproc) + 4096 for case in cases),
        groups={case.group: list(case.members(setup.nproc)) for case in cases if case.group},
        nproc=setup.nproc,
        variables={**backend.loopback, **{k: v for k, v in setup.variables if is_recordable(k, v)}},
        withheld=[name for name, value in setup.variables if not is_recordable(name, value)],
        host_ids=backend.host_id_variables if shared_device and setup.nproc > 1 else (),
        imports=[*backend.imports, *imports],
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
_TYPES = {
    "float16": "half",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "f8e4m3",
    "float8_e5m2": "f8e5m2",
}
_OPS = {"sum": "sum", "product": "prod", "min": "min", "max": "max", "avg": "avg", "premul_sum": "mulsum"}


def perf_command(setup: Setup, backend: str) -> str | None:
    case = setup.case
    special = case.layout or case.mode or case.values or case.group or case.offset or setup.earlier or setup.program
    if backend not in ("nccl", "rccl") or special or case.call not in _PROGRAMS or case.dtype in ("bool", "complex64"):
        return None
    program, all_slots = _PROGRAMS[case.call]
    nbytes = case.count * DTYPES[case.dtype].itemsize
    if (all_slots and nbytes % 16) or not nbytes or (case.op and case.op not in _OPS):
        return None
    nbytes *= setup.nproc if all_slots else 1
    words = [program, "-b", nbytes, "-e", nbytes, "-g", setup.nproc, "-d", _TYPES.get(case.dtype, case.dtype), "-c", 1]
    words += ["-o", _OPS[case.op]] if case.op else []
    words += ["-r", case.root] if case.root is not None and not case.row.pairwise else []
    variables = (f"{name}={shlex.quote(recorded_value(name, value))}" for name, value in setup.variables)
    return " ".join([*variables, *map(str, words)])
