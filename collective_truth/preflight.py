"""A check inside the user's own job, on its live process group."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from collective_truth.analysis.result import Finding
from collective_truth.backends import backend_for
from collective_truth.errors import CorruptionError, InconclusiveError, UsageError
from collective_truth.evidence.folder import Record
from collective_truth.plan.cases import Case, control_case
from collective_truth.plan.injection import parse_injection
from collective_truth.plan.request import texts
from collective_truth.plan.suites import preflight_cases, suite_cases
from collective_truth.worker.agreement import Agreement, NoAgreement
from collective_truth.worker.arena import Arenas
from collective_truth.worker.boundary import boundary
from collective_truth.worker.checker import Checker, Team, refusal_reason
from collective_truth.worker.device import Device
from collective_truth.worker.injector import Injector
from collective_truth.worker.overrides import OVERRIDES, canonical_name
from collective_truth.worker.signatures import CALLED_BY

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
    suite: str | None = None,
    collectives: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    counts: Sequence[int] = (),
    inject: Sequence[str] = (),
    device: torch.device | str | None = None,
    timeout: float = 60,
    raises: bool = True,
) -> Check:
    """Check `group` (default: the world) against constructed truth. Every rank of it must call this alike.

    `functions` maps names in torch.distributed to your own implementations; only those are then checked. Unless
    `raises` is false, every rank raises CorruptionError or InconclusiveError where the verdict is not clean.
    There is no watchdog here: a call that hangs is bounded by the group's own timeout, and not by `timeout`.
    """
    if not dist.is_initialized():
        raise UsageError("call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if dist.get_rank(group) < 0:
        raise UsageError("this rank is not a member of the group")
    own = {canonical_name(name): function for name, function in (functions or {}).items()}
    collectives, dtypes, inject = map(texts, (collectives, dtypes, inject))
    chosen = collectives or [row for name in own for row in CALLED_BY[name]]
    cases = _cases(dist.get_world_size(group), suite, chosen, dtypes, counts)
    for spec in inject:
        parse_injection(spec, dist.get_world_size())
    parts, doubts = [], []
    try:
        live = Live(group, device, own, timeout)
        parts = [live.run(cases, inject)]
        parts = [json.loads(text) for text in live.agreement.gather("outcome", json.dumps(parts[0]), live.team.ranks)]
    except (NoAgreement, dist.DistError) as silence:  # what this rank saw still stands
        doubts = [f"{silence}: a rank has died, or did not call check"]
    required = {name: CALLED_BY[name] for name in own} | {name: [name] for name in collectives}
    outcome = _merge(parts, doubts or _hollow(parts, required, inject))
    if raises and outcome.findings:
        first = outcome.findings[0]
        raise CorruptionError(
            f"{len(outcome.findings)} wrong results; {first.case}, rank {first.rank}: {first.summary}", outcome
        )
    if raises and outcome.doubts:
        raise InconclusiveError(outcome.doubts[0], outcome)
    return outcome


def _cases(
    world: int, suite: str | None, collectives: Sequence[str], dtypes: Sequence[str], counts: Sequence[int]
) -> list[Case]:
    if suite or collectives or dtypes or counts:
        # Making a subgroup would need ranks outside this group.
        return [case for case in suite_cases(suite or "quick", world, collectives, dtypes, counts) if not case.group]
    return list(preflight_cases())


class Live:
    """One check's state, on the current device and stream."""

    def __init__(self, group: Any, device: torch.device | str | None, functions: Functions, timeout: float) -> None:
        self._rank, ranks, self._functions = (
            dist.get_rank(),
            dist.get_process_group_ranks(group),
            {**OVERRIDES, **functions},
        )
        name, self._device = _backend_and_device(group, device)
        store = dist.distributed_c10d._get_process_group_store(group)
        turn = store.add(f"collective-truth/turn/{self._rank}", 1)  # keeps each call's keys apart
        self.agreement = Agreement(dist.PrefixStore(f"collective-truth/{turn}", store), self._rank, timeout)
        self.team = Team(group, ranks, ranks.index(self._rank))
        self._found: list[dict[str, Any]] = []
        self._fired: set[str] = set()
        self.checker = Checker(
            arenas=Arenas(self._device),
            functions=self._with_faults(()),
            trial=self.agreement.gather("seed", secrets.token_hex(8), ranks[:1])[0],
            everyone=self.team,
            members=range(dist.get_world_size()),
            agreement=self.agreement,
            refusal=lambda error: refusal_reason(error, backend_for(name).is_refusal),
            on_finding=self._found.append,
        )

    def _with_faults(self, specs: Sequence[str]) -> Any:
        world = dist.get_world_size()
        return boundary(
            self._functions, Injector(specs, self._rank, self._device, 0, self._fired.add, range(world), world)
        )

    def run(self, cases: list[Case], inject: Sequence[str]) -> Record:
        """This rank's part of the outcome."""
        mine: Record = {"rank": self._rank, "findings": [], "doubts": [], "passed": 0, "compared": []}
        checked = []
        try:
            self.checker.functions = self._with_faults(inject)
            for case in cases:
                outcome = self.checker.run(case)
                mine["passed"] += outcome.word == "pass"
                mine["compared"] += [case.call, case.collective] if outcome.nbytes else []
                mine["findings"] += [{**self._found.pop(), "case": case.id}] if self._found else []
                checked += [case] if outcome.word in ("pass", "wrong") else []
            self.checker.functions = self._with_faults(["first-call@all"])
            self.checker.run(control_case(checked))
            if [found["wrong"] for found in self._found] != [1]:
                mine["doubts"].append(f"rank {self._rank} did not find exactly the one bit flipped as a control")
        except Exception as error:  # the other ranks must hear of it, to end alike
            mine["doubts"].append(f"rank {self._rank}: {type(error).__name__}: {error}")
        return {**mine, "compared": sorted(set(mine["compared"])), "fired": sorted(self._fired)}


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


def _merge(parts: list[Record], doubts: list[str]) -> Check:
    findings = (
        Finding(
            "live",
            0,
            part["rank"],
            f["case"],
            tuple(f["kinds"]),
            f["summary"],
            f["wrong"],
            tuple(f["sources"]),
            tuple(f["parts"]),
        )
        for part in parts
        for f in part["findings"]
    )
    own_doubts = (doubt for part in parts for doubt in part["doubts"])
    return Check(tuple(findings), (*own_doubts, *doubts), min((part["passed"] for part in parts), default=0))
