"""Inputs for reductions whose result is the same in any order, and changes if any rank's share is lost.

Shares are whole numbers, kept so small that every partial result is exact in the dtype. For sums and extremes of
floats, each lane is then scaled by a power of two, which costs no exactness. Where a narrow type cannot
carry every rank in one element, only some ranks are active in each, in rotation. Where there are fewer elements
than that rotation needs, the case runs more rounds.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, reduce

import numpy as np

from collective_truth.oracle.elements import Elements
from collective_truth.oracle.tiles import Array, noise
from collective_truth.plan.dtypes import PREMUL_SCALE

Leniency = Callable[[Array, Array, Array], Array]
"""(values got, values expected, their places in the tile) -> which are acceptable although their bits differ."""


def _bits_for(count: int) -> int:
    return (count - 1).bit_length()


@lru_cache(maxsize=1)
def _powers_of_two(name: str, lanes: int, low: int, high: int, wide: bool) -> Array:
    """Random ones, with exponents from `high` down to no less than `low`. All of a round's slots share them."""
    span = 1 << min(6, (high - low + 1).bit_length() - 1)
    below = noise(f"{name}/scale", lanes).view(np.uint8)[:lanes] & (span - 1)
    powers = ((127 + high - below.astype(np.int32)) << 23).view(np.float32)
    return powers.astype(np.float64) if wide else powers


class Reduction:
    """One tile of one reduction. Subclasses give the shares."""

    combine: np.ufunc = np.add
    leniency: Leniency | None = None
    scales = False

    def __init__(self, elements: Elements, op: str, world: int, lanes: int, name: str, first_turn: int) -> None:
        """`first_turn` is where lane 0 stands in the ranks' rotation."""
        self.elements, self.op, self.world, self.lanes, self.name = elements, op, world, lanes, name
        self.first_turn = first_turn
        self.precision = elements.dtype.precision
        width = max(2, elements.lane.itemsize)
        self.whole = np.dtype(f"u{width}" if self.precision == 8 * width else f"i{width}")
        self.signed = elements.kind not in ("uint", "bool")

    @property
    def period(self) -> int:
        """After this many lanes, every rank has mattered."""
        return 1

    def share(self, rank: int) -> Array:
        raise NotImplementedError

    def finish(self, combined: Array) -> Array:
        return combined

    def combined(self, shares: Iterable[Array]) -> Array:
        return reduce(self.combine, shares)

    def scaled(self, values: Array) -> Array:
        """Shares, or a result, as the library sees them."""
        if not (self.scales and self.elements.dtype.floating):
            return values
        scale = self._scale
        result = values.astype(scale.dtype)
        result *= scale
        return result

    @property
    def _scale(self) -> Array:
        # Even a doubled total must be finite, and even a share divided by the world size a normal number.
        high = min(self.elements.highest_exponent - self.precision - 2, 31)
        low = self.elements.lowest_exponent + _bits_for(self.world) * (self.op == "avg")
        return _powers_of_two(self.name.rpartition("/")[0], self.lanes, low, high, self.precision > 24)

    def _noise(self, label: object) -> Array:
        return noise(f"{self.name}/{label}", self.lanes * self.whole.itemsize).view(self.whole)[: self.lanes]

    def _sign_of(self, raw: Array) -> Array:
        return (raw >> (8 * self.whole.itemsize - 1)) | 1

    def _signs(self, label: object) -> Array:
        return self._sign_of(self._noise(f"sign{label}"))

    def _turns(self, pattern: Array) -> Array:
        """`pattern` again and again across the lanes, going on from the last round."""
        start = self.first_turn % len(pattern)
        return np.tile(pattern, -(-(start + self.lanes) // len(pattern)))[start : start + self.lanes]

    def _active(self, rank: int, at_once: int) -> Array:
        """The lanes in which `rank` is one of the `at_once` ranks that take part."""
        return self._turns((rank - np.arange(-(-self.world // at_once)) * at_once) % self.world < at_once)


class Sum(Reduction):
    """At most 2**k shares, each below 2**(precision - k) in size: every partial sum is exact.

    Shares use all the bits they may, and both signs, so that a hidden cast to a narrower type shows.
    """

    scales = True

    @property
    def room(self) -> int:
        return self.precision

    @property
    def at_once(self) -> int:
        return min(self.world, 1 << (self.room - 2))

    @property
    def period(self) -> int:
        return -(-self.world // self.at_once)

    def _draw(self, rank: int, bits: int) -> Array:
        raw = self._noise(rank)
        size = np.maximum(raw & ((1 << bits) - 1), 1)
        if self.signed:
            size *= self._sign_of(raw)
        return size

    def share(self, rank: int) -> Array:
        at_once = self.at_once
        share = self._draw(rank, self.room - _bits_for(at_once))
        if at_once < self.world:
            share *= self._active(rank, at_once)
        return share


class PremultipliedSum(Sum):
    def finish(self, combined: Array) -> Array:
        return combined * float(PREMUL_SCALE)  # a power of two, so still exact


class WholeAverage(Sum):
    """Shares are multiples of the world size, so dividing before or after the sum gives the same."""

    @property
    def room(self) -> int:
        return self.precision - _bits_for(self.world)

    def share(self, rank: int) -> Array:
        return super().share(rank) * self.whole.type(self.world)

    def finish(self, combined: Array) -> Array:
        return combined // self.world


class Average(Sum):
    """Exact where the world size is a power of two."""

    def finish(self, combined: Array) -> Array:
        return combined / self.world


class RoundedAverage(Average):
    """The one tolerance. A library may divide before or after the sum, and 1/world is then rounded.

    With k shares of one sign and unit roundoff u, rounding 1/world, each product and k - 1 additions costs at most
    (k + 1)u, and our own rounding of the truth one more; we allow (k + 3)u. Each share is at least 1/(2k) of the
    total, and k is kept so low that this is well over the tolerance: a lost share still shows.
    """

    @property
    def at_once(self) -> int:
        return min(self.world, 1 << max(0, (self.precision - 3) // 2))

    def _draw(self, rank: int, bits: int) -> Array:
        return (self._noise(rank) & ((1 << bits) - 1) | (1 << (bits - 1))) * self._signs("")

    def leniency(self, got: Array, expected: Array, places: Array) -> Array:  # type: ignore[override]
        return np.asarray(np.abs(got - expected) <= np.abs(expected) * (self.at_once + 3) * 2.0**-self.precision)


class Product(Reduction):
    """Active factors are odd and at least 3, with few enough bits between them; the others are 1 or -1."""

    combine = np.multiply

    @property
    def at_once(self) -> int:
        return min(self.world, max(1, self.precision // 3))

    @property
    def period(self) -> int:
        return -(-self.world // self.at_once)

    def share(self, rank: int) -> Array:
        factor = np.maximum(self._noise(rank) & ((1 << (self.precision // self.at_once)) - 1) | 1, 3)
        factor[~self._active(rank, self.at_once)] = 1
        return factor * self._signs(rank) if self.signed else factor


class Decided(Reduction):
    """One rank decides each lane, in rotation. Random inputs would hide most ranks."""

    @property
    def period(self) -> int:
        return self.world

    @property
    def combine(self) -> np.ufunc:  # type: ignore[override]
        return {"min": np.minimum, "max": np.maximum, "band": np.bitwise_and, "bor": np.bitwise_or}[self.op]


class Extreme(Decided):
    """The other ranks fall short of the decider, often across zero or the top bit, where signedness shows."""

    scales = True

    @cached_property
    def _winner(self) -> Array:
        half = 1 << (self.precision - 1)
        if self.signed:
            return ((self._noise("winner") & (half - 1)) | 1) * self._signs("")
        return (self._noise("winner") & (half - 1)) + half // 2

    def share(self, rank: int) -> Array:
        shortfall = np.maximum(self._noise(rank) & ((1 << (self.precision - 2 + self.signed)) - 1), 1)
        shortfall *= ~self._active(rank, 1)
        return np.asarray(self._winner - shortfall if self.op == "max" else self._winner + shortfall)


class Bitwise(Decided):
    """For OR, the others hold some of the decider's bits but never its lowest. AND is the complement."""

    @cached_property
    def _winner(self) -> Array:
        return np.frombuffer(self.elements.payload(self.name, self.lanes * self.elements.itemsize), self.elements.lane)

    def share(self, rank: int) -> Array:
        winner = self._winner
        lesser = winner & (winner - 1) & self._noise(rank).astype(winner.dtype)
        share = np.where(self._active(rank, 1), winner, lesser)
        return share if self.op == "bor" else ~share


class Xor(Reduction):
    combine = np.bitwise_xor

    def share(self, rank: int) -> Array:
        elements = self.elements
        return np.frombuffer(elements.payload(f"{self.name}/{rank}", self.lanes * elements.itemsize), elements.lane)


class Logical(Reduction):
    """Bool lanes take turns: one rank decides; no rank does; each rank tosses a coin."""

    @property
    def period(self) -> int:
        return 3 * self.world

    @property
    def _is_and(self) -> bool:
        return self.op in ("product", "min", "band")

    @property
    def combine(self) -> np.ufunc:  # type: ignore[override]
        return np.bitwise_xor if self.op == "bxor" else np.bitwise_and if self._is_and else np.bitwise_or

    def share(self, rank: int) -> Array:
        turn = np.arange(self.period)
        tosses = self._turns(turn % 3 == 2) & (self._noise(rank) < 0)
        if self.op == "sum" and rank >= 127:  # a library that adds the bytes must not wrap round to false
            tosses[:] = False
        raised = self._turns(turn == 3 * rank) | tosses
        return np.asarray(~raised if self._is_and else raised)

    def leniency(self, got: Array, expected: Array, places: Array) -> Array:  # type: ignore[override]
        """Gloo's sum of two trues leaves the byte 2, which is still true."""
        return np.asarray((self.op == "sum") & (expected == 1) & (got >= 1) & (got <= min(self.world, 255)))


def reduction_class(elements: Elements, op: str, world: int) -> type[Reduction]:
    if elements.kind == "bool":
        return Logical
    if op == "avg":
        return WholeAverage if not elements.dtype.floating else RoundedAverage if world & (world - 1) else Average
    return _BY_OP[op]


_BY_OP: dict[str, type[Reduction]] = {
    "sum": Sum,
    "premul_sum": PremultipliedSum,
    "product": Product,
    "min": Extreme,
    "max": Extreme,
    "band": Bitwise,
    "bor": Bitwise,
    "bxor": Xor,
}
