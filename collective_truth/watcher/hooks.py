"""Where watching meets torch: a kernel before each c10d operator, and a wrapper around each way of waiting."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache, partial, wraps
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_map_only

from collective_truth.watcher import waits
from collective_truth.watcher.buffers import copy_alike
from collective_truth.watcher.callers import calling_frame, is_under_a_watched_operator, op_of, waiter_of
from collective_truth.watcher.groups import shares_the_default_store
from collective_truth.watcher.issuing import Issuer, Repeat, obstacle_in
from collective_truth.watcher.operators import OPERATORS, Operator
from collective_truth.watcher.recorder import is_sampled
from collective_truth.watcher.wire import BARRIER, RAISED

_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

_BACKEND_CALLS = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "alltoall", "alltoall_base"),
    *("allgather", "allgather_coalesced", "_allgather_base", "reduce_scatter", "_reduce_scatter_base"),
    *("all_gather_single", "reduce_scatter_single", "all_to_all_single", "send", "recv", "recv_anysource"),
    *("gather_single", "gather_into_tensor", "all_gather_single_coalesced", "reduce_scatter_single_coalesced"),
)
"""The methods by which a job can call a group's backend without the dispatcher."""

issuer: Issuer | None = None
"""It is None while this process is not being watched."""
on_unwatched_call: Callable[[], None] | None = None
"""It is called for the first call that comes after the rank has said goodbye."""
libraries: list[Any] = []
"""torch keeps our kernels while these live."""
_sums_made: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()
"""By group and type of device."""
_estimating: set[int] = set()
"""The threads whose calls the library only times, and never makes."""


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


def _count_of_sums(
    operator: Operator, args: Sequence[Any], tensor: torch.Tensor, caller: FrameType | None
) -> Counter[str] | None:
    """None unless this call may be made twice."""
    if operator.op is None or not tensor.is_floating_point() or obstacle_in(tensor) or waits.is_coalescing():
        return None
    if op_of(args[operator.op], caller) not in ("sum", "avg", "premul_sum"):
        return None
    process_group = dist.ProcessGroup.unbox(args[operator.group])
    # A group with a store of its own may have members in another job, which would not repeat the call.
    return _sums_made.setdefault(process_group, Counter()) if shares_the_default_store(process_group) else None


def _repeat_if_due(
    twice: int, sums: int, operator: Operator, args: Sequence[Any], make_call: Callable[..., Any]
) -> Repeat | None:
    """Makes the call on copies, if it is one of those that --twice samples.

    Whatever else has failed, every rank must make the same calls twice, or they would pair with the job's own. So
    `sums` counts only calls that were made, and errors here are raised in the job.
    """
    if not is_sampled(sums + 1, twice):
        return None
    with torch._C._DisableTorchDispatch():
        copies = tree_map_only(torch.Tensor, copy_alike, args[: operator.group])
    return Repeat(_work_in(make_call(*copies, *args[operator.group :])), copies)


def _report_unwatched_call() -> None:
    global on_unwatched_call
    report, on_unwatched_call = on_unwatched_call, None
    if report:
        report()


def _kernel(name: str) -> Callable[..., Any]:
    overload, operator = getattr(torch.ops.c10d, name).default, OPERATORS[name]
    names = [argument.name for argument in overload._schema.arguments]
    is_async = next((at for at, each in enumerate(names) if each in ("async_op", "asyncOp")), len(names))

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        make_call = partial(overload.redispatch, keys & _BELOW, **kwargs)
        own = issuer
        if own is None and operator.call != BARRIER:
            _report_unwatched_call()
        if own is None or threading.get_ident() in _estimating:
            return make_call(*args)
        tensor = _first_tensor(args[: operator.group])
        if tensor is None or tensor.is_meta:
            return make_call(*args)
        recorder, caller = own.recorder, calling_frame()
        target = recorder.guarded(own.target_of, operator, args, tensor.device)
        sums = _count_of_sums(operator, args, tensor, caller) if recorder.twice else None
        with target.sequence.lock if target else nullcontext():
            repeat = None
            if recorder.twice and sums is not None:
                repeat = _repeat_if_due(recorder.twice, sums[tensor.device.type], operator, args, make_call)
            pending = recorder.guarded(own.begin, target, name, args, tensor, caller, repeat) if target else None
            try:
                result = make_call(*args)
            except Exception:
                for call in pending.announced if pending else ():
                    recorder.pass_over(call, RAISED)
                raise
            if target and pending is None:
                recorder.guarded(own.count_unusual_call, target, operator, tensor, caller)
            if sums is not None:
                sums[tensor.device.type] += 1
        if pending is None:
            return result
        is_blocking = args[is_async : is_async + 1] == (False,)
        future = recorder.guarded(waits.follow, pending, _work_in(result), waiter_of(name, caller), is_blocking)
        return result if future is None else (result[0], _create_work_from_future(future).boxed())

    return kernel


def _waiting_kernel(overload: Any, keys: Any, waited: Any) -> Any:
    return waits.wait_on_tensors(partial(overload.redispatch, keys & _BELOW), waited)


def _deepspeed_kernel(overload: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed loads these operators into every job on CPUs, so only a call of one counts."""
    if own := issuer:
        own.recorder.bypasses.tell("used DeepSpeed's own all-reduce")
    return overload.redispatch(keys & _BELOW, *args, **kwargs)


# Each of these stands around the function of torch's that it is given.


def _start_estimate(method: Callable[..., Any], *args: Any) -> Any:
    """Inductor has the library time calls that it does not make, and that write nothing."""
    result = method(*args)
    _estimating.add(threading.get_ident())
    return result


def _end_estimate(method: Callable[..., Any], *args: Any) -> Any:
    _estimating.discard(threading.get_ident())
    return method(*args)


def _synchronize(method: Callable[..., Any], *args: Any) -> Any:
    result = method(*args)
    if own := issuer:
        own.recorder.guarded(waits.wait_for_device, own.recorder, partial(method, *args))
    return result


def _register_group(method: Callable[..., Any], name: str, process_group: Any) -> Any:
    result = method(name, process_group)
    if own := issuer:
        own.recorder.guarded(own.recorder.bypasses.note_group, name, process_group)
    return result


def _call_backend(method: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
    if (own := issuer) and backend.size() > 1 and not is_under_a_watched_operator():
        own.recorder.bypasses.tell("called a group's backend directly")
    return method(backend, *args, **kwargs)


def _share_memory(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if own := issuer:
        own.recorder.bypasses.tell("used torch's symmetric memory")
    return method(*args, **kwargs)


def _classes_from(base: type) -> Iterator[type]:
    yield base
    subclass: type
    for subclass in base.__subclasses__():
        yield from _classes_from(subclass)


def register_kernels() -> None:
    if libraries:
        return
    libraries.extend(torch.library.Library(space, "IMPL") for space in ("c10d", "_c10d_functional", "deepspeed"))
    classic, functional, deepspeed = libraries
    for name in ("inference_all_reduce", "inference_all_reduce_"):
        if overload := getattr(getattr(torch.ops.deepspeed, name, None), "default", None):
            kernel = _outside_the_compiler(partial(_deepspeed_kernel, overload))
            deepspeed.impl(name, kernel, "BackendSelect", with_keyset=True)
    for name in OPERATORS:
        if hasattr(torch.ops.c10d, name):
            classic.impl(name, _outside_the_compiler(_kernel(name)), "BackendSelect", with_keyset=True)
    for name in ("wait_tensor", "wait_tensors"):
        if packet := getattr(torch.ops._c10d_functional, name, None):
            kernel = _outside_the_compiler(partial(_waiting_kernel, packet.default))
            functional.impl(name, kernel, "BackendSelect", with_keyset=True)


@cache
def install() -> None:
    """For good. With no issuer, calls pass straight through."""
    register_kernels()
    backends = list(_classes_from(Backend))
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (dist.Work, "wait", waits.wait_on_work),
        (dist.Work, "is_completed", waits.wait_on_work),
        (dist.Work, "get_future", waits.future_of),
        *((owner, "_start_coalescing", waits.start_coalescing) for owner in (dist.ProcessGroup, Backend)),
        *((owner, "_end_coalescing", waits.end_coalescing) for owner in (dist.ProcessGroup, Backend)),
        (dist, "_register_builtin_comm_hook", waits.builtin_hook),
        *((owner, "_start_time_estimate", _start_estimate) for owner in backends),
        *((owner, "_end_time_estimate", _end_estimate) for owner in backends),
        (torch._C, "_cuda_synchronize", _synchronize),
        (torch._C, "_accelerator_synchronizeDevice", _synchronize),
        (dist.distributed_c10d, "_register_process_group", _register_group),
        *((Backend, name, _call_backend) for name in _BACKEND_CALLS),
        (getattr(torch._C._distributed_c10d, "_SymmetricMemory", object), "rendezvous", _share_memory),
    ]
    for owner, name, wrapper in wrappers:
        if name in vars(owner):
            method = getattr(owner, name)
            wrapped = wraps(method, updated=())(_outside_the_compiler(partial(wrapper, method)))
            is_static = isinstance(vars(owner)[name], staticmethod)
            setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)
