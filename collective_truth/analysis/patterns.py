"""Sets of case ids, written short: `n={48,4800}` stands for each choice. This knows an id only as words and slashes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import product

from collective_truth.errors import UsageError

_MOST_CASES = 100_000
"""In one pattern."""


def expand(pattern: str) -> list[str]:
    pieces = re.split(r"\{([^{}]*)\}", pattern.strip())
    if not any(pieces) or re.search("[{}]", "".join(pieces)):
        raise UsageError(f"cannot read the pattern {pattern!r}. One looks like all_reduce/float32/n={{1,64}}/op=*")
    choices = [list(map(str.strip, piece.split(","))) if at % 2 else [piece] for at, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > _MOST_CASES:
        raise UsageError(f"a pattern may stand for at most {_MOST_CASES:,} cases")
    return list(map("".join, product(*choices)))


def matches(text: str, pattern: str) -> bool:
    """Only * is special."""
    return fnmatchcase(text, re.sub(r"[?\[]", r"[\g<0>]", pattern))


def contract(cases: Iterable[str]) -> tuple[str, ...]:
    """Few patterns that expand to exactly `cases`. Ids that differ in one word are joined, for each word in turn."""
    by_names: dict[tuple[str, ...], list[tuple[tuple[str, ...], ...]]] = defaultdict(list)
    for case in dict.fromkeys(cases):
        words = [word.rpartition("=") for word in case.split("/")]
        by_names[tuple(name + sign for name, sign, _ in words)].append(tuple((value,) for *_, value in words))
    patterns = []
    for names, rows in by_names.items():
        places = list(range(len(names)))
        orders = (way[start:] + way[:start] for way in (places, places[::-1]) for start in places)
        for row in min((_joined(rows, order) for order in orders), key=len):
            values = (each[0] if len(each) == 1 else f"{{{','.join(each)}}}" for each in row)
            patterns.append("/".join(map(str.__add__, names, values)))
    return tuple(patterns)


def _joined(rows: list[tuple[tuple[str, ...], ...]], order: list[int]) -> list[tuple[tuple[str, ...], ...]]:
    for at in order:
        alike: dict[tuple[tuple[str, ...], ...], list[str]] = defaultdict(list)
        for row in rows:
            alike[row[:at] + row[at + 1 :]] += row[at]
        rows = [(*rest[:at], tuple(sorted(values, key=_naturally)), *rest[at:]) for rest, values in alike.items()]
    return rows


def _naturally(value: str) -> tuple[int, str]:
    return (len(value) if value.isdecimal() else 0), value
