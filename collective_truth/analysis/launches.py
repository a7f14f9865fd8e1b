"""One launch, as all its ranks recorded it. A pass needs positive evidence from every one of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_

from collective_truth.analysis.result import Break, Finding, Firing
from collective_truth.backends.failures import failure_reason
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import Record
from collective_truth.evidence.reader import Evidence, RankLaunch
from collective_truth.evidence.spans import from_mask, to_mask
from collective_truth.oracle.kinds import KINDS
from collective_truth.plan.cases import parse_case

_ROLES = ("trial", "control", "stage")


@dataclass
class LaunchView:
    name: str
    start: Record
    members: list[int]
    parts: dict[int, RankLaunch]
    cases: Sequence[str]
    """What the spans refer to."""

    @property
    def size(self) -> int:
        return len(self.cases)

    @cached_property
    def ends(self) -> dict[int, Record]:
        return {rank: part.end for rank, part in self.parts.items() if part.end and part.start == self.start}

    @cached_property
    def outcome(self) -> str:
        """finished, hang or error; or `abandoned`, if any rank's end is unknown."""
        outcomes = {end["outcome"] for end in self.ends.values()}
        if sorted(self.ends) != self.members or "interrupted" in outcomes:
            return "abandoned"
        return "finished" if outcomes == {"finished"} else "hang" if "hang" in outcomes else "error"

    @cached_property
    def _failed(self) -> dict[int, int]:
        """Each rank that raised or died of its own accord, or was cut off -> the cases that it had not got through."""
        errors = {rank: end for rank, end in self.ends.items() if end["outcome"] == "error"}
        cut_off = [rank for rank, end in self.ends.items() if end["outcome"] == "interrupted"]
        return {rank: ~self._recorded(self.ends[rank]) for rank in (*_failed_first(errors), *cut_off)}

    def _recorded(self, end: Record) -> int:
        reasons = [*end.get("unsupported", {}).values(), *end.get("skipped", {}).values()]
        return to_mask([*end["pass"], *end.get("wrong", ()), *(s for spans in reasons for s in spans)], self.size)

    def _void(self, rank: int) -> int:
        """The cases whose output on `rank` proves nothing: no library promises a result when a peer fails."""
        return reduce(or_, (cases for peer, cases in self._failed.items() if peer != rank), 0)

    def _peer_failed_in(self, rank: int, case: str) -> bool:
        if case == "verdict":
            return any(peer != rank and self.parts[peer].verdict is None for peer in self._failed)
        void = self._void(rank)
        return bool(void and case in self.cases and void >> self.cases.index(case) & 1)

    @property
    def discounted(self) -> int:
        return sum(self._peer_failed_in(rank, f["case"]) for rank, part in self.parts.items() for f in part.finding)

    @cached_property
    def findings(self) -> list[Finding]:
        arm, trial, found = self.start["arm"], self.start["trial"], []
        for rank, part in sorted(self.parts.items()):
            copy_broken = any("copy-broken" in record["kinds"] for record in part.finding)
            for record in part.finding:
                if self._peer_failed_in(rank, record["case"]):
                    continue
                kinds = [kind for kind in record["kinds"] if kind in KINDS] or ["unexplained"]
                found.append(
                    Finding(
                        arm,
                        trial,
                        rank,
                        _readable(record["case"]),
                        tuple(dict.fromkeys(["copy-broken"] * copy_broken + kinds)),
                        record["summary"],
                        record.get("wrong", 0),
                        tuple(record.get("sources", ())),
                        tuple(record.get("parts", ())),
                    )
                )
            if not self._peer_failed_in(rank, "verdict") and (summary := self._verdict_mismatch(part.verdict)):
                kinds = ["copy-broken"] * copy_broken + ["verdict-mismatch"]
                found.append(Finding(arm, trial, rank, "verdict", tuple(kinds), summary))
        return found

    @cached_property
    def _failures_sent(self) -> int | None:
        verdicts = [part.verdict for part in self.parts.values() if part.verdict]
        return sum(verdict["sent"] for verdict in verdicts) if len(verdicts) == len(self.members) else None

    def _verdict_mismatch(self, verdict: Record | None) -> str | None:
        sent = self._failures_sent
        if verdict is None or (verdict["nonces_agree"] and sent in (None, verdict["total"])):
            return None
        counted = "" if sent is None else f", where the ranks' own records count {sent}"
        nonces = "" if verdict["nonces_agree"] else ", and the wrong nonces"
        return f"the verdict's all-reduce returned {verdict['total']} failures{counted}{nonces}"

    @property
    def says_wrong(self) -> bool:
        """Any one of a rank's records is enough, so that losing the others cannot hide a wrong result."""
        if self.findings or self._failed:
            return bool(self.findings or self.wrong)
        return any(
            (part.end and part.end.get("wrong")) or (part.verdict and part.verdict["sent"])
            for part in self.parts.values()
        )

    @property
    def firings(self) -> list[Firing]:
        return [Firing(r["fault"], rank, r["case"]) for rank, part in sorted(self.parts.items()) for r in part.fired]

    def by_reason(self, word: str) -> dict[str, int]:
        masks: dict[str, int] = {}
        for end in self.ends.values():
            for reason, spans in end.get(word, {}).items():
                masks[reason] = masks.get(reason, 0) | to_mask(spans, self.size)
        return masks

    @cached_property
    def wrong(self) -> int:
        masks = (to_mask(end.get("wrong", ()), self.size) & ~self._void(rank) for rank, end in self.ends.items())
        return reduce(or_, masks, 0)

    @cached_property
    def passed(self) -> int:
        mask = (1 << self.size) - 1 if sorted(self.ends) == self.members else 0
        for end in self.ends.values():
            mask &= to_mask(end["pass"], self.size)
        return mask

    def gaps(self) -> list[str]:
        """What a finished launch must have recorded, and did not."""
        gaps = []
        for rank, end in self.ends.items():
            part = self.parts[rank]
            if self.start["attempt"] == 0 and self._recorded(end) != (1 << self.size) - 1:
                gaps.append(f"rank {rank} did not record every case")
            if part.verdict is None or part.software is None:
                gaps.append(f"rank {rank}'s records are incomplete")
            if any(part.logs.get(stream, "").count("\n") < lines for stream, lines in end["logs"].items()):
                gaps.append(f"rank {rank}'s log has lost lines")
        return gaps

    def as_break(self) -> Break:
        ends = {rank: end for rank, end in self.ends.items() if end["outcome"] != "finished"}
        origin = _hung_first(ends) if self.outcome == "hang" else _failed_first(ends)
        first = ends[origin[0]]
        message = next(
            filter(None, (end.get("message") for end in (first, *ends.values()) if end["outcome"] == self.outcome)), ""
        )
        logged = "".join(self.parts[origin[0]].logs.values())
        reason = message if self.outcome == "hang" else failure_reason(message, logged)
        where = (self.start["arm"], self.start["trial"], self.outcome, first.get("phase", ""), first.get("case"))
        return Break(*where, tuple(origin), message, ends, reason)


def _readable(case: str) -> str:
    """Reports parse case ids, so a damaged one must not look like one."""
    if "/" in case:
        try:
            parse_case(case)
        except UsageError:
            return case.replace("/", " ")
    return case


def _hung_first(ends: dict[int, Record]) -> list[int]:
    """Ranks that wait for another do so inside torch. One that is stuck elsewhere is what they wait for."""

    def waits_in_torch(end: Record) -> bool:
        current_thread = end.get("stack", "").rpartition("(most recent call first):")[2]
        return "/torch/" in current_thread.strip().partition("\n")[0]

    return [rank for rank, end in ends.items() if not waits_in_torch(end)] or list(ends)


def _failed_first(ends: dict[int, Record]) -> list[int]:
    """A process that died takes its peers down with exceptions, and one that raised first was not stopped."""
    failed = {rank: end for rank, end in ends.items() if end["outcome"] == "error"}
    died = [rank for rank, end in failed.items() if not end.get("raised")]
    not_peer = [rank for rank, end in failed.items() if "by peer" not in end.get("message", "")]
    return died or not_peer or list(failed) or list(ends)


def _without_extras(part: RankLaunch) -> RankLaunch:
    """A control's or a stage's records name their role, and never count against a trial."""
    if not any(record and "role" in record for record in (part.verdict, part.end, *part.finding)):
        return part
    verdict, end = (None if record and "role" in record else record for record in (part.verdict, part.end))
    return replace(part, verdict=verdict, end=end, finding=[record for record in part.finding if "role" not in record])


def launch_views(evidence: Evidence, problems: list[str]) -> list[LaunchView]:
    plan, views = evidence.plan, []
    arms = {arm.name for arm in plan.arms}
    for name, parts in evidence.launches.items():
        starts = (part.start for part in parts.values() if part.start)
        start = next((start for start in starts if start["role"] in _ROLES and start["arm"] in arms), None)
        if start is None:
            problems.append(f"launch {name} has lost its start records")
            # It belongs to no known trial, but a wrong result in it must still count.
            start = {"role": "orphan", "arm": plan.arms[0].name, "trial": -1, "attempt": 0, "members": []}
        if start["role"] in ("trial", "orphan"):
            parts = {rank: _without_extras(part) for rank, part in parts.items()}
        members = from_mask(to_mask(start["members"], plan.nproc))
        views.append(view := LaunchView(name, start, members, parts, start.get("cases", plan.cases)))
        if start["role"] == "control" and view.outcome == "finished":
            problems += [f"the control: {gap}" for gap in view.gaps()[:1]]
    return views
