"""Digests on a GPU, in the order of the job's own stream. The host never waits for one: it finds them in a ring."""

import threading
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from collective_truth.watcher import kernel
from collective_truth.watcher.digest import COLUMNS, LANES, MOVED, ROWS, SUMMED, Element, Weights, blocks_in

_RING_ROWS = 1 << 18
"""24 MiB, for 17 billion elements on their way."""
_SEAL = np.array([*range(1, SUMMED.itemsize // 4, 2), -1])
"""Odd weights for a row's words, and the word in which the kernel adds them and its ticket."""


class _Ring:
    def __init__(self, device: torch.device) -> None:
        shape, is_pinned = (_RING_ROWS, len(_SEAL)), device.type != "cpu"
        self.memory = torch.zeros(shape, dtype=torch.int64, device="cpu", pin_memory=is_pinned)
        self.rows, self.lock = self.memory.numpy(), threading.Lock()
        self.next_ticket = _RING_ROWS  # none is 0, which an unwritten row would match


_ring_of = cache(_Ring)
"""It is never freed, since kernels may still be on their way to it."""


class Promised(NamedTuple):
    ring: _Ring
    first: int
    rows: int
    is_summed: bool

    def arrived(self) -> bytes | None:
        """It makes no call to the driver: one from another thread would spoil a graph that the job is capturing."""
        tickets = np.arange(self.first, self.first + self.rows)
        rows = self.ring.rows[tickets % _RING_ROWS]
        if not (rows @ _SEAL + tickets).any():
            return rows[:, : (SUMMED if self.is_summed else MOVED).itemsize // 8].tobytes()
        if self.ring.next_ticket - self.first > _RING_ROWS:
            raise LookupError("later digests have taken its place")
        return None


class DeviceDigests:
    def __init__(self, device: torch.device, weights: Weights) -> None:
        self._device, self._ring = device, _ring_of(device)
        words = np.concatenate([weights.of_rows, weights.of_columns, weights.sign_bits])
        self._weights = torch.from_numpy(words).to(device)

    def digest(self, address: int, element: Element, slots: Sequence[int], is_summed: bool = True) -> Promised:
        ring, count = self._ring, sum(map(blocks_in, slots))
        with ring.lock:
            first = ticket = ring.next_ticket
            ring.next_ticket += count
        types = kernel.WORDS[element.size], kernel.VALUES.get(element.dtype)
        shape = ROWS, COLUMNS, LANES, kernel.STEP, _RING_ROWS
        with torch.cuda.device(self._device.index if self._device.type == "cuda" else -1):
            for elements, alike in groupby(filter(None, slots)):
                grid = blocks_in(elements), len(list(alike))
                arguments = address, elements, self._weights, ring.memory.data_ptr(), ticket
                kernel.digest[grid](*arguments, *types, *shape, num_warps=kernel.WARPS)
                address, ticket = address + grid[1] * elements * element.size, ticket + grid[0] * grid[1]
        return Promised(ring, first, count, is_summed)
