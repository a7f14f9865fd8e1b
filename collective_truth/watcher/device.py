"""Digests on a GPU, in the order of the job's own stream. The host never waits for one: it finds them in a ring."""

import threading
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from collective_truth.watcher import kernel
from collective_truth.watcher.digest import COLUMNS, ROWS, Element, Weights, blocks_in

RING_ROWS = 1 << 19
"""20 MiB of pinned memory, for 34 billion elements on their way."""
_SEAL = np.array([1, 3, 5, 7, -1])


class DeviceDigests:
    def __init__(self, device: torch.device, weights: Weights) -> None:
        self._device = device
        self._weights = torch.from_numpy(np.concatenate([weights.of_rows, weights.of_columns, weights.sign_bits]))
        self._weights = self._weights.to(device)
        self._ring = torch.zeros(
            RING_ROWS, len(_SEAL), dtype=torch.int64, device="cpu", pin_memory=device.type != "cpu"
        )
        self._rows = self._ring.numpy()
        self._next = RING_ROWS  # no ticket is 0, which an unwritten row would match
        self._lock = threading.Lock()

    def digest(self, address: int, element: Element, slots: Sequence[int], is_summed: bool = True) -> "Promised":
        """Here the sums cost nothing, and are always taken."""
        count = sum(map(blocks_in, slots))
        with self._lock:
            first = ticket = self._next
            self._next += count
        types = kernel.WORDS[element.size], kernel.VALUES.get(element.dtype)
        shape, ring = (ROWS, COLUMNS, kernel.STEP, RING_ROWS), self._ring.data_ptr()
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            for elements, alike in groupby(filter(None, slots)):
                grid = blocks_in(elements), len(list(alike))
                arguments = address, elements, self._weights, ring, ticket
                kernel.digest[grid](*arguments, *types, *shape, num_warps=kernel.WARPS)
                address, ticket = address + grid[1] * elements * element.size, ticket + grid[0] * grid[1]
        return Promised(self, first, count)

    def arrived(self, first: int, count: int) -> bytes | None:
        """It makes no call to the driver: one from another thread would spoil a graph that the job is capturing."""
        tickets = np.arange(first, first + count)
        rows = self._rows[tickets % RING_ROWS]
        if not (rows @ _SEAL + tickets).any():
            return rows[:, :-1].tobytes()
        if self._next - first > RING_ROWS:
            raise LookupError("later digests have taken its place")
        return None


class Promised(NamedTuple):
    source: DeviceDigests
    first: int
    rows: int

    def arrived(self) -> bytes | None:
        return self.source.arrived(self.first, self.rows)
