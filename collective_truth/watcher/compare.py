"""What one call's digests must satisfy. There is no constructed truth here: only what went in."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from collective_truth.records.watch import NONFINITE_INPUTS, WrongKind
from collective_truth.watcher.digest import BLOCK, FLOATS, INTEGER_BITS, LANES, MOVED, SUMMED, Rows, Weights, blocks_in
from collective_truth.watcher.wire import Ending, Signature

_SPLIT = ("reduce_scatter", "all_to_all", "scatter")
"""Each receiver has a slot of its own at each sender."""
_DEVIATIONS = 9
"""By Hoeffding's inequality, errors under random signs add up to more than this many times their norm with a chance of
2 * exp(-81 / 2), which is 5e-18 in each lane."""
_NEGLIGIBLE_SHARE = 2.0**-8
"""A rank whose input is below this part of the ranks' average need not be missed when it is lost."""
_ELEMENTWISE = {
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
"""The ops that never round, and so can be checked exactly wherever the digests give the elements away."""


class Digests(NamedTuple):
    """One rank's, slot by slot."""

    excuse: int
    sent: list[Rows]
    received: list[Rows]
    repeat: list[Rows]
    sent_after: list[Rows]


class Difference(NamedTuple):
    kind: WrongKind
    ranks: list[int]
    """Who holds the wrong data. These and the sources count within the group."""
    blocks: list[int]
    sources: tuple[int, ...] = ()


@dataclass
class Comparison:
    differences: list[Difference] = field(default_factory=list)
    gap: str | None = None
    """Why some of the result could not be held against the inputs."""
    is_empty: bool = False
    """Nothing at all could be compared."""
    nonfinite: dict[str, list[int]] = field(default_factory=dict)
    """`NaN` or `infinity` -> the ranks on which it went in; or `overflow` -> those that got one in a sum."""


def collective_of(signature: Signature) -> str:
    return signature.call.partition(".")[0]


@lru_cache(maxsize=1024)
def _row_ranges(slots: tuple[int, ...]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(map(blocks_in, slots), initial=0)))


def unpack(signature: Signature, payload: bytes) -> Digests:
    """Cuts the payload of a DONE frame into slots."""
    offset = len(Ending._fields)
    ending = Ending(*payload[:offset])  # type: ignore[arg-type]
    form = SUMMED if signature.op else MOVED
    sections = (
        (signature.sent, form),
        (signature.received, form),
        (signature.received if ending.has_repeat else (), form),
        (signature.sent if ending.has_inputs_after else (), MOVED),
    )
    slots: list[list[Rows]] = []
    for sizes, row in sections:
        ranges = _row_ranges(sizes)
        rows = np.frombuffer(payload, row, ranges[-1][1] if ranges else 0, offset)
        slots.append([rows[start:stop] for start, stop in ranges])
        offset += rows.nbytes
    if offset != len(payload):
        raise ValueError("a call's digests do not fit its sizes")
    return Digests(ending.excuse, *slots)


@lru_cache(maxsize=256)
def disagreement(signatures: tuple[Signature | None, ...]) -> str | None:
    """What the ranks that have made a call do not agree on."""
    made = {rank: each for rank, each in enumerate(signatures) if each}
    if len({collective_of(each) for each in made.values()}) > 1:
        return "collective"
    for what in ("dtype", "op", "root"):
        if len({getattr(each, what) for each in made.values()}) > 1:
            return what
    for sender, sending in made.items():
        for receiver, receiving in made.items() if sending.sent else ():
            to = receiver if collective_of(sending) in _SPLIT else 0
            of = sender if len(receiving.received) > 1 else 0
            if receiving.received and sending.sent[to : to + 1] != receiving.received[of : of + 1]:
                return "size"
    return None


def compare(
    signatures: Sequence[Signature], digests: Sequence[Digests], weights: Weights, ignored: Collection[int] = ()
) -> Comparison:
    """Holds one call's results to its inputs, and to each other. The signatures agree.

    What the `ignored` ranks hold after the call is left out.
    """
    first, found = signatures[0], Comparison()
    senders = [rank for rank, own in enumerate(digests) if own.sent]
    receivers = [rank for rank, own in enumerate(digests) if own.received and rank not in ignored]
    found.differences += _changed_inputs(digests, ignored)
    is_split = collective_of(first) in _SPLIT

    def sent_to(receiver: int) -> list[Rows]:
        return [digests[sender].sent[receiver if is_split else 0] for sender in senders]

    with np.errstate(all="ignore"):
        if first.dtype in FLOATS:
            _note_nonfinite({sender: np.concatenate(digests[sender].sent) for sender in senders}, found)
        if first.op is None:
            for receiver in receivers:
                found.differences += _moved(receiver, senders, sent_to(receiver), digests[receiver].received)
            return found
        results = {receiver: digests[receiver].received[0] for receiver in receivers}
        found.is_empty = first.call != "all_reduce"
        with_one_result = [[receiver] for receiver in receivers] if is_split else [receivers]
        for ranks in filter(None, with_one_result):
            total = _Sum(first, np.stack(sent_to(ranks[0])), signatures[ranks[0]].received[0], weights)
            found.differences += _reduced(total, {rank: results[rank] for rank in ranks})
            found.gap, found.is_empty = found.gap or total.gap, found.is_empty and not total.is_checked
            if overflowed := [rank for rank in ranks if total.has_overflowed(results[rank])]:
                found.nonfinite.setdefault("overflow", []).extend(overflowed)
    repeats = {rank: _unlike(digests[rank].repeat[0], results[rank]) for rank in receivers if digests[rank].repeat}
    found.is_empty &= not repeats
    if not found.differences and (unlike := [rank for rank, blocks in repeats.items() if blocks]):
        found.differences.append(Difference("unrepeatable", unlike, repeats[unlike[0]]))
    return found


def _changed_inputs(digests: Sequence[Digests], ignored: Collection[int]) -> Iterator[Difference]:
    for rank, own in enumerate(digests):
        if own.sent_after and rank not in ignored:
            blocks = {block for pair in zip(own.sent, own.sent_after, strict=True) for block in _unlike(*pair)}
            if blocks:
                yield Difference("input-changed", [rank], sorted(blocks))


def _unlike(these: Rows, those: Rows) -> list[int]:
    return np.flatnonzero(these["bits"] != those["bits"]).tolist()


def _is_nonfinite(rows: Rows) -> Rows:
    return np.isnan(rows["squares"]) | np.isinf(rows["peak"])


def _note_nonfinite(inputs: dict[int, Rows], found: Comparison) -> None:
    for rank, rows in inputs.items():
        if not math.isfinite(rows["squares"].sum()) and _is_nonfinite(rows).any():
            found.nonfinite.setdefault("NaN" if np.isnan(rows["squares"]).any() else "infinity", []).append(rank)


def _moved(receiver: int, senders: list[int], sent: list[Rows], received: list[Rows]) -> Iterator[Difference]:
    pairs = zip(senders, sent, received, strict=True)
    if wrong := {at: (old, new) for at, old, new in pairs if old["bits"].tobytes() != new["bits"].tobytes()}:
        is_nan = any((_is_nonfinite(new) & ~_is_nonfinite(old)).any() for old, new in wrong.values())
        blocks = sorted({block for old, new in wrong.values() for block in _unlike(old, new)})
        yield Difference("nan" if is_nan else "not-as-sent", [receiver], blocks, tuple(wrong))


def rounding_share(dtype: str, op: str, ranks: int) -> float:
    """The most by which an element of a right result is off, as a share of the magnitudes that were added.

    In any order there are ranks - 1 roundings to nearest. Two more allow for one that truncates, and an average has
    another two: of its factor, and of each product.
    """
    return math.expm1(min(50, (ranks + 1 + 2 * (op == "avg")) * math.log1p(2.0 ** -FLOATS[dtype].precision)))


def rounding_bound(dtype: str, op: str, ranks: int) -> float:
    """On the norm of the errors in a block's totals, as a share of its inputs' norms."""
    return _DEVIATIONS * rounding_share(dtype, op, ranks)


class _Sum:
    """What one slot of a reduction's result must satisfy, block by block."""

    def __init__(self, call: Signature, inputs: Rows, elements: int, weights: Weights) -> None:
        """`inputs` has a row for each rank."""
        self._inputs, self._dtype, self._peak = inputs, call.dtype, inputs["peak"].sum(0)
        self._is_finite = self._is_summed = self._must_be_nan = np.zeros(inputs.shape[1], bool)
        self._weights = weights
        self._exact: Rows | None = None
        self.gap: str | None = f"a {call.op} of {call.dtype} cannot be held against its inputs"
        if call.op in _ELEMENTWISE and elements > LANES:
            self.gap = f"a {call.op} of more than {LANES} elements cannot be held against its inputs"
        if call.dtype in INTEGER_BITS and call.op == "sum":
            self.gap, self._is_summed = None, ~self._is_summed
        elif call.dtype in FLOATS and call.op in ("sum", "avg", "min", "max"):
            self._bound_floats(call.op, elements)
        if not elements:
            self.gap = None
        elif call.op in _ELEMENTWISE and elements <= LANES and call.dtype in (*FLOATS, *INTEGER_BITS, "bool"):
            self._find_exact_result(call.op, elements)
        self.is_checked = bool(self._is_summed.any()) or self._exact is not None

    def _find_exact_result(self, op: str, elements: int) -> None:
        """Overflow flags and gradient norms are reduced like this."""
        values = np.stack([self._weights.elements_of(rows, self._dtype, elements) for rows in self._inputs])
        if self._dtype in FLOATS and np.isnan(values).any():
            self.gap = NONFINITE_INPUTS  # libraries differ in what they make of it
        elif self._dtype not in FLOATS or op in ("min", "max"):
            self.gap, self._exact = None, _ELEMENTWISE[op].reduce(values)

    def _bound_floats(self, op: str, elements: int) -> None:
        inputs, ranks, form = self._inputs, len(self._inputs), FLOATS[self._dtype]
        share, scale = rounding_share(self._dtype, op, ranks), 1 / ranks if op == "avg" else 1
        underflow, norms = 2 * ranks * form.tiny * (1 + share), np.sqrt(inputs["squares"]).sum(0)
        # What overflows on the way may come out as infinity, NaN or the largest number.
        self._is_finite = (self._peak * (1 + share) < form.largest) & np.isfinite(norms)
        self._peak = self._peak * scale * (1 + share) + underflow
        if op in ("min", "max"):
            return
        self._must_be_nan = np.isnan(norms)
        too_coarse = f"in {self._dtype} over {ranks} ranks, rounding could hide the loss of a rank's share"
        if share >= 1:
            self.gap = too_coarse
            return
        self._is_summed = self._is_finite
        lengths = np.minimum(BLOCK, elements - BLOCK * np.arange(len(norms)))
        root = np.sqrt(lengths)
        own_error = root**3 * 2.0**-51 * norms  # of the digests' sums in float64
        # However they are signed, errors add up to at most their norm times the root of their number.
        deviations = np.minimum(np.sqrt(np.ceil(lengths / LANES)), _DEVIATIONS)
        self._allowed = deviations * (share * scale * norms + root * underflow) + own_error
        self._totals = scale * inputs["totals"].sum(0)
        # A sum counts as checked in full only if the loss of any one rank's share would be twice the allowed error.
        shares = np.sqrt(inputs["squares"])
        smallest_share = np.where(shares > _NEGLIGIBLE_SHARE * norms / ranks, shares, np.inf).min(0)
        if not self._is_finite.all():
            self.gap = NONFINITE_INPUTS
        elif (2 * self._allowed > scale * smallest_share).any():
            self.gap = too_coarse
        else:
            self.gap = None

    def has_overflowed(self, result: Rows) -> bool:
        if self._dtype not in FLOATS or self._is_finite.all():
            return False
        return bool((_is_nonfinite(result) & ~self._is_finite & ~_is_nonfinite(self._inputs).any(0)).any())

    def fault_in(self, result: Rows) -> tuple[WrongKind, list[int]] | None:
        """Gives the kind of fault in one rank's result, and the blocks that show it."""
        if self._dtype in FLOATS and (appeared := self._is_finite & _is_nonfinite(result)).any():
            return "nan", np.flatnonzero(appeared).tolist()
        if self._exact is not None:
            wrong = self._differs_from_exact(result, self._exact)
        elif self._dtype in FLOATS:
            wrong = self._is_finite & (result["peak"] > self._peak)
            wrong |= self._must_be_nan & ~np.isnan(result["squares"])
            if self.is_checked:
                wrong |= self._is_summed & (np.hypot.reduce(result["totals"] - self._totals, 1) > self._allowed)
        elif self.is_checked:
            bits = INTEGER_BITS[self._dtype]
            excess = result["totals"].view(np.int64) - self._inputs["totals"].view(np.int64).sum(0)
            # Only where elements may have wrapped around are the higher bits of the digest free.
            cannot_wrap = self._peak < 2.0 ** (bits - 1)
            wrong = np.where(cannot_wrap[:, None], excess, excess << 64 - bits).any(1)
            wrong |= result["peak"] > self._peak * (1 + 1e-9)
        else:
            return None
        return ("wrong-sum", np.flatnonzero(wrong).tolist()) if wrong.any() else None

    def _differs_from_exact(self, result: Rows, exact: Rows) -> Rows:
        values = self._weights.elements_of(result, self._dtype, len(exact))
        is_right = values == exact
        if self._dtype in FLOATS:
            is_right |= np.abs(values - exact) < 2 * FLOATS[self._dtype].tiny  # a device may flush denormals
        return ~is_right.all(keepdims=True)


def _reduced(total: _Sum, results: dict[int, Rows]) -> Iterator[Difference]:
    """`results` should all be the same."""
    alike: dict[bytes, list[int]] = {}
    for rank, rows in results.items():
        alike.setdefault(rows["bits"].tobytes(), []).append(rank)
    parties = sorted(alike.values(), key=len, reverse=True)
    faults = [total.fault_in(results[ranks[0]]) for ranks in parties]
    right = [ranks for ranks, fault in zip(parties, faults, strict=True) if not fault]
    yield from (Difference(fault[0], ranks, fault[1]) for ranks, fault in zip(parties, faults, strict=True) if fault)
    if len(right) > 1:
        blocks = sorted({block for ranks in right[1:] for block in _unlike(results[right[0][0]], results[ranks[0]])})
        odd = right[len(right[0]) > len(right[1]) :]  # in a tie, nothing says who is wrong
        yield Difference("ranks-differ", sorted(rank for ranks in odd for rank in ranks), blocks)
