"""What one world's calls came to: each is compared, counted for its group, and kept only if something was wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from collective_truth.records.spans import to_spans
from collective_truth.records.watch import Coverage, Nonfinite, Watched, WatchedCall, WrongResult
from collective_truth.watcher.compare import Comparison, Difference, collective_of, compare, rounding_bound, unpack
from collective_truth.watcher.digest import FLOATS, LANES, Weights
from collective_truth.watcher.wire import Excuse, Signature

MOST_FINDINGS, MOST_NOTES, MOST_KINDS = 200, 8, 256
_MOST_BLOCKS = 16
_EXCUSED = "their digests differed, but the job itself may have caused that"


class CompleteCall(NamedTuple):
    """A call of which every rank concerned has sent its digests."""

    title: str
    number: int
    ranks: Sequence[int]
    signatures: Sequence[Signature]
    payloads: Sequence[bytes]

    def as_seen_by(self, place: int) -> WatchedCall:
        return watched_call(self.title, self.ranks, self.number, self.signatures[place])


def watched_call(title: str, ranks: Sequence[int], number: int, own: Signature) -> WatchedCall:
    count = max(own.received or own.sent or (0,))
    return WatchedCall(title, tuple(to_spans(ranks)), number, own.call, own.dtype, count, own.op, own.root, own.site)


def kind_of(signature: Signature) -> str:
    """Gives the kind of a call, such as `all_reduce float32 sum`."""
    return " ".join(filter(None, (collective_of(signature), signature.dtype, signature.op)))


@dataclass
class GroupCounts:
    """The running counts behind a Coverage."""

    is_used: bool = False
    """Whether it had a call that carries data, sampled or not."""
    calls: int = 0
    checked: int = 0
    bytes: int = 0
    bytes_checked: int = 0
    sampled_kinds: set[str] = field(default_factory=set)
    checked_kinds: set[str] = field(default_factory=set)

    def coverage(self, title: str, ranks: Sequence[int], are_messages: bool) -> Coverage:
        return Coverage(
            group=title,
            ranks=to_spans(ranks),
            are_messages=are_messages,
            calls=self.calls,
            checked=self.checked,
            bytes=self.bytes,
            bytes_checked=self.bytes_checked,
            never_checked=sorted(self.sampled_kinds - self.checked_kinds),
        )


class Tally:
    """Fills in a world's record. A control's calls go through one of these too."""

    def __init__(self, size: int, weights: Callable[[], Weights]) -> None:
        self.record = Watched(ranks=size)
        self._weights = weights
        self.checked_ranks: set[int] = set()
        self.digests_used: set[tuple[int, str, str]] = set()
        """The rank, device and dtype of each digest that was relied on."""
        self.kinds_left_out: set[str] = set()

    def count_not_sampled(self, counts: GroupCounts, signature: Signature) -> None:
        counts.is_used = True
        self.record.calls += 1
        self.record.not_sampled += 1
        self.kinds_left_out.add(kind_of(signature))

    def count_refused(self, reason: str) -> None:
        """Counts a call that every rank had refused. It moved no data, so its group owes no check of it."""
        self.record.calls += 1
        _add(self.record.unchecked, reason)

    def count_lost(self, counts: GroupCounts, calls: int, reason: str) -> None:
        """Counts calls of which no rank could tell us anything."""
        counts.is_used = True
        counts.calls += calls
        self.record.calls += calls
        _add(self.record.unchecked, reason, calls)

    def count_unchecked(self, counts: GroupCounts, signatures: Sequence[Signature], reason: str) -> None:
        _add(self.record.unchecked, reason)
        self._count(counts, signatures, reason)

    def judge(self, counts: GroupCounts, call: CompleteCall) -> list[WrongResult]:
        """Compares a call's digests, and gives the findings that were kept of it."""
        record, first = self.record, call.signatures[0]
        digests = [unpack(*pair) for pair in zip(call.signatures, call.payloads, strict=True)]
        found = compare(call.signatures, digests, self._weights())
        self.digests_used.update(
            (rank, own.device, own.dtype) for rank, own in zip(call.ranks, call.signatures, strict=True)
        )
        self._note_nonfinite(call, found)

        differences = found.differences
        excuses = [Excuse(own.excuse) for own in digests] if differences else []
        if differences and _has_unlike_layouts(call.signatures):
            excuses = [Excuse.UNLIKE_LAYOUTS]
        if any(excuses):
            differences = []
            if max(excuses) <= Excuse.WROTE_A_VIEW:
                writers = [place for place, excuse in enumerate(excuses) if excuse]
                differences = compare(call.signatures, digests, self._weights(), writers).differences
            if not differences:
                excused = [_wrong_result(call, each, max(excuses).name.lower()) for each in found.differences]
                record.touched += excused[: MOST_NOTES - len(record.touched)]
                self.count_unchecked(counts, call.signatures, _EXCUSED)
                return []

        kept = [_wrong_result(call, each) for each in differences[: MOST_FINDINGS - len(record.findings)]]
        record.findings += kept
        record.wrong += bool(differences)
        record.made_twice += any(own.repeat for own in digests)
        gap = None if differences else found.gap
        if gap:
            _add(record.unchecked if found.is_empty else record.partly, gap)
        else:
            self.checked_ranks.update(call.ranks)
            self._note_bound(first, len(call.ranks))
        self._count(counts, call.signatures, gap)
        return kept

    def _count(self, counts: GroupCounts, signatures: Sequence[Signature], gap: str | None) -> None:
        """Counts a sampled call. It was checked in full unless there is a `gap`."""
        record, kind = self.record, kind_of(signatures[0])
        elements = max(sum(side) for each in signatures for side in (each.sent, each.received))
        size = elements * signatures[0].element_size
        record.calls += 1
        counts.is_used = True
        counts.calls += 1
        counts.bytes += size
        # A reduction of a few elements can be checked where a large one cannot, so it does not vouch for that.
        is_small_reduction = signatures[0].op and max(signatures[0].sent, default=0) <= LANES
        kind_in_group = f"{kind} of up to {LANES} elements" if is_small_reduction else kind
        counts.sampled_kinds.add(kind_in_group)
        if gap:
            record.elements_unchecked += elements
            return
        record.checked += 1
        record.elements += elements
        _add(record.covered, kind)
        counts.checked += 1
        counts.bytes_checked += size
        counts.checked_kinds.add(kind_in_group)

    def _note_nonfinite(self, call: CompleteCall, found: Comparison) -> None:
        record = self.record
        record.nonfinite_calls += bool(found.nonfinite)
        for what, places in found.nonfinite.items():
            note = Nonfinite(call.as_seen_by(places[0]), what, to_spans(call.ranks[place] for place in places))
            is_new = all((old.what, old.call.site) != (what, note.call.site) for old in record.nonfinite)
            if is_new and len(record.nonfinite) < MOST_NOTES:
                record.nonfinite.append(note)

    def _note_bound(self, signature: Signature, ranks: int) -> None:
        if signature.op in ("sum", "avg") and signature.dtype in FLOATS:
            bound = rounding_bound(signature.dtype, signature.op, ranks)
            self.record.bounds[signature.dtype] = max(bound, self.record.bounds.get(signature.dtype, 0))


def _has_unlike_layouts(signatures: Sequence[Signature]) -> bool:
    """Libraries move memory as it lies, so tensors that lie differently get their elements in another order."""
    return len({layout for each in signatures for layout in each.layouts.split(";")}) > 1


def _wrong_result(call: CompleteCall, difference: Difference, excuse: str = "") -> WrongResult:
    kind, places, blocks, sources = difference
    holders = to_spans(call.ranks[place] for place in places)
    senders = [call.ranks[place] for place in sources]
    return WrongResult(call.as_seen_by(places[0]), kind, holders, senders, blocks[:_MOST_BLOCKS], len(blocks), excuse)


def _add(counts: dict[str, int], key: str, more: int = 1) -> None:
    key = key if key in counts or len(counts) < MOST_KINDS else "others"
    counts[key] = counts.get(key, 0) + more
