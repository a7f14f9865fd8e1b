"""What a reduction would give if its arithmetic had gone wrong in one of the usual ways."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from collective_truth.oracle.reductions import Reduction
from collective_truth.oracle.tiles import Array

Mistake = tuple[str, str, Array]
"""The kind, the words for it, and the tile that it would give."""

_MAX_RANKS_TO_RECOMBINE = 16
_MAX_RANKS_TO_SOLVE_FOR = 64
_OPS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}


def mistakes(reduction: Reduction, ranks: Sequence[int], got: Array, places: Array) -> Iterator[Mistake]:
    """`got` are some of the wrong values, and `places` where in the tile they belong."""
    world, finish = reduction.world, reduction.finish

    def shares(without: int | None = None) -> Iterator[Array]:
        return (reduction.scaled(reduction.share(rank)) for rank in range(world) if rank != without)

    total = reduction.combined(shares())
    for rank, share in enumerate(shares()):
        name = f"rank {ranks[rank]}'s contribution"
        if world > 1 and reduction.combine is np.add:
            yield "contribution-missing", f"lacks {name}", finish(total - share)
        elif 1 < world <= _MAX_RANKS_TO_RECOMBINE:
            yield "contribution-missing", f"lacks {name}", finish(reduction.combined(shares(without=rank)))
        yield "contribution-doubled", f"has {name} twice", finish(reduction.combine(total, share))
    if reduction.op == "sum" and 2 < world <= _MAX_RANKS_TO_SOLVE_FOR and len(got) >= 2 * world:
        yield from _several_ranks(np.array(list(shares())), ranks, got, places)
    for op, combine in _OPS.items():
        if op != reduction.op and (op == "sum" or world > 1):
            yield "wrong-op", f"holds the {op}, not the {reduction.op}", reduce(combine, shares())
    for factor in {2, world} - {1} if reduction.elements.kind != "bool" else ():
        yield "wrong-op", f"is {factor} times too large", finish(total) * float(factor)
        yield "wrong-op", f"is {factor} times too small", finish(total) / factor


def _several_ranks(shares: Array, ranks: Sequence[int], got: Array, places: Array) -> Iterator[Mistake]:
    """Solves for how many times each share was added, as when a whole node's are lost."""
    known = shares[:, places].T.astype(np.float64)
    if not (np.isfinite(got).all() and np.isfinite(known).all()):
        return
    size = np.abs(known).sum(axis=1) + np.finfo(np.float64).tiny  # lanes differ in scale
    times = np.rint(np.linalg.lstsq(known / size[:, None], got / size, rcond=None)[0])
    if np.isin(times, (0, 1, 2)).all() and (times != 1).sum() > 1 and len(set(times)) > 1:
        result = times.astype(shares.dtype) @ shares
        for count, kind, words in ((0, "contribution-missing", "lacks"), (2, "contribution-doubled", "counts twice")):
            if named := [str(ranks[rank]) for rank in np.flatnonzero(times == count).tolist()]:
                yield kind, f"{words} the share of rank{'s' * (len(named) > 1)} {', '.join(named)}", result
