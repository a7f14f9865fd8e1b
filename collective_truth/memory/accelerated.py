"""Filling and checking large buffers with the device kernel, which is never trusted on its own word.

It must first count planted damage exactly, and each fill is confirmed before the library sees it. On every check it
reports how many bytes of each block matched, under a fresh nonce; the host reads back the first, the last and a random
block; and the host judges every block it doubts.
"""

import random
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
import triton

from collective_truth.memory import kernel
from collective_truth.memory.device import Device
from collective_truth.memory.transfer import WINDOW, InPlace, Span, Staged, Window, host_view, windows
from collective_truth.oracle.blueprint import Region
from collective_truth.oracle.comparison import Difference
from collective_truth.oracle.elements import elements_of
from collective_truth.oracle.tiles import BLOCK, VECTOR, Array, Message, noise

_RANDOM = random.Random()  # our own, so that the user's random state is left alone
_REGIONS_AT_ONCE = 32
"""Bounds the pinned memory in flight."""
_PROOF_PROGRAMS = 5
"""For each region: fewer than the first has blocks, so that programs loop."""


class Accelerated:
    def __init__(self, device: Device) -> None:
        self._device, self._staged = device, Staged(device)
        self._rotations: dict[int, tuple[Array, torch.Tensor]] = {}
        self._proving = False
        self._proven: set[object] = set()
        """The compiled variants that the proof ran."""
        self.distrust: str | None = None
        """The first reason not to use the kernel. From then on, the host does the checking."""

    @property
    def trusted(self) -> bool:
        return self.distrust is None

    def _lose_trust(self, reason: str) -> None:
        self.distrust = self.distrust or reason

    def proves_itself(self) -> bool:
        self._proving = True
        if failure := self._failure_in_proof():
            self._lose_trust(f"it failed its proof: {failure}")
        self._proving = False
        return self.trusted

    def _failure_in_proof(self) -> str | None:
        """The host compares the whole of a fill, then damages it, and knows what every block's count must be."""
        regions = _proof_regions()
        right = self._device.staging(regions[-1].offset + regions[-1].before.nbytes + kernel.LINE, pinned=False)
        right.numpy()[:] = 0xA5  # between the regions
        image = self._device.staging(len(right), pinned=False).copy_(right)
        InPlace().fill(right, regions)
        poison = elements_of("uint8").poison
        InPlace().fill(image, [replace(r, before=r.before.with_tile(poison(r.before.tile))) for r in regions])
        memory = self._device.allocate(len(image)).copy_(image)
        self.fill(memory, regions)
        if not np.array_equal(image.copy_(memory).numpy(), right.numpy()):
            return "it filled wrongly"
        for what, damage in _DAMAGE.items():
            image.numpy()[:] = right.numpy()
            intact = [_plant(damage, image.numpy(), region, number) for number, region in enumerate(regions)]
            counts, nonce = self._start_check(memory.copy_(image), regions)
            self._device.synchronize()
            if any((got[: len(due)] - nonce).tolist() != due for got, due in zip(counts, intact, strict=True)):
                return f"it miscounted {what}"
        return None

    def fill(self, memory: torch.Tensor, regions: Sequence[Region]) -> None:
        for number, (large, small) in enumerate(_batches(regions)):
            if number:
                self._device.synchronize()
            if large:
                self._launch(memory, [(region.offset, region.before) for region in large], None, 0)
            for window in windows(small):
                window.of(memory).copy_(window.render(self._pinned(window.nbytes)), non_blocking=True)

    def confirms_fill(self, memory: torch.Tensor, regions: Sequence[Region]) -> bool:
        """Only before the call can a bad fill be told from the library's damage, and be kept from the other ranks.

        Fill and check share their source, so a fault in one block could be in both and cancel. This check therefore
        numbers the blocks from the second, and is given other rotations of another tile for the same bytes.
        """
        if any(self._check(memory, [replace(region, after=region.before) for region in regions], skip=1)):
            self._lose_trust("it filled wrongly")
        return self.trusted

    def differences(self, memory: torch.Tensor, regions: Sequence[Region]) -> Iterator[Difference]:
        reported = set()
        for difference in self._check(memory, regions):
            reported.add((difference.region.offset, difference.start))
            yield difference
        if not self.trusted:
            # The regions that it has just passed are in doubt too.
            everything = self._staged.differences(memory, regions)
            yield from (d for d in everything if (d.region.offset, d.start) not in reported)

    def _check(self, memory: torch.Tensor, regions: Sequence[Region], skip: int = 0) -> Iterator[Difference]:
        """Differences that the host has seen. They are all there are only if the kernel is still trusted after."""
        for large, small in _batches([region for region in regions if region.after is not None]):
            if not self.trusted:
                return
            aside = self._device.fork()
            counts, nonce = self._start_check(memory, large, skip)
            # The host reads its own share while the kernel runs.
            with aside():
                shares = [(region, range(skip) or _sampled(region)) for region in large]
                samples = [[self._fetch(memory, _blocks(region, at, 1)) for at in share] for region, share in shares]
                staged = [self._fetch(memory, window) for window in windows(small)]
            seen = [[d for window, content in sampled for d in window.differences(content)] for sampled in samples]
            for window, content in staged:
                yield from window.differences(content)
            self._device.synchronize()
            for region, matched, sampled in zip(large, counts, seen, strict=True):
                if self.trusted:
                    yield from self._judge(memory, region, _mismatched(region, matched, nonce, skip), sampled)

    def _judge(
        self, memory: torch.Tensor, region: Region, doubted: list[int], sampled: list[Difference]
    ) -> Iterator[Difference]:
        """The host's findings, which must be in exactly the blocks that the kernel doubts."""
        found = {difference.start // BLOCK for difference in sampled}
        yield from sampled
        for first, count in _runs([block for block in doubted if block not in found]):
            window, staged = self._fetch(memory, _blocks(region, first, count))
            self._device.synchronize()
            for difference in window.differences(staged):
                found.add(difference.start // BLOCK)
                yield difference
        if found != set(doubted):
            self._lose_trust("it disagreed with the host")

    def _start_check(self, memory: torch.Tensor, regions: Sequence[Region], skip: int = 0) -> tuple[Array, int]:
        """A row of counts for each region, which the next wait completes; and their nonce."""
        if not regions:
            return np.empty(0), 0
        nonce = _RANDOM.getrandbits(30)
        matched = self._device.allocate(4 * len(regions) * (max(map(_block_count, regions)) - skip))
        messages = [(region.offset, region.after) for region in regions if region.after]
        self._launch(memory, messages, matched.view(torch.int32), nonce, skip)
        counts = self._pinned(matched.numel()).copy_(matched, non_blocking=True)
        return counts.numpy().view(np.int32).reshape(len(regions), -1), nonce

    def _launch(
        self,
        memory: torch.Tensor,
        messages: list[tuple[int, Message]],
        matched: torch.Tensor | None,
        nonce: int,
        skip: int = 0,
    ) -> None:
        """One launch for all the messages, each at its offset. They are of one trial, and so share rotations.

        The first `skip` blocks of each are left out, and `skip` vectors of every rotation are moved into the tile.
        """
        parts: list[bytes | memoryview] = []
        for offset, message in messages:
            turn, tile = -offset % kernel.LINE + skip * VECTOR, memoryview(message.tile)
            parts += [tile[turn:], tile[:turn]]
        parts += [struct.pack("qq", at + skip * BLOCK, message.nbytes - skip * BLOCK) for at, message in messages]
        longest = max((message for _, message in messages), key=lambda message: message.nbytes).rotations
        if skip not in self._rotations or self._rotations[skip][0] is not longest:
            turns = (longest[skip:] - skip * VECTOR) & (BLOCK - 1)
            self._rotations[skip] = longest, self._upload([turns.tobytes()]).view(torch.int32)
        tiles, rotations, blocks = self._upload(parts), self._rotations[skip][1], len(longest) - skip
        programs = _PROOF_PROGRAMS if self._proving else max(1, kernel.MAX_PROGRAMS // len(messages))
        try:
            with self._device.selected():
                variant = kernel.sweep[min(blocks, programs), len(messages)](
                    # On AMD, Triton compiles one variant for tensors under 2 GiB and another for the rest. It cannot
                    # see a wrapped tensor's size, so the small proof runs the variant that serves every size.
                    triton.reinterpret(memory, triton.language.uint8),
                    tiles,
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
        except Exception as error:  # whatever a vendor's Triton raises, the host can still do the work
            self._lose_trust(f"it failed to launch: {error!r:.200}")
            return
        if self._proving:
            self._proven.add(variant)
        elif self._proven and variant not in self._proven:
            self._lose_trust("Triton compiled a variant that the proof had not run")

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


def _mismatched(region: Region, matched: Array, nonce: int, skip: int) -> list[int]:
    """Blocks in which the bytes that matched are not all the bytes there are. `matched` starts at block `skip`."""
    last = _block_count(region) - 1
    short: list[int] = (np.flatnonzero(matched[: last - skip] != nonce + BLOCK) + skip).tolist()
    if int(matched[last - skip]) != nonce + region.before.nbytes - last * BLOCK:
        short.append(last)
    return short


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


def _proof_regions() -> list[Region]:
    """An aligned region with a block for each bit of a word; then, for each bit of a byte, one with the longest edges.

    Half of each tile is the words that a comparison of values would confuse: zeros, denormals, infinities and NaNs.
    """
    kinds = ("float32", "int32", "float16", "bfloat16")
    special = b"".join(elements_of(kind).edge_payload("proof", BLOCK // 8) for kind in kinds)
    longest_head, longest_tail = kernel.LINE - 1, VECTOR - 1
    shapes = [(0, 32 * BLOCK)] + [(longest_head, BLOCK + longest_head + VECTOR + longest_tail)] * 8
    regions, end = [], 0
    for number, (head, nbytes) in enumerate(shapes):
        words = special + noise(f"proof/{number}", BLOCK // 2).tobytes()
        message = Message(np.roll(np.frombuffer(words, np.uint8), head).tobytes(), nbytes, "proof")
        offset = (end // kernel.LINE + 2) * kernel.LINE - head
        regions.append(Region("input", message, message, offset=offset))
        end = offset + nbytes
    return regions


def _bit(lanes: Array, turn: int) -> Array:
    return np.array(1 << turn % (8 * lanes.itemsize), lanes.dtype)


def _random_half(lanes: Array, turn: int) -> Array:
    bits = noise(f"damage/{turn}", lanes.nbytes + len(lanes)).view(np.uint8)
    chosen = bits[lanes.nbytes :][: len(lanes)] >> 7
    return np.asarray(bits[: lanes.nbytes].view(lanes.dtype) * chosen)


def _one_lane(lanes: Array, turn: int) -> Array:
    flips = np.zeros_like(lanes)
    flips[turn * 1021 % len(lanes)] = _bit(lanes, turn)
    return flips


_Damage = Callable[[Array, int], Array]
"""The bits to flip in a block's head, body or tail, as the lanes that the kernel compares; they vary with a turn."""
_DAMAGE: dict[str, _Damage] = {
    "a bit flipped in every word": lambda lanes, turn: np.full_like(lanes, _bit(lanes, turn)),
    "damage to half the words": _random_half,  # shows a lane that is counted in another's place
    "a single flipped bit": _one_lane,
    "intact blocks": lambda lanes, _: np.zeros_like(lanes),
}


def _plant(damage: _Damage, image: Array, region: Region, number: int) -> list[int]:
    """Damage each block of the region, and return how many of its bytes are in lanes left intact."""
    content, head = image[region.offset :][: region.before.nbytes], -region.offset % kernel.LINE
    intact = []
    for turn, start in enumerate(range(0, len(content), BLOCK), number):
        block = content[start : start + BLOCK]
        tail = head + (len(block) - head) // VECTOR * VECTOR
        intact.append(len(block))
        for lanes in filter(len, (block[:head], block[head:tail].view(np.uint32), block[tail:])):
            flips = damage(lanes, turn)
            lanes ^= flips
            intact[-1] -= lanes.itemsize * int(np.count_nonzero(flips))
    return intact
