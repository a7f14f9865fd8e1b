"""What a finding says. Where several kinds explain the same bytes, the first in KINDS is the finding's `kind`."""

from msgspec import Struct

KINDS = {
    "copy-broken": "a plain copy between host and device is wrong, so the collective is not to blame",
    "never-written": "the output still holds what it held before the call",
    "zeroed": "the output is zero",
    "other-rank-data": "the output holds data meant for another slot",
    "stale": "the output holds an earlier call's result",
    "overwritten-later": "the output holds a later call's result",
    "contribution-missing": "one rank's share is missing from a reduction",
    "contribution-doubled": "one rank's share is counted twice",
    "wrong-op": "the result of another op, or the right one wrongly scaled",
    "permuted": "the right elements, shifted or in another order",
    "nan": "NaN where a number belongs",
    "flipped-bits": "one or two bits of an element are flipped",
    "guard-overwritten": "memory outside the tensors was written",
    "input-changed": "an input was written",
    "verdict-mismatch": "the all-reduce that carries the verdict disagrees with the ranks' own records",
    "unexplained": "none of the others",
}


def in_order(kinds: set[str]) -> list[str]:
    return [kind for kind in KINDS if kind in kinds]


class Sample(Struct):
    index: int
    got: str
    expected: str


class Part(Struct):
    """One damaged slot, input or guard zone."""

    role: str
    slot: int
    source: int | None
    elements: int
    wrong: int
    ranges: list[tuple[int, int]]
    samples: list[Sample]
    kinds: list[str]


class Damage(Struct, kw_only=True, omit_defaults=True):
    """What is wrong with one rank's memory after one call."""

    kinds: tuple[str, ...]
    summary: str
    round: int = 0
    wrong: int = 0
    """Elements."""
    sources: tuple[int, ...] = ()
    """The ranks whose slots are wrong."""
    parts: tuple[Part, ...] = ()
