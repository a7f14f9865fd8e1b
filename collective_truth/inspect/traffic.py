"""A job's traffic, from a watch folder, a flight recorder's JSON, or the COLL lines of an NCCL or RCCL log."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from collective_truth.backends.c_api import NCCL_API, OPS
from collective_truth.backends.log_text import plain_text
from collective_truth.errors import UsageError
from collective_truth.evidence.reader import read_runs
from collective_truth.evidence.sources import is_source
from collective_truth.plan.collectives import FORMS
from collective_truth.plan.traffic import MOST_CALLS, JobCall, Traffic
from collective_truth.records.common import MAX_WORLD
from collective_truth.records.watch import Watched

MAX_BYTES = 1 << 30


def read_traffic(path: Path) -> Traffic:
    traffic = _of_watch(path) if is_source(path) else _of_file(path)
    if not (traffic and traffic.order):
        raise UsageError(
            f"{path} shows no call between ranks. Give a watch folder, a flight recorder's dump as JSON, or a UTF-8 "
            "log made with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COLL"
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
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is over {MAX_BYTES >> 30} GiB. Give its end: only the last calls are used")
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if content.startswith(b"\x80"):
        raise UsageError(
            f"{path} is a pickle, which could run code and is never loaded. If you trust it, convert it: "
            "json.dump(pickle.load(dump), out)"
        )
    text = plain_text(content.decode("utf-8-sig", "replace"))
    return _of_dump(path, text) if re.match(r'\s*\{\s*"', text) and "NCCL INFO" not in text else _of_log(text)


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
    groups: dict[tuple[object, ...], int] = {}
    calls: list[JobCall] = []
    for entry in dump.entries:
        name = str(entry.process_group[0] if isinstance(entry.process_group, tuple) else entry.process_group)
        title = entry.profiling_name.partition(":")[2].replace("_", "").lower()
        call = next((call for start, call in _RECORDED.items() if title.startswith(start)), None)
        ranks = known.get(name) or list(range(world))
        if call is None or "barrier" in title or len(ranks) < 2:
            continue
        if pair := re.search(r"(\d+)(?:->|<-)(\d+)", title):
            ranks = sorted({ranks[int(at) % len(ranks)] for at in pair.groups()})
        row, group = FORMS[call], groups.setdefault((name, *ranks), len(groups))
        # Of a scatter, NCCL records the rank's own slot as the input, and Gloo the root's list or nothing.
        is_output = row.name == "reduce_scatter" or not entry.input_sizes
        sizes, dtypes = (
            (entry.output_sizes, entry.output_dtypes) if is_output else (entry.input_sizes, entry.input_dtypes)
        )
        counts = [math.prod(size) for size in sizes[: 1 if row.name == "scatter" else None]]
        if row.name == "all_to_all":
            counts = [-(-sum(counts) // len(ranks))]
        for count, dtype in zip(counts, dtypes, strict=False):
            dtype = _SCALAR_TYPES.get(dtype, dtype.lower())
            calls.append(JobCall(call, dtype, count, "sum" if row.reduces else None, None, group))
    return Traffic.of(world, [key[1:] for key in groups], calls)  # type: ignore[misc]


_COLL = re.compile(
    r"(?:(\S{0,64}:\d{1,10}):\d{1,10} (\[\d{1,4}\]) )?NCCL INFO (\w{1,20}): opCount \w{1,16} sendbuff \S{1,20} "
    r"recvbuff \S{1,20} (?:acc \S{1,20} )?count (\d{1,15}) datatype (\d{1,2}) op (\d{1,12}) root (-?\d{1,6}) "
    r"comm (\S{1,20}) \[nranks=(\d{1,6})\]"
)
_LOGGED = {
    **{"allreduce": "all_reduce", "allgather": "all_gather.single", "reducescatter": "reduce_scatter.single"},
    **{"alltoall": "all_to_all.single", "alltoallv": "all_to_all.uneven", "send": "send_recv", "recv": "send_recv"},
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter")},
}
_DTYPES, _OPS = dict(enumerate(NCCL_API.types)), {number: name for name, number in OPS.items()}


def _coll_lines(lines: Iterable[str]) -> Iterator[tuple[str, ...]]:
    return (match.groups("") for line in lines if ": opCount " in line for match in _COLL.finditer(line))


def _of_log(text: str) -> Traffic | None:
    """Of the process that logged most. A line gives its communicator's size, but not its ranks."""
    latest: dict[tuple[str, str], deque[list[str]]] = defaultdict(lambda: deque(maxlen=MOST_CALLS))
    lines, world = Counter[tuple[str, str]](), 0
    for process, device, *call in _coll_lines(text.splitlines()):
        if call[0].lower() in _LOGGED and 1 < int(call[-1]) <= MAX_WORLD:
            latest[key := (process.rpartition(":")[2], device)].append(call)
            lines[key], world = lines[key] + 1, max(world, int(call[-1]))
    if not lines:
        return None
    groups: dict[tuple[str, int], int] = {}
    calls = []
    for name, count, dtype, op, root, communicator, size in latest[lines.most_common(1)[0][0]]:
        row = FORMS[_LOGGED[name.lower()]]
        group = groups.setdefault((communicator, 2 if row.pairwise else int(size)), len(groups))
        reduction = _OPS.get(int(op), "premul_sum") if row.reduces else None
        calls.append(JobCall(row.id, _DTYPES.get(int(dtype), f"type {dtype}"), int(count), reduction, int(root), group))
    return Traffic.of(world, [range(size) for _, size in groups], calls)
