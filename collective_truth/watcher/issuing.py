"""From an operator's arguments to a numbered call: its group, its buffers, and whether it can be checked."""

from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from collective_truth.watcher.buffers import Buffer, Slots, element_of, overlap, overlap_each_other
from collective_truth.watcher.callers import is_blocking_send, is_the_jobs, op_of, site_of
from collective_truth.watcher.control import Controls
from collective_truth.watcher.groups import CallSequence, Group
from collective_truth.watcher.operators import OPERATORS, Operator, Part, Place
from collective_truth.watcher.pending import PendingCall
from collective_truth.watcher.recorder import Recorder, is_capturing
from collective_truth.watcher.wire import BARRIER, CAPTURED, POINT_TO_POINT, UNUSUAL, Excuse, Signature

_GLOO_WRITES_DIRECTLY = ("allreduce_", "broadcast_", "reduce_", "alltoall_base_", "recv_")
"""For its other operators, for averages and on a GPU, Gloo writes the outputs with torch's own operators."""


class Target(NamedTuple):
    """Where a call belongs."""

    group: Group
    sequence: CallSequence


class Repeat(NamedTuple):
    """The same call, made on copies for --twice."""

    work: Any
    copies: Sequence[Any]


def obstacle_in(tensor: torch.Tensor) -> str | None:
    """Says why calls on a tensor cannot be checked, if that is so."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return "their tensors are sparse"
    if tensor.is_cpu:
        return None
    if not tensor.is_cuda:
        return f"there is no digest for {tensor.device.type} devices"
    return CAPTURED if is_capturing(tensor.device) else None


class Issuer:
    """Does what must be done before the library gets a call."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._controls = Controls(recorder)

    def target_of(self, operator: Operator, args: Sequence[Any], device: torch.device) -> Target | None:
        """Gives None for a call that has no counterpart on another rank, or none that we can find."""
        groups = self.recorder.groups
        group = groups.of(dist.ProcessGroup.unbox(args[operator.group]), device)
        if group is None:
            return None
        channel = None
        if operator.tag is not None:
            me = group.membership.place
            tag = 0 if group.runs_in_order else args[operator.tag]
            if operator.peer is None:
                group.tags_from_anyone.add(tag)
                return None
            peer = args[operator.peer]
            is_sending = operator is OPERATORS["send"]
            # After a message from anyone, this rank no longer knows how many it has had from each.
            has_lost_count = not is_sending and tag in group.tags_from_anyone
            if has_lost_count or peer == me or not 0 <= peer < group.membership.size:
                return None
            channel = (me, peer, tag) if is_sending else (peer, me, tag)
        sequence = groups.sequence(group, channel)
        return Target(group, sequence) if sequence else None

    def begin(
        self,
        target: Target,
        name: str,
        args: Sequence[Any],
        tensor: torch.Tensor,
        caller: FrameType | None,
        repeat: Repeat | None,
    ) -> PendingCall | None:
        """Numbers a call of the operator `name`, and digests its inputs. `tensor` is its first.

        It gives None, and numbers nothing, if the arguments make no sense to us. torch is then likely to refuse them.
        """
        operator, group = OPERATORS[name], target.group
        obstacle = obstacle_in(tensor)
        if operator.single is not None and len(args[operator.single]) > 1:
            obstacle = obstacle or "they passed a list of tensors where one is usual"
            args = [each[:1] if at == operator.single else each for at, each in enumerate(args)]
        root = None if operator.root is None else args[operator.root]
        place = Place(group.membership.size, root in (None, group.membership.place))
        try:
            op = None if operator.op is None else op_of(args[operator.op], caller)
            parts = operator.parts(place, *args)
            buffers = [([], []) if obstacle else _buffers_of(part) for part in parts]
            site = site_of(caller)
            signatures = [
                _signature(operator, part, [*inputs, *outputs], op, root, site, tensor.device)
                for part, (inputs, outputs) in zip(parts, buffers, strict=True)
            ]
        except Exception as error:
            if is_the_jobs(error):
                raise
            return None

        pending = PendingCall(self.recorder, group, tensor.device, operator.call)
        for signature, (inputs, outputs) in zip(signatures, buffers, strict=True):
            pending.announced.append(self.recorder.announce(target.sequence, signature, inputs, outputs))
        if operator.call != BARRIER:
            self.recorder.bypasses.note_call(group.name, tensor.device)
        pending.record_inputs(obstacle, self._controls.run_if_due)
        _note_shared_memory(pending, operator)
        if operator.call == POINT_TO_POINT:
            pending.inputs_should_stay = is_blocking_send(caller)
        if group.library == "gloo":
            is_direct = tensor.is_cpu and name in _GLOO_WRITES_DIRECTLY and op not in ("avg", "premul_sum")
            pending.library_counts_writes = not is_direct
        if repeat and not obstacle:
            pending.repeat = repeat
            for call, part in zip(pending.announced, operator.parts(place, *repeat.copies), strict=True):
                call.repeat = _buffers(part.received)
        return pending

    def count_unusual_call(
        self, target: Target, operator: Operator, tensor: torch.Tensor, caller: FrameType | None
    ) -> None:
        """Numbers a call that made no sense to us, and that torch took all the same."""
        element = element_of(tensor.dtype)
        signature = Signature(operator.call, element.dtype, None, None, (tensor.numel(),), (), site_of(caller))
        signature = signature._replace(device=str(tensor.device), element_size=element.size)
        self.recorder.pass_over(self.recorder.announce(target.sequence, signature, (), ()), UNUSUAL)


def _buffers(side: Sequence[Slots]) -> list[Buffer]:
    return [Buffer(tensor, slots) for tensor, slots in side]


def _buffers_of(part: Part) -> tuple[list[Buffer], list[Buffer]]:
    """Gives the inputs and the outputs, which are the same for a call in place."""
    inputs = _buffers(part.sent)
    return inputs, inputs if part.received is part.sent else _buffers(part.received)


def _signature(
    operator: Operator,
    part: Part,
    buffers: Sequence[Buffer],
    op: str | None,
    root: int | None,
    site: str,
    device: torch.device,
) -> Signature:
    if operator.call == BARRIER:
        return Signature(BARRIER, "", None, None, (), (), site)
    sent, received = (tuple(size for _, slots in side for size in slots) for side in part)
    element = element_of((part.sent or part.received)[0][0].dtype)
    layouts = ";".join(sorted({buffer.layout for buffer in buffers}))
    return Signature(operator.call, element.dtype, op, root, sent, received, site, str(device), element.size, layouts)


def _note_shared_memory(pending: PendingCall, operator: Operator) -> None:
    """Notes whether the call's own tensors overlap in a way that leaves its result undefined."""
    if len(pending.outputs) > 1 and overlap_each_other(pending.outputs):
        pending.excuse = Excuse.SHARED_MEMORY
    if operator.is_in_place:
        return
    pending.inputs_should_stay = not overlap(pending.inputs, pending.outputs)
    if pending.inputs_should_stay:
        return
    # Libraries allow a gather or a scatter in place: the rank's own slot is then its whole input, or its whole output.
    me = pending.group.membership.place
    for call in pending.announced:
        sent, received = ([span for each in side for span in each.slot_spans()] for side in (call.inputs, call.outputs))
        own_slots = [spans[me] if len(spans) > 1 else spans[0] for spans in (sent, received) if spans]
        is_gather_or_scatter = min(len(sent), len(received)) == 1
        is_shared = overlap(call.inputs, call.outputs)
        if is_shared and not (is_gather_or_scatter and own_slots[0] == own_slots[1]):
            pending.excuse = Excuse.SHARED_MEMORY
