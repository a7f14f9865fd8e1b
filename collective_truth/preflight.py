"""A check inside the user's own job, on its live process group."""

import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from msgspec import field

from collective_truth.analysis.controls import further_damage, is_planted_bit
from collective_truth.analysis.result import Finding
from collective_truth.analysis.summaries import sole_sender
from collective_truth.analysis.suspects import suspects_among
from collective_truth.api import Check, CorruptionError, InconclusiveError
from collective_truth.backends import backend_for
from collective_truth.conductor.choice import bus_address
from collective_truth.errors import UsageError
from collective_truth.faults.injector import Injector, with_faults
from collective_truth.machine.software import identity_of
from collective_truth.memory.buffers import Memory
from collective_truth.memory.device import Device
from collective_truth.oracle.findings import Damage
from collective_truth.plan.cases import PLAIN_GATHER, Case, controls
from collective_truth.plan.collectives import CALLED_BY
from collective_truth.plan.faults import parse_injection
from collective_truth.plan.spelling import collective_names, texts
from collective_truth.plan.suites import preflight_cases, suite_cases
from collective_truth.records.common import Node
from collective_truth.records.trial import Outcome
from collective_truth.report import words
from collective_truth.routes import Opening
from collective_truth.routes.torch import TorchRoute, abandon, is_in_step
from collective_truth.worker.agreement import Agreement, NoAgreement
from collective_truth.worker.checker import REFUSAL_SECONDS, Checker, HeldRank
from collective_truth.worker.overrides import OVERRIDES, canonical_name, delivering

Functions = Mapping[str, Callable[..., Any]]

_CLOSED = "The ranks are out of step, so the group cannot be used again"


def check(
    group: Any = None,
    *,
    functions: Functions | None = None,
    suite: str | Sequence[str] | None = None,
    collectives: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    counts: Sequence[int | str] = (),
    inject: Sequence[str] = (),
    device: torch.device | str | None = None,
    timeout: float = 60,
    raises: bool = True,
) -> Check:
    """Check `group` (default: the world) against constructed truth. Every rank of it must call this alike.

    `functions` maps names in torch.distributed to your own implementations; only those are then checked. Unless
    `raises` is false, every rank raises CorruptionError or InconclusiveError where the verdict is not clean.
    They raise in any case where the ranks' calls may no longer pair up; the group is then closed.
    There is no watchdog here: a call that hangs is bounded by the group's own timeout, and not by `timeout`.
    """
    if not dist.is_initialized():
        raise UsageError("call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if dist.get_rank(group) < 0:
        raise UsageError("this rank is not a member of the group")
    own = {canonical_name(name): delivering(name, function) for name, function in (functions or {}).items()}
    collectives, dtypes, counts, inject = collective_names(collectives), texts(dtypes), texts(counts), texts(inject)
    chosen, cases = collectives or [row for name in own for row in CALLED_BY[name]], list(preflight_cases())
    if suite or chosen or dtypes or counts:
        # Making a subgroup would need ranks outside this group.
        cases = suite_cases(suite or "quick", dist.get_world_size(group), chosen, dtypes, counts)
        cases = [case for case in cases if not case.group]
    for spec in inject:
        parse_injection(spec, dist.get_world_size())
    required = {name: CALLED_BY[name] for name in own} | {name: [name] for name in collectives}
    live = Live(group, device, own, timeout)
    shares, doubts = live.run(cases, inject)
    outcome = _merge(shares, doubts or _passed_untested(shares, required, inject))
    if outcome.findings and (raises or not live.in_step):
        raise CorruptionError(_accusation(outcome), outcome)
    if outcome.doubts and (raises or not live.in_step):
        raise InconclusiveError(outcome.doubts[0] + ("" if live.in_step else f". {_CLOSED}"), outcome)
    return outcome


def _accusation(outcome: Check) -> str:
    """A rank that reports wrong data may only have received it."""
    first, suspects = outcome.findings[0], outcome.suspects
    if suspects.named:
        named = words.some([suspect.description for suspect in suspects.named], 3)
        lead = f"suspect: {named}; hosts to look at: {words.some(suspects.hosts)}; "
    else:
        source = sole_sender(outcome.findings)
        lead = "" if source is None else f"all the wrong slots came from rank {source}; "
    seen = f"such as {first.case}, seen on rank {first.rank}: {first.summary}"
    return f"{lead}{words.count(len(outcome.findings), 'wrong result')}, {seen}"


class _Share(msgspec.Struct):
    """One rank's part of the outcome."""

    node: Node
    findings: list[Finding] = field(default_factory=list)
    clues: list[Finding] = field(default_factory=list)
    """From a call that was made only to find who is at fault."""
    doubts: list[str] = field(default_factory=list)
    passed: int = 0
    compared: set[str] = field(default_factory=set)
    fired: set[str] = field(default_factory=set)


class _Stopped(Exception):
    """Some rank raised in the last call."""


class Live:
    """One check's state, on the current device and stream. The ranks go from case to case together."""

    def __init__(self, group: Any, device: torch.device | str | None, functions: Functions, timeout: float) -> None:
        self._group, self._rank, self._ranks = group, dist.get_rank(), dist.get_process_group_ranks(group)
        backend, self._device = _backend_and_device(group, device)
        self._store = dist.distributed_c10d._get_process_group_store(group)
        place = (self._store, len(self._ranks), [self._rank], [self._device])
        self._route = TorchRoute(Opening(backend_for(backend), *place, overrides={**OVERRIDES, **functions}), group)
        self._timeout, self._mine = timeout, _Share(_node_of(self._rank, self._device))
        self._found: list[Damage] = []
        self.in_step = True
        """The job's next call will pair with the other ranks' next."""

    def start(self) -> Checker:
        """Nothing is called until every rank is known to be here, or it would pair with a call of the job's."""
        turn = self._store.add(f"collective-truth/turn/{self._rank}", 1)  # keeps each call's keys apart
        store = dist.PrefixStore(f"collective-truth/{turn}", self._store)
        self._agreement = Agreement(store, [self._rank], self._timeout)
        self._all_say(True)
        self.in_step = False
        seed = self._agreement.gather("seed", secrets.token_hex(8), self._ranks[:1])[0]
        held = HeldRank(self._rank, Memory(self._device), self._found.append)
        return Checker(self._route, [held], self._ranks, range(dist.get_world_size()), seed, self._agreement)

    def run(self, cases: list[Case], inject: Sequence[str]) -> tuple[list[_Share], list[str]]:
        """Each rank's share; and why some are missing, if they are."""
        try:
            checker = self.start()
            try:
                self._check(checker, cases, inject)
                self.in_step = True
            except _Stopped:
                self.in_step = self._all_say(self._still_works())
            except NoAgreement as silence:
                abandon(self._group, self._device)  # which frees the ranks that are waiting in the call
                self._mine.doubts = self._mine.doubts or [f"rank {self._rank}: {silence}"]
            said = self._agreement.gather("outcome", msgspec.json.encode(self._mine).decode(), self._ranks)
            with suppress(RuntimeError):  # the answer is known, and not every store can delete
                self._agreement.leave(self._ranks)
            return [msgspec.json.decode(text, type=_Share) for text in said], []
        except (NoAgreement, dist.DistError) as silence:  # what this rank saw still stands
            return [self._mine], [f"{silence}: a rank has died or hangs, or did not call check"]
        finally:
            if not self.in_step:
                abandon(self._group, self._device)

    def _all_say(self, yes: bool, patience: float | None = None) -> bool:
        return self._agreement.vote(yes, len(self._ranks), patience)

    def _plant(self, checker: Checker, specs: Sequence[str]) -> None:
        injector = Injector(
            specs, self._rank, self._device, self._mine.fired.add, checker.members, len(checker.members)
        )
        checker.route = with_faults(self._route, [injector])

    def _check(self, checker: Checker, cases: list[Case], inject: Sequence[str]) -> None:
        mine, memory, checked = self._mine, checker.held[0].memory, []
        self._plant(checker, inject)
        for case in cases:
            outcome, findings = self._together(checker, case)
            mine.passed += outcome.word == "pass"
            mine.findings += findings
            if outcome.nbytes:
                mine.compared |= {case.call, case.collective}
            if outcome.word in ("pass", "wrong"):
                checked.append(case)
        if len(self._ranks) > 2 and not self._all_say(not mine.findings):
            # No slot of a sum says whose share was wrong. In an all_gather, each has one sender and one receiver.
            checker.trial += "/stage"
            mine.clues = self._together(checker, PLAIN_GATHER)[1]
        checker.trial += "/control"
        for control, fault in controls(checked, kernel_used=not self._all_say(not memory.kernel_used)):
            self._plant(checker, [fault])
            findings = self._together(checker, control)[1]
            mine.findings += further_damage(findings, mine.findings)
            if not (findings and is_planted_bit(findings[0], parse_injection(fault).at)):
                mine.doubts.append(f"rank {self._rank} did not find exactly the one bit flipped as a control")
        if memory.kernel_used and memory.kernel_distrust:
            mine.doubts.append(f"rank {self._rank} lost trust in the kernel: {memory.kernel_distrust}")

    def _together(self, checker: Checker, case: Case) -> tuple[Outcome, list[Finding]]:
        """A wrong output counts only once every rank is known to have got through that call."""
        outcome, patience = None, self._timeout
        self._found.clear()
        try:
            (outcome,) = checker.run(case)
        except Exception as error:  # the other ranks must hear of it, to end alike
            said = f"rank {self._rank}: {type(error).__name__}: {error}"
            self._mine.doubts.append(said.encode(errors="replace").decode())
            patience = min(patience, REFUSAL_SECONDS)
        if not self._all_say(outcome is not None, patience) or outcome is None:
            raise _Stopped
        where = ("live", 0, self._rank, case.id)
        return outcome, [Finding(*where, d.kinds, d.summary, d.wrong, d.sources, d.parts) for d in self._found]

    def _still_works(self) -> bool:
        with suppress(RuntimeError):
            return is_in_step(self._group, self._device, timedelta(seconds=min(self._timeout, REFUSAL_SECONDS)))
        return False


def _node_of(rank: int, device: Device) -> Node:
    place = device.torch_device
    buses = [] if device.is_host else [bus_address(identity_of(device.module, place.index))]
    return Node(socket.gethostname(), [rank], [place.index or 0], {}, buses)


def _backend_and_device(group: Any, asked: torch.device | str | None) -> tuple[str, Device]:
    """An accelerator's backend is preferred, as that is what a job's tensors go through."""
    by_kind = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    usable = [kind for kind, name in by_kind.items() if kind != "cpu" and name != "gloo" and hasattr(torch, kind)]
    device = torch.device(asked or next((kind for kind in usable if getattr(torch, kind).is_available()), "cpu"))
    if device.type not in by_kind:
        raise UsageError(f"the group has no backend for {device.type} tensors")
    if device.type != "cpu" and device.index is None:
        device = torch.device(device.type, getattr(torch, device.type).current_device())
    return by_kind[device.type], Device(device, sharers=dist.get_world_size(group) if device.type == "cpu" else 1)


def _passed_untested(shares: list[_Share], required: Mapping[str, Sequence[str]], inject: Sequence[str]) -> list[str]:
    """Ways in which a check can pass without having tested what was asked."""
    compared = {name for share in shares for name in share.compared}
    fired = {spec for share in shares for spec in share.fired}
    return [
        *(f"no case of {name} was checked" for name, calls in required.items() if compared.isdisjoint(calls)),
        *(f"the injected fault {spec} never fired" for spec in inject if spec not in fired),
        *(["an injected fault changed no result"] if inject and not any(share.findings for share in shares) else []),
        *([] if compared else ["nothing was checked"]),
    ]


def _merge(shares: list[_Share], doubts: list[str]) -> Check:
    # A rank that merely lost its peer comes after the one that had a reason.
    own_doubts = sorted((doubt for share in shares for doubt in share.doubts), key=lambda doubt: "by peer" in doubt)
    findings = tuple(finding for share in shares for finding in share.findings)
    nodes, clues = [share.node for share in shares], [clue for share in shares for clue in share.clues]
    suspects = suspects_among({node.ranks[0] for node in nodes}, [*findings, *clues], (), nodes)
    return Check(findings, (*own_doubts, *doubts), min(share.passed for share in shares), suspects)
