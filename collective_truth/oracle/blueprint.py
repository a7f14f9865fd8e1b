"""One rank's memory for one call: guard zones, inputs and poisoned outputs, before and after."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from collective_truth.oracle.elements import elements_of
from collective_truth.oracle.tiles import BLOCK, Array, Message, key_of
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import CONJUGATE, Case
from collective_truth.plan.collectives import Flow, Piece, most_slots
from collective_truth.plan.dtypes import DTYPES
from collective_truth.plan.programs import ROUNDS

GUARD = 256
"""The least bytes on each side of a tensor; also their alignment."""


@dataclass(slots=True)
class Region:
    role: str
    """guard, input or output; or arranged, for a tensor that has a layout."""
    before: Message
    after: Message | None
    """None where torch promises nothing."""
    piece: Piece | None = None
    slot: int = 0
    offset: int = 0
    inner: Sequence["Region"] = ()
    """An arranged region's slots, as they would lie if it were contiguous."""
    places: Array | None = None
    """Where each of their elements really lies."""
    conjugate: bool = False
    """Memory holds their conjugates."""

    def seen(self, memory: Array) -> bytes:
        """The slots of an arranged region, from its memory."""
        elements = memory[self.places]
        return (_conjugated(elements) if self.conjugate else elements).tobytes()


@dataclass(slots=True)
class TensorPlace:
    offset: int
    """In elements."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugate: bool = False


def _conjugated(bits: Array) -> Array:
    """Of complex64 elements."""
    return bits ^ np.uint64(1 << 63)


@lru_cache(maxsize=1 << 12)
def footprint(case: Case, world: int) -> int:
    """No rank's blueprint for any of that case's calls is larger. It is a multiple of GUARD."""
    sizes = []
    for call in {case.in_round(number) for number in range(ROUNDS)}:
        itemsize, slots = DTYPES[call.dtype].itemsize, most_slots(call.call, world)
        stretch = 2 if call.layout == "strided" else 1
        sizes.append(slots * stretch * call.elements * itemsize + (slots + 1) * (2 * GUARD + call.offset * itemsize))
    return -(-max(sizes) // GUARD) * GUARD


@lru_cache(maxsize=32)
def _guard_block(trial: str, dtype: str, rank: int) -> bytes:
    return elements_of(dtype).guard(f"{trial}/guard/{rank}") * 2


class Blueprint:
    def __init__(self, truth: Truth, me: int) -> None:
        case, row = truth.case, truth.case.row
        self.truth, self.shape = truth, case.shape(me, truth.world)
        self.regions: list[Region] = []
        """In order, with no gap between them."""
        self.size = 0
        self._itemsize = truth.elements.itemsize
        self._misalignment = case.offset * self._itemsize
        self._guards = _guard_block(truth.trial, case.dtype, me)
        sent = [self._input(slot, piece) for slot, piece in enumerate(row.sends(self.shape))]
        self.received = [self._output(slot, piece) for slot, piece in enumerate(row.receives(self.shape))]
        if row.overwrites:
            region = self.received[0] if self.received else Region("input", sent[0].before, None)
            region.before = sent[0].before
            self.inputs = self.outputs = [self._place([region], "both")]
        elif case.in_place:
            self._overlap(sent, self.received)
        else:
            self.inputs = self._place_all(sent or self._idle(row.sends), "in")
            self.outputs = self._place_all(self.received or self._idle(row.receives), "out")
        self._fence()

    @property
    def results(self) -> list[Message]:
        return [region.after for region in self.received if region.after is not None]

    def _input(self, slot: int, piece: Piece) -> Region:
        message = self.truth.message(piece)
        return Region("input", message, message, piece, slot)

    def _output(self, slot: int, piece: Piece) -> Region:
        message = self.truth.message(piece)
        return Region("output", message.with_tile(self.truth.elements.poison(message.tile)), message, piece, slot)

    def _idle(self, flow: Flow) -> list[Region]:
        """A joined form gives every rank the root's tensors, at the same places. They must stay untouched."""
        if not self.truth.case.row.joined:
            return []
        sizes = (piece.elements * self._itemsize for piece in flow(self.shape._replace(me=self.shape.root)))
        guards = (Message(self._guards[: min(size, BLOCK)], size, self.truth.trial) for size in sizes)
        return [Region("guard", guard, guard) for guard in guards]

    def _overlap(self, sent: list[Region], received: list[Region]) -> None:
        me, gathers = self.shape.me, not self.truth.case.row.reduces
        shared = received[me if gathers else 0]
        shared.before = sent[0 if gathers else me].before
        whole = self._place(received if gathers else [*sent[:me], shared, *sent[me + 1 :]], "both")
        own = TensorPlace(shared.offset // self._itemsize, (self.shape.elements,), (1,))
        self.inputs, self.outputs = ([own], [whole]) if gathers else ([whole], [own])

    def _place_all(self, regions: list[Region], side: str) -> list[TensorPlace]:
        if self.truth.case.row.joined:
            return [self._place(regions, side)]
        return [self._place([region], side) for region in regions]

    def _fence(self) -> None:
        length = -self.size % GUARD + GUARD + self._misalignment
        start = (self.size + GUARD * len(self.regions)) % BLOCK
        guard = Message(self._guards[start : start + length])
        self.regions.append(Region("guard", guard, guard, None, 0, self.size))
        self.size += length

    def _append(self, region: Region) -> None:
        region.offset = self.size
        self.regions.append(region)
        self.size += region.before.nbytes

    def _place(self, regions: list[Region], side: str) -> TensorPlace:
        """Lay the regions out as one tensor, behind a guard zone."""
        self._fence()
        case, start = self.truth.case, self.size
        if case.layout is None:
            for region in regions:
                self._append(region)
            return TensorPlace(start // self._itemsize, ((self.size - start) // self._itemsize,), (1,))
        shape = _four_dimensions(case.count, len(regions))
        chosen = (
            self.shape.me % 2 == 1 if case.side == "odd_ranks" else "both" in (side, case.side) or side == case.side
        )
        strides = _strides(shape, case.layout if chosen else None)
        place = TensorPlace(start // self._itemsize, shape, strides, chosen and case.layout == CONJUGATE)
        self._append(self._arranged(regions, place))
        return place

    def _arranged(self, inner: list[Region], place: TensorPlace) -> Region:
        """The elements that a view skips over are guards too."""
        bits = self.truth.elements.bits
        places = np.tensordot(place.strides, np.indices(place.shape), 1).ravel()
        background = np.roll(np.frombuffer(self._guards, bits), key_of(str(self.size)) % BLOCK)

        def image(messages: list[Message]) -> Message:
            memory = np.resize(background, places.max() + 1)
            content = np.frombuffer(b"".join(message.read(0, message.nbytes) for message in messages), bits)
            memory[places] = _conjugated(content) if place.conjugate else content
            return Message(memory.tobytes())

        for slot, region in enumerate(inner):
            region.offset = slot * region.before.nbytes
        before, after = [r.before for r in inner], [r.after or r.before for r in inner]
        return Region("arranged", image(before), image(after), inner=inner, places=places, conjugate=place.conjugate)


def _four_dimensions(count: int, slots: int) -> tuple[int, ...]:
    inner = []
    for factor in (4, 3, 2):
        inner.append(factor if count % factor == 0 else 1)
        count //= inner[-1]
    return (slots * count, *reversed(inner))


def _strides(shape: tuple[int, ...], layout: str | None) -> tuple[int, ...]:
    outermost_first = {"transposed": (3, 2, 1, 0), "channels_last": (0, 2, 3, 1)}.get(layout or "", (0, 1, 2, 3))
    step = 2 if layout == "strided" else 1
    return tuple(
        step * math.prod(shape[inner] for inner in outermost_first[outermost_first.index(axis) + 1 :])
        for axis in range(4)
    )
