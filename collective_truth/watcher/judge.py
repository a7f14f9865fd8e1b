"""One world's frames to its record: each call is judged once all its ranks have spoken, and is then forgotten."""

import json
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import cast

from collective_truth.backends import backend_for
from collective_truth.plan.traffic import JobCall, Traffic
from collective_truth.records.common import Node
from collective_truth.records.spans import to_spans
from collective_truth.records.watch import Disagreement, Nonfinite, Watched, WatchedCall, WrongResult
from collective_truth.watcher.compare import (
    catches_control,
    collective_of,
    compare,
    disagreement,
    rounding_bound,
    unpack,
)
from collective_truth.watcher.digest import FLOATS
from collective_truth.watcher.wire import BARRIER, CAPTURED, NOT_MADE, NOT_SAMPLED, Frame, Kind, Signature

MOST_FINDINGS, _MOST_NOTES, _MOST_BLOCKS, _MOST_SORTS = 200, 8, 16, 256
_MOST_WAITING = 128 << 20
"""Bytes, of calls of which some rank has yet to speak."""
_COST_OF_A_FRAME = 300
_TRAFFIC = 2048
"""Calls: the latest, or those up to the first wrong one."""
_UNFINISHED = "some rank did not finish them, did not wait for them, or could not report them in time"
_OUT_OF_STEP = "the ranks' calls no longer paired up"


@dataclass
class _Stream:
    title: str
    ranks: list[int]
    highest: int = 0
    forgotten: int = 0
    out_of_step_after: float = float("inf")
    not_made: Counter[int] = field(default_factory=Counter)
    """Number -> the ranks that did not really make that call, while they are not all."""

    def __post_init__(self) -> None:
        self.places, self.spans = {rank: at for at, rank in enumerate(self.ranks)}, tuple(to_spans(self.ranks))

    def is_in_step(self, number: int) -> bool:
        return number <= min([self.out_of_step_after, *self.not_made])


@dataclass(slots=True)
class _Call:
    stream: _Stream
    number: int
    signatures: list[Signature | None]
    outcomes: dict[int, bytes | str] = field(default_factory=dict)
    """Digests, or the reason that there are none."""
    issued: int = 0
    size: int = 0

    @property
    def any(self) -> Signature:
        return next(filter(None, self.signatures))

    def as_seen_by(self, place: int) -> WatchedCall:
        own = self.signatures[place] or self.any
        slots, where = own.received or own.sent or (0,), (self.stream.title, self.stream.spans, self.number)
        return WatchedCall(*where, own.call, own.dtype, max(slots), own.op, own.root, own.site)


@lru_cache(maxsize=4096)
def _signature(payload: bytes) -> Signature:
    call, dtype, op, root, sent, received, site = json.loads(payload)
    return Signature(call, dtype, op, root, tuple(sent), tuple(received), site)


class Judge:
    def __init__(self, size: int, tell: Callable[[Watched, WrongResult | Disagreement], None]) -> None:
        """`tell` hears of each as it is found."""
        self._record, self._tell = Watched(ranks=size), tell
        self._hosts: dict[int, str] = {}
        self.facts: dict[int, dict[str, str]] = {}
        self._left: dict[int, bool] = {}
        self._controls: dict[int, bool] = {}
        self._digested: set[int] = set()
        self._streams: dict[int, _Stream] = {}
        self._waiting: OrderedDict[tuple[int, int], _Call] = OrderedDict()
        self._waiting_size = self._begun = self._unreported = 0
        self._admits_until = float("inf")
        self._traffic: deque[tuple[int, Signature]] = deque(maxlen=_TRAFFIC)

    def greet(self, rank: int, host: str) -> bool:
        """Whether to listen to it."""
        if rank in self._hosts or time.monotonic() > self._admits_until:
            self._note_failure(rank, "a process came too late, perhaps from a restart, and was not watched")
            return False
        self._hosts[rank] = host
        return True

    def disconnect(self, rank: int) -> None:
        """The others' hellos may still be on their way, but a restart takes longer."""
        if rank not in self._left:
            self._admits_until = min(self._admits_until, time.monotonic() + 1)

    def _note_failure(self, rank: int, what: str) -> None:
        if len(self._record.failures) < _MOST_NOTES:
            self._record.failures.append((rank, what))

    def take(self, rank: int, frame: Frame) -> None:
        kind, name, _, payload = frame
        if kind in (Kind.ISSUED, Kind.DONE, Kind.UNSEEN):
            self._take_part_of_call(rank, frame)
        elif kind == Kind.STREAM:
            self._streams.setdefault(name, _Stream(*json.loads(payload)))
        elif kind == Kind.CONTROL:
            dtype, _, rows = payload.partition(b"\0")
            self._controls[rank] = catches_control(dtype.decode(), rows) and self._controls.get(rank, True)
        elif kind == Kind.FACTS:
            # A job on GPUs often has a group on the host besides.
            if self.facts.get(rank, {}).get("device.type", "cpu") == "cpu":
                self.facts[rank] = json.loads(payload)
        elif kind == Kind.FAILED:
            self._note_failure(rank, payload.decode(errors="replace"))
        elif kind == Kind.GOODBYE:
            self._left[rank], unreported = json.loads(payload)
            self._unreported = max(self._unreported, unreported)

    def _take_part_of_call(self, rank: int, frame: Frame) -> None:
        kind, name, number, payload = frame
        stream = self._streams[name]
        place, call = stream.places[rank], self._waiting.get((name, number))
        if kind == Kind.UNSEEN and payload.decode() in NOT_MADE:
            self._record.captured += payload.decode() == CAPTURED and not stream.not_made[number]
            stream.not_made[number] += 1
            if stream.not_made[number] == len(stream.ranks) or len(stream.not_made) > _MOST_SORTS:
                del stream.not_made[number]
        if call is None:
            if kind != Kind.ISSUED or number <= stream.forgotten:
                return
            call = self._waiting[name, number] = _Call(stream, number, [None] * len(stream.ranks))
            stream.highest, self._begun = max(stream.highest, number), self._begun + 1
            if not self._record.wrong:
                self._traffic.append((name, _signature(payload)))
        call.size += (size := len(payload) + _COST_OF_A_FRAME)
        self._waiting_size += size
        if kind == Kind.ISSUED:
            call.signatures[place], call.issued = _signature(payload), call.issued + 1
            if call.issued == len(stream.ranks):
                self._hold_to_agreement(call)
        elif call.signatures[place]:
            call.outcomes[place] = payload if kind == Kind.DONE else payload.decode()
        if len(call.outcomes) == len(stream.ranks):
            self._settle(self._waiting.pop((name, number)))
        while self._waiting_size > _MOST_WAITING:
            self._give_up_oldest()

    def _give_up_oldest(self) -> None:
        _, call = self._waiting.popitem(last=False)
        call.stream.forgotten = max(call.stream.forgotten, call.number)
        if call.issued < len(call.signatures):
            self._hold_to_agreement(call)
        self._settle(call)

    def _hold_to_agreement(self, call: _Call) -> None:
        stream = call.stream
        if not (stream.is_in_step(call.number) and (about := disagreement(tuple(call.signatures)))):
            return
        stream.out_of_step_after, sides = call.number - 1, dict[WatchedCall, list[int]]()
        for place in (place for place, signature in enumerate(call.signatures) if signature):
            own = call.as_seen_by(place)
            sides.setdefault(own, []).append(stream.ranks[place])
        if len(self._record.disagreements) < _MOST_NOTES:
            found = Disagreement(about, [(to_spans(ranks), seen) for seen, ranks in sides.items()][:_MOST_NOTES])
            self._record.disagreements.append(found)
            self._tell(self.record(), found)

    def _settle(self, call: _Call) -> None:
        self._waiting_size -= call.size
        record, first, outcomes = self._record, call.any, call.outcomes
        elements = max(sum(side) for each in call.signatures if each for side in (each.sent, each.received))
        if first.call == BARRIER or (call.issued == len(call.signatures) and not elements):
            return
        record.calls += 1
        reason = next((each for each in outcomes.values() if isinstance(each, str)), None)
        if reason == NOT_SAMPLED:
            record.not_sampled += 1
            return
        if not (reason or len(outcomes) == len(call.signatures)):
            reason = _UNFINISHED
        if reason := reason or (self._compare(call) if call.stream.is_in_step(call.number) else _OUT_OF_STEP):
            _count(record.unchecked, reason)
            record.elements_unchecked += elements
        else:
            record.checked += 1
            record.elements += elements
            _count(record.covered, " ".join(filter(None, (collective_of(first), first.dtype, first.op))))

    def _compare(self, call: _Call) -> str | None:
        """Gives the reason, if nothing could be compared."""
        record, ranks, signatures = self._record, call.stream.ranks, cast(list[Signature], call.signatures)
        payloads = [cast(bytes, call.outcomes[place]) for place in range(len(ranks))]
        digests = [unpack(signature, payload[1:]) for signature, payload in zip(signatures, payloads, strict=True)]
        found, first = compare(signatures, digests), signatures[0]
        self._digested.update(ranks)
        record.nonfinite_calls += bool(found.nonfinite)
        for what, places in found.nonfinite.items():
            note = Nonfinite(call.as_seen_by(places[0]), what, to_spans(ranks[place] for place in places))
            is_new = all((old.what, old.call.site) != (what, note.call.site) for old in record.nonfinite)
            if is_new and len(record.nonfinite) < _MOST_NOTES:
                record.nonfinite.append(note)
        is_touched = any(payloads[place][0] for each in found.differences for place in each.ranks)
        record.wrong += bool(found.differences) and not is_touched
        for kind, places, blocks, sources in found.differences:
            holders, senders = to_spans(ranks[at] for at in places), [ranks[at] for at in sources]
            wrong = WrongResult(call.as_seen_by(places[0]), kind, holders, senders, blocks[:_MOST_BLOCKS], len(blocks))
            kept = record.touched if is_touched else record.findings
            if len(kept) < (_MOST_NOTES if is_touched else MOST_FINDINGS):
                kept.append(wrong)
                if not is_touched and all(self._controls.values()):
                    self._tell(self.record(), wrong)
        if found.is_empty and not found.differences:
            return found.gap
        record.made_twice += any(own.again for own in digests)
        if found.gap:
            _count(record.partly, found.gap)
        is_rounded = first.op in ("sum", "avg") and first.dtype in FLOATS
        if is_rounded and (bound := rounding_bound(first.dtype, str(first.op), len(ranks))) < 1:
            record.bounds[first.dtype] = max(bound, record.bounds.get(first.dtype, 0))
        return None

    def finish(self) -> None:
        """No more will come."""
        while self._waiting:
            self._give_up_oldest()
        # Of these, no rank could tell us.
        skipped = sum(stream.highest for stream in self._streams.values()) - self._begun
        if lost := max(skipped, self._unreported - self._record.unchecked.get(_UNFINISHED, 0)):
            self._record.calls += lost
            _count(self._record.unchecked, _UNFINISHED, lost)

    def record(self) -> Watched:
        """As things stand."""
        record = self._record
        record.left, record.raised = to_spans(sorted(self._left)), [r for r in sorted(self._left) if self._left[r]]
        record.caught, record.missed = ([r for r in sorted(self._controls) if self._controls[r] == c] for c in (1, 0))
        record.unproven = sorted(self._digested - self._controls.keys())
        nodes: dict[str, Node] = {}
        for rank, host in sorted(self._hosts.items()):
            node, facts = nodes.setdefault(host, Node(host, [], [], {"host.name": host})), {**self.facts.get(rank, {})}
            node.ranks.append(rank)
            node.devices.append(int(facts.pop("index", 0)))
            node.fingerprint |= facts
        record.nodes = list(nodes.values())
        record.libraries = sorted({backend_for(facts["backend"]).title for facts in self.facts.values()})
        return record

    def traffic(self) -> Traffic:
        groups = {name: number for number, name in enumerate(dict.fromkeys(name for name, _ in self._traffic))}
        calls = [
            JobCall.of(each.call, each.dtype, each.sent or each.received, each.op, each.root, groups[name])
            for name, each in self._traffic
            if each.call != BARRIER
        ]
        return Traffic.of(self._record.ranks, [self._streams[name].ranks for name in groups], calls)


def _count(counts: dict[str, int], key: str, more: int = 1) -> None:
    key = key if key in counts or len(counts) < _MOST_SORTS else "others"
    counts[key] = counts.get(key, 0) + more
