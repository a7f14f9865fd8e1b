"""What a digest is, and how the host takes one. Each block of a slot has a row of 64-bit words.

bits     the sum, modulo 2**64, of each element's bits times an odd weight. Any one changed element changes it.
squares  of floats, the sum of their squares; or anything, where they are only moved. It is NaN if one of them is.
peak     the largest magnitude.
totals   only in a reduction. Of floats, each lane's sum under random signs: one sum alone is too often small by chance.
         Of other types each lane's weighted sum, which adds up across ranks.
"""

import ctypes
from collections.abc import Sequence
from hashlib import shake_256
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ROWS, COLUMNS = 64, 1024
BLOCK = ROWS * COLUMNS
"""Elements."""
LANES = 8
"""Elements take them in turn."""
MOVED = np.dtype([("bits", "<i8"), ("squares", "<f8"), ("peak", "<f8")])
SUMMED = np.dtype([*MOVED.descr, ("totals", "<f8", LANES)])
Rows = NDArray[Any]
_LANE_OF = np.arange(BLOCK) % LANES


class Float(NamedTuple):
    precision: int
    largest: float
    tiny: float
    """What one operation may lose to underflow."""


# Devices may flush the denormals of the wider types. Of a float64, it is the square that underflows first.
FLOATS = {
    "float16": Float(11, 65504.0, 2.0**-24),
    "bfloat16": Float(8, 3.38e38, 2.0**-126),
    "float32": Float(24, 3.4e38, 2.0**-126),
    "float64": Float(53, 1e150, 1e-150),
}
INTEGER_BITS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)}
"""Any type that is in neither table is digested as an integer of its size, and its sums are not checked."""


class Element(NamedTuple):
    dtype: str
    size: int


def blocks_in(elements: int) -> int:
    return -(-elements // BLOCK)


class Weights:
    """The same on every rank of a job, and unknown to the job, so that its data cannot depend on them."""

    def __init__(self, seed: bytes) -> None:
        words = np.frombuffer(shake_256(seed).digest(8 * (ROWS + 2 * COLUMNS)), np.int64)
        self.of_rows, self.of_columns = words[:ROWS] & 0xFFFFFFFF | 1, words[ROWS:-COLUMNS] | 1
        self.sign_bits = words[-COLUMNS:]
        """A word for each column, with a bit for each row."""
        self._weights = np.outer(self.of_rows, self.of_columns).ravel()
        self._signs = 1.0 - 2.0 * (self.sign_bits >> np.arange(ROWS)[:, None] & 1).ravel()

    def digest(self, address: int, element: Element, slots: Sequence[int], is_summed: bool = True) -> bytes:
        """Of host memory in which the slots lie one after another."""
        if not (elements := sum(slots)):
            return b""
        memory: Any = (ctypes.c_char * (1 << 48)).from_address(address)  # a type for each size would never be freed
        words = np.frombuffer(memory, f"{'u' if element.dtype in FLOATS else 'i'}{element.size}", elements)
        rows, start = [], 0
        with np.errstate(all="ignore"):
            for end in slots:
                slot, start = words[start : start + end], start + end
                rows += [self._row(slot[at : at + BLOCK], element, is_summed) for at in range(0, end, BLOCK)]
        return np.array(rows, SUMMED if is_summed else MOVED).tobytes()

    def _row(self, words: Rows, element: Element, is_summed: bool) -> tuple[Any, ...]:
        wide, weights = words.astype(np.int64, copy=False), self._weights[: len(words)]
        # Changes to the top bits of two 64-bit words would cancel, so those are copied further down.
        bits = np.einsum("i,i", wide ^ wide >> 32 & 0xFFFFFFFF if element.size == 8 else wide, weights)
        if element.dtype not in FLOATS:
            peak = max(float(words.max()), -float(words.min()))
            if not is_summed:
                return bits, 0.0, peak
            weighted = np.zeros(-(-len(words) // LANES) * LANES, np.int64)
            np.multiply(wide, weights, out=weighted[: len(words)])
            return bits, 0.0, peak, np.einsum("rl->l", weighted.reshape(-1, LANES)).view(np.float64)
        if element.dtype == "bfloat16":
            values = (words.astype(np.uint32) << 16).view(np.float32)
        else:
            values = words.view(element.dtype).astype(np.float32 if element.size < 8 else np.float64, copy=False)
        peak = max(values.max(), -values.min())
        if not is_summed:
            return bits, peak, peak
        values = values.astype(np.float64, copy=False)
        if len(values) < BLOCK:
            totals = np.bincount(_LANE_OF[: len(values)], values * self._signs[: len(values)], LANES)
            return bits, np.einsum("i,i", values, values), peak, totals
        columns = np.einsum("rc,rc->c", values.reshape(ROWS, -1), self._signs.reshape(ROWS, -1))
        # In pieces too short for BLAS to wake its threads, which would take cores from the job.
        squares = (values.reshape(8, 1, -1) @ values.reshape(8, -1, 1)).sum()
        return bits, squares, peak, columns.reshape(-1, LANES).sum(0)

    def elements_of(self, rows: Rows, dtype: str, count: int) -> Rows:
        """Recovers the elements of a reduction's slot that has at most one in each lane. Floats come as float64."""
        totals = rows["totals"][0, :count]
        if dtype in FLOATS:
            return totals * self._signs[:count]
        inverses = np.array([pow(int(weight), -1, 2**64) for weight in self._weights[:count]], np.uint64)
        return (totals.view(np.uint64) * inverses).astype(dtype)
