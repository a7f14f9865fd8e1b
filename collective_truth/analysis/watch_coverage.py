"""Whether enough of a watched job was checked for it to be called clean. Nothing is pooled over groups or restarts."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from collective_truth.analysis import words
from collective_truth.records.spans import from_spans
from collective_truth.records.watch import SHARE_NEEDED, Coverage, Watched

_NAMES_IN_A_DOUBT = 3
"""More would be cut off in the short report."""


def group_words(group: Coverage, restart: int) -> str:
    """Names a group, or its messages from one rank to another."""
    ranks = from_spans(group.ranks)
    name = f"group {group.group}" if group.group else "the default group"
    if group.are_messages and len(ranks) == 2:
        name = f"{name}'s messages from rank {ranks[0]} to rank {ranks[1]}"
    elif group.are_messages:
        name = f"{name}'s messages of {words.ranks(ranks)}"
    elif group.group:
        name = f"{name} ({words.ranks(ranks)})"
    return name + _after(restart)


def _after(restart: int) -> str:
    return f" after restart {restart}" if restart else ""


def coverage_doubts(worlds: Sequence[Watched]) -> Iterator[str]:
    """Names each group, kind of call and rank of which too little was checked."""
    if not worlds:
        yield "no call was watched: no process of the job started torch.distributed with the watcher's PYTHONPATH"
    elif not any(world.calls - world.not_sampled for world in worlds):
        yield "no call was watched: the job made none between ranks through torch's process groups"
    elif not any(world.checked or world.groups for world in worlds):
        yield "no call was checked in full"

    groups = [(group, restart) for restart, world in enumerate(worlds) for group in world.groups]
    unchecked = [group_words(group, restart) for group, restart in groups if not group.checked]
    yield from (f"no call was checked in full on {names}" for names in _few_at_a_time(unchecked, "; "))

    kinds = sorted({kind for group, _ in groups for kind in group.never_checked})
    for names in _few_at_a_time(kinds, ", "):
        yield f"never checked in full, on at least one group: {names}"

    for group, restart in groups:
        if group.checked and group.share < SHARE_NEEDED:
            data_share = group.bytes_checked * 100 // max(1, group.bytes)
            yield (
                f"on {group_words(group, restart)}, only {group.checked:,} of {words.count(group.calls, 'call')} and "
                f"{data_share}% of the data were checked in full, and a clean verdict needs {SHARE_NEEDED:.0%}"
            )

    for restart, world in enumerate(worlds):
        # Where nothing at all was checked, the groups above have said so.
        if world.unchecked_ranks and world.checked:
            yield f"no call of {words.ranks(from_spans(world.unchecked_ranks))} was checked in full{_after(restart)}"


def _few_at_a_time(names: Sequence[str], separator: str) -> Iterator[str]:
    for start in range(0, len(names), _NAMES_IN_A_DOUBT):
        yield separator.join(names[start : start + _NAMES_IN_A_DOUBT])


def without_partly_checked(world: Watched) -> Watched:
    """Converts a record of format 3, which counted calls as checked that were checked only in part."""
    return replace(world, checked=max(world.wrong, world.checked - sum(world.partly.values())))


def doubts_of_format_3(worlds: Sequence[Watched]) -> Iterator[str]:
    """Format 3 kept no counts by group or kind, so such a folder is clean only if all of it was checked in full."""
    if missing := sum(world.calls - world.not_sampled - world.checked for world in worlds):
        calls = words.count(missing, "call")
        yield f"{calls} went without a full check, and this older folder does not say on which groups"
    for world in worlds:
        # This is the test that the watcher now makes of each sum, for ranks whose inputs are alike in size.
        for dtype in (dtype for dtype, bound in world.bounds.items() if 2 * bound * world.ranks > 1):
            yield f"in {dtype} over {world.ranks} ranks, rounding could hide the loss of a rank's share"
