"""A check inside the user's own job, on its live process group."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from collective_truth.analysis.result import Finding
from collective_truth.backends import backend_for
from collective_truth.errors import CorruptionError, InconclusiveError, UsageError
from collective_truth.plan.cases import CONTROL, Case
from collective_truth.plan.injection import parse_injection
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
    cases = _cases(
        dist.get_world_size(group),
        suite,
        collectives or [row for name in own for row in CALLED_BY[name]],
        dtypes,
        counts,
    )
    for spec in inject:
        parse_injection(spec, dist.get_world_size())
    try:
        checker, with_faults = live_checker(group, device, own, inject, timeout)
        mine = _run(checker, cases, with_faults)
        outcome = _merge(checker.agreement.gather("outcome", json.dumps(mine), checker.everyone.ranks))
    except NoAgreement as silence:
        outcome = Check((), (f"{silence}; every rank of the group must call check",), 0)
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


def live_checker(
    group: Any, device: torch.device | str | None, functions: Functions, inject: Sequence[str], timeout: float
) -> tuple[Checker, Callable[[Sequence[str]], Any]]:
    """A checker on the current device and stream; and a way to get its functions with other faults planted."""
    rank, ranks, everyone = dist.get_rank(), dist.get_process_group_ranks(group), range(dist.get_world_size())
    name, chosen = _backend_and_device(group, device)
    store = dist.distributed_c10d._get_process_group_store(group)
    turn = store.add(f"collective-truth/turn/{rank}", 1)  # keeps each call's keys apart
    agreement = Agreement(dist.PrefixStore(f"collective-truth/{turn}", store), rank, timeout)
    seed = agreement.gather("seed", secrets.token_hex(8), ranks[:1])[0]

    def with_faults(specs: Sequence[str]) -> Any:
        return boundary(
            {**OVERRIDES, **functions}, Injector(specs, rank, chosen, 0, lambda spec: None, everyone, len(everyone))
        )

    checker = Checker(
        arenas=Arenas(chosen),
        functions=with_faults(inject),
        trial=seed,
        everyone=Team(group, ranks, ranks.index(rank)),
        members=everyone,
        agreement=agreement,
        refusal=lambda error: refusal_reason(error, backend_for(name).is_refusal),
        on_finding=lambda finding: None,
    )
    return checker, with_faults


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


def _run(checker: Checker, cases: list[Case], with_faults: Callable[[Sequence[str]], Any]) -> dict[str, Any]:
    rank, world = dist.get_rank(), len(checker.everyone.ranks)
    seen: list[dict[str, Any]] = []
    mine: dict[str, Any] = {"rank": rank, "findings": [], "doubts": [], "passed": 0, "bytes": 0}
    checker.on_finding, checked = seen.append, []
    try:
        for case in cases:
            outcome = checker.run(case)
            mine["passed"] += outcome.word == "pass"
            mine["bytes"] += outcome.nbytes
            mine["findings"] += [{**seen.pop(), "case": case.id}] if seen else []
            checked += [case] if outcome.word in ("pass", "wrong") else []
        control = next((case for case in checked if case.suits_control(world)), CONTROL)
        checker.functions = with_faults(["first-call@all"])
        checker.run(replace(control, count=CONTROL.count))
        if [found["wrong"] for found in seen] != [1]:
            mine["doubts"].append(f"rank {rank} did not find exactly the one bit that was flipped as a control")
    except Exception as error:  # the other ranks must hear of it, to end alike
        mine["doubts"].append(f"rank {rank}: {type(error).__name__}: {error}")
    return mine


def _merge(texts: list[str]) -> Check:
    parts = [json.loads(text) for text in texts]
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
    doubts = [doubt for part in parts for doubt in part["doubts"]]
    if not any(part["bytes"] for part in parts):
        doubts.append("nothing was checked")
    return Check(tuple(findings), tuple(doubts), min(part["passed"] for part in parts))
