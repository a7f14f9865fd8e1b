"""Fresh truth for each of a program's calls, at almost no cost.

A program has one tile for each dtype, op and rank. Each message reads that tile from another turn, and a reduction of
turned tiles is the reduced tile under the same turn, so no call needs arithmetic of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from collective_truth.oracle.blueprint import Blueprint
from collective_truth.oracle.elements import Elements
from collective_truth.oracle.reductions import Reduction
from collective_truth.oracle.tiles import BLOCK, Array, Message
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import ALL, Piece
from collective_truth.plan.dtypes import DTYPES

_STRIDE = 2531
"""Elements from one message's turn to the next. It is odd, so that every turn is used before any comes again."""


class Stock:
    """Tiles are kept three times over, so that a slice from the sum of two turns never wraps."""

    def __init__(self, name: str, fnuz: bool = False) -> None:
        """`fnuz` says that the library reads float8 in that encoding."""
        self.name, self.fnuz = name, fnuz
        self._truths: dict[tuple[str, str | None, int], Truth] = {}
        self._tiles: dict[tuple[Truth, int], bytes] = {}
        self._poisons: dict[int, bytes] = {}

    def whole(self, case: Case, world: int) -> Truth:
        """Of a call that is one tile long."""
        if (key := (case.dtype, case.op, world)) not in self._truths:
            tile = Case("all_reduce", case.dtype, BLOCK // DTYPES[case.dtype].itemsize, case.op)
            self._truths[key] = Truth(self.name, tile, world, fnuz=self.fnuz)
        return self._truths[key]

    def tile(self, whole: Truth, source: int) -> bytes:
        if (whole, source) not in self._tiles:
            self._tiles[whole, source] = whole.message(Piece(source, ALL, whole.case.count)).tile * 3
        return self._tiles[whole, source]

    def poison(self, tile: bytes, elements: Elements) -> bytes:
        if id(tile) not in self._poisons:
            self._poisons[id(tile)] = elements.poison(tile)
        return self._poisons[id(tile)]


def _turn(messages: int, itemsize: int) -> int:
    return messages * _STRIDE * itemsize % BLOCK


class _Turned(Message):
    __slots__ = ("stock", "turn")

    def __init__(self, stock: bytes, turn: int, nbytes: int, trial: str) -> None:
        super().__init__(stock[turn : turn + min(nbytes, BLOCK)], nbytes, trial)
        self.stock, self.turn = stock, turn

    def tile_positions(self, start: int, elements: int, itemsize: int) -> Array:
        """In the stock's tile, of which the reduction speaks."""
        return (super().tile_positions(start, elements, itemsize) + self.turn // itemsize) % (BLOCK // itemsize)


class CallTruth(Truth):
    """Of call `number` in a program. With a `feeder`, what each rank sends is what it got from that call."""

    def __init__(self, stock: Stock, case: Case, world: int, number: int, feeder: "CallTruth | None" = None) -> None:
        super().__init__(stock.name, case, world, fnuz=stock.fnuz)
        self.stock, self._whole, self._number, self._feeder = stock, stock.whole(case, world), number, feeder

    def of(self, case: Case, world: int) -> Truth:
        return CallTruth(self.stock, case, world, self._number)

    def reduction(self, destination: int) -> Reduction:
        return self._whole.reduction(ALL)

    def message(self, piece: Piece) -> Message:
        if self.case.placed:
            return super().message(piece)
        if feeder := self._feeder:
            return feeder.message(Piece(ALL, ALL if feeder.case.row.overwrites else piece.source, piece.elements))
        itemsize = self.elements.itemsize
        turn = _turn(self._number * (self.world + 1) + piece.destination + 1, itemsize)
        return _Turned(self.stock.tile(self._whole, piece.source), turn, piece.elements * itemsize, self.trial)


class _Stretch(NamedTuple):
    start: int
    stop: int
    tile: bytes
    view: memoryview
    turn: int
    moves: bool
    """With the call's number. A guard does not."""


class Stencil:
    """The blueprint of call 0, as slices of the stock. Any other call of that case takes only copying."""

    def __init__(self, blueprint: Blueprint) -> None:
        truth = blueprint.truth
        assert isinstance(truth, CallTruth)
        self._step = _turn(truth.world + 1, truth.elements.itemsize)
        self._before: list[_Stretch] = []
        self._after: list[_Stretch] = []
        for region in blueprint.regions:
            for message, stretches in ((region.before, self._before), (region.after, self._after)):
                if message is None:
                    continue
                if isinstance(message, _Turned):
                    tile, turn = message.stock, message.turn
                elif isinstance(region.after, _Turned):
                    tile, turn = truth.stock.poison(region.after.stock, truth.elements), region.after.turn
                else:
                    tile, turn = message.tile * (1 + message.repeats), 0
                view, moves, end = memoryview(tile), region.role != "guard", region.offset + message.nbytes
                for block, rotation in enumerate(message.rotations.tolist() if message.repeats else [0]):
                    start = region.offset + block * BLOCK
                    stretches.append(
                        _Stretch(start, min(start + BLOCK, end), tile, view, (turn + rotation) % BLOCK, moves)
                    )

    @staticmethod
    def suits(case: Case, is_loop: bool) -> bool:
        """Outside a loop, a larger call is better filled on its own."""
        return not case.placed and (is_loop or case.elements * DTYPES[case.dtype].itemsize <= BLOCK)

    def fill(self, memory: memoryview, base: int, number: int) -> None:
        further = number * self._step % BLOCK
        for start, stop, _, view, turn, moves in self._before:
            first = turn + further if moves else turn
            memory[base + start : base + stop] = view[first : first + stop - start]

    def matches(self, memory: memoryview, base: int, number: int, filled: bool = False) -> bool:
        """What it must be after the call; or, if `filled`, before it."""
        further = number * self._step % BLOCK
        for start, stop, tile, _, turn, moves in self._before if filled else self._after:
            if not tile.startswith(memory[base + start : base + stop], turn + further if moves else turn):
                return False
        return True

    def rows(self, filled: bool, place_of: Callable[[bytes], int]) -> Array:
        """For call 0 at base 0."""
        stretches = self._before if filled else self._after
        rows = [(s.start, s.stop - s.start, place_of(s.tile) + s.turn, self._step * s.moves, 0) for s in stretches]
        return np.array(rows, np.int64)


class Stamps(NamedTuple):
    """Many calls' stencils, as tables for a device. A row is (offset, bytes, source, step, call).

    With every call's number raised by `first`, it holds the tiles from `source + (call + first) * step % BLOCK` on.
    """

    tiles: bytes
    before: Array
    after: Array

    @staticmethod
    def of(stencils: Mapping[int, Stencil], bases: Mapping[Any, int]) -> "Stamps":
        """Both are by the call's number."""
        tiles, places, calls = bytearray(), dict[int, int](), defaultdict(list)
        for call, stencil in stencils.items():
            calls[stencil].append(call)

        def place_of(tile: bytes) -> int:
            if id(tile) not in places:
                places[id(tile)] = len(tiles)
                tiles.extend(tile)
            return places[id(tile)]

        def table(filled: bool) -> Array:
            parts = []
            for stencil, numbers in calls.items():
                moved = np.zeros((len(numbers), 1, 5), np.int64)
                moved[:, 0, 0], moved[:, 0, 4] = [bases[number] for number in numbers], numbers
                parts.append((stencil.rows(filled, place_of) + moved).reshape(-1, 5))
            return np.concatenate(parts)

        before, after = table(True), table(False)
        return Stamps(bytes(tiles), before, after)
