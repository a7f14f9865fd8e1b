"""Sets of case numbers. Records hold them as half-open spans; analysis holds them as the bits of an int."""

from collections.abc import Iterable, Sequence

Spans = list[tuple[int, int]]


def to_spans(numbers: Iterable[int]) -> Spans:
    """Keeps the order."""
    spans: Spans = []
    for number in numbers:
        if spans and spans[-1][1] == number:
            spans[-1] = (spans[-1][0], number + 1)
        else:
            spans.append((number, number + 1))
    return spans


def from_spans(spans: Iterable[Sequence[int]]) -> list[int]:
    return [number for start, stop in spans for number in range(start, stop)]


def to_mask(spans: Iterable[Sequence[int]], size: int) -> int:
    """Numbers outside 0 to `size` are dropped."""
    mask = 0
    for start, stop in spans:
        if 0 <= start < stop <= size:
            mask |= (1 << stop) - (1 << start)
    return mask


def from_mask(mask: int) -> list[int]:
    return [number for number, bit in enumerate(bin(mask)[:1:-1]) if bit == "1"]
