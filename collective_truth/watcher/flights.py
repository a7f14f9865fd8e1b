"""Calls in flight, and each way in which a job learns that they have ended.

An output must be digested after its call has ended and before the job can touch it. So that is done just as the job
is told: when a blocking call returns, in `wait`, or in a future that the job gets in place of the library's. A call
whose end we never hear of goes unchecked.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from collective_truth.watcher.callers import Waiter
from collective_truth.watcher.operators import Slots
from collective_truth.watcher.recorder import Call, Group, Recorder

OVERLAPPING = "they shared memory with another that was in flight"
_END_UNKNOWN = "there is no way to learn when they end"
_MOST_FUNCTIONAL = 4096
_wait, _is_completed, _get_future = dist.Work.wait, dist.Work.is_completed, dist.Work.get_future

Span = tuple[int, int]


def spans_of(side: Sequence[Slots]) -> list[Span]:
    """Of addresses."""
    return [(start := tensor.data_ptr(), start + tensor.numel() * tensor.element_size()) for tensor, _ in side]


@dataclass(eq=False)
class Flight:
    """One operator's calls, until they have ended."""

    recorder: Recorder
    group: Group
    device: torch.device
    waiter: Waiter
    is_message: bool
    is_in_place: bool
    written: list[Span] = field(default_factory=list)
    announced: list[Call] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    """Those that are digested."""
    twin: Any = None
    """The Work of their second making."""

    @property
    def outputs(self) -> list[torch.Tensor]:
        return [tensor for call in self.calls for held, _ in call.received if (tensor := held()) is not None]

    def writes_to(self, spans: Sequence[Span]) -> bool:
        return any(start < end and begin < stop for start, stop in self.written for begin, end in spans)

    def land(self, touched: bool = False) -> None:
        calls, self.calls, unwaited = self.calls, [], self.group.unwaited
        if self in unwaited:
            del unwaited[: unwaited.index(self) + 1]  # the library runs them in order
        if calls and self.twin:
            _wait(self.twin)
        for call in calls:
            self.recorder.end(call, touched)
        self.twin = None
        self.flush()

    def flush(self) -> None:
        """On the host, the next mistake may abort the process. On a device it hangs, and our thread has time."""
        if self.device.type == "cpu":
            self.recorder.link.flush()

    def abandon(self, reason: str) -> None:
        for call in self.calls:
            self.recorder.pass_over(call, reason)
        self.calls = []


class _Awaited:
    """What one Work stands for, while the job holds it."""

    def __init__(self, flights: Sequence[Flight]) -> None:
        self.flights, self.guarded, self._lock = flights, flights[0].recorder.guarded, threading.RLock()
        self.future: Any = None
        """What the job was given in place of the library's."""
        self._outputs = [tensor for flight in flights for tensor in flight.outputs]
        # Gloo writes most outputs with torch's own operators, and views share a counter: neither is the job's write.
        is_told = all(f.group.backend != "gloo" or (f.device.type == "cpu" and f.is_in_place) for f in flights)
        self._versions = [(tensor, tensor._version) for tensor in self._outputs if is_told and _counts_alone(tensor)]

    def is_touched(self, work: Any) -> bool:
        """The job may have learnt of the end in another way, such as by synchronising the device, and gone on."""
        return any(tensor._version != version for tensor, version in self._versions) and _is_completed(work)

    def land(self, touched: bool = False) -> None:
        with self._lock:
            for flight in self.flights:
                flight.land(touched)
            self._outputs, self._versions = [], []


def _counts_alone(tensor: torch.Tensor) -> bool:
    return not tensor.is_inference() and tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()


_by_work: weakref.WeakKeyDictionary[Any, _Awaited] = weakref.WeakKeyDictionary()
_by_storage: dict[int, list[Flight]] = {}
_latest: dict[int, Any] = {}
"""By thread. It keeps a Work's Python object alive, so that the job is handed the very one that we know.

A threading.local would drop it as a callback ends in one of Gloo's threads, and torch crashes there.
"""
_coalescing: dict[int, tuple[str | None, list[Flight]]] = {}
_may_replace_futures = True


def is_coalescing() -> bool:
    return threading.get_ident() in _coalescing


def is_receiving() -> bool:
    return any(flight.is_message for awaited in list(_by_work.values()) for flight in awaited.flights if flight.calls)


def follow(flight: Flight, work: Any, is_blocking: bool) -> Any:
    """Arranges to hear of the end. Gives any future that the caller must wait on in place of `work`."""
    if flight.is_message and not flight.written:  # many jobs never wait for a send
        return flight.land()
    if is_coalescing():
        group, flights = _coalescing[threading.get_ident()]
        return flights.append(flight) if group == flight.group.name else flight.abandon(_END_UNKNOWN)
    if work is None:
        return flight.land() if is_blocking else flight.abandon(_END_UNKNOWN)
    if flight.waiter == Waiter.PYTHON:
        _latest[threading.get_ident()] = work
        return _await(work, [flight])
    if not flight.calls:
        return None
    if flight.waiter == Waiter.AT_ONCE:
        _wait(work)
        return flight.land()
    if flight.waiter == Waiter.DDP:
        return _chained(work, flight, flight.land) if _may_replace_futures else flight.abandon(_END_UNKNOWN)
    for output in flight.outputs[:1]:
        _by_storage.setdefault(output.untyped_storage()._cdata, []).append(flight)
    if len(_by_storage) > _MOST_FUNCTIONAL:
        del _by_storage[next(iter(_by_storage))]
    return None


def _await(work: Any, flights: Sequence[Flight]) -> None:
    _by_work[work] = _Awaited(flights)
    for flight in flights:
        flight.group.note_unwaited(flight)


def _chained(work: Any, flight: Flight, land: Callable[[], None]) -> Any:
    def after(future: Any) -> Any:
        value = future.value()  # raises if the call failed
        flight.recorder.guarded(land)
        return value

    future, group = _get_future(work), flight.group
    if flight.device.type != "cuda" or flight.is_message or group.backend not in ("nccl", "rccl") or not future.done():
        return future.then(after)
    # `then` takes each stream of torch's pool in turn, and one of them may be waiting for a message.
    group.stream = group.stream or torch.cuda.Stream(flight.device)
    with torch.cuda.stream(group.stream):
        future.wait()
        chained: Any = torch.futures.Future(devices=[flight.device])
        chained.set_result(after(future))
    return chained


def _awaited_in(work: Any) -> _Awaited | None:
    if _latest.get(thread := threading.get_ident()) is work:
        del _latest[thread]
    return _by_work.get(work)


# Each of these stands around the function of torch's that it is given.


def wait_on_tensors(wait: Callable[[Any], Any], waited: Any) -> Any:
    tensors = (waited if isinstance(waited, list) else [waited]) if _by_storage else ()
    due = (_by_storage.pop(each.untyped_storage()._cdata, ()) for each in tensors if each.layout == torch.strided)
    landing = [(flight, flight.outputs) for some in due for flight in some]  # the wait lets go of the outputs
    result = wait(waited)
    for flight, _ in landing:
        flight.recorder.guarded(flight.land)
    return result


def wait_on_work(method: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
    """`method` returns once the call has ended, or says False."""
    if (awaited := _awaited_in(work)) is None:
        return method(work, *args, **kwargs)
    touched = awaited.guarded(awaited.is_touched, work)
    if (ended := method(work, *args, **kwargs)) is not False:
        if awaited.future is not None:
            _finishes(lambda: awaited.future)
        elif method is not _is_completed or _finishes(partial(_get_future, work)):
            awaited.guarded(awaited.land, bool(touched))
    return ended


def _finishes(future: Callable[[], Any]) -> bool:
    """A call that failed is complete too. Its error is the job's to collect."""
    try:
        future().wait()
    except RuntimeError:
        return False
    return True


def future_of(method: Callable[..., Any], work: Any) -> Any:
    future = method(work)
    if (awaited := _awaited_in(work)) is not None and awaited.future is None:
        land = partial(awaited.land, bool(awaited.guarded(awaited.is_touched, work)))
        if any(flight.calls for flight in awaited.flights):
            awaited.future = awaited.guarded(_chained, work, awaited.flights[0], land)
        else:
            awaited.guarded(land)
    return future if awaited is None or awaited.future is None else awaited.future


def start_coalescing(method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    """Until the end, the library only collects the calls."""
    result = method(group, *args, **kwargs)
    _coalescing[threading.get_ident()] = getattr(group, "group_name", None), []
    return result


def end_coalescing(method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    _, flights = _coalescing.pop(threading.get_ident(), (None, []))
    work = method(group, *args, **kwargs)
    if flights and work is not None:
        flights[0].recorder.guarded(_await, work, flights)
    for flight in flights if work is None else ():
        flight.recorder.guarded(flight.land)
    return work


def builtin_hook(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """DDP's hooks in C++ accept only the library's own futures."""
    global _may_replace_futures
    _may_replace_futures = False
    return method(*args, **kwargs)
