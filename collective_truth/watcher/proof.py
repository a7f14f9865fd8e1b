"""What became of each rank's controls. `control.py` makes their calls, and these are judged as the job's are."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from collective_truth.records.spans import from_spans
from collective_truth.records.watch import Watched
from collective_truth.watcher.digest import FLOATS, INTEGER_BITS
from collective_truth.watcher.wire import DAMAGED, INTACT, Signature

_DAMAGE = {None: ("not-as-sent", [0], [0, 1]), "sum": ("wrong-sum", [0, 1], [1]), "max": ("wrong-sum", [0, 1], [0])}
"""For each op, what must be found in the damaged call: its kind, the members that hold it, and its blocks."""


class Proof:
    def __init__(self) -> None:
        self.missed: set[int] = set()
        self._passed: dict[tuple[int, str, str], set[tuple[str | None, str]]] = defaultdict(set)
        """For each rank, device and dtype, the op and site of the control calls that came out as they should."""

    def take(self, rank: int, signature: Signature, outcome: Watched) -> None:
        """`outcome` is the record of a world whose only call was this one."""
        found = [(each.kind, from_spans(each.ranks), each.blocks) for each in outcome.findings]
        expected = [_DAMAGE[signature.op]] if signature.site == DAMAGED else []
        if found == expected and outcome.checked == 1 and outcome.wrong == len(expected):
            self._passed[rank, signature.device, signature.dtype].add((signature.op, signature.site))
        else:
            self.missed.add(rank)

    def lacking(self, used: Iterable[tuple[int, str, str]]) -> Sequence[tuple[int, str, str]]:
        """Gives those of the ranks, devices and dtypes for which no whole control has been caught."""
        return sorted(key for key in used if not self._passed.get(key, set()) >= _calls_owed(key[2]))

    def ranks(self) -> set[int]:
        """Gives the ranks on which a whole control has been caught."""
        return {rank for rank, _, _ in self._passed.keys() - set(self.lacking(self._passed))}


def _calls_owed(dtype: str) -> set[tuple[str | None, str]]:
    ops = _DAMAGE if dtype in FLOATS or dtype in INTEGER_BITS else [None]
    return {(op, site) for op in ops for site in (INTACT, DAMAGED)}
