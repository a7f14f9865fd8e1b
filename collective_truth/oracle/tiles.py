"""Messages of any length from one small tile, and the noise that tiles are made of.

A long message is its tile again and again, each block rotated by a multiple of 16 bytes hashed from the block's
index. All ranks use the same rotations, so a reduction of messages is the reduced tile under those rotations.
"""

from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

BLOCK = 32 * 1024
VECTOR = 16


def key_of(text: str) -> int:
    return int.from_bytes(blake2b(text.encode("utf-8", "replace"), digest_size=8).digest(), "little")


def _splitmix(start: int, count: int) -> Array:
    words = (np.arange(count, dtype=np.uint64) + np.uint64(start)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words


_BASE = _splitmix(1, 8 * BLOCK // 8)  # enough for a tile of one-byte elements, worked on as eight-byte ones
_HALF = np.array(32, np.uint64)


def noise(name: str, nbytes: int) -> Array:
    """At least `nbytes` of bits that depend on `name` and position, as 64-bit words.

    Seeding a NumPy generator would cost more than a whole small tile does here.
    """
    words: Array = _BASE[: (nbytes + 7) // 8] * np.array(key_of(name) | 1, np.uint64)
    words ^= words >> _HALF
    return words


@lru_cache(maxsize=4)
def rotations(trial: str, blocks: int) -> Array:
    """Each block's rotation, in bytes."""
    return (_splitmix(key_of(trial) >> 1, blocks) % np.uint64(BLOCK // VECTOR)).astype(np.int32) * np.int32(VECTOR)


class Message:
    """`nbytes` of known content. It is either its tile, whole, or repeats a tile of BLOCK bytes."""

    __slots__ = ("nbytes", "tile", "trial")

    def __init__(self, tile: bytes, nbytes: int | None = None, trial: str = "") -> None:
        self.tile = tile
        self.nbytes = len(tile) if nbytes is None else nbytes
        self.trial = trial

    @property
    def repeats(self) -> bool:
        return self.nbytes > len(self.tile)

    @property
    def rotations(self) -> Array:
        return rotations(self.trial, -(-self.nbytes // BLOCK))

    def with_tile(self, tile: bytes) -> "Message":
        return Message(tile, self.nbytes, self.trial)

    def _blocks(self, start: int, length: int) -> Iterator[tuple[int, int]]:
        """(offset from `start`, rotation) of each block. `start` is a multiple of BLOCK."""
        first = start // BLOCK
        offsets = range(0, length, BLOCK)
        return zip(offsets, self.rotations[first : first + len(offsets)].tolist(), strict=True)

    def write(self, into: memoryview, start: int = 0) -> None:
        """Fill `into` with the bytes from `start` on."""
        length = len(into)
        if not self.repeats:
            into[:] = self.tile[start : start + length]
            return
        doubled = memoryview(self.tile * 2)
        for offset, rotation in self._blocks(start, length):
            size = min(BLOCK, length - offset)
            into[offset : offset + size] = doubled[rotation : rotation + size]

    def read(self, start: int, length: int) -> bytes:
        content = bytearray(max(0, min(length, self.nbytes - start)))
        self.write(memoryview(content), start)
        return bytes(content)

    def differences(self, got: memoryview, start: int = 0) -> list[int]:
        """Offsets within `got` of the blocks that are not this message's, from `start` on."""
        # bytes.startswith takes any buffer and runs memcmp, with no copy and no temporary.
        if not self.repeats:
            return [] if self.tile.startswith(got, start) else [0]
        starts = self.tile.startswith
        return [
            at
            for at, turn in self._blocks(start, len(got))
            if not (starts(got[at : (wrap := at + BLOCK - turn)], turn) and starts(got[wrap : at + BLOCK]))
        ]

    def tile_positions(self, start: int, elements: int, itemsize: int) -> Array:
        """Where in the tile each element of the block at `start` comes from."""
        if not self.repeats:
            return np.arange(elements) + start // itemsize
        return (np.arange(elements) + int(self.rotations[start // BLOCK]) // itemsize) % (BLOCK // itemsize)
