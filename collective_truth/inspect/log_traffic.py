"""A job's traffic, from the lines that NCCL or RCCL wrote for its calls."""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import lru_cache

from collective_truth.backends.call_log import LoggedCall
from collective_truth.backends.rccl_paths import DDA_SET_UP
from collective_truth.inspect.call_lines import (
    CallLines,
    GarbledCall,
    Joined,
    Process,
    UndescribedCall,
    count_detached_calls,
    form_of,
)
from collective_truth.plan.traffic import MOST_CALLS, ONE_RANK, TO_ITSELF, JobCall, MadeCalls, Traffic
from collective_truth.records.common import MAX_WORLD

_DDA_IS_OFF = "RCCL_DDA_ENABLE set by environment to 0"
_DDA_ADVICE = "log the job with RCCL_DDA_ENABLE=0"


def traffic_of_log(blocks: Iterable[str]) -> Traffic | None:
    """Returns the last calls of the process that logged most. Each block of the log ends with a whole line."""
    lines = CallLines()
    processes: dict[Process, _ProcessLog] = defaultdict(_ProcessLog)
    # The line that gives a rank may come from a thread that is on another device.
    own_ranks: dict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    world = detached = 0
    dda_set_up = dda_is_off = False
    for block in blocks:
        dda_set_up = dda_set_up or bool(DDA_SET_UP.search(block))
        dda_is_off = dda_is_off or _DDA_IS_OFF in block
        detached += count_detached_calls(block)
        for process, event in lines.events(block):
            if isinstance(event, Joined):
                own_ranks[process.host, process.pid][event.communicator] = event.rank
            else:
                processes[process].add(event)
            if isinstance(event, LoggedCall) and event.ranks <= MAX_WORLD:
                world = max(world, event.ranks)
    if not processes:
        return None
    process, busiest = max(processes.items(), key=lambda entry: entry[1].weight)
    made = busiest.made_calls(own_ranks[process.host, process.pid], int(process.device or 0))
    if detached:
        made.leave_out(f"{detached:,} lines of calls have lost their prefix, and some may be this process's")
    if dda_set_up and not dda_is_off and not busiest.has_undescribed_calls:
        made.leave_out(f"RCCL set up DDA, and any number of calls may have taken it with no line; {_DDA_ADVICE}")
    return made.traffic(world)


class _ProcessLog:
    """What one process logged. A line gives its communicator's size, but not which of the job's ranks are in it."""

    def __init__(self) -> None:
        self._entries: deque[LoggedCall | str] = deque(maxlen=MOST_CALLS)
        """Each is a call, or the reason why a call is not known."""
        self._summarised: set[str] = set()
        self.has_undescribed_calls = False
        self.weight = 0
        """How many calls between ranks it logged."""

    def add(self, event: LoggedCall | UndescribedCall | GarbledCall) -> None:
        if isinstance(event, LoggedCall):
            self._entries.append(_shared(event._replace(op_count=0)))
            self.weight += event.ranks > 1
        elif isinstance(event, GarbledCall):
            self._entries.append("a call's line is cut short or garbled")
        elif event.is_summary or event.collective not in self._summarised:
            if event.is_summary:
                self._summarised.add(event.collective)
            reason = f"RCCL sent {event.collective} by {event.path}, and did not log the call in full"
            self._entries.append(sys.intern(f"{reason}; {_DDA_ADVICE}" if event.path == "DDA" else reason))
            self.has_undescribed_calls = True
            self.weight += 1

    def made_calls(self, own_ranks: dict[str, int], device: int) -> MadeCalls:
        """`own_ranks` has this process's rank in each communicator whose start is in the log."""
        own_ranks = self._guessed_ranks(device) | own_ranks
        made = MadeCalls()
        for entry in self._entries:
            if isinstance(entry, str):
                made.leave_out(entry)
            else:
                _add_call(made, entry, own_ranks.get(entry.communicator) if entry.rank is None else entry.rank)
        return made

    def _guessed_ranks(self, device: int) -> dict[str, int]:
        """A process that has every rank of a communicator for a peer is one of them, most likely its device's."""
        peers: dict[tuple[str, int], set[int]] = defaultdict(set)
        for entry in self._entries:
            if isinstance(entry, LoggedCall) and entry.collective in ("Send", "Recv"):
                peers[entry.communicator, entry.ranks].add(entry.root)
        return {communicator: device % size for (communicator, size), seen in peers.items() if len(seen) == size}


@lru_cache(maxsize=1 << 14)
def _shared(call: LoggedCall) -> LoggedCall:
    """Returns one object for all equal calls, so that the last calls of a thousand processes fit in memory."""
    return call


def _add_call(made: MadeCalls, call: LoggedCall, own_rank: int | None) -> None:
    form = form_of(call)
    if form is None:
        made.leave_out(f"stress has no {call.collective}")
    elif call.ranks < 2:
        made.leave_out(ONE_RANK)
    elif call.ranks > MAX_WORLD:
        made.leave_out(f"stress has no group of {call.ranks:,} ranks")
    elif call.has_bias:
        made.leave_out(f"stress has no {call.collective} that adds a bias")
    elif form.pairwise and call.root == own_rank:
        made.leave_out(TO_ITSELF)
    elif form.id == "all_to_all.uneven" and not call.elements:
        made.leave_out(f"the log gives no sizes for {call.collective}")
    else:
        group = made.group(call.communicator, range(2 if form.pairwise else call.ranks))
        made.add(JobCall(form.id, call.dtype, call.elements, call.op if form.reduces else None, call.root, group))
