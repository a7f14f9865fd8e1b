"""Reductions of edge values, with the policy for each. docs/cases.md states the policy in words."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from collective_truth.oracle.elements import Elements
from collective_truth.oracle.reductions import Decided, Extreme, Reduction
from collective_truth.oracle.tiles import Array, noise

_DISTINCT_SUMS = 1 << 18
"""A fault in 1 of 10,000 sums is then met 26 times."""
_MAX_ROUNDS = 64


def same_value(got: Array, expected: Array) -> Array:
    """Neither the sign of a zero nor the payload of a NaN is judged."""
    return np.asarray((got == expected) | ((got != got) & (expected != expected)))


class EdgeSum(Reduction):
    """Two neighbouring ranks hold a pair of edge values and the rest hold zero, so order cannot matter."""

    @cached_property
    def _pairs(self) -> Array:
        denormal, normal, one, largest, inf = self.elements.edge_values()[-5:]
        return np.array(
            [
                *((np.nan, one), (inf, one), (-inf, one), (inf, -inf), (inf, inf), (-0.0, -0.0)),
                *((denormal, 0), (denormal, denormal), (normal, -denormal), (largest, 0), (largest, -largest)),
            ]
        )

    @property
    def period(self) -> int:
        return len(self._pairs) * self.world

    def share(self, rank: int) -> Array:
        holder, pair = np.divmod(self._turns(np.arange(self.period)), len(self._pairs))
        first, second = self._pairs[pair].T
        return np.where(holder == rank, first, np.where((holder + 1) % self.world == rank, second, -0.0))

    def combined(self, shares: Iterable[Array]) -> Array:
        with np.errstate(invalid="ignore"):
            return super().combined(shares)

    def leniency(self, got: Array, expected: Array, places: Array) -> Array:  # type: ignore[override]
        return same_value(got, expected)


class EdgeExtreme(Decided):
    """The decider holds each edge value in turn; the others hold ones that are no better."""

    @cached_property
    def _worst_first(self) -> Array:
        values = self.elements.edge_values()
        return values if self.op == "max" else values[::-1]

    @property
    def period(self) -> int:
        return len(self._worst_first) * self.world

    def share(self, rank: int) -> Array:
        best, decider = np.divmod(self._turns(np.arange(self.period)), self.world)
        lesser = (self._noise(rank) & 0xFF).astype(np.int64) % np.maximum(best, 1)
        return np.asarray(self._worst_first[np.where(decider == rank, best, lesser)])

    def leniency(self, got: Array, expected: Array, places: Array) -> Array:  # type: ignore[override]
        return same_value(got, expected)


class NanFirst(Extreme):
    """One rank is all NaN. A library may ignore it or spread it, but must do the same in every position."""

    nan_rank = 0

    @property
    def combine(self) -> np.ufunc:  # type: ignore[override]
        return np.fmax if self.op == "max" else np.fmin

    def share(self, rank: int) -> Array:
        return np.full(self.lanes, np.nan) if rank == self.nan_rank % self.world else super().share(rank)

    def leniency(self, got: Array, expected: Array, places: Array) -> Array:  # type: ignore[override]
        return np.full(len(got), np.isnan(got).all()) | (got == expected)


class NanLast(NanFirst):
    nan_rank = -1


class FullRangeSum(Reduction):
    """Sums that round, so that their bits depend on the order. Only what no order could give is wrong."""

    def share(self, rank: int) -> Array:
        mantissa = (self._noise(rank) & ((1 << self.precision) - 1)) * 2.0**-self.precision
        span = 7 if self.elements.dtype.name == "float16" else 31
        return np.asarray(
            np.ldexp(mantissa, (self._noise(f"scale{rank}") & span).astype(np.int32) - 2) * self._signs(rank)
        )

    def leniency(self, got: Array, expected: Array, places: Array) -> Array:  # type: ignore[override]
        # Any order is within (world - 1) u sum|x| of the true sum, to first order; so is our own.
        magnitude = self.combined(np.abs(self.share(rank)) for rank in range(self.world))[places]
        return np.asarray(np.abs(got - expected) <= 2 * self.world * 2.0**-self.precision * magnitude)


class WholePairSum(Reduction):
    """Two neighbouring ranks hold any values whose sum is in range, and the rest hold zero, so order cannot matter."""

    @property
    def period(self) -> int:
        return max(self.world, min(_DISTINCT_SUMS, _MAX_ROUNDS * self.lanes))

    def _any_bits(self, label: str) -> Array:
        nbytes = self.lanes * self.elements.lane.itemsize
        return self.elements.decode(noise(f"{self.name}/{label}", nbytes).tobytes()[:nbytes])

    def _draw(self) -> tuple[Array, Array]:
        first, second = self._any_bits("first"), self._any_bits("second")
        wraps = (first + second < first) != (second < 0)
        return first if self.signed else np.where(wraps, ~first, first), np.where(wraps, ~second, second)

    @cached_property
    def _pair(self) -> tuple[Array, Array]:
        return self._draw()

    def share(self, rank: int) -> Array:
        (first, second), holder = self._pair, self._turns(np.arange(self.world))
        return np.where(holder == rank, first, second * (holder == (rank - 1) % self.world))


class FloatPairSum(WholePairSum):
    """One addition rounds, however many ranks there are. It may do so in either direction."""

    def _uniform(self, label: str) -> Array:
        """From -1 to 1."""
        return noise(f"{self.name}/{label}", 8 * self.lanes).view(np.int64) * 2.0**-63

    def _draw(self) -> tuple[Array, Array]:
        elements = self.elements
        largest = elements.largest
        first, second = (np.nan_to_num(self._any_bits(label), posinf=largest, neginf=-largest) for label in "ab")
        # Any two bit patterns reach every exponent, but one mostly absorbs the other. So a third of the pairs are
        # of like size, to carry and cancel, and a third are spread evenly over the range, which favours its top.
        choice = self._uniform("choice")
        alike, spread = choice < -1 / 3, choice > 1 / 3
        second = np.where(alike | spread, self._uniform("y") * np.where(spread, largest, first), second)
        first = np.where(spread, self._uniform("x") * largest, first)
        first, second = (elements.decode(elements.encode(values)) for values in (first, second))
        with np.errstate(over="ignore"):
            return first, np.where(np.abs(first + second) >= largest, np.copysign(second, -first), second)

    def leniency(self, got: Array, expected: Array, places: Array) -> Array:  # type: ignore[override]
        return np.asarray(np.abs(got - expected) <= np.abs(expected) * 2.0 ** (1 - self.precision))


def numerics_class(elements: Elements, values: str, op: str) -> type[Reduction]:
    if values == "any_finite":
        return FloatPairSum if elements.dtype.floating else WholePairSum
    if values == "special":
        return EdgeSum if op == "sum" else EdgeExtreme
    return {"nan_first": NanFirst, "nan_last": NanLast, "full_range": FullRangeSum}[values]
