"""Filling and checking large buffers with the device kernel, which is never trusted on its own word.

It must first catch planted bits. On every check it reports how many bytes of each block matched, under a fresh
nonce; the host reads back the first, the last and a random block; and the host judges every block it doubts.
"""

import random
import struct
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from collective_truth.oracle.blueprint import Region
from collective_truth.oracle.comparison import Difference
from collective_truth.oracle.elements import elements_of
from collective_truth.oracle.tiles import BLOCK, Array, Message
from collective_truth.worker import kernel
from collective_truth.worker.device import Device
from collective_truth.worker.transfer import WINDOW, Span, Staged, Window, host_view, windows

_RANDOM = random.Random()  # our own, so that the user's random state is left alone
_REGIONS_AT_ONCE = 32
"""Bounds the pinned memory in flight."""


class Accelerated:
    def __init__(self, device: Device) -> None:
        self._device, self._staged = device, Staged(device)
        self._rotations: tuple[Array, torch.Tensor] | None = None
        self.trusted = True

    def proves_itself(self) -> bool:
        """Fill an unaligned buffer, have the host confirm it, then find bits planted in its head, body and tail."""
        message = Message(elements_of("uint8").payload("proof", BLOCK), 3 * BLOCK + 21, "proof")
        region = Region("input", message, message, offset=5)
        memory = self._device.allocate(region.offset + message.nbytes)
        self.fill(memory, [region])
        if any(self._staged.differences(memory, [region])) or self._doubted(memory, region):
            return False
        for position in (0, BLOCK + 1000, message.nbytes - 1):
            truth = message.read(position - position % BLOCK, BLOCK)[position % BLOCK]
            byte = memory[region.offset + position :][:1]
            byte.copy_(torch.tensor([truth ^ 1], dtype=torch.uint8, device="cpu"))
            if self._doubted(memory, region) != [position // BLOCK]:
                return False
            byte.copy_(torch.tensor([truth], dtype=torch.uint8, device="cpu"))
        return True

    def fill(self, memory: torch.Tensor, regions: Sequence[Region]) -> None:
        for number, (large, small) in enumerate(_batches(regions)):
            if number:
                self._device.synchronize()
            if large:
                self._launch(memory, [(region.offset, region.before) for region in large], None, 0)
            for window in windows(small):
                window.of(memory).copy_(window.render(self._pinned(window.nbytes)), non_blocking=True)

    def differences(self, memory: torch.Tensor, regions: Sequence[Region]) -> Iterator[Difference]:
        for large, small in _batches([region for region in regions if region.after is not None]):
            aside = self._device.fork()
            counts, nonce = self._start_check(memory, large)
            # The host reads its own share while the kernel runs.
            with aside():
                samples = [[self._fetch(memory, _blocks(region, at, 1)) for at in _sampled(region)] for region in large]
                staged = [self._fetch(memory, window) for window in windows(small)]
            seen = [[d for window, content in sampled for d in window.differences(content)] for sampled in samples]
            for window, content in staged:
                yield from window.differences(content)
            self._device.synchronize()
            for region, matched, sampled in zip(large, counts, seen, strict=True):
                yield from self._judge(memory, region, _mismatched(region, matched, nonce), sampled)

    def _judge(
        self, memory: torch.Tensor, region: Region, doubted: list[int], sampled: list[Difference]
    ) -> Iterator[Difference]:
        """The host's findings. Where host and kernel disagree, the host reads the whole region."""
        found = {difference.start // BLOCK for difference in sampled}
        yield from sampled
        agreed = found <= set(doubted)
        for first, count in _runs([block for block in doubted if block not in found]):
            window, staged = self._fetch(memory, _blocks(region, first, count))
            self._device.synchronize()
            for difference in window.differences(staged):
                found.add(difference.start // BLOCK)
                yield difference
        if not agreed or len(found) != len(doubted):
            self.trusted = False
            yield from (d for d in self._staged.differences(memory, [region]) if d.start // BLOCK not in found)

    def _doubted(self, memory: torch.Tensor, region: Region) -> list[int]:
        counts, nonce = self._start_check(memory, [region])
        self._device.synchronize()
        return _mismatched(region, counts[0], nonce)

    def _start_check(self, memory: torch.Tensor, regions: Sequence[Region]) -> tuple[Array, int]:
        """A row of counts for each region, which the next wait completes; and their nonce."""
        if not regions:
            return np.empty(0), 0
        nonce, matched = (
            _RANDOM.getrandbits(30),
            self._device.allocate(4 * len(regions) * max(map(_block_count, regions))),
        )
        messages = [(region.offset, region.after) for region in regions if region.after]
        self._launch(memory, messages, matched.view(torch.int32), nonce)
        counts = self._pinned(matched.numel()).copy_(matched, non_blocking=True)
        return counts.numpy().view(np.int32).reshape(len(regions), -1), nonce

    def _launch(
        self, memory: torch.Tensor, messages: list[tuple[int, Message]], matched: torch.Tensor | None, nonce: int
    ) -> None:
        """One launch for all the messages, each at its offset. They are of one trial, and so share rotations."""
        parts: list[bytes | memoryview] = []
        for offset, message in messages:
            head, tile = -offset % kernel.LINE, memoryview(message.tile)
            parts += [tile[head:], tile[:head]]
        parts += [struct.pack("qq", offset, message.nbytes) for offset, message in messages]
        longest = max((message for _, message in messages), key=lambda message: message.nbytes)
        blocks = len(longest.rotations)
        if self._rotations is None or self._rotations[0] is not longest.rotations:
            self._rotations = longest.rotations, self._upload([longest.rotations.tobytes()]).view(torch.int32)
        rotations = self._rotations[1]
        kernel.sweep[min(blocks, max(1, kernel.MAX_PROGRAMS // len(messages))), len(messages)](
            memory,
            self._upload(parts),
            rotations,
            rotations if matched is None else matched,
            blocks,
            nonce,
            check=matched is not None,
            block_bytes=BLOCK,
            line=kernel.LINE,
            step=kernel.STEP,
            num_warps=kernel.WARPS,
        )

    def _pinned(self, nbytes: int) -> torch.Tensor:
        return self._device.staging(nbytes, pinned=True)

    def _upload(self, parts: Sequence[bytes | memoryview]) -> torch.Tensor:
        staged = self._pinned(sum(map(len, parts)))
        view, at = host_view(staged), 0
        for part in parts:
            view[at : at + len(part)] = part
            at += len(part)
        return self._device.allocate(at).copy_(staged, non_blocking=True)

    def _fetch(self, memory: torch.Tensor, window: Window) -> tuple[Window, torch.Tensor]:
        return window, self._pinned(window.nbytes).copy_(window.of(memory), non_blocking=True)


def _batches(regions: Sequence[Region]) -> Iterator[tuple[list[Region], list[Region]]]:
    """Those for the kernel, and those small enough to copy."""
    for first in range(0, len(regions), _REGIONS_AT_ONCE):
        batch = regions[first : first + _REGIONS_AT_ONCE]
        yield [r for r in batch if r.before.repeats], [r for r in batch if not r.before.repeats]


def _block_count(region: Region) -> int:
    return -(-region.before.nbytes // BLOCK)


def _blocks(region: Region, first: int, count: int) -> Window:
    return Window([Span(region, first * BLOCK, min(count * BLOCK, region.before.nbytes - first * BLOCK))])


def _sampled(region: Region) -> list[int]:
    count = _block_count(region)
    return sorted({0, _RANDOM.randrange(count), count - 1})


def _mismatched(region: Region, matched: Array, nonce: int) -> list[int]:
    """Blocks in which the bytes that matched are not all the bytes there are."""
    last = _block_count(region) - 1
    short = np.flatnonzero(matched[:last] != nonce + BLOCK).tolist()
    return short + [last] * (int(matched[last]) != nonce + region.before.nbytes - last * BLOCK)


def _runs(blocks: list[int]) -> Iterator[tuple[int, int]]:
    """(first, count) of neighbouring blocks, a window's worth at most."""
    first = count = 0
    for block in blocks:
        if count and (block != first + count or count == WINDOW // BLOCK):
            yield first, count
            count = 0
        first, count = (first, count + 1) if count else (block, 1)
    if count:
        yield first, count
