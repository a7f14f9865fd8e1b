"""Filling and checking large buffers with the device kernel, which is never trusted on its own word.

It must first catch planted bits. On every check it reports how many bytes of each block matched, under a fresh
nonce; the host reads back the first, the last and a random block; and the host judges every block it doubts.
"""

import secrets
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch

from collective_truth.oracle.blueprint import Region
from collective_truth.oracle.comparison import Difference
from collective_truth.oracle.elements import elements_of
from collective_truth.oracle.tiles import BLOCK, VECTOR, Message
from collective_truth.worker import kernel
from collective_truth.worker.device import Device
from collective_truth.worker.transfer import WINDOW, Span, Staged, Window, host_view, windows

_REGIONS_AT_ONCE = 32
"""Bounds the pinned memory in flight."""


class Accelerated:
    def __init__(self, device: Device) -> None:
        self._device, self._staged = device, Staged(device)
        self._rotations: dict[tuple[str, int], torch.Tensor] = {}
        self.trusted = True

    def proves_itself(self) -> bool:
        """Fill an unaligned buffer, have the host confirm it, then find bits planted in its head, body and tail."""
        message = Message(elements_of("uint8").payload("proof", BLOCK), 3 * BLOCK + 21, "proof")
        region = Region("input", message, message, offset=5)
        memory = self._device.allocate(message.nbytes + 2 * VECTOR)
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
        for number, batch in enumerate(_batches(regions)):
            if number:
                self._device.synchronize()
            for region in filter(_is_large, batch):
                self._launch(memory, region.offset, region.before, None, 0)
            for window in windows(region for region in batch if not _is_large(region)):
                window.of(memory).copy_(window.render(self._pinned(window.nbytes)), non_blocking=True)

    def differences(self, memory: torch.Tensor, regions: Sequence[Region]) -> Iterator[Difference]:
        for batch in _batches([region for region in regions if region.after is not None]):
            # Everything is queued before the one wait, so that the host's work hides behind the kernels.
            large = [(region, *self._start_check(memory, region)) for region in batch if _is_large(region)]
            samples = [[self._fetch(memory, _blocks(region, at, 1)) for at in _sampled(region)] for region, *_ in large]
            small = [self._fetch(memory, window) for window in windows(r for r in batch if not _is_large(r))]
            self._device.synchronize()
            for window, staged in small:
                yield from window.differences(staged)
            for (region, matched, nonce), sampled in zip(large, samples, strict=True):
                seen = list(chain.from_iterable(window.differences(staged) for window, staged in sampled))
                yield from self._judge(memory, region, _mismatched(region, matched, nonce), seen)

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
        matched, nonce = self._start_check(memory, region)
        self._device.synchronize()
        return _mismatched(region, matched, nonce)

    def _start_check(self, memory: torch.Tensor, region: Region) -> tuple[torch.Tensor, int]:
        assert region.after is not None
        nonce, matched = secrets.randbits(30), self._device.allocate(4 * _block_count(region))
        self._launch(memory, region.offset, region.after, matched.view(torch.int32), nonce)
        return self._pinned(len(matched)).copy_(matched, non_blocking=True), nonce

    def _launch(
        self, memory: torch.Tensor, offset: int, message: Message, matched: torch.Tensor | None, nonce: int
    ) -> None:
        head = -(memory.data_ptr() + offset) % VECTOR
        # The tile goes twice over, placed so that its byte number `head` is aligned too.
        tile = self._upload(bytes(VECTOR - head) + message.tile * 2 + bytes(head))
        blocks = len(message.rotations)
        if (message.trial, blocks) not in self._rotations:
            if len(self._rotations) >= 4:
                self._rotations.clear()
            self._rotations[message.trial, blocks] = self._upload(message.rotations.tobytes()).view(torch.int32)
        rotations = self._rotations[message.trial, blocks]
        words = (message.nbytes - head) // 4
        kernel.sweep[(min(blocks, kernel.MAX_PROGRAMS),)](
            memory[offset + head : offset + head + 4 * words].view(torch.int32),
            tile[VECTOR:].view(torch.int32),
            rotations,
            rotations if matched is None else matched,
            head,
            blocks,
            message.nbytes,
            nonce,
            check=matched is not None,
            block_bytes=BLOCK,
            step=kernel.STEP,
            num_warps=kernel.WARPS,
        )

    def _pinned(self, nbytes: int) -> torch.Tensor:
        return self._device.staging(nbytes, pinned=True)

    def _upload(self, content: bytes) -> torch.Tensor:
        staged = self._pinned(len(content))
        host_view(staged)[:] = content
        return self._device.allocate(len(content)).copy_(staged, non_blocking=True)

    def _fetch(self, memory: torch.Tensor, window: Window) -> tuple[Window, torch.Tensor]:
        return window, self._pinned(window.nbytes).copy_(window.of(memory), non_blocking=True)


def _is_large(region: Region) -> bool:
    return region.before.repeats


def _batches(regions: Sequence[Region]) -> Iterator[Sequence[Region]]:
    return (regions[first : first + _REGIONS_AT_ONCE] for first in range(0, len(regions), _REGIONS_AT_ONCE))


def _block_count(region: Region) -> int:
    return -(-region.before.nbytes // BLOCK)


def _blocks(region: Region, first: int, count: int) -> Window:
    return Window([Span(region, first * BLOCK, min(count * BLOCK, region.before.nbytes - first * BLOCK))])


def _sampled(region: Region) -> list[int]:
    count = _block_count(region)
    return sorted({0, secrets.randbelow(count), count - 1})


def _mismatched(region: Region, matched: torch.Tensor, nonce: int) -> list[int]:
    """Blocks in which the bytes that matched are not all the bytes there are."""
    short = matched.numpy().view(np.int32) != nonce + BLOCK
    last = len(short) - 1
    short[last] = matched.numpy().view(np.int32)[last] != nonce + region.before.nbytes - last * BLOCK
    return list(map(int, np.flatnonzero(short)))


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
