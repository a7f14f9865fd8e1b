"""A real job's calls, in order, and the cases that make the same calls against constructed truth."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from collective_truth.errors import UsageError
from collective_truth.plan.cases import TWIN, Case, group_of
from collective_truth.plan.collectives import FORMS
from collective_truth.plan.dtypes import DTYPES

MOST_CALLS = 4096
ONE_RANK = "a call in a group of one rank communicates nothing"
TO_ITSELF = "a rank's message to itself reaches no peer"


@dataclass(frozen=True)
class JobCall:
    call: str
    """A row of the collectives table."""
    dtype: str
    count: int
    op: str | None
    root: int | None
    group: int
    """Its place in the traffic's groups."""

    @staticmethod
    def of(call: str, dtype: str, slots: Sequence[int], op: str | None, root: int | None, group: int) -> "JobCall":
        """Slots of unlike sizes become the collective's uneven form, of their mean size."""
        if len(set(slots)) > 1 and (uneven := f"{FORMS[call].name}.uneven") in FORMS:
            call = uneven
        return JobCall(call, dtype, -(-sum(slots) // max(1, len(slots))), op, root, group)


@dataclass(frozen=True)
class Traffic:
    world: int
    groups: tuple[tuple[int, ...], ...]
    """Each communicator's ranks."""
    calls: tuple[JobCall, ...]
    order: tuple[int, ...]
    """Places in `calls`."""
    left_out: tuple[str, ...] = ()
    """For each of the job's calls that is not in `calls`, the reason."""

    @staticmethod
    def of(world: int, groups: Sequence[Sequence[int]], made: Sequence[JobCall]) -> "Traffic":
        made = made[-MOST_CALLS:]
        places = {call: at for at, call in enumerate(dict.fromkeys(made))}
        return Traffic(world, tuple(map(tuple, groups)), tuple(places), tuple(map(places.__getitem__, made)))

    def cases(self, world: int) -> tuple[list[str], list[str]]:
        """The ids of those that can be made on so many ranks, in order; and why each of the others cannot."""
        names = self._group_names(world)
        cases = [self._case(call, names[call.group], world) for call in self.calls]
        made = [cases[at] for at in self.order]
        ids = [case.id for case in made if isinstance(case, Case)]
        reasons = [*(case for case in made if isinstance(case, str)), *self.left_out]
        if not ids:
            raise UsageError(f"none of the job's calls can be made on {world} ranks: {reasons[0]}")
        return ids, reasons

    def _group_names(self, world: int) -> list[str | None]:
        """A group that does not fit keeps its size, as far as there are ranks."""
        names: list[str | None] = []
        for ranks in self.groups:
            members = sorted(ranks) if max(ranks) < world else range(min(len(ranks), world))
            is_whole = len(ranks) == self.world or len(members) == world
            names.append((TWIN if None in names else None) if is_whole else group_of(members))
        return names

    def _case(self, call: JobCall, group: str | None, world: int) -> Case | str:
        if call.call not in FORMS or call.dtype not in DTYPES:
            return f"stress has no {call.call} of {call.dtype}"
        case = Case(call.call, call.dtype, call.count, call.op, group=group)
        if case.row.pairwise and len(self.groups[call.group]) == 2 < world:
            case = replace(case, group=group if group not in (None, TWIN) else group_of(range(2)))
        if case.row.rooted:
            case = replace(case, root=(call.root or 0) % len(case.members(world)))
        return f"{case.id}: {obstacle}" if (obstacle := case.obstacle(world)) else case


class MadeCalls:
    """Collects the last calls of one process from a log or a dump, with the reasons why some cannot be made again."""

    def __init__(self) -> None:
        self._entries: deque[JobCall | str] = deque(maxlen=MOST_CALLS)
        self._groups: dict[tuple[str, Sequence[int]], int] = {}

    def group(self, communicator: str, ranks: Sequence[int]) -> int:
        """Returns the number by which a call names that communicator."""
        return self._groups.setdefault((communicator, ranks), len(self._groups))

    def add(self, call: JobCall) -> None:
        self._entries.append(call)

    def leave_out(self, reason: str) -> None:
        self._entries.append(reason)

    def traffic(self, world: int) -> Traffic:
        calls = [entry for entry in self._entries if isinstance(entry, JobCall)]
        reasons = tuple(entry for entry in self._entries if isinstance(entry, str))
        return replace(Traffic.of(world, [ranks for _, ranks in self._groups], calls), left_out=reasons)
