"""Agreement between ranks through the key-value store, never through the library under test."""

import math
import time
from collections.abc import Sequence

import torch.distributed as dist


class NoAgreement(Exception):
    pass


class Agreement:
    def __init__(self, store: dist.Store, rank: int, patience: float) -> None:
        self._store, self._rank, self._patience = store, rank, patience

    def gather(self, topic: str, mine: str, ranks: Sequence[int], at_most: float = math.inf) -> list[str]:
        """What each of `ranks` says on `topic`, which must be new."""
        keys = [f"agree/{topic}/{rank}" for rank in ranks]
        self._store.set(f"agree/{topic}/{self._rank}", f"={mine}")
        self._wait(keys, ranks, min(self._patience, at_most))
        return [self._store.get(key).decode()[1:] for key in keys]

    def meet(self, topic: str, world: int) -> None:
        """Return once every rank has come. Only the watchdog ends this wait."""
        if self._store.add(f"meet/{topic}", 1) == world:
            self._store.set(f"met/{topic}", "=")
        self._wait([f"met/{topic}"], (), math.inf)

    def _wait(self, keys: list[str], ranks: Sequence[int], patience: float) -> None:
        started = time.monotonic()
        # Polled, because a FileStore's own wait sleeps 10 ms at a time.
        while not self._store.check(keys):
            waited = time.monotonic() - started
            if waited > patience:
                silent = [rank for rank, key in zip(ranks, keys, strict=True) if not self._store.check([key])]
                raise NoAgreement(f"no word from rank {', '.join(map(str, silent))} in {patience:g} s")
            time.sleep(min(0.05, 0.0001 + waited / 10))
