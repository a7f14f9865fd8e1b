"""Each way in which a job learns that a call has ended.

An output must be digested after its call has ended and before the job can touch it. So that is done just as the job
is told: when a blocking call returns, in `wait`, or in a future that the job gets in place of the library's. A call
that the job never waits for goes unchecked, since nothing says when the job takes its memory back.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from collective_truth.watcher.callers import Waiter
from collective_truth.watcher.pending import (
    PendingCall,
    has_succeeded,
    torch_get_future,
    torch_is_completed,
    torch_wait,
)
from collective_truth.watcher.recorder import Recorder

_END_UNKNOWN = "there is no way to learn when they end"
_MOST_FUNCTIONAL = 4096


class _Awaited:
    """The calls that one Work stands for, while the job holds it."""

    def __init__(self, pending: Sequence[PendingCall]) -> None:
        self.pending = pending
        self.guarded = pending[0].recorder.guarded
        self.future: Any = None
        """What the job was given in place of the library's future."""
        self._tensors = [buffer.held() for each in pending if each.calls for buffer in each.buffers]
        """The library may let go of them when it is waited for, and they must outlast their digests."""

    def finish(self) -> None:
        for each in self.pending:
            each.finish()
        self._tensors = []

    def finish_for_the_job(self) -> None:
        for each in self.pending:
            each.finish_for_the_job()
        self._tensors = []


_by_work: weakref.WeakKeyDictionary[Any, _Awaited] = weakref.WeakKeyDictionary()
_by_storage: dict[int | None, list[PendingCall]] = {}
"""The functional API's calls, which the job waits for by their outputs."""
_latest: dict[int, Any] = {}
"""By thread. It keeps a Work's Python object alive, so that the job is handed the very one that we know.

A threading.local would drop it as a callback ends in one of Gloo's threads, and torch crashes there.
"""
_coalescing: dict[int, tuple[str | None, list[PendingCall]]] = {}
_may_replace_futures = True
_compiled_code_may_wait = getattr(torch._C._distributed_c10d, "_allow_inflight_collective_as_graph_input", bool)
"""Says whether torch lets the functional API wait for a plain async call. Releases before 2.6 never do."""


def forget_calls() -> None:
    """Lets go of the job's Works when it leaves its default group, since they keep that group's store alive."""
    _latest.clear()
    _by_storage.clear()


def is_coalescing() -> bool:
    return threading.get_ident() in _coalescing


def is_receiving() -> bool:
    """Whether a message is on its way to this rank."""
    return any(each.is_message and each.calls for awaited in list(_by_work.values()) for each in awaited.pending)


def follow(pending: PendingCall, work: Any, waiter: Waiter, is_blocking: bool) -> Any:
    """Arranges to hear of a call's end. Gives any future that the caller must wait on in place of `work`."""
    if pending.is_message and not (pending.outputs or pending.inputs_should_stay):
        return pending.finish()  # many jobs never wait for a send
    if is_coalescing():
        group_name, collected = _coalescing[threading.get_ident()]
        return collected.append(pending) if group_name == pending.group.name else pending.abandon(_END_UNKNOWN)
    if work is None:
        return pending.finish_for_the_job() if is_blocking else pending.abandon(_END_UNKNOWN)
    if waiter == Waiter.PYTHON:
        _latest[threading.get_ident()] = work
        if _compiled_code_may_wait():
            _await_outputs(pending)
        return _await(work, [pending])
    if waiter == Waiter.FUNCTIONAL:
        pending.expect_wait()
        return _await_outputs(pending)
    if not pending.calls:
        return None
    if waiter == Waiter.AT_ONCE:
        torch_wait(work)
        return pending.finish_for_the_job()
    return _chained(work, _Awaited([pending])) if _may_replace_futures else pending.abandon(_END_UNKNOWN)


def _await(work: Any, pending: Sequence[PendingCall]) -> None:
    _by_work[work] = _Awaited(pending)
    for each in pending:
        each.expect_wait(work)


def _await_outputs(pending: PendingCall) -> None:
    """A wait for any one output of a coalesced call ends all of it. A broadcast's root waits for its input."""
    for storage in {buffer.storage_id() for buffer in pending.outputs or pending.inputs}:
        _by_storage.setdefault(storage, []).append(pending)
    while len(_by_storage) > _MOST_FUNCTIONAL:
        del _by_storage[next(iter(_by_storage))]


def _chained(work: Any, awaited: _Awaited) -> Any:
    """Gives a future that follows the library's, and our digests."""

    def after(future: Any) -> Any:
        value = future.value()  # raises if the call failed
        awaited.guarded(awaited.finish)
        return value

    future = torch_get_future(work)
    device, group = awaited.pending[0].device, awaited.pending[0].group
    if group.library == "gloo" or not future.done():
        return future.then(after)
    if device.type != "cuda":
        torch_wait(work)
        return future.then(after)
    # `then` takes each stream of torch's pool in turn, and one of them may be waiting for a message.
    group.stream = group.stream or torch.cuda.Stream(device)
    # For the same reason, a message does not share the stream in which the collectives are digested.
    stream = torch.cuda.Stream(device) if awaited.pending[0].is_message else group.stream
    with torch.cuda.stream(stream):
        future.wait()
        if not group.runs_in_order:
            torch_wait(work)  # FlagCX's future is complete at once, and does not wait for its stream
        chained: Any = torch.futures.Future(devices=[device])
        chained.set_result(after(future))
        for each in awaited.pending:
            if each.work is not None:  # the job may rely on the library's order, and never wait on this future
                each.join_group()
    return chained


def _awaited_in(work: Any) -> _Awaited | None:
    if _latest.get(thread := threading.get_ident()) is work:
        del _latest[thread]
    return _by_work.get(work)


# Each of these stands around the function of torch's that it is given.


def wait_on_tensors(wait: Callable[[Any], Any], waited: Any) -> Any:
    tensors = (waited if isinstance(waited, list) else [waited]) if _by_storage else ()
    storages = (tensor.untyped_storage()._cdata for tensor in tensors if tensor.layout == torch.strided)
    due = [_Awaited([pending]) for storage in storages for pending in _by_storage.pop(storage, ())]
    result = wait(waited)
    for awaited in due:
        awaited.guarded(awaited.finish_for_the_job)
    return result


def wait_on_work(method: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
    """`method` returns once the call has ended, or says False."""
    awaited = _awaited_in(work)
    ended = method(work, *args, **kwargs)
    if awaited is None or ended is False:
        return ended
    if awaited.future is not None:
        with suppress(RuntimeError):  # the call's own error is the job's to collect
            awaited.future.wait()
    elif method is not torch_is_completed or has_succeeded(work, awaited.pending[0].group):
        awaited.guarded(awaited.finish_for_the_job)
    return ended


def future_of(method: Callable[..., Any], work: Any) -> Any:
    future = method(work)
    awaited = _awaited_in(work)
    if awaited is None:
        return future
    for each in awaited.pending:
        awaited.guarded(each.note_future)
    if awaited.future is None and any(each.calls for each in awaited.pending):
        awaited.future = awaited.guarded(_chained, work, awaited)
    elif awaited.future is None:
        awaited.guarded(awaited.finish)
    return future if awaited.future is None else awaited.future


def wait_for_device(recorder: Recorder, synchronize: Callable[[], Any]) -> None:
    """Is called when the job has waited for its whole device, which ends every call on it."""
    pending = [each for group in recorder.groups for each in group.pending if each.device.type != "cpu"]
    for each in pending:
        each.record_outputs_early(is_after_barrier=True)
    if pending:
        synchronize()  # the job may go on in any stream


def start_coalescing(method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    """Until the end, the library only collects the calls."""
    result = method(group, *args, **kwargs)
    _coalescing[threading.get_ident()] = getattr(group, "group_name", None), []
    return result


def end_coalescing(method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    _, collected = _coalescing.pop(threading.get_ident(), (None, []))
    work = method(group, *args, **kwargs)
    if collected and work is not None:
        collected[0].recorder.guarded(_await, work, collected)
    for pending in collected if work is None else ():
        pending.recorder.guarded(pending.finish_for_the_job)
    return work


def builtin_hook(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """DDP's hooks in C++ accept only the library's own futures."""
    global _may_replace_futures
    _may_replace_futures = False
    return method(*args, **kwargs)
