"""The kinds of finding. Where several explain the same bytes, the first here is the finding's `kind`."""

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
