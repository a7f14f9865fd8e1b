"""One world's frames to its record: each call is judged once all its ranks have spoken, and is then forgotten."""

import json
import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import cast

from collective_truth.backends import backend_for
from collective_truth.plan.traffic import JobCall, Traffic
from collective_truth.records.common import Node
from collective_truth.records.spans import to_spans
from collective_truth.records.watch import Coverage, Disagreement, Watched, WatchedCall, WrongResult
from collective_truth.watcher.compare import disagreement
from collective_truth.watcher.digest import Weights
from collective_truth.watcher.proof import Proof
from collective_truth.watcher.tally import MOST_KINDS, MOST_NOTES, CompleteCall, GroupCounts, Tally, watched_call
from collective_truth.watcher.wire import (
    BARRIER,
    CAPTURED,
    MAY_UNPAIR,
    NOT_SAMPLED,
    RAISED,
    Frame,
    Kind,
    Membership,
    Signature,
)

_MOST_WAITING = 128 << 20
"""Bytes, of calls of which some rank has yet to speak."""
_COST_OF_A_FRAME = 300
_MOST_GROUPS = 64
"""The record keeps the coverage of this many, the worst first."""
_TRAFFIC = 2048
"""Calls: the latest, or those up to the first wrong one."""
_UNFINISHED = "some rank did not finish them, did not wait for them, or could not report them in time"
_STRANGERS = "some members of their group were not watched as part of this job"
_OUT_OF_STEP = "the ranks' calls no longer paired up"
_weights_of = lru_cache(maxsize=8)(Weights)


@dataclass(eq=False)
class _Group:
    title: str
    ranks: list[int | None]
    """The rank at each place, once it has reported. What a group says of its own ranks may not be true."""
    is_control: bool
    is_ambiguous: bool = False
    """Two ranks have claimed one place, so this is really several groups that we cannot tell apart."""
    counts: dict[tuple[int, ...], GroupCounts] = field(default_factory=lambda: defaultdict(GroupCounts))
    """By a message's sender and receiver. The collectives have the empty key."""

    def known_ranks(self, pair: tuple[int, ...] = ()) -> list[int]:
        ranks = [self.ranks[place] for place in pair] if pair else self.ranks
        return [rank for rank in ranks if rank is not None]


@dataclass(eq=False)
class _Sequence:
    group: _Group
    pair: tuple[int, ...]
    """The places of a sender and a receiver. It is empty for the group's collectives."""
    highest: int = 0
    begun: int = 0
    forgotten: int = 0
    out_of_step_after: float = float("inf")
    not_made: Counter[int] = field(default_factory=Counter)
    """Number -> the ranks that did not really make that call, while they are not all."""

    @property
    def size(self) -> int:
        return len(self.pair or self.group.ranks)

    @property
    def ranks(self) -> list[int]:
        return self.group.known_ranks(self.pair)

    def is_in_step(self, number: int) -> bool:
        return not self.group.is_ambiguous and number <= min([self.out_of_step_after, *self.not_made])


@dataclass(slots=True)
class _Call:
    sequence: _Sequence
    number: int
    signatures: list[Signature | None]
    outcomes: dict[int, bytes | str] = field(default_factory=dict)
    """Digests, or the reason that there are none."""
    issued: int = 0
    size: int = 0


@lru_cache(maxsize=4096)
def _signature(payload: bytes) -> Signature:
    signature = Signature(*json.loads(payload))
    return signature._replace(sent=tuple(signature.sent), received=tuple(signature.received))


class Judge:
    def __init__(self, size: int, seed: bytes, tell: Callable[[Watched, WrongResult | Disagreement], None]) -> None:
        """`seed` is that of the ranks' digests. `tell` hears of each finding as it is made."""
        self._weights, self._tell = partial(_weights_of, seed), tell
        self._tally = Tally(size, self._weights)
        self._record = self._tally.record
        self._proof = Proof()
        self._hosts: dict[int, str] = {}
        self.facts: dict[int, dict[str, str]] = {}
        self._left: dict[int, bool] = {}
        self._bypasses: dict[str, set[int]] = {}
        self._groups: dict[int, _Group] = {}
        self._sequences: dict[tuple[int, tuple[int, ...]], _Sequence] = {}
        """By group and channel."""
        self._seats: dict[tuple[int, int], tuple[_Sequence, int]] = {}
        """For a rank and its own id of a sequence: that sequence, and the rank's place in its calls."""
        self._waiting: OrderedDict[tuple[_Sequence, int], _Call] = OrderedDict()
        self._waiting_size = 0
        self._admits_until = float("inf")
        self._traffic: deque[tuple[_Sequence, Signature]] = deque(maxlen=_TRAFFIC)

    def greet(self, rank: int, host: str) -> bool:
        """Says whether to listen to a rank that has connected."""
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
        if len(self._record.failures) < MOST_NOTES and (rank, what) not in self._record.failures:
            self._record.failures.append((rank, what))

    def take(self, rank: int, frame: Frame) -> None:
        """Takes one frame. One that makes no sense costs its own call, and the verdict of clean."""
        try:
            if frame.kind in (Kind.ISSUED, Kind.DONE, Kind.UNSEEN):
                self._take_part_of_call(rank, frame)
            else:
                self._take_news_of_rank(rank, frame)
        except Exception as error:
            self._note_failure(rank, f"a report could not be understood: {type(error).__name__}: {error}")

    def _take_news_of_rank(self, rank: int, frame: Frame) -> None:
        kind, subject, _, payload = frame
        if kind == Kind.GROUP:
            title, size, place, is_control = Membership(*json.loads(payload))
            group = self._groups.setdefault(subject, _Group(title, [None] * size, is_control))
            group.is_ambiguous |= group.ranks[place] is not None
            group.ranks[place] = rank
        elif kind == Kind.SEQUENCE:
            group_id, place, channel = json.loads(payload)
            channel = tuple(channel or ())
            sequence = self._sequences.setdefault((group_id, channel), _Sequence(self._groups[group_id], channel[:2]))
            self._seats[rank, subject] = sequence, channel.index(place) if channel else place
        elif kind == Kind.FACTS:
            # A job on GPUs often has a group on the host besides.
            if self.facts.get(rank, {}).get("device.type", "cpu") == "cpu":
                self.facts[rank] = json.loads(payload)
        elif kind == Kind.BYPASSED:
            what = payload.decode(errors="replace")
            if what in self._bypasses or len(self._bypasses) < _MOST_GROUPS:
                self._bypasses.setdefault(what, set()).add(rank)
        elif kind == Kind.FAILED:
            self._note_failure(rank, payload.decode(errors="replace"))
        elif kind == Kind.GOODBYE:
            self._left[rank], unreported = json.loads(payload)
            for subject, number in unreported:
                sequence, _ = self._seats[rank, subject]
                sequence.highest = max(sequence.highest, number)

    def _take_part_of_call(self, rank: int, frame: Frame) -> None:
        kind, subject, number, payload = frame
        sequence, place = self._seats[rank, subject]
        call = self._waiting.get((sequence, number))
        if kind == Kind.UNSEEN and payload.decode() in MAY_UNPAIR:
            self._record.captured += payload.decode() == CAPTURED and not sequence.not_made[number]
            sequence.not_made[number] += 1
            if sequence.not_made[number] == sequence.size or len(sequence.not_made) > MOST_KINDS:
                del sequence.not_made[number]
        if call is None:
            if kind != Kind.ISSUED or number <= sequence.forgotten:
                return
            call = self._waiting[sequence, number] = _Call(sequence, number, [None] * sequence.size)
            sequence.highest = max(sequence.highest, number)
            sequence.begun += 1
            if not (self._record.wrong or sequence.group.is_control):
                self._traffic.append((sequence, _signature(payload)))
        size = len(payload) + _COST_OF_A_FRAME
        call.size += size
        self._waiting_size += size
        if kind == Kind.ISSUED:
            call.signatures[place] = _signature(payload)
            call.issued += 1
            if call.issued == sequence.size:
                self._hold_to_agreement(call)
        elif call.signatures[place]:
            call.outcomes[place] = payload if kind == Kind.DONE else payload.decode()
        if len(call.outcomes) == sequence.size:
            self._settle(self._waiting.pop((sequence, number)))
        while self._waiting_size > _MOST_WAITING:
            self._give_up_oldest()

    def _give_up_oldest(self) -> None:
        _, call = self._waiting.popitem(last=False)
        call.sequence.forgotten = max(call.sequence.forgotten, call.number)
        if call.issued < len(call.signatures):
            self._hold_to_agreement(call)
        self._settle(call)

    def _hold_to_agreement(self, call: _Call) -> None:
        sequence, group = call.sequence, call.sequence.group
        if not (sequence.is_in_step(call.number) and (about := disagreement(tuple(call.signatures)))):
            return
        sequence.out_of_step_after = call.number - 1
        sides: dict[WatchedCall, list[int]] = {}
        for place, signature in enumerate(call.signatures):
            rank = group.ranks[sequence.pair[place] if sequence.pair else place]
            if signature and rank is not None:
                sides.setdefault(watched_call(group.title, sequence.ranks, call.number, signature), []).append(rank)
        if len(self._record.disagreements) < MOST_NOTES:
            found = Disagreement(about, [(to_spans(ranks), seen) for seen, ranks in sides.items()][:MOST_NOTES])
            self._record.disagreements.append(found)
            self._tell(self.record(), found)

    def _settle(self, call: _Call) -> None:
        """Judges a call of which no more will be heard. A control differs only in where its outcome goes."""
        self._waiting_size -= call.size
        sequence, group = call.sequence, call.sequence.group
        if not group.is_control:
            for wrong in self._judge(call, self._tally, sequence.ranks):
                if not self._proof.missed:
                    self._tell(self.record(), wrong)
        elif len(call.outcomes) == sequence.size:
            tally = Tally(sequence.size, self._weights)
            self._judge(call, tally, range(sequence.size))
            self._proof.take(sequence.ranks[0], cast(Signature, call.signatures[0]), tally.record)

    def _judge(self, call: _Call, tally: Tally, ranks: Sequence[int]) -> list[WrongResult]:
        sequence = call.sequence
        signatures = [signature for signature in call.signatures if signature]
        is_empty = len(signatures) == sequence.size and not any(any(own.sent + own.received) for own in signatures)
        if is_empty or all(own.call == BARRIER for own in signatures):
            return []
        counts = sequence.group.counts[sequence.pair]
        outcomes = [call.outcomes.get(place) for place in range(sequence.size)]
        reason = self._obstacle(call, outcomes)
        if reason == NOT_SAMPLED:
            tally.count_not_sampled(counts, signatures[0])
        elif outcomes == [RAISED] * sequence.size:
            tally.count_refused(RAISED)
        elif reason:
            tally.count_unchecked(counts, signatures, reason)
        else:
            payloads = cast(list[bytes], outcomes)
            return tally.judge(counts, CompleteCall(sequence.group.title, call.number, ranks, signatures, payloads))
        return []

    def _obstacle(self, call: _Call, outcomes: Sequence[bytes | str | None]) -> str | None:
        """Says why a call's digests cannot be compared, if that is so."""
        reasons = [outcome for outcome in outcomes if isinstance(outcome, str)]
        if reasons:
            return reasons[0]
        if None in outcomes:
            is_whole = call.sequence.pair or None not in call.sequence.group.ranks
            return _UNFINISHED if is_whole else _STRANGERS
        return None if call.sequence.is_in_step(call.number) else _OUT_OF_STEP

    def finish(self) -> None:
        """Settles every call, since no more will come."""
        while self._waiting:
            self._give_up_oldest()
        for sequence in self._sequences.values():
            lost = sequence.highest - sequence.begun
            if lost > 0 and not sequence.group.is_control:
                self._tally.count_lost(sequence.group.counts[sequence.pair], lost, _UNFINISHED)

    def record(self) -> Watched:
        """Gives the record as things stand."""
        record, tally = self._record, self._tally
        record.left = to_spans(sorted(self._left))
        record.raised = sorted(rank for rank, has_raised in self._left.items() if has_raised)
        lacking = self._proof.lacking(tally.digests_used)
        record.missed = sorted(self._proof.missed)
        record.unproven = sorted({rank for rank, _, _ in lacking} - self._proof.missed)
        record.caught = sorted(self._proof.ranks().difference(record.missed, record.unproven))
        owed = {f"{dtype} on {device}" for rank, device, dtype in lacking if rank not in self._proof.missed}
        record.controls_owed = sorted(owed)[:MOST_NOTES]
        record.groups = self._coverage()
        record.never_sampled = sorted(tally.kinds_left_out - record.covered.keys())[:MOST_KINDS]
        record.unchecked_ranks = to_spans(sorted(self._hosts.keys() - tally.checked_ranks) if record.groups else ())
        record.bypasses = {what: to_spans(sorted(ranks)) for what, ranks in self._bypasses.items()}
        record.nodes = self._nodes()
        record.libraries = sorted({backend_for(facts["backend"]).title for facts in self.facts.values()})
        return record

    def _coverage(self) -> list[Coverage]:
        groups = [
            counts.coverage(group.title, group.known_ranks(pair), are_messages=bool(pair))
            for group in self._groups.values()
            for pair, counts in group.counts.items()
            if counts.is_used and not group.is_control
        ]
        return sorted(groups, key=lambda each: (each.is_enough, each.share))[:_MOST_GROUPS]

    def _nodes(self) -> list[Node]:
        nodes: dict[str, Node] = {}
        for rank, host in sorted(self._hosts.items()):
            node = nodes.setdefault(host, Node(host, [], [], {"host.name": host}))
            facts = dict(self.facts.get(rank, {}))
            node.ranks.append(rank)
            node.devices.append(int(facts.pop("index", 0)))
            node.fingerprint |= facts
        return list(nodes.values())

    def traffic(self) -> Traffic:
        """Gives the job's latest calls, for `stress --like`. Groups with members outside the job are left out."""
        whole = [sequence for sequence in dict(self._traffic) if len(set(sequence.ranks)) == sequence.size]
        numbers = {sequence: number for number, sequence in enumerate(whole)}
        calls = [
            JobCall.of(each.call, each.dtype, each.sent or each.received, each.op, each.root, numbers[sequence])
            for sequence, each in self._traffic
            if each.call != BARRIER and sequence in numbers
        ]
        return Traffic.of(self._record.ranks, [sequence.ranks for sequence in whole], calls)
