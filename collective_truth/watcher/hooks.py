"""Where watching meets torch: a kernel before each c10d operator, and a word in each way of learning that it has ended.

An output must be digested after its call has ended and before the job can touch it. So that is done just as the job
is told: when a blocking call returns, in `wait`, or in a future that the job gets in place of the library's. A call
whose end we never hear of goes unchecked.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial, wraps
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_map_only

from collective_truth.watcher.link import complain
from collective_truth.watcher.operators import OPERATORS, OPS, Operator, Part, Place, element_of
from collective_truth.watcher.recorder import Call, Group, Recorder, Stream, Unseen, is_capturing, is_sampled
from collective_truth.watcher.wire import BARRIER, CAPTURED, POINT_TO_POINT, RAISED, Signature

_TORCH, _OURS = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_DDP_OPERATORS = ("allreduce_", "broadcast_", "allgather_")
_DDP_CALLERS = tuple(
    _TORCH + name
    for name in ("autograd/graph.py", "autograd/__init__.py", "nn/parallel/distributed.py", "distributed/utils.py")
)
"""Where the last Python frame is in one of these, C++ has made the call, and will wait where we cannot see it."""
_MOST_FUNCTIONAL = 4096
_END_UNKNOWN = "there is no way to learn when they end"
_wait, _is_completed, _get_future = dist.Work.wait, dist.Work.is_completed, dist.Work.get_future


@dataclass(eq=False)
class Flight:
    """One operator's calls, until they have ended."""

    recorder: Recorder
    group: Group
    device: torch.device
    is_message: bool
    is_in_place: bool
    calls: list[Call] = field(default_factory=list)
    """Those that are digested."""
    announced: list[Call] = field(default_factory=list)
    twin: Any = None
    """The Work of their second making."""

    @property
    def outputs(self) -> list[torch.Tensor]:
        return [tensor for call in self.calls for held, _ in call.received if (tensor := held()) is not None]

    def land(self, touched: bool = False) -> None:
        calls, self.calls = self.calls, []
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
        self.flights = flights
        self.future: Any = None
        """What the job was given in place of the library's."""
        self.outputs = [tensor for flight in flights for tensor in flight.outputs]
        # Gloo writes most outputs with torch's own operators, which count as changes too.
        guarded = all(f.group.backend != "gloo" or (f.device.type == "cpu" and f.is_in_place) for f in flights)
        self._versions = self._changes() if guarded else None

    def _changes(self) -> list[int]:
        return [tensor._version for tensor in self.outputs if not tensor.is_inference()]

    def is_touched(self, work: Any) -> bool:
        """The job may have learnt of the end in another way, such as by synchronising the device, and gone on."""
        return self._versions is not None and self._versions != self._changes() and _is_completed(work)

    def land(self, touched: bool = False) -> None:
        for flight in self.flights:
            flight.land(touched)
        self.outputs, _thread.work = [], None


class _ThreadState(threading.local):
    work: Any = None
    """Keeps the latest Work's Python object alive, so that the job is handed the very one that we know."""
    coalescing: tuple[Any, list[Flight]] | None = None


recorder: Recorder | None = None
_thread = _ThreadState()
_by_work: weakref.WeakKeyDictionary[Any, _Awaited] = weakref.WeakKeyDictionary()
_by_storage: dict[int, list[Flight]] = {}
"""For the functional API, which waits on a tensor."""
libraries: list[Any] = []
"""torch keeps our kernels while these live."""
_may_replace_futures = True


def _harmless(function: Callable[..., Any], *args: Any) -> Any:
    global recorder
    try:
        return function(*args)
    except Exception as error:
        if failed := recorder:
            recorder, what = None, f"watching failed: {type(error).__name__}: {error}"
            failed.fail(what)
            complain(what)
        return None


def _outside_the_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, whose import takes seconds and keeps the default group alive."""
    frames: Any = torch._C._dynamo.eval_frame

    def untraced(*args: Any, **kwargs: Any) -> Any:
        compiler = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(compiler)

    if hasattr(frames, "set_code_exec_strategy"):
        frames.set_code_exec_strategy(untraced.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    else:
        frames.skip_code(untraced.__code__)
    untraced._torchdynamo_disable = True  # type: ignore[attr-defined]
    return untraced


def _caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame


@lru_cache(maxsize=4096)
def _own_name(file: str) -> str | None:
    is_torchs = file.startswith((_TORCH, _OURS, "<")) or "torchinductor" in file or file.endswith("/contextlib.py")
    return None if is_torchs else os.path.basename(file)


def _site(frame: FrameType | None) -> str:
    """The job's own line. The threads of a backward pass have none, and the main one is waiting for them."""
    for is_main in (False, True):
        frame = sys._current_frames().get(threading.main_thread().ident or 0) if is_main else frame
        while frame:
            if name := _own_name(frame.f_code.co_filename):
                return f"{name}:{frame.f_lineno}"
            frame = frame.f_back
    return "torch itself"


def _op(boxed: Any, caller: FrameType | None) -> str:
    if boxed._has_method("op"):
        return OPS[boxed.op()]
    # Older releases hide it from a kernel. Their C++ only ever sums, and their Python has it in a variable.
    if caller is None or caller.f_code.co_filename in _DDP_CALLERS:
        return "sum"
    known = caller.f_locals
    if options := known.get("opts") or known.get("all_reduce_opts") or known.get("reduce_opts"):
        return OPS[int(options.reduceOp.op)]
    return next((word for word in known.get("args", ()) if isinstance(word, str) and word in OPS), "unknown")


def _first_tensor(arguments: Any) -> torch.Tensor | None:
    if isinstance(arguments, torch.Tensor):
        return arguments
    return next((tensor for each in arguments if (tensor := _first_tensor(each)) is not None), None)


def _stream_of(own: Recorder, operator: Operator, group: Group, part: Part, args: Sequence[Any]) -> Stream | None:
    if operator.tag is None:
        return own.stream(group)
    tag = 0 if group.backend.startswith(("nccl", "rccl")) else args[operator.tag]  # they pair messages by order alone
    if operator.peer is None:
        group.tags_from_anyone.add(tag)
    # After a message from anyone, this rank no longer knows how many it has had from each.
    if operator.peer is None or args[operator.peer] == group.me or (part.received and tag in group.tags_from_anyone):
        return None
    peer = args[operator.peer]
    return own.stream(group, (group.me, peer, tag) if part.sent else (peer, group.me, tag))


def _obstacle(tensor: torch.Tensor) -> str | None:
    if tensor.layout != torch.strided or tensor.is_nested:
        return "their tensors are sparse"
    if tensor.is_cpu:
        return None
    if not tensor.is_cuda:
        return f"there is no digest for {tensor.device.type} devices"
    return CAPTURED if is_capturing(tensor.device) else None


def _take_off(own: Recorder, operator: Operator, args: Sequence[Any], again: Callable[..., Any]) -> Flight | None:
    """`again` makes the call with other tensors."""
    tensor = _first_tensor(args[: operator.group])
    if tensor is None or tensor.is_meta or not (own.link.is_alive or own.twice):
        return None
    if (group := own.group(dist.ProcessGroup.unbox(args[operator.group]), device := tensor.device)) is None:
        return None
    caller, root = _caller(), None if operator.root is None else args[operator.root]
    place = Place(len(group.ranks), root in (None, group.me))
    try:
        parts = operator.parts(place, *args)
        stream = _stream_of(own, operator, group, parts[0], args)
    except IndexError:  # torch is about to refuse these arguments
        return None
    except Unseen as reason:
        own.fail(str(reason))
        return None
    if stream is None:
        return None
    op, site = None if operator.op is None else _op(args[operator.op], caller), _site(caller)
    flight = Flight(own, group, device, operator.call == POINT_TO_POINT, operator.group == 1)
    obstacle = _obstacle(tensor)
    for part in parts:
        sent, received = (tuple(size for _, slots in side for size in slots) for side in part)
        dtype = "" if operator.call == BARRIER else element_of((part.sent or part.received)[0][0].dtype).dtype
        flight.announced.append(
            call := own.announce(stream, Signature(operator.call, dtype, op, root, sent, received, site))
        )
        if own.begin(call, part, obstacle):
            flight.calls.append(call)
    is_rounded = op in ("sum", "avg", "premul_sum") and tensor.is_floating_point()
    if own.twice and is_rounded and not (obstacle or _thread.coalescing) and is_sampled(stream.calls, own.twice):
        with torch._C._DisableTorchDispatch():
            copies = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), args[: operator.group])
        with suppress(RuntimeError, ValueError, TypeError):  # the job's own call will be refused too
            flight.twin = _work_in(again(*copies, *args[operator.group :]))
            for call, part in zip(flight.announced, operator.parts(place, *copies), strict=True):
                call.again = part.received
    flight.flush()
    return flight


def _work_in(result: Any) -> Any:
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


def _chained(work: Any, land: Callable[[], None]) -> Any:
    def after(future: Any) -> Any:
        value = future.value()  # raises if the call failed
        _harmless(land)
        return value

    return _get_future(work).then(after)


def _follow(flight: Flight, name: str, result: Any, is_blocking: bool) -> Any:
    """Arranges to hear of the end. Gives what the operator should return, if that is not `result`."""
    if not flight.calls:
        return None
    if flight.is_message and not flight.calls[0].received:  # many jobs never wait for a send
        return flight.land()
    if _thread.coalescing:
        group, flights = _thread.coalescing
        return flights.append(flight) if group == flight.group.name else flight.abandon(_END_UNKNOWN)
    if (work := _work_in(result)) is None:
        return flight.land() if is_blocking else flight.abandon(_END_UNKNOWN)
    caller = _caller()
    file = caller.f_code.co_filename if caller else _DDP_CALLERS[0]
    if file in _DDP_CALLERS and name in _DDP_OPERATORS:
        if not _may_replace_futures:
            return flight.abandon(_END_UNKNOWN)
        return result[0], _create_work_from_future(_chained(work, flight.land)).boxed()
    _thread.work, _by_work[work] = work, _Awaited([flight])
    if not file.endswith("distributed_c10d.py"):
        for output in flight.outputs[:1]:
            _by_storage.setdefault(key := output.untyped_storage()._cdata, []).append(flight)
            del _by_storage[key][:-_MOST_FUNCTIONAL]
        if len(_by_storage) > _MOST_FUNCTIONAL:
            del _by_storage[next(iter(_by_storage))]
    return None


def _kernel(name: str, operator: Operator) -> Callable[..., Any]:
    overload = getattr(torch.ops.c10d, name).default
    names = [argument.name for argument in overload._schema.arguments]
    is_async = next((at for at, each in enumerate(names) if each in ("async_op", "asyncOp")), len(names))

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(overload.redispatch, keys & _BELOW, **kwargs)
        if recorder is None or (flight := _harmless(_take_off, recorder, operator, args, call)) is None:
            return call(*args)
        try:
            result = call(*args)
        except Exception:
            for each in flight.announced:
                flight.recorder.pass_over(each, RAISED)
            raise
        return _harmless(_follow, flight, name, result, args[is_async : is_async + 1] == (False,)) or result

    return kernel


def _functional_wait(overload: Any, keys: Any, waited: Any) -> Any:
    def flights() -> list[tuple[Flight, list[torch.Tensor]]]:
        tensors = waited if isinstance(waited, list) else [waited]
        due = (_by_storage.pop(each.untyped_storage()._cdata, ()) for each in tensors if each.layout == torch.strided)
        return [(flight, flight.outputs) for some in due for flight in some]  # the wait lets go of the outputs

    landing = _harmless(flights) if _by_storage else None
    result = overload.redispatch(keys & _BELOW, waited)
    for flight, _ in landing or ():
        _harmless(flight.land)
        _thread.work = None
    return result


def _told_by(method: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
    """`method` returns once the call has ended, or says False."""
    if (awaited := _by_work.get(work)) is None:
        return method(work, *args, **kwargs)
    touched = _harmless(awaited.is_touched, work)
    if (ended := method(work, *args, **kwargs)) is not False:
        if awaited.future is not None:
            awaited.future.wait()
        elif method is not _is_completed or _harmless(_has_succeeded, work):
            del _by_work[work]
            _harmless(awaited.land, touched)
    return ended


def _has_succeeded(work: Any) -> bool:
    """A call that failed is complete too. Its error is the job's to collect."""
    try:
        return _get_future(work).wait() is not None
    except RuntimeError:
        return False


def _future_of(method: Callable[..., Any], work: Any) -> Any:
    future = method(work)
    if (awaited := _by_work.get(work)) is not None and awaited.future is None:
        awaited.future = _harmless(_chained, work, partial(awaited.land, _harmless(awaited.is_touched, work)))
    return future if awaited is None or awaited.future is None else awaited.future


def _start_coalescing(method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    """Until the end, the library only collects the calls."""
    result = method(group, *args, **kwargs)
    _thread.coalescing = getattr(group, "group_name", None), []
    return result


def _end_coalescing(method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    (_, flights), _thread.coalescing = _thread.coalescing or (None, []), None
    work = method(group, *args, **kwargs)
    if flights and (awaited := _harmless(_Awaited, flights)):
        if work is None:
            _harmless(awaited.land)
        else:
            _by_work[work] = awaited
    return work


def _builtin_hook(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """DDP's hooks in C++ accept only the library's own futures."""
    global _may_replace_futures
    _may_replace_futures = False
    return method(*args, **kwargs)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    if method := getattr(owner, name, None):
        setattr(owner, name, wraps(method, updated=())(_outside_the_compiler(partial(wrapper, method))))


def is_receiving() -> bool:
    return any(flight.is_message for awaited in list(_by_work.values()) for flight in awaited.flights if flight.calls)


def register_kernels() -> None:
    if libraries:
        return
    libraries.extend(torch.library.Library(namespace, "IMPL") for namespace in ("c10d", "_c10d_functional"))
    classic, functional = libraries
    for name, operator in OPERATORS.items():
        if hasattr(torch.ops.c10d, name):
            classic.impl(name, _outside_the_compiler(_kernel(name, operator)), "BackendSelect", with_keyset=True)
    for name in ("wait_tensor", "wait_tensors"):
        if packet := getattr(torch.ops._c10d_functional, name, None):
            kernel = _outside_the_compiler(partial(_functional_wait, packet.default))
            functional.impl(name, kernel, "BackendSelect", with_keyset=True)


@cache
def install() -> None:
    """For good. With no recorder, calls pass straight through."""
    register_kernels()
    for name in ("wait", "is_completed", "synchronize", "block_current_stream"):
        _wrap(dist.Work, name, _told_by)
    _wrap(dist.Work, "get_future", _future_of)
    for owner in (dist.ProcessGroup, Backend):
        _wrap(owner, "_start_coalescing", _start_coalescing)
        _wrap(owner, "_end_coalescing", _end_coalescing)
    _wrap(dist, "_register_builtin_comm_hook", _builtin_hook)
