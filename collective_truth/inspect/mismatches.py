"""Finds ranks that made different calls at the same point of one communicator. Such calls hang or give garbage.

`opCount` alone would accuse healthy jobs. It counts launches that needed the proxy, so it stays at 0 within many
nodes, covers a whole group of calls, and can advance differently on each rank. A pasted log also lacks lines. So a
mismatch is reported only while the ranks' counts are in step, and only if missing lines would not explain it.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from collective_truth.backends.call_log import LoggedCall
from collective_truth.inspect.call_lines import CallLines, GarbledCall, Joined, Process, count_detached_calls, form_of

_ID = re.compile(r"commId (0x0*[1-9a-f][0-9a-f]*)")
_SPLIT = re.compile(r"parent (0x\w+) (?:splitCount|childCount) (\d+) color (-?\d+)")
_CALLS_OF_CONTEXT = 32


@dataclass(frozen=True)
class Mismatch:
    """The first point at which one communicator's ranks differ."""

    op_count: str
    """In hexadecimal, as the log has it."""
    ranks: int
    calls: dict[str, list[str]]
    """Each call that was made there -> the ranks that made it. The rarest comes first."""


@dataclass
class _Member:
    """One rank of one communicator."""

    process: Process
    ranks: int
    rank: int | None = None
    joined: bool = False
    """The log shows the communicator's start, and so its first calls."""
    identity: str | None = None
    """The same on all ranks of the communicator, where the log gives enough to tell."""
    has_messages: bool = False
    calls: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    """opCount -> its collective calls, in words that are equal exactly if the calls fit together."""

    @property
    def name(self) -> str:
        process = f"{self.process.host}:{self.process.pid}"
        return process if self.rank is None else f"rank {self.rank} ({process})"


def find_mismatches(text: str) -> tuple[Mismatch, ...]:
    if ": opCount " not in text:
        return ()
    members, is_garbled = _read_members(text)
    found = (_first_mismatch(group, is_garbled) for group in _communicators(members))
    return tuple(mismatch for mismatch in found if mismatch)


def _read_members(text: str) -> tuple[list[_Member], bool]:
    """Returns every rank of every communicator, and whether any call's line was unreadable."""
    members: list[_Member] = []
    by_address: dict[tuple[str, str, str], _Member] = {}
    is_garbled = count_detached_calls(text) > 0
    for process, event in CallLines().events(text):
        is_garbled = is_garbled or isinstance(event, GarbledCall)
        if not process.pid or not isinstance(event, LoggedCall | Joined):
            continue
        key = (process.host, process.pid, event.communicator)
        # A new communicator may get the address of one that was destroyed.
        if key not in by_address or (isinstance(event, Joined) and by_address[key].calls):
            by_address[key] = _Member(process, event.ranks)
            members.append(by_address[key])
        member = by_address[key]
        if isinstance(event, Joined):
            member.rank, member.ranks, member.joined = event.rank, event.ranks, True
            member.identity = _identity(event, process, by_address)
        else:
            _add_call(member, event)
    return members, is_garbled


def _identity(joined: Joined, process: Process, by_address: dict[tuple[str, str, str], _Member]) -> str | None:
    if split := _SPLIT.search(joined.details):
        parent = by_address.get((process.host, process.pid, split[1]))
        return f"{parent.identity}/{split[2]}/{split[3]}" if parent and parent.identity else None
    # Older releases give every split of one colour the same id.
    unique_id = _ID.search(joined.details)
    return unique_id[1] if unique_id and "parent " not in joined.details else None


def _add_call(member: _Member, call: LoggedCall) -> None:
    if member.rank is None:
        member.rank = call.rank
    if words := _in_words(call._replace(op_count=0, communicator="", rank=None)):
        member.calls[call.op_count].append(words)
    else:
        member.has_messages = True


@lru_cache(maxsize=1 << 12)
def _in_words(call: LoggedCall) -> str | None:
    """Returns None for a call in which ranks may rightly differ."""
    form = form_of(call)
    if form is None or form.pairwise or form.id == "all_to_all.uneven":
        return None
    # Ranks that only move bytes may give them different types.
    content = f"{call.elements:,} {call.dtype}, {call.op}" if form.reduces else f"{call.nbytes:,} bytes"
    return f"{form.name} of {content}" + (f", root {call.root}" if form.rooted else "")


def _communicators(members: Sequence[_Member]) -> Iterator[list[_Member]]:
    """Yields those members that are known to share a communicator."""
    groups: dict[tuple[str | None, int], list[_Member]] = defaultdict(list)
    for member in members:
        groups[member.identity, member.ranks].append(member)
    processes = {(member.process.host, member.process.pid) for member in members}
    # A larger communicator shows that the log has only some of the job's processes, as when one on each node logs.
    largest = max((member.ranks for member in members), default=0)
    for (identity, size), group in groups.items():
        ranks = [member.rank for member in group if member.rank is not None]
        # With no id, a communicator is known only if it is the one that all the job's processes have once each.
        own_processes = {(member.process.host, member.process.pid) for member in group}
        is_everyone = size == largest == len(group) == len(processes) == len(own_processes)
        calling = [member for member in group if member.calls]
        if (identity or is_everyone) and len(set(ranks)) == len(ranks) and len(calling) > 1:
            yield calling


def _first_mismatch(group: Sequence[_Member], is_garbled: bool) -> Mismatch | None:
    from_the_start = all(member.joined for member in group)
    if not from_the_start and any(member.has_messages for member in group):
        return None  # messages advance the counts of their two ranks alone
    first_counts = {min(member.calls) for member in group}
    if from_the_start and len(first_counts) > 1:
        return None  # the counts were out of step at the first collective, as they are after such messages
    first = max(first_counts)
    op_counts = [sorted(count for count in member.calls if count >= first) for member in group]
    for step, counts in enumerate(zip(*op_counts, strict=False)):
        following = {own[step + 1] for own in op_counts if step + 1 < len(own)}
        if len(set(counts)) > 1 or len(following) > 1:
            return None
        op_count = counts[0]
        batches = [member.calls[op_count] for member in group]
        if all(batch == batches[0] for batch in batches):
            continue
        if len(set(map(len, batches))) > 1:
            if step == 0 and not from_the_start:
                continue  # the log may begin within a group of calls
            return None
        count_tells_calls_apart = len(batches[0]) == 1 and bool(op_count or following)
        if not count_tells_calls_apart and (is_garbled or not from_the_start or _lost_lines_explain(batches)):
            return None
        return None if _are_only_shifted(group, op_count) else _mismatch(group, op_count)
    return None


def _lost_lines_explain(batches: Sequence[list[str]]) -> bool:
    """Whether the ranks' calls at one count are the same but for a gap, as where the middle of a log was cut out."""
    first_difference = next(at for at, calls in enumerate(zip(*batches, strict=True)) if len(set(calls)) > 1)
    reference, *others = (batch[first_difference : first_difference + 2 * _CALLS_OF_CONTEXT] for batch in batches)
    return all(_runs_into(reference, other) or _runs_into(other, reference) for other in others)


def _runs_into(earlier: list[str], later: list[str]) -> bool:
    """Whether `later` starts with what is left of `earlier` after its first few calls."""
    gaps = range(min(len(earlier), _CALLS_OF_CONTEXT))
    return any(earlier[gap:] == later[: len(later) - gap] for gap in gaps)


def _are_only_shifted(group: Sequence[_Member], op_count: int) -> bool:
    """Whether the ranks made the same calls, under counts that had drifted apart before the log begins."""
    if all(member.joined for member in group):
        return False
    reference, *others = group
    return all(
        _lead_up(member, op_count) in _all_calls(reference) or _lead_up(reference, op_count) in _all_calls(member)
        for member in others
    )


def _lead_up(member: _Member, op_count: int) -> str:
    calls = [call for count, batch in member.calls.items() if count <= op_count for call in batch]
    return "".join(f"<{call}>" for call in calls[-_CALLS_OF_CONTEXT:])


def _all_calls(member: _Member) -> str:
    return "".join(f"<{call}>" for batch in member.calls.values() for call in batch)


def _mismatch(group: Sequence[_Member], op_count: int) -> Mismatch:
    members = sorted(group, key=lambda member: member.rank or 0)
    side_by_side = zip(*(member.calls[op_count] for member in members), strict=True)
    differing = next(calls for calls in side_by_side if len(set(calls)) > 1)
    callers: dict[str, list[str]] = defaultdict(list)
    for member, call in zip(members, differing, strict=True):
        callers[call].append(member.name)
    rarest_first = sorted(callers.items(), key=lambda entry: len(entry[1]))
    return Mismatch(f"{op_count:x}", members[0].ranks, dict(rarest_first))
