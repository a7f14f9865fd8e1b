"""A job's traffic, from a watch folder, a flight recorder's JSON, or the COLL lines of an NCCL or RCCL log."""

import io
import math
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TextIO

import msgspec

from collective_truth.backends.log_text import plain_text, printable
from collective_truth.errors import UsageError
from collective_truth.evidence.reader import read_runs
from collective_truth.evidence.sources import is_source
from collective_truth.inspect.log_traffic import traffic_of_log
from collective_truth.plan.collectives import FORMS
from collective_truth.plan.traffic import ONE_RANK, TO_ITSELF, JobCall, MadeCalls, Traffic
from collective_truth.records.watch import Watched

_LARGEST_DUMP = 1 << 30
_BLOCK = 1 << 20
NEVER_UNPICKLED = (
    "which could run code and is never loaded. If you trust it, convert it: json.dump(pickle.load(dump), out)"
)


def read_traffic(path: Path) -> Traffic:
    traffic = _of_watch(path) if is_source(path) else _of_file(path)
    if traffic and traffic.left_out and not traffic.order:
        raise UsageError(f"{path} shows no call that can be made again: {traffic.left_out[-1]}")
    if not (traffic and traffic.order):
        raise UsageError(
            f"{path} shows no call between ranks. Give a watch folder, a flight recorder's dump as JSON, or a UTF-8 "
            "log made with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,ENV,COLL"
        )
    return traffic


def _of_watch(path: Path) -> Traffic | None:
    traffic = next(
        (world.traffic for run in read_runs([path]) for world in run.entries(Watched) if world.traffic), None
    )
    if traffic and not (
        all(traffic.groups)
        and all(0 <= at < len(traffic.calls) for at in traffic.order)
        and all(0 <= call.group < len(traffic.groups) for call in traffic.calls)
    ):
        raise UsageError(f"{path} is damaged: its record of the job's calls contradicts itself")
    return traffic


def _of_file(path: Path) -> Traffic | None:
    try:
        with path.open("rb") as file:
            if file.peek(1).startswith(b"\x80"):
                raise UsageError(f"{path} is a pickle, {NEVER_UNPICKLED}")
            blocks = _blocks(io.TextIOWrapper(file, "utf-8-sig", "replace"))
            first = next(blocks, "")
            if not re.match(r'\s*\{\s*"', first) or "NCCL INFO" in first:
                return traffic_of_log(chain([first], blocks))
            if path.stat().st_size > _LARGEST_DUMP:
                raise UsageError(f"{path} is over {_LARGEST_DUMP >> 30} GiB, too large for a flight recorder's dump")
            text = first + "".join(blocks)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    # A job may print JSON of its own before the library's first line.
    return traffic_of_log([text]) if "NCCL INFO" in text else _of_dump(path, text)


def _blocks(file: TextIO) -> Iterator[str]:
    """Reads a little at a time, up to the end of a line, since a job's log may be larger than memory."""
    while block := file.read(_BLOCK):
        yield plain_text(block + file.readline(_BLOCK))


class _Entry(msgspec.Struct):
    profiling_name: str
    process_group: tuple[str, str] | int | str = ""
    pg_id: int = 0
    input_sizes: list[list[int]] = []
    output_sizes: list[list[int]] = []
    input_dtypes: list[str] = []
    output_dtypes: list[str] = []


class _GroupConfig(msgspec.Struct):
    ranks: str | list[int] = ""


class _Dump(msgspec.Struct):
    entries: list[_Entry] = []
    pg_config: dict[str, _GroupConfig] = {}


# By the first words of torch's names, without their underscores.
_RECORDED = {
    "allreduce": "all_reduce",
    "reducescatterbase": "reduce_scatter.single",
    "reducescattertensor": "reduce_scatter.single",
    "reducescattersingle": "reduce_scatter.single",
    "reducescatter": "reduce_scatter.list",
    "allgatherbase": "all_gather.single",
    "allgatherintotensor": "all_gather.single",
    "allgathersingle": "all_gather.single",
    "allgather": "all_gather.list",
    "alltoall": "all_to_all.single",
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter")},
    **dict.fromkeys(("send", "recv"), "send_recv"),
}
_SCALAR_TYPES = {
    **{"Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"},
    **{"Half": "float16", "Float": "float32", "Double": "float64", "ComplexFloat": "complex64"},
}


def _of_dump(path: Path, text: str) -> Traffic:
    """It is one rank's, and has neither ops nor roots."""
    try:
        dump = msgspec.json.decode(text, type=_Dump)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise UsageError(f"cannot read {path} as a flight recorder's dump: {error}") from None
    known = {name: list(map(int, re.findall(r"\d{1,6}", str(each.ranks)))) for name, each in dump.pg_config.items()}
    world = max([1, *(rank for ranks in known.values() for rank in ranks)]) + 1
    made = MadeCalls()
    for entry in dump.entries:
        group = str(entry.process_group[0] if isinstance(entry.process_group, tuple) else entry.process_group)
        _add_entry(made, entry, group, known.get(group) or list(range(world)))
    return made.traffic(world)


def _add_entry(made: MadeCalls, entry: _Entry, group: str, ranks: list[int]) -> None:
    name = printable(entry.profiling_name.partition(":")[2][:40])
    title = name.replace("_", "").lower()
    if "barrier" in title:
        return made.leave_out("a barrier moves none of the job's data")
    call = next((call for start, call in _RECORDED.items() if title.startswith(start)), None)
    if call is None:
        return made.leave_out(f"stress has no {name or 'call without a name'}")
    if len(ranks) < 2:
        return made.leave_out(ONE_RANK)
    if pair := re.search(r"(\d+)(?:->|<-)(\d+)", title):
        ranks = sorted({ranks[int(at) % len(ranks)] for at in pair.groups()})
        if len(ranks) < 2:
            return made.leave_out(TO_ITSELF)
    row = FORMS[call]
    # Of a scatter, NCCL records the rank's own slot as the input, and Gloo the root's list or nothing.
    if row.name == "reduce_scatter" or not entry.input_sizes:
        sizes, dtypes = entry.output_sizes, entry.output_dtypes
    else:
        sizes, dtypes = entry.input_sizes, entry.input_dtypes
    if not (sizes and dtypes):
        return made.leave_out(f"the dump gives no size or dtype for {name}")
    counts = [math.prod(size) for size in sizes[: 1 if row.name == "scatter" else None]]
    if row.name == "all_to_all":
        counts = [-(-sum(counts) // len(ranks))]
    for count, recorded_dtype in zip(counts, dtypes, strict=False):
        dtype = _SCALAR_TYPES.get(recorded_dtype, recorded_dtype.lower())
        made.add(JobCall(call, dtype, count, "sum" if row.reduces else None, None, made.group(group, tuple(ranks))))
