"""Runs cases on a live process group and judges each against constructed truth."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from collective_truth.backends import BACKENDS, Backend
from collective_truth.oracle.blueprint import Blueprint, bytes_needed
from collective_truth.oracle.comparison import examine
from collective_truth.oracle.diagnosis import Context
from collective_truth.oracle.tiles import Message
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import NO_CALL, Case
from collective_truth.plan.collectives import Call
from collective_truth.plan.dtypes import DTYPES
from collective_truth.worker import ordering
from collective_truth.worker.agreement import Agreement, NoAgreement
from collective_truth.worker.arena import Arena, Arenas
from collective_truth.worker.boundary import reduce_op
from collective_truth.worker.faults import InjectedRefusal
from collective_truth.worker.recovery import recover

_ALWAYS_FITS = 128 << 20
_REMEMBERED_CALLS = 4
REFUSAL_SECONDS = 10
"""Ranks that also refuse do so at once; those that do not are blocked in the call."""


class Team(NamedTuple):
    group: Any
    ranks: Sequence[int]
    """Group rank -> torch's global rank."""
    me: int


class Outcome(NamedTuple):
    word: str
    """pass, wrong, unsupported or skipped."""
    nbytes: int = 0
    """Output bytes compared."""
    detail: str | None = None
    """Why it was not checked; or, for a full-range sum, the digest of the result."""


class LoneRefusal(Exception):
    """Going on would pair this rank's next call with another rank's current one."""


class _Refused(Exception):
    pass


@dataclass(frozen=True)
class Refusals:
    """Which exceptions mean "not supported". Any other is an error."""

    backend: Backend
    overridden: Collection[str]
    logged: Callable[[], str] = str
    """What the library has logged since this was last called."""

    def reason(self, case: Case, error: Exception) -> str | None:
        # torch raises NotImplementedError for failures too, so only somebody's own code may decline with it.
        own = self.backend.name not in BACKENDS or any(name in self.overridden for name in case.row.functions)
        if isinstance(error, InjectedRefusal) or (own and isinstance(error, NotImplementedError)):
            return str(error).strip().partition("\n")[0][:200] or "not implemented"
        return self.backend.refusal_in(str(error), self.logged())


@dataclass
class Checker:
    arenas: Arenas
    functions: Any
    trial: str
    """Names the seed, arm and trial, from which all payloads derive."""
    everyone: Team
    members: Sequence[int]
    """torch's global rank -> the rank that reports name."""
    agreement: Agreement
    refusals: Refusals
    on_finding: Callable[[dict[str, Any]], None]
    _teams: dict[str | None, Team | None] = field(default_factory=dict)
    _refused: set[Case] = field(default_factory=set)
    _history: deque[list[Message]] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_CALLS))

    def run(self, case: Case) -> Outcome:
        if reason := ordering.missing_feature(self.arenas.device, case.mode):
            return Outcome("skipped", detail=reason)
        if case.lopsided and replace(case, side="both") in self._refused:
            return Outcome("skipped", detail="the library refuses this layout, and a refusal on one side would block")
        team = self._team(case) if case.group else self.everyone
        if team is None:
            return Outcome("pass")
        if reason := self._shortage(case, team):
            return Outcome("skipped", detail=reason)
        try:
            return self._without_call(case, team) if case.mode == NO_CALL else self._rounds(case, team)
        except _Refused as refused:
            try:
                self.agreement.gather(f"refused/{case.id}", "", team.ranks, at_most=REFUSAL_SECONDS)
            except NoAgreement as silence:
                raise LoneRefusal(f"this rank refused the call ({refused}), but had {silence}") from refused.__cause__
            if case.row.batched and not self.arenas.device.is_host:
                recover(team.group, self.arenas.device)
            self._refused.add(case)
            return Outcome("unsupported", detail=str(refused))

    def _team(self, case: Case) -> Team | None:
        if case.group not in self._teams:
            ranks, me = list(case.members(len(self.everyone.ranks))), self.everyone.me
            group = dist.new_group(ranks)
            self._teams[case.group] = Team(group, ranks, ranks.index(me)) if me in ranks else None
        return self._teams[case.group]

    def _shortage(self, case: Case, team: Team) -> str | None:
        world = len(team.ranks)
        if case.count * DTYPES[case.dtype].itemsize * world * 2 < _ALWAYS_FITS:
            return None
        # Twice over, since a library may stage a full copy.
        needed = bytes_needed(case, team.me, world) * (2 + 2 * ordering.ROUNDS * bool(case.mode))
        self.agreement.gather(f"released/{case.id}", "", team.ranks)
        free = self.arenas.device.free_bytes()
        short = self.agreement.gather(f"fits/{case.id}", "no" * (free is not None and free < needed), team.ranks)
        return "not enough free memory" if any(short) else None

    def _without_call(self, case: Case, team: Team) -> Outcome:
        """The right result is put in by hand, so anything wrong is the memory's or the copies'. It counts no bytes."""
        blueprint = Blueprint(Truth(self.trial, case, len(team.ranks)), team.me)
        for region in blueprint.regions:
            region.before = region.after or region.before
        return Outcome("wrong" if self._is_wrong(self.arenas.prepare(blueprint), team, []) else "pass")

    def _rounds(self, case: Case, team: Team) -> Outcome:
        first = Truth(self.trial, case, len(team.ranks))
        at_once = ordering.ROUNDS if case.mode else 1
        wrong, nbytes, digest = False, 0, None
        for start in range(0, first.rounds, at_once):
            arenas = [
                self.arenas.prepare(Blueprint(Truth(self.trial, case, first.world, n) if n else first, team.me))
                for n in range(start, start + at_once)
            ]
            self._issue_all(case, team, arenas, may_refuse=start == 0)
            for position, arena in enumerate(arenas):
                # Later rounds still run after a finding, to stay in step with the other ranks.
                wrong = wrong or self._is_wrong(arena, team, arenas[position + 1 :])
                results = _results(arena)
                self._history.append(results)
                nbytes += sum([message.nbytes for message in results])
            if case.values == "full_range" and arenas[0].blueprint.received:
                digest = _digest(arenas[0])
            del arenas, arena  # or the next round would need room for two
        return Outcome("wrong" if wrong else "pass", nbytes, digest)

    def _issue_all(self, case: Case, team: Team, arenas: list[Arena], may_refuse: bool) -> None:
        options = {"group": team.group, "op": reduce_op(case.op)} if case.op else {"group": team.group}

        def issue(arena: Arena, **more: Any) -> Any:
            nonlocal may_refuse
            call = Call(arena.blueprint.seat, *arena.tensors(), team.ranks, options | more)
            work = case.row.call(self.functions, call)
            # Having made this very call, a library cannot say that it lacks it. An async call may refuse at its
            # wait, and capturing is another matter.
            may_refuse = may_refuse and case.mode in ("late", "graph")
            return work

        def spare() -> Arena:
            return self.arenas.prepare(Blueprint(Truth(self.trial, case, len(team.ranks), 2**20), team.me))

        self.refusals.logged()  # earlier lines are no reason for this call
        try:
            if case.mode:
                ordering.MODES[case.mode](self.arenas.device, arenas, spare, issue)
            else:
                issue(arenas[0])
        except Exception as error:
            if may_refuse and (reason := self.refusals.reason(case, error)):
                raise _Refused(reason) from error
            raise
        self.arenas.device.synchronize()

    def _is_wrong(self, arena: Arena, team: Team, later: list[Arena]) -> bool:
        differences = arena.differences()
        if (first := next(differences, None)) is None:
            return False
        context = Context(
            ranks=[self.members[rank] for rank in team.ranks],
            earlier=list(chain.from_iterable(self._history)),
            later=[message for other in later for message in _results(other)],
        )
        if finding := examine(arena.blueprint, chain([first], differences), context):
            self.on_finding(finding)
        return finding is not None


def _results(arena: Arena) -> list[Message]:
    return [region.after for region in arena.blueprint.received if region.after is not None]


def _digest(arena: Arena) -> str:
    output = arena.tensors()[1][0].cpu().contiguous().view(-1).view(torch.uint8)
    return sha256(output.numpy().data).hexdigest()[:16]
