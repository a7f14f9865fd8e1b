"""Finds the lines of an NCCL or RCCL log that tell of calls and communicators, and the process that wrote each."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from collective_truth.backends.call_log import LoggedCall, parse_call
from collective_truth.plan.collectives import FORMS, Collective

_MESSAGE = re.compile(
    r"NCCL INFO (?:(?P<call>[\w-]{1,40}: opCount )"
    r"|(?P<own_path>\w{1,32})(?: impl selected: algo (?P<selected>DDA|CE2)|: taking DDA )"
    r"|(?:\[Rank \d{1,6}\] )?(?:\w{1,40} )?comm (?P<communicator>0x\w{1,16}) rank (?P<rank>\d{1,6}) "
    r"nranks (?P<ranks>\d{1,6}) (?P<details>[^\n]{0,240}?)- Init (?:START|COMPLETE))"
)
_MARKED_CALL = re.compile(r"NCCL INFO [\w-]{1,40}: opCount ")
# Old releases of RCCL put a time before the marker.
_PROCESS = re.compile(r"(?<![\w.-])([\w.-]*):(\d{1,10}):\d{1,10} \[(\d{1,4})\] (?:\d{1,20} )?$")
_LONGEST_PREFIX, _LONGEST_MESSAGE = 120, 400
_FORMS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather.single",
    "reducescatter": "reduce_scatter.single",
    "alltoall": "all_to_all.single",
    "alltoallpivot": "all_to_all.single",
    "alltoallgda": "all_to_all.single",
    "alltoallv": "all_to_all.uneven",
    "send": "send_recv",
    "recv": "send_recv",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}


class Process(NamedTuple):
    """As a line's prefix gives it. All three are empty if the line has none."""

    host: str
    pid: str
    device: str


class Joined(NamedTuple):
    """A process became a rank of a communicator."""

    communicator: str
    rank: int
    ranks: int
    details: str
    """The rest of the line, which names the communicator's id or its parent."""


class UndescribedCall(NamedTuple):
    """RCCL sent a call by a path of its own, and so did not write the usual line."""

    collective: str
    path: str
    is_summary: bool
    """The line is rank 0's one line for the call. A kernel may add lines of its own."""


class GarbledCall:
    """A call's line was cut short, or another process wrote into it."""


Event = LoggedCall | Joined | UndescribedCall | GarbledCall


def form_of(call: LoggedCall) -> Collective | None:
    """Returns the row of the collectives table that makes the same call, if there is one."""
    return FORMS.get(_FORMS.get(call.collective.lower(), ""))


def count_detached_calls(text: str) -> int:
    """Counts the calls whose line does not follow its own prefix, as happens when processes share a terminal."""
    return text.count(": opCount ") - len(_MARKED_CALL.findall(text))


class CallLines:
    """Reads one log, in any number of pieces."""

    def __init__(self) -> None:
        self._hosts: dict[str, dict[str, set[str]]] = defaultdict(dict)
        """A pid -> each host that has it -> the addresses of that process's communicators."""

    def events(self, text: str) -> Iterator[tuple[Process, Event]]:
        for match in _MESSAGE.finditer(text):
            start = match.start()
            process = _process(text[max(0, start - _LONGEST_PREFIX) : start].rpartition("\n")[2])
            event = _event(match, text[start : start + _LONGEST_MESSAGE])
            communicator = event.communicator if isinstance(event, LoggedCall | Joined) else None
            yield self._with_known_host(process, communicator), event

    def _with_known_host(self, process: Process, communicator: str | None) -> Process:
        """A job's own output may run into the host's name, as in `4.2it/snode7`. That is no new process."""
        hosts = self._hosts[process.pid]
        if process.host not in hosts:
            for host, communicators in hosts.items():
                ends_alike = process.host.endswith(host) or host.endswith(process.host)
                if ends_alike and (communicator is None or communicator in communicators):
                    process = process._replace(host=host)
                    break
        if communicator:
            hosts.setdefault(process.host, set()).add(communicator)
        return process


@lru_cache(maxsize=1 << 12)
def _process(prefix: str) -> Process:
    match = _PROCESS.search(prefix)
    return Process(*match.groups()) if match else Process("", "", "")


def _event(match: re.Match[str], message: str) -> Event:
    if match["call"]:
        return parse_call(message) or GarbledCall()
    if match["own_path"]:
        return UndescribedCall(match["own_path"], match["selected"] or "DDA", is_summary=bool(match["selected"]))
    return Joined(match["communicator"], int(match["rank"]), int(match["ranks"]), match["details"])
