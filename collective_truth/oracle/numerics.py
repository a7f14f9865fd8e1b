"""Reductions of edge values, with the policy for each. docs/cases.md states the policy in words."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from collective_truth.oracle.reductions import Decided, Extreme, Reduction
from collective_truth.oracle.tiles import Array


def _same_value(got: Array, expected: Array) -> Array:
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
        return _same_value(got, expected)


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
        lesser = (self._noise(rank) & 0xFF) % np.maximum(best, 1)
        return np.asarray(self._worst_first[np.where(decider == rank, best, lesser)])

    def leniency(self, got: Array, expected: Array, places: Array) -> Array:  # type: ignore[override]
        return _same_value(got, expected)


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


def numerics_class(values: str, op: str) -> type[Reduction]:
    if values == "special":
        return EdgeSum if op == "sum" else EdgeExtreme
    return {"nan_first": NanFirst, "nan_last": NanLast, "full_range": FullRangeSum}[values]
