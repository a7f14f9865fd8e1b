"""A call from its issue to its end: when its tensors are digested, and what the job may have done to them meanwhile."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from collective_truth.watcher.buffers import Buffer, overlap
from collective_truth.watcher.groups import Group
from collective_truth.watcher.recorder import Call, Recorder, Unseen, is_capturing, is_sampled
from collective_truth.watcher.wire import BARRIER, CAPTURED, NOT_SAMPLED, POINT_TO_POINT, Excuse

OVERLAPPING = "they shared memory with another call that was in flight"
_NEVER_WAITED = "the job did not wait for them"
_MOST_PENDING = 256
_issue_order = count()

# These are torch's own, from before we wrap them.
torch_wait, torch_is_completed, torch_get_future = dist.Work.wait, dist.Work.is_completed, dist.Work.get_future


class PendingCall:
    """One call of an operator. A coalesced operator makes several numbered calls, which end together.

    Its life is `record_inputs`; then `expect_wait`, if the job goes on meanwhile; then `finish`, when the job is told
    of the end. `record_outputs` comes once, at the finish or earlier. `abandon` may cut all that short.
    """

    def __init__(self, recorder: Recorder, group: Group, device: torch.device, collective: str) -> None:
        self.recorder, self.group, self.device, self.collective = recorder, group, device, collective
        self.order = next(_issue_order)
        self.announced: list[Call] = []
        self.calls: list[Call] = []
        """Those of the announced calls that are being checked, until they are reported."""
        self.inputs: list[Buffer] = []
        self.outputs: list[Buffer] = []
        self.buffers: list[Buffer] = []
        """The inputs and the outputs, each once."""
        self.excuse = Excuse.NONE
        self.inputs_should_stay = False
        """Whether nothing but a faulty library could change the inputs before the call ends."""
        self.library_counts_writes = False
        """Whether the library itself moves torch's count of writes to the outputs."""
        self.repeat: Any = None
        """The Work of the same call made a second time, with the copies that it was made on."""
        self.work: Callable[[], Any] | None = None
        """A weak reference to the Work, if the job was given one."""
        self.digested_event: Any = None
        """On a GPU, this follows digests that were taken before the job waited, perhaps in another stream."""
        self.is_behind_a_future = False
        """Whether a callback will digest the outputs as soon as the call ends."""
        self._has_outputs = False
        self._lock = threading.RLock()

    @property
    def is_message(self) -> bool:
        return self.collective == POINT_TO_POINT

    def record_inputs(self, obstacle: str | None, prepare: Callable[[torch.device, Call], None]) -> None:
        """Digests the inputs of each sampled call, unless an `obstacle` says why they cannot be checked."""
        self.inputs = [buffer for call in self.announced for buffer in call.inputs]
        self.outputs = [buffer for call in self.announced for buffer in call.outputs]
        self.buffers = self.outputs if self.inputs == self.outputs else self.inputs + self.outputs
        obstacle = obstacle or self._meet_earlier_calls()
        every = 1 if self.group.membership.is_control else self.recorder.every
        for call in self.announced:
            try:
                if obstacle != CAPTURED and not is_sampled(call.number, every):
                    raise Unseen(NOT_SAMPLED)
                if obstacle:
                    raise Unseen(obstacle)
                prepare(self.device, call)
                call.digests = [self.recorder.digest(buffer, call.is_summed) for buffer in call.inputs]
                self.calls.append(call)
            except Exception as error:
                self.recorder.pass_over(call, self.recorder.reason_from(error))
        self._flush()

    def _meet_earlier_calls(self) -> str | None:
        """NCCL runs a group's calls in order, so a job may chain them with no wait. No digest can come in between."""
        obstacle = None
        for earlier in list(self.group.pending):
            if not overlap(self.buffers, earlier.buffers):
                continue
            overwrites_outputs = overlap(self.outputs, earlier.outputs)
            reads_outputs = overlap(self.inputs, earlier.outputs)
            overwrites_inputs = overlap(self.outputs, earlier.inputs)
            if earlier.digested_event:
                if overwrites_outputs or reads_outputs or overwrites_inputs:
                    earlier.record_outputs_early(is_in_order=True)
                continue
            if overwrites_inputs:
                earlier.inputs_should_stay = False
            if overwrites_outputs:
                earlier.abandon(OVERLAPPING)
            if reads_outputs:
                obstacle = OVERLAPPING
        return obstacle

    def expect_wait(self, work: Any = None) -> None:
        """Begins to notice the job's own writes, now that the library has the call and the job goes on."""
        self.work = None if work is None else weakref.ref(work)
        watched = self.buffers
        if self.library_counts_writes:
            written = {buffer.storage_id() for buffer in self.outputs}
            watched = [buffer for buffer in self.inputs if buffer.storage_id() not in written]
        for buffer in watched if self.calls else ():
            buffer.note_version()
        self.join_group()

    def join_group(self) -> None:
        """Lists the call among those that later calls on its group must reckon with."""
        self.group.pending.append(self)
        del self.group.pending[:-_MOST_PENDING]

    def record_outputs(self) -> None:
        """Digests the outputs, once. The call has ended for the current stream, and the job has not yet been told."""
        with self._lock:
            if self._has_outputs or not self.calls:
                return
            self._has_outputs = True
            self._notice_writes()
            if self.repeat and self.repeat.work:  # a blocking call on NCCL has no Work
                torch_wait(self.repeat.work)
            for call in list(self.calls):
                try:
                    self._digest_after(call)
                except Exception as error:
                    self.calls.remove(call)
                    self.recorder.pass_over(call, self.recorder.reason_from(error))
            self.repeat = None

    def _notice_writes(self) -> None:
        for buffer in self.buffers:
            if buffer.was_written():
                self.excuse = max(self.excuse, Excuse.WROTE_A_VIEW if buffer.is_a_view() else Excuse.WROTE)

    def _digest_after(self, call: Call) -> None:
        if is_capturing(self.device):
            raise Unseen("the job waited for them while it captured a graph")
        call.digests += [self.recorder.digest(buffer, call.is_summed) for buffer in (*call.outputs, *call.repeat)]
        if self.inputs_should_stay and call.inputs:
            with suppress(Unseen):  # damage to an input that the job has let go of does no harm
                call.digests += [self.recorder.digest(buffer, False) for buffer in call.inputs]
                call.has_inputs_after = True
        if self.device.type == "cuda":
            # Nothing else keeps the allocator from reusing these while our digests are still queued.
            in_our_stream = (*call.inputs, *call.outputs) if self.is_behind_a_future else ()
            for buffer in (*in_our_stream, *call.repeat):
                if (tensor := buffer.tensor()) is not None:
                    tensor.record_stream(torch.cuda.current_stream(self.device))

    def record_outputs_early(self, is_in_order: bool = False, is_after_barrier: bool = False) -> None:
        """Digests the outputs if the call has ended, since the job may now know that, and write before it waits.

        `is_in_order` says that the library ends the call before whatever the job does next. `is_after_barrier` says
        that the job may take it for ended, even if the library does not say so.
        """
        if is_capturing(self.device):
            return
        if self.digested_event:
            if is_in_order or self.digested_event.query():
                torch.cuda.current_stream(self.device).wait_event(self.digested_event)
                self._leave_group()
        elif self.work is None:
            # The functional API keeps the Work to itself. It waits before it lets the job use an output.
            self.inputs_should_stay = False
            if is_after_barrier:
                self.note_that_the_job_knows()
            elif is_in_order:
                self._leave_group()
        elif (work := self.work()) is None:
            if not self.is_behind_a_future:
                self.abandon(_NEVER_WAITED)
                self._leave_group()
        elif is_in_order or torch_is_completed(work):
            if self.calls and has_succeeded(work, self.group):
                self.record_outputs()
                self.note_stream()
            self._leave_group()
        elif is_after_barrier:
            self.note_that_the_job_knows()  # Gloo calls a receive or a reduce_scatter complete only in its wait

    def note_that_the_job_knows(self) -> None:
        """Notes that the job may take the call for ended, though we cannot digest its outputs now."""
        if not (self._has_outputs or self.is_behind_a_future):
            self.excuse = max(self.excuse, Excuse.KNEW_THE_END)

    def note_stream(self) -> None:
        """Marks the point in the current stream before which the job must not write to the call's tensors."""
        if self.device.type == "cuda":
            self.digested_event = torch.cuda.current_stream(self.device).record_event()

    def finish(self) -> None:
        """Reports the call, of whose end the job is being told."""
        with self._lock:
            self.record_outputs()
            if self.digested_event and not is_capturing(self.device):
                torch.cuda.current_stream(self.device).wait_event(self.digested_event)
            calls, self.calls = self.calls, []
            for call in calls:
                self.recorder.report(call, self.excuse)
            if calls and self.work is not None and not is_capturing(self.device):
                self.note_stream()  # the job may wait again in another stream, and write there
        self._leave_group()
        self._flush()

    def finish_for_the_job(self) -> None:
        """Finishes the call in the job's own thread and stream. Its end may tell the job of earlier calls' ends too."""
        self.finish()
        for earlier in self._earlier_calls():
            is_after_barrier = self.collective == BARRIER and (earlier.group is self.group or earlier.is_message)
            earlier.record_outputs_early(self._runs_after(earlier), is_after_barrier)

    def note_future(self) -> None:
        """Notes that the job will learn of the end from a future, and with it perhaps of earlier calls' ends."""
        self.is_behind_a_future = True
        for earlier in self._earlier_calls():
            if self.collective == BARRIER or self._runs_after(earlier):
                earlier.note_that_the_job_knows()

    def _earlier_calls(self) -> list["PendingCall"]:
        groups = self.recorder.groups if self.collective == BARRIER else [self.group]
        return [call for group in groups for call in group.pending if call.order < self.order]

    def _runs_after(self, earlier: "PendingCall") -> bool:
        return earlier.group is self.group and self.group.runs_in_order and not (self.is_message or earlier.is_message)

    def abandon(self, reason: str) -> None:
        with self._lock:
            calls, self.calls = self.calls, []
        for call in calls:
            self.recorder.pass_over(call, reason)

    def _leave_group(self) -> None:
        if self.group.pending:
            with suppress(ValueError):
                self.group.pending.remove(self)

    def _flush(self) -> None:
        """On the host, the next mistake may abort the process. On a device it hangs, and our thread has time."""
        if self.device.type == "cpu":
            self.recorder.link.flush()


def has_succeeded(work: Any, group: Group) -> bool:
    """Makes the current stream wait for a call that is complete. If it failed, its error is the job's to collect."""
    try:
        if group.library == "gloo":
            torch_get_future(work).wait()  # some of Gloo's waits copy the output again
        else:
            torch_wait(work)
    except RuntimeError:
        return False
    return True
