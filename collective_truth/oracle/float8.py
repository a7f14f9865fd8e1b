"""The two encodings of float8, and a sum that shows which one a library uses.

NCCL's API has one name for each float8 type, and RCCL reads it in the OCP encoding on some GPUs and in FNUZ on others.
A byte's FNUZ value is half of its OCP value, so most sums, averages and extremes give the same bytes in both. Products
do not. Nor do a few codes: 0x80 is -0 in OCP and NaN in FNUZ, and FNUZ's largest numbers are OCP's NaNs.
"""

from collections.abc import Iterable

import numpy as np

from collective_truth.oracle.elements import elements_of
from collective_truth.oracle.reductions import Reduction
from collective_truth.oracle.tiles import Array
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import ALL, Piece

_ELEMENTS = 256


class _EncodingSum(Reduction):
    """Even elements have an exact, finite sum only in FNUZ, and odd ones only in OCP. Its values are FNUZ's.

    Two neighbouring ranks hold each pair of terms, and the rest hold zero. All the elements of one encoding must be
    right. The others hold what that encoding takes for NaN, and are not judged.
    """

    def share(self, rank: int) -> Array:
        largest, next_largest = self.elements.decode(b"\x7f\x7e")
        pair, is_odd = np.divmod(np.arange(self.lanes), 2)
        first = np.where(is_odd, np.nan, largest)
        second = np.where(is_odd, 1.0, -next_largest)
        return np.where(pair % self.world == rank, first, np.where((pair + 1) % self.world == rank, second, 0.0))

    def combined(self, shares: Iterable[Array]) -> Array:
        """Only OCP sums the odd elements, and it reads FNUZ's NaN as zero."""
        return super().combined(map(np.nan_to_num, shares))

    def leniency(self, got: Array, expected: Array, places: Array) -> Array:  # type: ignore[override]
        is_odd = places % 2 == 1
        return np.asarray(is_odd if _fits_fnuz(got, expected) else ~is_odd)


def _fits_fnuz(got: Array, expected: Array) -> bool:
    """Whether FNUZ's elements are right at least as often as OCP's, so that a few wrong ones do not mislead."""
    right = got == expected
    return bool(right[0::2].sum() >= right[1::2].sum())


class EncodingTruth(Truth):
    """The truth of one all_reduce that is right in either encoding, and gives different bytes in each."""

    def __init__(self, trial: str, dtype: str, world: int) -> None:
        super().__init__(trial, Case("all_reduce", dtype, _ELEMENTS, "sum"), world)
        self.elements = elements_of(dtype, fnuz=True)

    def reduction(self, destination: int) -> Reduction:
        return _EncodingSum(self.elements, "sum", self.world, _ELEMENTS, self.trial, 0)

    def shows_fnuz(self, output: bytes) -> bool:
        expected = self.message(Piece(ALL, ALL, _ELEMENTS)).tile
        return _fits_fnuz(self.elements.decode(output), self.elements.decode(expected))
