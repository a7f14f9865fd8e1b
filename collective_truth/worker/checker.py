"""Turns a case into a program, has it carried out, and judges the memory against constructed truth."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from itertools import chain
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace as replace_field

from collective_truth.memory.buffers import Buffer, Memory, views
from collective_truth.oracle.blueprint import Blueprint, footprint
from collective_truth.oracle.comparison import examine
from collective_truth.oracle.diagnosis import Context
from collective_truth.oracle.findings import Damage
from collective_truth.oracle.float8 import EncodingTruth
from collective_truth.oracle.tiles import Message
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import NO_CALL, Case, members_of
from collective_truth.plan.collectives import Call
from collective_truth.plan.dtypes import OCP_FROM, OCP_GPUS
from collective_truth.plan.model import DEFAULT_ROUTE, NOT_IN_ROUTE
from collective_truth.plan.programs import Program, program_for
from collective_truth.records.trial import Outcome
from collective_truth.routes import Route
from collective_truth.worker.agreement import Agreement, NoAgreement
from collective_truth.worker.executor import Executor, Operand, missing_feature

_ALWAYS_FITS = 128 << 20
_REMEMBERED_CALLS = 4
REFUSAL_SECONDS = 10
"""Ranks that also refuse do so at once; those that do not are blocked in the call."""


@dataclass
class HeldRank:
    """One of this process's ranks."""

    rank: int
    memory: Memory
    on_finding: Callable[[Damage], None]
    history: deque[list[Message]] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_CALLS))


class Group(NamedTuple):
    communicator: Any
    ranks: Sequence[int]
    """Group rank -> the world's."""
    held: list[HeldRank]
    """Those of this process's ranks that are in it."""


class LoneRefusal(Exception):
    """Going on would pair this rank's next call with another rank's current one."""


class _Refused(Exception):
    pass


@dataclass
class Checker:
    route: Route
    held: list[HeldRank]
    world: Sequence[int]
    """The ranks of the communicator, as the route numbers them."""
    members: Sequence[int]
    """That number -> the rank that reports name."""
    trial: str
    """Names the seed, arm and trial, from which all payloads derive."""
    agreement: Agreement
    route_name: str = DEFAULT_ROUTE
    _groups: dict[str | None, Group] = field(default_factory=dict)
    _refused: set[Case] = field(default_factory=set)
    _encoding_is_known: bool = False

    def group(self, name: str | None) -> Group:
        if name not in self._groups:
            members = members_of(name, len(self.world))
            ranks = [self.world[at] for at in members]
            held = [each for each in self.held if each.rank in ranks]
            self._groups[name] = Group(self.route.communicator(members if name else None), ranks, held)
        return self._groups[name]

    def run(self, case: Case) -> list[Outcome]:
        """For each held rank."""
        if reason := self._obstacle(case):
            return [Outcome("skipped", detail=reason)] * len(self.held)
        wrong_in_probe = self.find_float8_encoding([case])
        group, program = self.group(case.group), program_for(None if case.mode == NO_CALL else case.mode)
        nbytes = footprint(case, len(group.ranks))
        # Every rank has a pool's memory, whether or not it takes part in the call.
        if not self._fits(case, program, nbytes, self.group(None) if self.route.pool else group):
            return [Outcome("skipped", detail="not enough free memory")] * len(self.held)
        self.borrow(nbytes, program.calls + program.spares)
        outcomes = self._in_group(case, group) if group.held else {}
        for rank in wrong_in_probe:
            outcomes[rank] = Outcome("wrong", outcomes[rank].nbytes if rank in outcomes else 0)
        return [outcomes.get(each.rank) or Outcome("pass") for each in self.held]

    @cached_property
    def _may_read_fnuz(self) -> bool:
        """Whether a right library could read float8 as FNUZ on every rank's device. All processes ask together."""
        here = all(self._may_read_fnuz_on(each.memory.device.amd_architecture) for each in self.held)
        return all(self.agreement.gather("may read fnuz", "yes" if here else "", self.world))

    def _may_read_fnuz_on(self, amd_architecture: str | None) -> bool:
        if amd_architecture is None:
            return False
        if not amd_architecture.startswith(OCP_GPUS):
            return True
        # Only the C API gives a version. torch does not reduce float8 at all with an RCCL that old.
        version = self.route.observed().version
        return version is not None and tuple(map(int, re.findall(r"\d+", version))) < OCP_FROM

    def find_float8_encoding(self, cases: Iterable[Case]) -> list[int]:
        """Set the route's `fnuz`, if these cases need it and the devices leave it open. All processes call together.

        It takes one sum, which is checked like any other call. Returns the held ranks on which that was wrong.
        """
        dtype = next((case.dtype for case in cases if case.depends_on_encoding), None)
        if dtype is None or self._encoding_is_known or not self._may_read_fnuz:
            return []
        self._encoding_is_known = True
        truth, group = EncodingTruth(self.trial, dtype, len(self.world)), self.group(None)
        outcomes = {each.rank: Outcome("pass") for each in self.held}
        self.borrow(footprint(truth.case, truth.world), 1)
        # Planted faults are meant for the plan's own calls, and a control must not be spent on this one.
        route = self.route.without_faults
        try:
            (operand,) = replace(self, route=route)._run_program(program_for(None), [truth], group, outcomes)
        except _Refused as refused:  # the cases will be refused in their turn
            self.agree_on_refusal(truth.case, str(refused), "float8 encoding")
            return []
        outputs = [call.outputs[0].cpu().view(torch.uint8).numpy().tobytes() for call in operand.calls]
        vote = "fnuz" if any(map(truth.shows_fnuz, outputs)) else "ocp"
        # All ranks are held to one encoding, so a rank that differs from the others is found wrong.
        votes = self.agreement.gather("float8 encoding", vote, self.world)
        route.fnuz = votes.count("fnuz") >= votes.count("ocp")
        return [rank for rank, outcome in outcomes.items() if outcome.word == "wrong"]

    def borrow(self, nbytes: int, number: int) -> None:
        """Where the route has a pool, the next allocations come from it."""
        if pool := self.route.pool:
            for each, pieces in zip(self.held, pool.pieces(nbytes, number), strict=True):
                each.memory.lend(pieces)

    def _obstacle(self, case: Case) -> str | None:
        if case.mode == NO_CALL:
            return None
        if not case.is_offered_by(self.route_name):
            return f"{NOT_IN_ROUTE} such call"
        if case.is_one_sided and replace(case, side="both") in self._refused:
            return "the library refuses this layout, and a refusal on one side would block"
        lacking = case.mode and missing_feature(self.held[0].memory.device, program_for(case.mode).steps)
        return lacking or self.route.obstacle(case) or self._obstacle_to_finding_the_encoding(case)

    def _obstacle_to_finding_the_encoding(self, case: Case) -> str | None:
        if not (case.depends_on_encoding and self._may_read_fnuz):
            return None
        if len(self.world) == 1:
            return "float8 has two encodings on this GPU, and one rank cannot show which is in use"
        overrides = self.route.opening.overrides if self.route_name == DEFAULT_ROUTE else {}
        if any(name in overrides for name in ("all_reduce", *case.row.functions)):
            return "float8 has two encodings on this GPU, and your function need not use the library's"
        return None

    def _in_group(self, case: Case, group: Group) -> dict[int, Outcome]:
        ranks = [each.rank for each in group.held]
        try:
            return self._without_call(case, group) if case.mode == NO_CALL else self._rounds(case, group)
        except _Refused as refused:
            self.agree_on_refusal(case, str(refused), case.id)
            self._refused.add(case)
            return dict.fromkeys(ranks, Outcome("unsupported", detail=str(refused)))

    def agree_on_refusal(self, case: Case, reason: str, occasion: str) -> None:
        group = self.group(case.group)
        try:
            self.agreement.gather(f"refused/{occasion}", "", group.ranks, at_most=REFUSAL_SECONDS)
        except NoAgreement as silence:
            raise LoneRefusal(f"this rank refused the call ({reason}), but had {silence}") from silence
        self.route.recover(case, group.communicator)

    def _fits(self, case: Case, program: Program, nbytes: int, group: Group) -> bool:
        operands, staged = program.calls + program.spares, max(program.spares, 1)  # a library may stage each call
        needed = staged * nbytes + (self.route.pool.growth(nbytes, operands) if self.route.pool else operands * nbytes)
        if needed < _ALWAYS_FITS or not group.held:
            return True
        self.agreement.gather(f"released/{case.id}", "", group.ranks)
        short = any((free := each.memory.device.free_bytes()) is not None and free < needed for each in group.held)
        return "short" not in self.agreement.gather(f"fits/{case.id}", "short" if short else "", group.ranks)

    def _without_call(self, case: Case, group: Group) -> dict[int, Outcome]:
        """The right result is put in by hand, so anything wrong is the memory's or the copies'. It counts no bytes."""
        outcomes = {}
        for each in group.held:
            blueprint = Blueprint(Truth(self.trial, case, len(group.ranks)), group.ranks.index(each.rank))
            for region in blueprint.regions:
                region.before = region.after or region.before
            buffer = each.memory.prepare(blueprint.regions, blueprint.size)
            outcomes[each.rank] = Outcome(
                "wrong" if self._is_wrong(each, case, blueprint, buffer, group, []) else "pass"
            )
        return outcomes

    def _rounds(self, case: Case, group: Group) -> dict[int, Outcome]:
        first = Truth(self.trial, case, len(group.ranks), fnuz=self.route.fnuz)
        program = program_for(case.mode)
        outcomes = {each.rank: Outcome("pass") for each in group.held}
        # Later rounds still run after a finding, to stay in step with the other ranks.
        for start in range(0, first.rounds, program.calls):
            numbers = range(start, start + program.calls)
            truths = [
                Truth(self.trial, case.in_round(number), first.world, number, first.fnuz) if number else first
                for number in numbers
            ]
            self._run_program(program, truths, group, outcomes)
        return outcomes

    def _run_program(
        self, program: Program, truths: list[Truth], group: Group, outcomes: dict[int, Outcome]
    ) -> list[Operand]:
        case, operands = truths[0].case, []
        blueprints = [[Blueprint(truth, group.ranks.index(each.rank)) for each in group.held] for truth in truths]
        buffers = []
        for of_call in blueprints:
            held = zip(group.held, of_call, strict=True)
            buffers.append([each.memory.prepare(blueprint.regions, blueprint.size) for each, blueprint in held])
            operands.append(_operand(of_call, [buffer.memory for buffer in buffers[-1]], group))
        for _ in range(program.spares):
            spare = [each.memory.allocate(own.size) for each, own in zip(group.held, blueprints[0], strict=True)]
            operands.append(_operand(blueprints[0], spare, group))
        self._execute(program, operands, group, first_round=truths[0].round_number == 0)
        for at, each in enumerate(group.held):
            outcome = outcomes[each.rank]
            for call, of_call in enumerate(blueprints):
                later = [message for others in blueprints[call + 1 :] for message in others[at].results]
                if outcome.word == "pass" and self._is_wrong(each, case, of_call[at], buffers[call][at], group, later):
                    outcome.word = "wrong"
                each.history.append(results := of_call[at].results)
                outcome.nbytes += sum([message.nbytes for message in results])
            if case.values == "full_range" and blueprints[0][at].received:
                outcome.detail = _digest(operands[0].calls[at].outputs[0])
        return operands

    def _execute(self, program: Program, operands: list[Operand], group: Group, first_round: bool) -> None:
        case, executor = operands[0].case, Executor(self.route, [each.memory.device for each in group.held], operands)
        self.route.opening.logged()  # earlier lines are no reason for this call
        try:
            executor.run(program.steps)
        except Exception as error:
            # Having made this very call, a library cannot say that it lacks it. But an async call may refuse at its
            # wait, and capturing is another matter.
            may_refuse = first_round and (not executor.issued or case.mode in ("late", "graph"))
            if may_refuse and (reason := self.route.refusal(case, error)):
                raise _Refused(reason) from error
            raise

    def _is_wrong(
        self, held: HeldRank, case: Case, blueprint: Blueprint, buffer: Buffer, group: Group, later: list[Message]
    ) -> bool:
        differences = buffer.differences()
        if (first := next(differences, None)) is None:
            return False
        context = Context([self.members[rank] for rank in group.ranks], list(chain.from_iterable(held.history)), later)
        if damage := examine(blueprint, chain([first], differences), context):
            if isinstance(blueprint.truth, EncodingTruth):
                damage = replace_field(damage, summary=f"in the sum that shows float8's encoding, {damage.summary}")
            elif (call := blueprint.truth.case) != case:
                damage = replace_field(damage, summary=f"in its group's {call.id}, {damage.summary}")
            held.on_finding(damage)
        return damage is not None


def _operand(blueprints: list[Blueprint], memories: list[torch.Tensor], group: Group) -> Operand:
    case, calls = blueprints[0].truth.case, []
    for blueprint, memory in zip(blueprints, memories, strict=True):
        inputs = views(memory, case.dtype, blueprint.inputs)
        outputs = inputs if blueprint.outputs is blueprint.inputs else views(memory, case.dtype, blueprint.outputs)
        calls.append(Call(blueprint.shape, inputs, outputs, group.ranks, group.communicator))
    return Operand(case, calls, memories, [each.memory.device for each in group.held])


def _digest(output: torch.Tensor) -> str:
    return sha256(output.cpu().contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()[:16]
