"""Bits and values of each dtype: payloads for data that only moves, poison, and guard zones."""

from functools import cache

import ml_dtypes
import numpy as np

from collective_truth.oracle.tiles import BLOCK, Array, noise
from collective_truth.plan.dtypes import DTYPES, FNUZ_NAMES

_SHORT = 4096
"""Up to here, a call into NumPy costs more than the work."""


class Elements:
    """NumPy's view of a dtype. A complex number is two lanes; every other element is one."""

    def __init__(self, name: str, fnuz: bool) -> None:
        """With `fnuz`, a float8 type is read in the FNUZ encoding, and not in OCP's."""
        self.dtype = DTYPES[name]
        self.itemsize = self.dtype.itemsize
        self.kind = self.dtype.kind
        lane = FNUZ_NAMES[name] if fnuz else {"complex64": "float32", "bool": "uint8"}.get(name, name)
        self.lane = np.dtype(getattr(ml_dtypes, lane, lane))
        self.lane_bits = np.dtype(f"u{self.lane.itemsize}")
        self.bits = np.dtype(f"u{self.itemsize}")
        if self.dtype.floating:
            info = ml_dtypes.finfo(self.lane)
            self.lowest_exponent, self.highest_exponent = int(info.minexp), int(info.maxexp)
            self.largest = float(info.max)
        width = 8 * self.lane.itemsize
        self._keep = self._in_every_lane(1 if self.kind == "bool" else (1 << width) - 1 - (1 << (width - 2)))
        self._raise = self._in_every_lane(0 if self.kind == "bool" else 1 << (width - 3))
        self._poison = np.array(1 if self.kind == "bool" else 0xFF, np.uint8)
        self._poison_table = (np.arange(256, dtype=np.uint8) ^ self._poison).tobytes()

    def _in_every_lane(self, pattern: int) -> Array:
        return np.full(8 // self.lane.itemsize, pattern, self.lane_bits).view(np.uint64).reshape(())

    def encode(self, values: Array) -> bytes:
        if self.dtype.floating and self.lane.itemsize < 4:
            values = values.astype(np.float32, copy=False)  # the narrow types convert fastest from here
        return values.astype(self.lane, copy=False).tobytes()

    def decode(self, content: bytes) -> Array:
        lanes = np.frombuffer(content, self.lane)
        if not self.dtype.floating:
            return lanes
        with np.errstate(invalid="ignore"):  # signalling NaNs
            return lanes.astype(np.float64)

    def payload(self, name: str, nbytes: int) -> bytes:
        """Random elements in which every bit varies, but none is zero, denormal, infinite or NaN."""
        words = noise(name, nbytes)
        # The two highest exponent bits become 01 or 10.
        words &= self._keep
        words += self._raise
        return words.tobytes()[:nbytes]

    def poison(self, expected: bytes) -> bytes:
        """The complement, so that no element can be right by chance."""
        if len(expected) <= _SHORT:
            return expected.translate(self._poison_table)
        return (np.frombuffer(expected, np.uint8) ^ self._poison).tobytes()

    def guard(self, name: str) -> bytes:
        """A block of guard elements. Floats are from 1 to 2, since a huge one would absorb a stray addition."""
        if not self.dtype.floating:
            return self.payload(name, BLOCK)
        one = int(np.ones(1, self.lane).view(self.lane_bits)[0])
        mantissa = (1 << (self.dtype.precision - 1)) - 1
        return (noise(name, BLOCK) & self._in_every_lane(mantissa) | self._in_every_lane(one)).tobytes()

    def edge_values(self) -> Array:
        """In ascending order, and without NaN."""
        if not self.dtype.floating:
            low, high = np.iinfo(self.lane).min, np.iinfo(self.lane).max
            return np.array(sorted({low, low + 1, max(low, -1), 0, 1, high // 2 + 1, high - 1, high}), self.lane)
        info = ml_dtypes.finfo(self.lane)
        positive = [0.0, float(info.smallest_subnormal), float(info.smallest_normal), 1.0, self.largest, np.inf]
        return np.array([-value for value in reversed(positive)] + positive)

    def edge_payload(self, name: str, nbytes: int) -> bytes:
        """Edge values, and NaNs of both signs with different payload bits, in a random order."""
        table = np.frombuffer(self.encode(self.edge_values()), self.lane_bits)
        ones = np.iinfo(self.lane_bits).max
        table = np.concatenate([table, np.array([ones, ones >> 1, (ones >> 1) - 1], self.lane_bits)])
        lanes = nbytes // self.lane.itemsize
        return bytes(table[noise(name, lanes).view(np.uint8)[:lanes] % len(table)].tobytes())


@cache
def elements_of(name: str, fnuz: bool = False) -> Elements:
    return Elements(name, fnuz)
