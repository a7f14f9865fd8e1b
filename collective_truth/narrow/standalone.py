"""Writes a set-up as a script that needs only torch, and runs that script."""

import shlex
import subprocess
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from collective_truth.backends import Backend
from collective_truth.conductor.launchers import outside_any_job, torchrun_command
from collective_truth.machine.processes import kill_tree
from collective_truth.machine.settings import base_environment
from collective_truth.narrow.lab import Setup
from collective_truth.oracle.blueprint import Blueprint, Region, TensorPlace
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import ALL, Call
from collective_truth.plan.dtypes import DTYPES, PREMUL_SCALE
from collective_truth.plan.model import Arm
from collective_truth.plan.privacy import is_recordable, recorded_value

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


def _content(case: Case, me: int, regions: list[Region], before: bool) -> str:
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
        return f"reduced({size}{to})" if piece.source == ALL else f"data({piece.source}, {size}{to})"

    parts = list(map(one, regions))
    return parts[0] if len(parts) == 1 else f"torch.cat([{', '.join(parts)}])"


def _steps(case: Case, me: int, members: range) -> Iterator[str]:
    """One rank's lines for one case."""
    blueprint = Blueprint(Truth("script", case, len(members)), me)
    itemsize, checks = blueprint.truth.elements.itemsize, []
    names: dict[int, str] = {}
    places = {id(place): place for place in (*blueprint.inputs, *blueprint.outputs)}
    for place in sorted(places.values(), key=lambda place: -place.shape[0] if case.in_place else 0):
        name = f"{'y' if any(place is output for output in blueprint.outputs) else 'x'}{len(names)}"
        if case.in_place and names:
            yield f"{name} = {next(iter(names.values()))}[{me * case.count}:{(me + 1) * case.count}]"
        else:
            regions = _regions_of(blueprint, place, itemsize)
            view = f", {place.shape}, {place.strides}" if case.layout else ""
            view += f", offset={case.offset}" if case.offset else ""
            conj = ".conj()" if place.conjugate else ""
            yield f"{name} = tensor({_content(case, me, regions, True)}{conj}{view}){conj}"
            checks += (
                [f"expect({name}, {_content(case, me, regions, False)})"]
                if all(region.after for region in regions)
                else []
            )
        names[id(place)] = name
    calls: list[_Text] = []
    inputs, outputs = ([_Text(names[id(p)], calls) for p in side] for side in (blueprint.inputs, blueprint.outputs))
    op = f"_make_nccl_premul_sum({PREMUL_SCALE}.0)" if case.op == "premul_sum" else f"ReduceOp.{str(case.op).upper()}"
    options = {"op": _Text(f"dist.{op}", calls)} if case.op else {}
    options |= {"group": _Text("group", calls)} if case.group else {}
    case.row.call(_Text("dist", calls), Call(blueprint.shape, inputs, outputs, members), **options)
    yield from (repr(call) for call in calls if not repr(call).startswith("dist.P2POp"))
    yield from checks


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
    calls = []
    for case in (*setup.earlier, setup.case):
        members = case.members(setup.nproc)
        by_steps: dict[tuple[str, ...], list[int]] = {}
        for me, rank in enumerate(members):
            by_steps.setdefault(tuple(_steps(case, me, members)), []).append(rank)
        calls.append({"case": case, "members": list(members), "by_steps": by_steps})
    return environment.get_template("standalone.py.jinja").render(
        calls=calls,
        nproc=setup.nproc,
        variables={**backend.loopback, **{k: v for k, v in setup.variables if is_recordable(k, v)}},
        withheld=[name for name, value in setup.variables if not is_recordable(name, value)],
        host_ids=backend.host_id_variables if shared_device and setup.nproc > 1 else (),
        imports=[*backend.imports, *imports],
        backend=backend,
        arm=arm,
        overridden=overridden,
        scale=PREMUL_SCALE,
        nan=any((call["case"].values or "").startswith("nan_") for call in calls),  # type: ignore[attr-defined]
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
    special = case.layout or case.mode or case.values or case.group or case.offset or setup.earlier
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
