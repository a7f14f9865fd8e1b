"""Agreement between ranks through the key-value store, never through the library under test."""

import math
import time
from collections.abc import Callable, Sequence

import torch.distributed as dist

from collective_truth.machine.processes import Stopwatch

_NO = 1 << 32
"""Added to a ballot's count by a rank that votes no."""


class NoAgreement(Exception):
    pass


class Agreement:
    def __init__(self, store: dist.Store, held: Sequence[int], patience: float) -> None:
        """It speaks for all the ranks that this process holds."""
        self._store, self._held, self._patience = store, held, patience
        self._keys: set[str] = set()
        self._older: set[str] = set()
        self._ballots = 0

    def gather(self, topic: str, mine: str, ranks: Sequence[int], at_most: float = math.inf) -> list[str]:
        """What each of `ranks` says on `topic`, which must be new."""
        keys, patience = [f"agree/{topic}/{rank}" for rank in ranks], min(self._patience, at_most)
        self._keys.update(keys)
        for rank in set(self._held).intersection(ranks):
            self._store.set(f"agree/{topic}/{rank}", f"={mine}")
        if not _wait(lambda: self._store.check(keys), patience):
            silent = [rank for rank, key in zip(ranks, keys, strict=True) if not self._store.check([key])]
            raise NoAgreement(f"no word from rank {', '.join(map(str, silent))} in {patience:g} s")
        return [self._store.get(key).decode()[1:] for key in keys]

    def vote(self, yes: bool, world: int, patience: float | None = None, meanwhile: Callable[[], object] = str) -> bool:
        """Whether all `world` ranks say yes. All get the same answer: if one gives up, so does one that comes late."""
        self._ballots += 1
        count, result = f"vote/{self._ballots}", f"result/{self._ballots}"
        self._keys.update((count, result))
        total = self._store.add(count, len(self._held) + (0 if yes else _NO))
        if total % _NO == world:
            verdict = "yes" if total == world else "no"
        else:
            _wait(lambda: self._store.check([result]), self._patience if patience is None else patience, meanwhile)
            verdict = "absent"  # which stands only if nothing else does yet
        decided = self._store.compare_set(result, "", verdict)
        if decided == b"absent":
            raise NoAgreement("not every rank answered in time")
        return decided == b"yes"

    def tidy(self) -> None:
        """After a vote. Everyone has then read all from before the last tidying, so those keys can go."""
        for key in self._older:
            owner = int(key.rpartition("/")[2]) if key.startswith("agree/") else 0
            if owner in self._held:
                self._store.delete_key(key)
        self._older, self._keys = self._keys, set()

    def leave(self, ranks: Sequence[int]) -> None:
        """The first rank goes last, since it may be the store's server, and takes every key away."""
        self._store.add("left", 1)
        if ranks[0] in self._held and _wait(lambda: self._store.add("left", 0) == len(ranks), self._patience):
            for key in (*self._keys, "left"):
                self._store.delete_key(key)


def _wait(condition: Callable[[], bool], patience: float, meanwhile: Callable[[], object] = str) -> bool:
    """Polled, because a FileStore's own wait sleeps 10 ms at a time."""
    stopwatch = Stopwatch()
    while not condition():
        if (waited := stopwatch.read()) > patience:
            return False
        meanwhile()
        time.sleep(min(0.05, 0.0001 + waited / 10))
    return True
