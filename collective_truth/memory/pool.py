"""Memory that a library has been told of. A piece lies at the same place on every rank, as symmetric calls need."""

from collections.abc import Callable

import torch

WINDOWS = 3
_LEAST = 32 << 20

Windows = list[list[torch.Tensor]]
"""For each held rank."""


class Pool:
    """Registering is collective, so every process must ask for the same pieces in the same order."""

    def __init__(self, obtain: Callable[[int], Windows]) -> None:
        """`obtain` gives each held rank WINDOWS new windows of that many bytes."""
        self._obtain, self._size, self._turn = obtain, 0, 0
        self._windows: Windows = []

    def growth(self, nbytes: int, number: int) -> int:
        """What each rank would allocate, to give these pieces."""
        needed = nbytes * -(-number // WINDOWS)
        return 0 if needed <= self._size else WINDOWS * max(_LEAST, 1 << (needed - 1).bit_length())

    def pieces(self, nbytes: int, number: int) -> Windows:
        """They take the place of the last ones, and the windows take turns."""
        if growth := self.growth(nbytes, number):
            self._size = growth // WINDOWS
            self._windows = self._obtain(self._size)
        self._turn += 1
        return [
            [own[(self._turn + at) % WINDOWS].narrow(0, at // WINDOWS * nbytes, nbytes) for at in range(number)]
            for own in self._windows
        ]
