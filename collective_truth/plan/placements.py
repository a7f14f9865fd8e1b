"""Which part of a global tensor a rank holds under DTensor's placements, worked out without torch.

A placement has one word for each dimension of the mesh, joined by dots: R (replicated), P (partial: a share of a
reduction), or S0 or S1 (sharded along that dimension of the tensor).
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

GRID, FLAT = "grid", "flat"
MESHES = (GRID, FLAT)
"""Two dimensions; and the same after `_flatten()`. With neither, a mesh is one line of all the ranks."""
_WHOLE = ("R", "S0", "S1")
PLACEMENTS = tuple(".".join(words) for size in (1, 2) for words in product((*_WHOLE, "P"), repeat=size))


def grid_shape(world: int) -> tuple[int, int]:
    rows = next((size for size in range(2, world) if world % size == 0), world)
    return rows, world // rows


def changes() -> Iterator[tuple[str | None, str, str]]:
    """Every mesh, and on it every placement with every other that torch can turn it into."""
    for mesh, dimensions in ((None, 1), (FLAT, 1), (GRID, 2), (FLAT, 2)):
        fitting = [placement for placement in PLACEMENTS if placement.count(".") + 1 == dimensions]
        yield from ((mesh, old, new) for old, new in product(fitting, fitting) if "P" not in new and old != new)


class Shard(NamedTuple):
    rows: range
    columns: range
    share: int
    """Its number among the `shares` that reduce to this part of the tensor."""
    shares: int

    @property
    def elements(self) -> int:
        return len(self.rows) * len(self.columns)


def shard_of(placement: str, rows: int, columns: int, rank: int, world: int) -> Shard:
    words = placement.split(".")
    sizes = grid_shape(world) if len(words) == 2 else (world,)
    spans, share, shares = [range(rows), range(columns)], 0, 1
    for axis, (word, size) in enumerate(zip(words, sizes, strict=True)):
        place = rank // math.prod(sizes[axis + 1 :]) % size
        if word == "P":
            share, shares = share * size + place, shares * size
        elif word != "R":
            span = spans[int(word[1])]
            length = -(-len(span) // size)  # as torch.chunk: the last ranks may get less, or nothing
            spans[int(word[1])] = span[place * length : (place + 1) * length]
    return Shard(spans[0], spans[1], share, shares)


class Redistribution(NamedTuple):
    columns: int
    placed: str
    to: str
