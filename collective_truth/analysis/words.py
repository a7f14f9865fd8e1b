"""Numbers and lists in sentences."""

from collections.abc import Iterable, Sequence

from collective_truth.records.spans import to_spans


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(words: Sequence[str], most: int = 6) -> str:
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def ranks(numbers: Iterable[int]) -> str:
    ordered = sorted(set(numbers))
    spans = [str(a) if b == a + 1 else f"{a}, {b - 1}" if b == a + 2 else f"{a}-{b - 1}" for a, b in to_spans(ordered)]
    return f"rank{'s' if len(ordered) > 1 else ''} {some(spans)}"
