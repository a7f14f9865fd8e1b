"""What Python's frames tell of a call: the job's own line, who will wait for it, and whose an exception is."""

import os
import sys
import threading
import traceback
from enum import Enum, auto
from functools import lru_cache
from types import FrameType
from typing import Any

import torch

from collective_truth.watcher.operators import OPS

_TORCH, _OURS = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep
_OPERATOR_CALL = _TORCH + "_ops.py"
_AROUND_A_MODE = (_TORCH + "_compile.py", _TORCH + "_dynamo/eval_frame.py")
_INTO_CPP = tuple(
    _TORCH + name
    for name in ("autograd/graph.py", "autograd/__init__.py", "nn/parallel/distributed.py", "distributed/utils.py")
)
_OF_DDP = ("allreduce_", "broadcast_", "allgather_")


class Waiter(Enum):
    PYTHON = auto()
    """It gets the Work."""
    FUNCTIONAL = auto()
    """The functional API, which waits on the output."""
    DDP = auto()
    """In C++, later."""
    AT_ONCE = auto()
    """In C++, before it returns."""


def _operator_in(frame: FrameType) -> str:
    known = frame.f_locals if frame.f_code.co_filename == _OPERATOR_CALL else {}
    return str(known.get("self", known.get("self_", "")))


def calling_frame() -> FrameType | None:
    """The last before the dispatcher. A dispatch mode only passes calls on."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    while frame and _operator_in(frame).startswith("c10d."):
        outer: FrameType | None = frame
        while outer and outer.f_code.co_name != "__torch_dispatch__":
            outer = outer.f_back
        if outer is None:
            break
        frame = outer.f_back
        while frame and (frame.f_code.co_filename in _AROUND_A_MODE or frame.f_code.co_name == "__torch_dispatch__"):
            frame = frame.f_back
    return frame


def waiter_of(name: str, caller: FrameType | None) -> Waiter:
    """`name` is the c10d operator's."""
    if caller is None or caller.f_code.co_filename in _INTO_CPP:
        return Waiter.DDP if name in _OF_DDP else Waiter.FUNCTIONAL
    operator = _operator_in(caller)
    if operator.startswith("_c10d_functional"):
        return Waiter.FUNCTIONAL
    return Waiter.AT_ONCE if operator.startswith("_dtensor.shard_dim_alltoall") else Waiter.PYTHON


def is_blocking_send(caller: FrameType | None) -> bool:
    """Whether the call comes from `torch.distributed.send`, which waits for it. Newer releases go through `isend`."""
    if caller and caller.f_code.co_name == "isend":
        caller = caller.f_back
    return caller is not None and caller.f_code.co_name == "send" and caller.f_code.co_filename.startswith(_TORCH)


def is_under_a_watched_operator() -> bool:
    """Whether one of our kernels is further up the stack, and so has already seen the present call."""
    frames = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(code.co_name == "kernel" and code.co_filename.startswith(_OURS) for code in frames)


@lru_cache(maxsize=4096)
def _own_name(file: str) -> str | None:
    is_wrapper = file.endswith(("/contextlib.py", "/typing_extensions.py", "/warnings.py", "/_py_warnings.py"))
    is_torchs = file.startswith((_TORCH, _OURS, "<")) or "torchinductor" in file or is_wrapper
    return None if is_torchs else os.path.basename(file)


def site_of(frame: FrameType | None) -> str:
    """The threads of a backward pass have no line of the job's, and the main one is waiting for them."""
    for is_main in (False, True):
        frame = sys._current_frames().get(threading.main_thread().ident or 0) if is_main else frame
        while frame:
            if name := _own_name(frame.f_code.co_filename):
                return f"{name}:{frame.f_lineno}"
            frame = frame.f_back
    return "torch itself"


def op_of(boxed: Any, caller: FrameType | None) -> str:
    if boxed._has_method("op"):
        return OPS[boxed.op()]
    # Older releases hide it from a kernel. Their C++ only ever sums, and their Python has it in a variable.
    if caller is None or caller.f_code.co_filename in _INTO_CPP:
        return "sum"
    known = caller.f_locals
    if options := known.get("opts") or known.get("all_reduce_opts") or known.get("reduce_opts"):
        return OPS[int(options.reduceOp.op)]
    words = known.get("args", ()) if _operator_in(caller) else ()
    return next((word for word in words if isinstance(word, str) and word in OPS), "unknown")


def is_the_jobs(error: BaseException) -> bool:
    """Its signal handlers may raise in the middle of our code. They are the functions that were given a frame."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if _own_name(frame.f_code.co_filename))
    values = (value for frame in frames for value in frame.f_locals.values())
    given = (each for value in values for each in (value if isinstance(value, tuple) else [value]))
    return not isinstance(error, Exception) or any(isinstance(each, FrameType) for each in given)
