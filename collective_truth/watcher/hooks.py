"""Where watching meets torch: a kernel before each c10d operator, and a wrapper around each way of waiting."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_map_only

from collective_truth.watcher import flights
from collective_truth.watcher.callers import calling_frame, op_of, site_of, waiter_of
from collective_truth.watcher.flights import OVERLAPPING, Flight, spans_of
from collective_truth.watcher.operators import OPERATORS, Operator, Part, Place, element_of
from collective_truth.watcher.recorder import Group, Recorder, Stream, is_capturing, is_sampled
from collective_truth.watcher.wire import BARRIER, CAPTURED, POINT_TO_POINT, RAISED, Signature

_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

recorder: Recorder | None = None
libraries: list[Any] = []
"""torch keeps our kernels while these live."""
_sums_made: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()
"""By group and type of device."""

Twin = tuple[Sequence[Any], Any]
"""The copied tensors of a call's second making, and its Work."""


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


def _first_tensor(arguments: Any) -> torch.Tensor | None:
    if isinstance(arguments, torch.Tensor):
        return arguments
    return next((tensor for each in arguments if (tensor := _first_tensor(each)) is not None), None)


def _work_in(result: Any) -> Any:
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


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


def _overlap(flight: Flight, parts: Sequence[Part]) -> str | None:
    """NCCL runs a group's calls in order, so a job may chain them with no wait. Our digests cannot come in between."""
    flight.written = [span for part in parts for span in spans_of(part.received)]
    read = [span for part in parts for span in spans_of(part.sent)] if flight.group.unwaited else []
    for earlier in flight.group.unwaited:
        if earlier.writes_to(flight.written):
            earlier.abandon(OVERLAPPING)
    return OVERLAPPING if any(earlier.writes_to(read) for earlier in flight.group.unwaited) else None


def _take_off(own: Recorder, name: str, args: Sequence[Any], tensor: torch.Tensor, twin: Twin | None) -> Flight | None:
    operator = OPERATORS[name]
    if (group := own.group(dist.ProcessGroup.unbox(args[operator.group]), device := tensor.device)) is None:
        return None
    caller, root = calling_frame(), None if operator.root is None else args[operator.root]
    place = Place(len(group.ranks), root in (None, group.me))
    try:
        parts = operator.parts(place, *args)
        stream = _stream_of(own, operator, group, parts[0], args)
    except IndexError:  # torch is about to refuse these arguments
        return None
    if stream is None:
        return None
    op, site = None if operator.op is None else op_of(args[operator.op], caller), site_of(caller)
    flight = Flight(own, group, device, waiter_of(name, caller), operator.call == POINT_TO_POINT, operator.group == 1)
    obstacle = _obstacle(tensor) or _overlap(flight, parts)
    for part in parts:
        sent, received = (tuple(size for _, slots in side for size in slots) for side in part)
        dtype = "" if operator.call == BARRIER else element_of((part.sent or part.received)[0][0].dtype).dtype
        call = own.announce(stream, Signature(operator.call, dtype, op, root, sent, received, site))
        flight.announced.append(call)
        if own.begin(call, part, obstacle):
            flight.calls.append(call)
    if twin:
        copies, flight.twin = twin
        for call, part in zip(flight.announced, operator.parts(place, *copies), strict=True):
            call.again = part.received
    flight.flush()
    return flight


def _count_of_sums(operator: Operator, args: Sequence[Any], tensor: torch.Tensor) -> Counter[str] | None:
    """None unless this call may be made twice."""
    if operator.op is None or not tensor.is_floating_point() or _obstacle(tensor) or flights.is_coalescing():
        return None
    if op_of(args[operator.op], calling_frame()) not in ("sum", "avg", "premul_sum"):
        return None
    return _sums_made.setdefault(dist.ProcessGroup.unbox(args[operator.group]), Counter())


def _kernel(name: str) -> Callable[..., Any]:
    overload, operator = getattr(torch.ops.c10d, name).default, OPERATORS[name]
    names = [argument.name for argument in overload._schema.arguments]
    is_async = next((at for at, each in enumerate(names) if each in ("async_op", "asyncOp")), len(names))

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        call, own = partial(overload.redispatch, keys & _BELOW, **kwargs), recorder
        if own is None or (tensor := _first_tensor(args[: operator.group])) is None or tensor.is_meta:
            return call(*args)
        # Whatever else has failed, every rank must make the same calls twice, or they would pair with the job's own.
        # So this counts only calls that were made, and its errors are raised in the job.
        sums, twin = _count_of_sums(operator, args, tensor) if own.twice else None, None
        if own.twice and sums is not None and is_sampled(sums[tensor.device.type] + 1, own.twice):
            with torch._C._DisableTorchDispatch():
                copies = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), args[: operator.group])
            twin = copies, _work_in(call(*copies, *args[operator.group :]))
        flight = own.guarded(_take_off, own, name, args, tensor, twin)
        try:
            result = call(*args)
        except Exception:
            for each in flight.announced if flight else ():
                own.pass_over(each, RAISED)
            raise
        if sums is not None:
            sums[tensor.device.type] += 1
        is_blocking = args[is_async : is_async + 1] == (False,)
        future = own.guarded(flights.follow, flight, _work_in(result), is_blocking) if flight else None
        return result if future is None else (result[0], _create_work_from_future(future).boxed())

    return kernel


def _waiting_kernel(overload: Any, keys: Any, waited: Any) -> Any:
    return flights.wait_on_tensors(partial(overload.redispatch, keys & _BELOW), waited)


def register_kernels() -> None:
    if libraries:
        return
    libraries.extend(torch.library.Library(namespace, "IMPL") for namespace in ("c10d", "_c10d_functional"))
    classic, functional = libraries
    for name in OPERATORS:
        if hasattr(torch.ops.c10d, name):
            classic.impl(name, _outside_the_compiler(_kernel(name)), "BackendSelect", with_keyset=True)
    for name in ("wait_tensor", "wait_tensors"):
        if packet := getattr(torch.ops._c10d_functional, name, None):
            kernel = _outside_the_compiler(partial(_waiting_kernel, packet.default))
            functional.impl(name, kernel, "BackendSelect", with_keyset=True)


@cache
def install() -> None:
    """For good. With no recorder, calls pass straight through."""
    register_kernels()
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (dist.Work, "wait", flights.wait_on_work),
        (dist.Work, "is_completed", flights.wait_on_work),
        (dist.Work, "get_future", flights.future_of),
        *((owner, "_start_coalescing", flights.start_coalescing) for owner in (dist.ProcessGroup, Backend)),
        *((owner, "_end_coalescing", flights.end_coalescing) for owner in (dist.ProcessGroup, Backend)),
        (dist, "_register_builtin_comm_hook", flights.builtin_hook),
    ]
    for owner, name, wrapper in wrappers:
        if method := getattr(owner, name, None):
            setattr(owner, name, wraps(method, updated=())(_outside_the_compiler(partial(wrapper, method))))
