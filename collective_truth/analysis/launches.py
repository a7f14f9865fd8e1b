"""One launch, as all its ranks recorded it. A pass needs positive evidence from every one of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from operator import or_

from collective_truth.analysis.result import Break, Finding, Firing
from collective_truth.backends import failure_reason
from collective_truth.errors import UsageError
from collective_truth.evidence.reader import Evidence, RankLaunch
from collective_truth.oracle.findings import KINDS
from collective_truth.plan.cases import parse_case
from collective_truth.records.run import End, Found, Start, Streamed, Tally
from collective_truth.records.spans import Spans, from_mask, to_mask

_ROLES = ("trial", "control", "stage", "sizes")
_UNFINISHED = {"never-written", "contribution-missing", "other-rank-data", "unexplained"}
"""What a call may leave behind when its peer is killed."""


@dataclass
class LaunchView:
    name: str
    start: Start
    members: list[int]
    parts: dict[int, RankLaunch]
    cases: Sequence[str]
    """What the spans refer to."""

    @cached_property
    def ends(self) -> dict[int, End]:
        return {rank: part.end for rank, part in self.parts.items() if part.end and part.start == self.start}

    @cached_property
    def outcome(self) -> str:
        """finished, hang or error; or `abandoned`, if any rank's end is unknown."""
        outcomes = {end.outcome for end in self.ends.values()}
        if sorted(self.ends) != self.members or "interrupted" in outcomes:
            return "abandoned"
        return "finished" if outcomes == {"finished"} else "hang" if "hang" in outcomes else "error"

    def _mask(self, *spans: Spans) -> int:
        return to_mask((span for each in spans for span in each), len(self.cases))

    def _recorded(self, end: End) -> int:
        return self._mask(end.passed, end.wrong, *end.unsupported.values(), *end.skipped.values())

    @cached_property
    def _failed(self) -> dict[int, int]:
        """Each rank that raised or died of its own accord, or was cut off -> the cases that it had not got through."""
        errors = {rank: end for rank, end in self.ends.items() if end.outcome == "error"}
        cut_off = [rank for rank, end in self.ends.items() if end.outcome == "interrupted"]
        every = (1 << len(self.cases)) - 1
        return {rank: every & ~self._recorded(self.ends[rank]) for rank in (*_failed_first(errors), *cut_off)}

    def _void(self, rank: int) -> int:
        """The cases whose output on `rank` proves nothing: no library promises a result when a peer fails."""
        return reduce(or_, (cases for peer, cases in self._failed.items() if peer != rank), 0)

    def _found(self, part: RankLaunch) -> Iterator[Found]:
        yield from part.findings
        for repeats in part.repeats:
            for number, wrong in zip(repeats.cases, repeats.wrong, strict=False):
                case = self.cases[number] if 0 <= number < len(self.cases) else "an unknown case"
                yield Found(case=case, kinds=repeats.kinds, summary="", wrong=wrong, sources=repeats.sources)

    @cached_property
    def _judged(self) -> tuple[list[Finding], int]:
        arm, trial, findings, discounted = self.start.arm, self.start.trial, [], 0
        for rank, part in sorted(self.parts.items()):
            copy_broken = any("copy-broken" in found.kinds for found in part.findings)
            void = {self.cases[number] for number in from_mask(self._void(rank))}
            only_cut_off = all(self.ends[peer].outcome == "interrupted" for peer in self._failed)
            for found in self._found(part):
                looks_unfinished = not _UNFINISHED.isdisjoint(found.kinds)
                if found.case in void and not found.place and (looks_unfinished or not only_cut_off):
                    discounted += 1
                    continue
                kinds, case = _known_kinds(found.kinds, copy_broken), _readable(found.case)
                summary = found.summary or KINDS[kinds[0]]
                findings.append(
                    Finding(
                        arm, trial, rank, case, kinds, summary, found.wrong, found.sources, found.parts, found.place
                    )
                )
            peers_got_there = all(peer == rank or self.parts[peer].verdict for peer in self._failed)
            if peers_got_there and (mismatch := self._verdict_mismatch(part.verdict)):
                kinds = _known_kinds(("verdict-mismatch",), copy_broken)
                findings.append(Finding(arm, trial, rank, "verdict", kinds, mismatch))
        return findings, discounted

    @property
    def findings(self) -> list[Finding]:
        return self._judged[0]

    @property
    def discounted(self) -> int:
        return self._judged[1]

    @cached_property
    def _failures_sent(self) -> int | None:
        verdicts = [part.verdict for part in self.parts.values() if part.verdict]
        return sum(verdict.sent for verdict in verdicts) if len(verdicts) == len(self.members) else None

    def _verdict_mismatch(self, verdict: Tally | None) -> str | None:
        sent = self._failures_sent
        if verdict is None or (verdict.nonces_agree and sent in (None, verdict.total)):
            return None
        counted = "" if sent is None else f", where the ranks' own records count {sent}"
        nonces = "" if verdict.nonces_agree else ", and the wrong nonces"
        return f"the verdict's all-reduce returned {verdict.total} failures{counted}{nonces}"

    @property
    def says_wrong(self) -> bool:
        """Any one of a rank's records is enough, so that losing the others cannot hide a wrong result."""
        if any(record.wrong for record in self.streamed):
            return True
        if self.findings or self._failed:
            return bool(self.findings or self.wrong)
        return any(
            (part.end and part.end.wrong) or (part.verdict and part.verdict.sent) for part in self.parts.values()
        )

    @property
    def streamed(self) -> list[Streamed]:
        return [part.streamed for part in self.parts.values() if part.streamed]

    @cached_property
    def firings(self) -> list[Firing]:
        parts = sorted(self.parts.items())
        return [_firing(fired.fault, rank, fired.case) for rank, part in parts for fired in part.fired]

    def by_reason(self, word: str) -> dict[str, int]:
        """Of the cases that were `unsupported`, or `skipped`."""
        masks: dict[str, int] = {}
        for end in self.ends.values():
            for reason, spans in getattr(end, word).items():
                masks[reason] = masks.get(reason, 0) | self._mask(spans)
        return masks

    @cached_property
    def wrong(self) -> int:
        return reduce(or_, (self._mask(end.wrong) & ~self._void(rank) for rank, end in self.ends.items()), 0)

    @cached_property
    def passed(self) -> int:
        mask = (1 << len(self.cases)) - 1 if sorted(self.ends) == self.members else 0
        for end in self.ends.values():
            mask &= self._mask(end.passed)
        return mask

    def lost_log_lines(self, rank: int) -> bool:
        logs = self.parts[rank].logs
        return any(logs.get(stream, "").count("\n") < lines for stream, lines in self.ends[rank].logs.items())

    def gaps(self) -> Iterator[str]:
        """What a finished launch must have recorded, and did not."""
        for rank, end in self.ends.items():
            if self.start.attempt == 0 and self._recorded(end) != (1 << len(self.cases)) - 1:
                yield f"rank {rank} did not record every case"
            if self.parts[rank].verdict is None or self.parts[rank].software is None:
                yield f"rank {rank}'s records are incomplete"
            if self.lost_log_lines(rank):
                yield f"rank {rank}'s log has lost lines"

    def as_break(self) -> Break:
        ends = {rank: end for rank, end in self.ends.items() if end.outcome != "finished"}
        origin = _hung_first(ends) if self.outcome == "hang" else _failed_first(ends)
        first = ends[origin[0]]
        message = next(
            (end.message for end in (first, *ends.values()) if end.outcome == self.outcome and end.message), ""
        )
        logged = "".join(self.parts[origin[0]].logs.values())
        reason = message if self.outcome == "hang" else failure_reason(message, logged)
        where = (self.start.arm, self.start.trial, self.outcome, first.phase, first.case)
        return Break(*where, tuple(origin), message, ends, reason)


_firing = lru_cache(maxsize=1 << 16)(Firing)


@lru_cache(maxsize=1 << 12)
def _known_kinds(kinds: tuple[str, ...], copy_broken: bool) -> tuple[str, ...]:
    known = [kind for kind in kinds if kind in KINDS] or ["unexplained"]
    return tuple(dict.fromkeys(["copy-broken", *known] if copy_broken else known))


@lru_cache(maxsize=1 << 16)
def _readable(case: str) -> str:
    """Reports parse case ids, so a damaged one must not look like one."""
    try:
        parse_case(case)
    except UsageError:
        return case.replace("/", " ")
    return case


def _hung_first(ends: dict[int, End]) -> list[int]:
    """Ranks that wait for another do so inside torch, or at the store. They wait for one that is elsewhere."""

    def waits_in_torch(end: End) -> bool:
        current_thread = end.stack.rpartition("(most recent call first):")[2]
        innermost = current_thread.strip().partition("\n")[0]
        return "/torch/" in innermost or "/agreement.py" in innermost

    return [rank for rank, end in ends.items() if not waits_in_torch(end)] or list(ends)


def _failed_first(ends: dict[int, End]) -> list[int]:
    """A process that died takes its peers down with exceptions, and one that raised first was not stopped."""
    failed = {rank: end for rank, end in ends.items() if end.outcome == "error"}
    died = [rank for rank, end in failed.items() if not end.raised]
    not_peer = [rank for rank, end in failed.items() if "by peer" not in end.message]
    return died or not_peer or list(failed) or list(ends)


def _without_extras(part: RankLaunch) -> RankLaunch:
    """A control's or a stage's records name their role, and never count against a trial."""
    if not any(record and record.role for record in (part.verdict, part.end, *part.findings)):
        return part
    return replace(
        part,
        verdict=None if part.verdict and part.verdict.role else part.verdict,
        end=None if part.end and part.end.role else part.end,
        findings=[found for found in part.findings if not found.role],
    )


def launch_views(evidence: Evidence, problems: list[str]) -> list[LaunchView]:
    plan, views = evidence.plan, []
    arms = {arm.name for arm in plan.arms}
    for name, parts in evidence.launches.items():
        starts = (part.start for part in parts.values() if part.start)
        start = next((start for start in starts if start.role in _ROLES and start.arm in arms), None)
        if start is None:
            problems.append(f"launch {name} has lost its start records")
            # It belongs to no known trial, but a wrong result in it must still count.
            start = Start(name, "orphan", plan.arms[0].name, trial=-1, attempt=0, members=[])
        if start.role in ("trial", "orphan"):
            parts = {rank: _without_extras(part) for rank, part in parts.items()}
        members = from_mask(to_mask(start.members, plan.nproc))
        views.append(view := LaunchView(name, start, members, parts, start.cases or plan.cases))
        if start.role == "control" and view.outcome == "finished" and (gap := next(view.gaps(), None)):
            problems.append(f"the control: {gap}")
    return views
