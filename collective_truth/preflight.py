"""A check inside the user's own job, on its live process group."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from collective_truth.analysis.controls import is_planted_bit
from collective_truth.analysis.result import Finding
from collective_truth.backends import backend_for
from collective_truth.errors import CorruptionError, InconclusiveError, UsageError
from collective_truth.evidence.folder import Record
from collective_truth.plan.cases import Case, controls
from collective_truth.plan.collectives import CALLED_BY
from collective_truth.plan.injection import parse_injection
from collective_truth.plan.spelling import collective_names, texts
from collective_truth.plan.suites import preflight_cases, suite_cases
from collective_truth.worker.agreement import Agreement, NoAgreement
from collective_truth.worker.arena import Arenas
from collective_truth.worker.boundary import boundary
from collective_truth.worker.checker import REFUSAL_SECONDS, Checker, Outcome, Refusals, Team
from collective_truth.worker.device import Device
from collective_truth.worker.injector import Injector
from collective_truth.worker.overrides import OVERRIDES, canonical_name
from collective_truth.worker.recovery import abandon, is_in_step

Functions = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Check:
    """The same on every rank."""

    findings: tuple[Finding, ...]
    doubts: tuple[str, ...]
    passed: int
    """Cases that passed on every rank."""

    @property
    def verdict(self) -> str:
        return "corrupt" if self.findings else "inconclusive" if self.doubts else "clean"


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
    own = {canonical_name(name): function for name, function in (functions or {}).items()}
    collectives, dtypes, counts, inject = collective_names(collectives), texts(dtypes), texts(counts), texts(inject)
    chosen = collectives or [row for name in own for row in CALLED_BY[name]]
    cases = _cases(dist.get_world_size(group), suite, chosen, dtypes, counts)
    for spec in inject:
        parse_injection(spec, dist.get_world_size())
    required = {name: CALLED_BY[name] for name in own} | {name: [name] for name in collectives}
    live = Live(group, device, own, timeout)
    parts, doubts = live.run(cases, inject)
    outcome = _merge(parts, doubts or _hollow(parts, required, inject))
    if outcome.findings and (raises or not live.in_step):
        first = outcome.findings[0]
        raise CorruptionError(
            f"{len(outcome.findings)} wrong results; {first.case}, rank {first.rank}: {first.summary}", outcome
        )
    if outcome.doubts and (raises or not live.in_step):
        raise InconclusiveError(outcome.doubts[0] + ("" if live.in_step else f". {_CLOSED}"), outcome)
    return outcome


def _cases(
    world: int,
    suite: str | Sequence[str] | None,
    collectives: Sequence[str],
    dtypes: Sequence[str],
    counts: Sequence[str],
) -> list[Case]:
    if suite or collectives or dtypes or counts:
        # Making a subgroup would need ranks outside this group.
        return [case for case in suite_cases(suite or "quick", world, collectives, dtypes, counts) if not case.group]
    return list(preflight_cases())


_CLOSED = "The ranks are out of step, so the group cannot be used again"


class _Stopped(Exception):
    """Some rank raised in the last call."""


class Live:
    """One check's state, on the current device and stream. The ranks go from case to case together."""

    def __init__(self, group: Any, device: torch.device | str | None, functions: Functions, timeout: float) -> None:
        self._rank, ranks = dist.get_rank(), dist.get_process_group_ranks(group)
        self._functions, self._timeout = {**OVERRIDES, **functions}, timeout
        self._backend, self._device = _backend_and_device(group, device)
        self.team = Team(group, ranks, ranks.index(self._rank))
        self.in_step = True
        """The job's next call will pair with the other ranks' next."""
        self._found: list[dict[str, Any]] = []
        self._fired: set[str] = set()
        self._mine: Record = {"rank": self._rank, "findings": [], "doubts": [], "passed": 0, "compared": []}

    def start(self) -> Checker:
        """Nothing is called until every rank is known to be here, or it would pair with a call of the job's."""
        store = dist.distributed_c10d._get_process_group_store(self.team.group)
        turn = store.add(f"collective-truth/turn/{self._rank}", 1)  # keeps each call's keys apart
        self._agreement = Agreement(dist.PrefixStore(f"collective-truth/{turn}", store), self._rank, self._timeout)
        self._agreement.vote(True, len(self.team.ranks))
        self.in_step = False
        return Checker(
            arenas=Arenas(self._device),
            functions=self._with_faults(()),
            trial=self._agreement.gather("seed", secrets.token_hex(8), self.team.ranks[:1])[0],
            everyone=self.team,
            members=range(dist.get_world_size()),
            agreement=self._agreement,
            refusals=Refusals(backend_for(self._backend), self._functions),
            on_finding=self._found.append,
        )

    def _with_faults(self, specs: Sequence[str]) -> Any:
        world = dist.get_world_size()
        return boundary(
            self._functions, Injector(specs, self._rank, self._device, 0, self._fired.add, range(world), world)
        )

    def run(self, cases: list[Case], inject: Sequence[str]) -> tuple[list[Record], list[str]]:
        """Each rank's part of the outcome; and why some are missing, if they are."""
        try:
            checker = self.start()
            try:
                self._check(checker, cases, inject)
                self.in_step = True
            except _Stopped:
                self.in_step = self._agreement.vote(self._still_works(), len(self.team.ranks))
            except NoAgreement as silence:
                abandon(self.team.group, self._device)  # which frees the ranks that are waiting in the call
                self._mine["doubts"] = self._mine["doubts"] or [f"rank {self._rank}: {silence}"]
            mine = json.dumps({**self._mine, "fired": sorted(self._fired)})
            parts = [json.loads(text) for text in self._agreement.gather("outcome", mine, self.team.ranks)]
            with suppress(RuntimeError):  # the answer is known, and not every store can delete
                self._agreement.leave(self.team.ranks)
            return parts, []
        except (NoAgreement, dist.DistError) as silence:  # what this rank saw still stands
            return [self._mine], [f"{silence}: a rank has died or hangs, or did not call check"]
        finally:
            if not self.in_step:
                abandon(self.team.group, self._device)

    def _check(self, checker: Checker, cases: list[Case], inject: Sequence[str]) -> None:
        mine, checked = self._mine, []
        checker.functions = self._with_faults(inject)
        for case in cases:
            outcome, found = self._together(checker, case)
            mine["passed"] += outcome.word == "pass"
            mine["findings"] += found
            if outcome.nbytes:
                mine["compared"] = sorted({*mine["compared"], case.call, case.collective})
            if outcome.word in ("pass", "wrong"):
                checked.append(case)
        checker.trial += "/control"
        by_kernel = not self._agreement.vote(not checker.arenas.kernel_used, len(self.team.ranks))
        for control, fault in controls(checked, by_kernel):
            checker.functions = self._with_faults([fault])
            found = self._together(checker, control)[1]
            if not (found and is_planted_bit(_finding(self._rank, found[0]), parse_injection(fault).at)):
                mine["doubts"].append(f"rank {self._rank} did not find exactly the one bit flipped as a control")
        if checker.arenas.kernel_used and checker.arenas.kernel_distrust:
            mine["doubts"].append(f"rank {self._rank} lost trust in the kernel: {checker.arenas.kernel_distrust}")

    def _together(self, checker: Checker, case: Case) -> tuple[Outcome, list[Record]]:
        """A wrong output counts only once every rank is known to have got through that call."""
        outcome, patience = None, self._timeout
        self._found.clear()
        try:
            outcome = checker.run(case)
        except Exception as error:  # the other ranks must hear of it, to end alike
            self._mine["doubts"].append(f"rank {self._rank}: {type(error).__name__}: {error}")
            patience = min(patience, REFUSAL_SECONDS)
        if not self._agreement.vote(outcome is not None, len(self.team.ranks), patience) or outcome is None:
            raise _Stopped
        return outcome, [{**found, "case": case.id} for found in self._found]

    def _still_works(self) -> bool:
        with suppress(RuntimeError):
            return is_in_step(self.team.group, self._device, timedelta(seconds=min(self._timeout, REFUSAL_SECONDS)))
        return False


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


def _hollow(parts: list[Record], required: Mapping[str, Sequence[str]], inject: Sequence[str]) -> list[str]:
    """Ways in which a check can pass without having tested what was asked."""
    compared, fired = ({word for part in parts for word in part[key]} for key in ("compared", "fired"))
    return [
        *(f"no case of {name} was checked" for name, calls in required.items() if compared.isdisjoint(calls)),
        *(f"the injected fault {spec} never fired" for spec in inject if spec not in fired),
        *(["an injected fault changed no result"] if inject and not any(part["findings"] for part in parts) else []),
        *([] if compared else ["nothing was checked"]),
    ]


def _finding(rank: int, found: Record) -> Finding:
    kinds, sources, parts = (tuple(found[name]) for name in ("kinds", "sources", "parts"))
    return Finding("live", 0, rank, found["case"], kinds, found["summary"], found["wrong"], sources, parts)


def _merge(parts: list[Record], doubts: list[str]) -> Check:
    findings = (_finding(part["rank"], found) for part in parts for found in part["findings"])
    # A rank that merely lost its peer comes after the one that had a reason.
    own_doubts = sorted((doubt for part in parts for doubt in part["doubts"]), key=lambda doubt: "by peer" in doubt)
    return Check(tuple(findings), (*own_doubts, *doubts), min((part["passed"] for part in parts), default=0))
