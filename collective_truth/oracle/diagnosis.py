"""Why a block of output is wrong, worked out from its bytes alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np

from collective_truth.oracle.blueprint import Blueprint, Region
from collective_truth.oracle.reductions import Reduction
from collective_truth.oracle.tiles import Array, Message
from collective_truth.oracle.truth import Truth
from collective_truth.plan.collectives import ALL, Piece

Mistake = tuple[str, str, Array]
"""The kind, the words for it, and the tile that it would give."""

_MAX_RANKS_TO_RECOMBINE = 16
_MAX_RANKS_TO_SOLVE_FOR = 64
_OPS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}


def mistakes(reduction: Reduction, ranks: Sequence[int], got: Array, places: Array) -> Iterator[Mistake]:
    """`got` are some of the wrong values, and `places` where in the tile they belong."""
    world, finish = reduction.world, reduction.finish

    def shares(without: int | None = None) -> Iterator[Array]:
        return (reduction.scaled(reduction.share(rank)) for rank in range(world) if rank != without)

    total = reduction.combined(shares())
    for rank, share in enumerate(shares()):
        name = f"rank {ranks[rank]}'s contribution"
        if world > 1 and reduction.combine is np.add:
            yield "contribution-missing", f"lacks {name}", finish(total - share)
        elif 1 < world <= _MAX_RANKS_TO_RECOMBINE:
            yield "contribution-missing", f"lacks {name}", finish(reduction.combined(shares(without=rank)))
        yield "contribution-doubled", f"has {name} twice", finish(reduction.combine(total, share))
    if reduction.op == "sum" and 2 < world <= _MAX_RANKS_TO_SOLVE_FOR and len(got) >= 2 * world:
        yield from _several_ranks(np.array(list(shares())), ranks, got, places)
    for op, combine in _OPS.items():
        if op != reduction.op and (op == "sum" or world > 1):
            yield "wrong-op", f"holds the {op}, not the {reduction.op}", reduce(combine, shares())
    for factor in {2, world} - {1} if reduction.elements.kind != "bool" else ():
        yield "wrong-op", f"is {factor} times too large", finish(total) * float(factor)
        yield "wrong-op", f"is {factor} times too small", finish(total) / factor


def _several_ranks(shares: Array, ranks: Sequence[int], got: Array, places: Array) -> Iterator[Mistake]:
    """Solves for how many times each share was added, as when a whole node's are lost."""
    known = shares[:, places].T.astype(np.float64)
    if not (np.isfinite(got).all() and np.isfinite(known).all()):
        return
    size = np.abs(known).sum(axis=1) + np.finfo(np.float64).tiny  # lanes differ in scale
    times = np.rint(np.linalg.lstsq(known / size[:, None], got / size, rcond=None)[0])
    if np.isin(times, (0, 1, 2)).all() and (times != 1).sum() > 1 and len(set(times)) > 1:
        result = times.astype(shares.dtype) @ shares
        for count, kind, words in ((0, "contribution-missing", "lacks"), (2, "contribution-doubled", "counts twice")):
            if named := [str(ranks[rank]) for rank in np.flatnonzero(times == count).tolist()]:
                yield kind, f"{words} the share of rank{'s' if len(named) > 1 else ''} {', '.join(named)}", result


_MAX_RANKS_FOR_QUADRATIC_SEARCH = 16


@dataclass(frozen=True)
class Context:
    """What else a wrong output might hold."""

    ranks: Sequence[int]
    """Group rank -> the rank that reports name."""
    earlier: Sequence[Message] = ()
    later: Sequence[Message] = ()
    earlier_calls: Sequence[Truth] = ()
    """Those whose shares a reduction might have taken."""


@dataclass(frozen=True)
class Explanation:
    kind: str
    words: str
    """Follows the name of the slot: "was never written"."""


class Diagnosis:
    """`got` is the block of `region` at byte `start`, and `wrong` marks its wrong elements."""

    def __init__(
        self, blueprint: Blueprint, region: Region, context: Context, start: int, got: bytes, wrong: Array
    ) -> None:
        assert region.after is not None and region.piece is not None
        self._blueprint, self._region, self._context, self._start = blueprint, region, context, start
        self._truth, self._elements = blueprint.truth, blueprint.truth.elements
        self._expected_message, self._piece = region.after, region.piece
        self._got = np.frombuffer(got, self._elements.bits)
        self._expected = np.frombuffer(region.after.read(start, len(got)), self._elements.bits)
        self._wrong = wrong

    def explanations(self) -> list[Explanation]:
        """Every explanation that covers all the wrong elements; else the few that each cover a good part."""
        total = int(self._wrong.sum())
        partial: list[tuple[int, Explanation, Array]] = []
        with np.errstate(all="ignore"):
            for explanation, fits in self._candidates():
                if 4 * (covered := int((fits := fits & self._wrong).sum())) >= total:
                    partial.append((covered, explanation, fits))
        if whole := [explanation for covered, explanation, _ in partial if covered == total]:
            return list(dict.fromkeys(whole))
        chosen, left = [], self._wrong
        for _, explanation, fits in sorted(partial, key=lambda entry: -entry[0]):
            # A narrow type matches here and there by chance, so a small part explains nothing.
            newly = int((fits & left).sum())
            if newly * 4 >= total and newly * self._elements.itemsize >= 4:
                chosen.append(Explanation(explanation.kind, f"in part {explanation.words}"))
                left = left & ~fits
        return chosen + ([Explanation("unexplained", "holds unexplained values")] if left.any() else [])

    def _holds(self, message: Message) -> Array:
        content = message.read(self._start, self._got.nbytes)
        other = np.frombuffer(content, self._got.dtype, len(content) // self._got.itemsize)
        fits = np.zeros(len(self._got), bool)
        fits[: len(other)] = self._got[: len(other)] == other
        return fits

    def _all_lanes(self, fits: Array) -> Array:
        return np.asarray(fits.reshape(len(self._got), -1).all(axis=1))

    def _candidates(self) -> Iterator[tuple[Explanation, Array]]:
        yield Explanation("never-written", "was never written"), self._holds(self._region.before)
        yield Explanation("zeroed", "is zeroed"), self._all_lanes(self._elements.decode(self._got.tobytes()) == 0)
        for words, piece in self._other_pieces():
            yield Explanation("other-rank-data", f"holds {words}"), self._holds(self._truth.message(piece))
        for message in self._context.earlier:
            yield Explanation("stale", "is stale from an earlier call"), self._holds(message)
        for message in self._context.later:
            yield Explanation("overwritten-later", "was overwritten by a later call"), self._holds(message)
        if self._truth.is_reduced(self._piece):
            yield from self._other_arithmetic(self._truth.reduction(self._piece.destination))
            yield from self._stale_shares(self._truth.reduction(self._piece.destination))
        yield Explanation("permuted", "is shifted or permuted"), self._misplaced()
        if self._elements.dtype.floating:
            lanes = np.isnan(self._elements.decode(self._got.tobytes()))
            only_some = (self._truth.case.values or "").startswith("nan_")
            words = "lets NaN win in some positions and lose in others" if only_some else "holds NaN"
            yield Explanation("nan", words), np.asarray(lanes.reshape(len(self._got), -1).any(axis=1))
        yield from self._flipped_bits()

    def _other_pieces(self) -> Iterator[tuple[str, Piece]]:
        mine, ranks, world = self._piece, self._context.ranks, self._truth.world
        if self._truth.case.placed:  # other ranks' parts are of other shapes
            return
        # With two ranks, a result that is one rank's input is simply the other's share missing.
        if mine.source != ALL or world > 2:
            for source in range(world):
                if source != mine.source and not (mine.source == ALL and source == self._blueprint.shape.me):
                    yield f"rank {ranks[source]}'s data", mine._replace(source=source)
        if mine.destination != ALL and (mine.source != ALL or world <= _MAX_RANKS_FOR_QUADRATIC_SEARCH):
            for destination in range(world):
                if destination != mine.destination:
                    yield f"the data meant for rank {ranks[destination]}", mine._replace(destination=destination)

    def _other_arithmetic(self, reduction: Reduction) -> Iterator[tuple[Explanation, Array]]:
        got = self._elements.decode(self._got.tobytes())
        places = self._expected_message.tile_positions(self._start, len(got), self._elements.lane.itemsize)

        sample = np.flatnonzero(np.repeat(self._wrong, len(got) // len(self._wrong)))[:256]
        for kind, words, tile in mistakes(reduction, self._context.ranks, got[sample], places[sample]):
            other = self._elements.decode(self._elements.encode(tile[places]))
            fits = got == other
            if reduction.op == "avg" and reduction.leniency:
                fits |= reduction.leniency(got, other, places)
            yield Explanation(kind, words), self._all_lanes(fits)

    def _stale_shares(self, reduction: Reduction) -> Iterator[tuple[Explanation, Array]]:
        """One rank's share is still that of an earlier call, as when a peer's buffer is read too soon."""
        world, elements = self._truth.world, self._elements
        alike = [
            t for t in self._context.earlier_calls if (t.elements, t.world) == (elements, world) and t.case.row.reduces
        ]
        if not alike or world > _MAX_RANKS_FOR_QUADRATIC_SEARCH:
            return

        def share(truth: Truth, rank: int) -> Array:
            piece = Piece(
                rank, self._blueprint.shape.me if truth.case.collective == "reduce_scatter" else ALL, truth.case.count
            )
            content = truth.message(piece).read(self._start, self._got.nbytes)
            return elements.decode(content.ljust(self._got.nbytes, b"\0"))

        got, shares = elements.decode(self._got.tobytes()), [share(self._truth, rank) for rank in range(world)]
        for earlier, rank in product(alike, range(world)):
            mixed = [*shares[:rank], share(earlier, rank), *shares[rank + 1 :]]
            result = reduction.finish(reduction.combined(mixed))
            fits = got == elements.decode(elements.encode(result))
            if elements.dtype.floating and world > 2:  # shares of two calls may no longer add up exactly
                fits |= np.abs(got - result) <= sum(map(np.abs, mixed)) * world * 2.0**-elements.dtype.precision
            words = f"has rank {self._context.ranks[rank]}'s share of an earlier call"
            yield Explanation("stale", words), self._all_lanes(fits)

    def _misplaced(self) -> Array:
        got, expected, wrong = self._got, self._expected, self._wrong
        if wrong.sum() > 1 and np.array_equal(np.sort(got[wrong]), np.sort(expected[wrong])):
            return wrong
        tile = self._expected_message.tile
        values = np.unique(np.frombuffer(tile, got.dtype))
        if got.itemsize >= 4 and 2 * values.nbytes > len(tile):
            # Wide and varied enough that a value does not turn up by chance.
            return np.isin(got, values)
        first = int(wrong.argmax())
        probe = got[first:].tobytes()[:16]
        found = (tile * 2).find(probe) if len(probe) == 16 else -1
        if found < 0:
            return np.zeros(len(got), bool)
        shifted = np.frombuffer((tile * 2)[found : found + len(tile)], got.dtype)
        return np.asarray(got == shifted[(np.arange(len(got)) - first) % len(shifted)])

    def _flipped_bits(self) -> Iterator[tuple[Explanation, Array]]:
        flips = (self._got ^ self._expected)[self._wrong]
        bits = np.unpackbits(flips.view(np.uint8), bitorder="little").reshape(len(flips), -1)
        # Doubling every float also changes few bits of each, but neither the same ones nor only here and there.
        stuck_or_sparse = (flips == flips[0]).all() or len(flips) <= max(2, len(self._got) // 8)
        if stuck_or_sparse and bits.sum(axis=1).max() <= 2:
            which = np.flatnonzero(bits.any(axis=0)).tolist()
            words = f"has bit{'s' if len(which) > 1 else ''} {', '.join(map(str, which))} flipped"
            yield Explanation("flipped-bits", words), self._wrong
