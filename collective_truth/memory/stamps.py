"""The kernel that fills and checks thousands of short stretches in one launch. It knows bytes only.

It must first count planted damage exactly. After that it only says where the host is to look.
"""

import random

import numpy as np
import torch
import triton
import triton.language as tl

from collective_truth.memory.device import Device
from collective_truth.memory.transfer import host_view
from collective_truth.oracle.stock import Stamps
from collective_truth.oracle.tiles import BLOCK, Array, noise

_STEP = 2048
_RANDOM = random.Random()  # our own, so that the user's random state is left alone


@triton.jit(do_not_specialize=["first", "nonce"])  # type: ignore[untyped-decorator]
def _stamp(  # type: ignore[no-untyped-def]
    memory,  # noqa: ANN001
    tiles,  # noqa: ANN001
    table,  # noqa: ANN001
    matched,  # noqa: ANN001
    first: tl.int64,
    nonce: tl.int32,
    check: tl.constexpr,
    block: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """One program for each row. A check stores `nonce` plus the number of bytes that matched."""
    row = table + 5 * tl.program_id(0)
    place, nbytes = memory + tl.load(row), tl.load(row + 1)
    source = tiles + tl.load(row + 2) + (tl.load(row + 4) + first) * tl.load(row + 3) % block
    same, done = tl.zeros([step], tl.int32), nbytes * 0
    while done < nbytes:
        byte = done + tl.arange(0, step)
        inside = byte < nbytes
        truth = tl.load(source + byte, mask=inside)
        if check:
            same += (inside & (tl.load(place + byte, mask=inside) == truth)).to(tl.int32)
        else:
            tl.store(place + byte, truth, mask=inside)
        done += step
    if check:
        tl.store(matched + tl.program_id(0), nonce + tl.sum(same))


class Stamper:
    """One program's stamps, on the device."""

    def __init__(self, device: Device, memory: torch.Tensor, stamps: Stamps) -> None:
        self._device, self._rows = device, {True: stamps.before, False: stamps.after}
        # Wrapped, so that AMD's Triton has one variant for every size.
        self._memory = triton.reinterpret(memory, tl.uint8)
        self._bytes, self._host_tiles = memory, stamps.tiles
        self._sizes = {filled: rows[:, 1].astype(np.int32) for filled, rows in self._rows.items()}
        self._tiles = self._upload(stamps.tiles)
        self._tables = {filled: self._upload(rows.tobytes()).view(torch.int64) for filled, rows in self._rows.items()}
        self._matched = device.allocate(4 * max(map(len, self._rows.values()))).view(torch.int32)
        self._counts = device.staging(4 * len(self._matched), pinned=True).view(torch.int32)

    def _upload(self, content: bytes) -> torch.Tensor:
        return self._device.allocate(len(content)).copy_(torch.frombuffer(bytearray(content), dtype=torch.uint8))

    def _launch(self, filled: bool, first: int, nonce: int, check: bool) -> None:
        with self._device.selected():
            _stamp[(len(self._rows[filled]),)](
                self._memory, self._tiles, self._tables[filled], self._matched, first, nonce, check, BLOCK, _STEP
            )

    def fill(self, first: int) -> None:
        self._launch(True, first, 0, check=False)

    def missing(self, first: int, filled: bool) -> Array:
        """For each row, the bytes that are not as they must be: after the calls, or if `filled` before them."""
        sizes, nonce = self._sizes[filled], _RANDOM.getrandbits(30)
        self._launch(filled, first, nonce, check=True)
        return sizes + nonce - self._counts.copy_(self._matched).numpy()[: len(sizes)]

    def doubted(self, first: int, filled: bool) -> set[int]:
        """Calls."""
        return set(self._rows[filled][np.flatnonzero(self.missing(first, filled)), 4].tolist())

    def spot_check(self, first: int, filled: bool) -> set[int]:
        """The host reads one row. Gives its call, if it is wrong."""
        rows = self._rows[filled]
        offset, nbytes, source, step, call = rows[_RANDOM.randrange(len(rows))].tolist()
        got = host_view(self._bytes[offset : offset + nbytes].cpu())
        return set() if self._host_tiles.startswith(got, source + (call + first) * step % BLOCK) else {call}


def failure_in_proof(device: Device) -> str | None:
    """The host compares the whole of a fill, then flips bits in it, and knows what every row's count must be."""
    tiles, first = noise("stamps", 3 * BLOCK).view(np.uint8), 2**31 + 12_345
    sizes = np.array([0, 1, 255, _STEP - 1, _STEP, _STEP + 1, BLOCK - 1, *[BLOCK] * 5])
    calls = np.arange(len(sizes))
    rows = np.stack([np.cumsum(sizes + 3) - sizes, sizes, calls * 101, calls * 1237, calls], axis=1)
    right = np.full(int(sizes.sum()) + 4 * len(sizes), 0xA5, np.uint8)
    memory = device.allocate(len(right)).copy_(torch.from_numpy(right))
    for offset, nbytes, source, step, call in rows.tolist():
        right[offset : offset + nbytes] = tiles[source + (call + first) * step % BLOCK :][:nbytes]
    stamper = Stamper(device, memory, Stamps(tiles.tobytes(), rows, rows))
    stamper.fill(first)
    if not np.array_equal(memory.cpu().numpy(), right):
        return "it filled wrongly"
    chance = noise("flips", len(right)).view(np.uint8)[: len(right)]
    one_bit = np.uint8(1) << (chance & 7)
    for flips in (one_bit, one_bit * (chance >> 7), one_bit * (chance < 8), one_bit * 0):
        memory.copy_(torch.from_numpy(right ^ flips))
        planted = [np.count_nonzero(flips[offset : offset + nbytes]) for offset, nbytes, *_ in rows.tolist()]
        if stamper.missing(first, filled=False).tolist() != planted:
            return "it miscounted flipped bits"
    return None
