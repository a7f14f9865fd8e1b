"""The classic functions of torch.distributed, looked up at the time of the call as a user's program would."""

import os
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from itertools import product
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from collective_truth.backends import BACKENDS
from collective_truth.backends.base import Observed
from collective_truth.memory.device import Device
from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import NEWER_NAMES, Call
from collective_truth.plan.dtypes import PREMUL_SCALE
from collective_truth.routes import Opening, Route

PATIENCE = timedelta(days=20)
"""torch's own. Hangs are the watchdog's, which keeps their stacks and allows for a suspension."""
_ALWAYS_TAKEN = list(
    product(
        ("int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"),
        (None, "sum", "avg", "min", "max", "product"),
    )
)


class TorchRoute(Route):
    def __init__(self, opening: Opening, group: Any = None) -> None:
        """Given a live `group`, it starts nothing."""
        super().__init__(opening)
        self._device, self._functions = opening.devices[0], _Functions(opening.overrides)
        self._is_nccl = opening.backend.torch_backend == "nccl"
        self._taken: set[tuple[str, str | None]] = set(_ALWAYS_TAKEN)
        if group is None:
            name, device = opening.backend.torch_backend, self._device
            eager = {"device_id": None if device.is_host else device.torch_device}
            place = {"store": opening.store, "rank": opening.ranks[0], "world_size": opening.world}
            with as_local_rank(device):
                dist.init_process_group(
                    name, **place, timeout=PATIENCE, **(lazy_start_arguments(name) if opening.lazy else eager)
                )
        self._group = dist.group.WORLD if group is None else group

    @property
    def orders_streams(self) -> bool:
        return self._is_nccl and not self.opening.overrides

    def communicator(self, members: Sequence[int] | None) -> Any:
        return self._group if members is None else dist.new_group(list(members), PATIENCE)

    def issue(self, case: Case, calls: Sequence[Call], blocking: bool) -> Any:
        options = {"group": calls[0].communicator}
        if case.op:
            options["op"] = _reduce_op(case.op)
        if not blocking:
            options["async_op"] = True
        if self._is_nccl and self._opens_an_nccl_group(case):
            self.ask_outside_a_group(case, calls[0])
        return case.row.call(self._functions, calls[0], **options)

    def _opens_an_nccl_group(self, case: Case) -> bool:
        grouped = case.row.batched or case.row.pairwise or case.call in ("all_to_all.list", "gather", "scatter")
        return grouped and self._is_nccl and not any(name in self.opening.overrides for name in case.row.functions)

    def ask_outside_a_group(self, case: Case, call: Call) -> None:
        """torch looks at the type and op only after ncclGroupStart, and a refusal leaves that group open for good."""
        if not self._is_nccl or (case.dtype, case.op) in self._taken:
            return
        shares = torch.empty(call.shape.world, dtype=getattr(torch, case.dtype), device=self._device.torch_device)
        if case.op:
            scatter = getattr(dist, current_name("reduce_scatter_tensor"))
            scatter(torch.empty_like(shares[:1]), shares, op=_reduce_op(case.op), group=call.communicator)
        else:
            dist.broadcast(shares, call.ranks[0], group=call.communicator)
        self._taken.add((case.dtype, case.op))

    def wait(self, work: Any) -> None:
        if not isinstance(work, torch.Tensor | list | tuple | None):  # a user's function that always blocks
            work.wait()

    def refusal(self, case: Case, error: Exception) -> str | None:
        # torch raises NotImplementedError for failures too, so only somebody's own code may decline with it.
        overridden = any(name in self.opening.overrides for name in case.row.functions)
        if isinstance(error, NotImplementedError) and (overridden or self.opening.backend.name not in BACKENDS):
            return str(error).strip().partition("\n")[0][:200] or "not implemented"
        return super().refusal(case, error)

    def recover(self, case: Case, communicator: Any) -> None:
        """A refusal inside a batch leaves torch's batch open: later calls are never sent, or `wait()` does nothing.

        That would read as corruption, though no program that stops at the exception could meet it.
        """
        if case.row.batched:
            with suppress(AttributeError, RuntimeError):  # these are private; the call below is what decides
                if dist.distributed_c10d._world.pg_coalesce_state.pop(communicator, None) is None:
                    communicator._start_coalescing(self._device.torch_device)
                communicator._end_coalescing(self._device.torch_device)
        if case.row.batched or self._opens_an_nccl_group(case):
            self.require_in_step(communicator)

    def require_in_step(self, communicator: Any) -> None:
        if not is_in_step(communicator, self._device):
            raise RuntimeError("the group no longer works after it refused this call")

    def tally(self, tensors: Sequence[Any], communicator: Any) -> None:
        dist.all_reduce(tensors[0], group=communicator)  # never a user's own, which may decline

    def observed(self) -> Observed:
        return self.opening.backend.ask_group(self._group, self._device.torch_device)

    def close(self) -> None:
        dist.destroy_process_group()


class RecipeRoute(TorchRoute):
    """Another way through torch, to the same groups.

    Its calls are made by its file's public functions, which need only torch and plain arguments. A standalone script is
    given their very source.
    """

    refusals: ClassVar[tuple[str, ...]] = ()
    """Patterns for its own ways of saying "not supported"."""

    def __init__(self, opening: Opening) -> None:
        super().__init__(replace(opening, overrides={}))

    @property
    def orders_streams(self) -> bool:
        return False

    @staticmethod
    @abstractmethod
    def recipe(case: Case, call: Call, blocking: bool) -> "partial[Any]":
        """Unless it is `blocking`, it returns something to `wait()` on."""

    def issue(self, case: Case, calls: Sequence[Call], blocking: bool) -> Any:
        return self.recipe(case, calls[0], blocking)()

    def refusal(self, case: Case, error: Exception) -> str | None:
        own = (found[0] for pattern in self.refusals if (found := re.search(pattern, str(error))))
        return next(own, None) or super().refusal(case, error)


class _Functions:
    """torch.distributed, with a user's own functions in their places."""

    def __init__(self, overrides: Mapping[str, Callable[..., Any]]) -> None:
        self.__dict__.update(overrides)

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, current_name(name))


@cache
def current_name(function: str) -> str:
    """torch 2.13 renamed two functions, and warns about their old names."""
    newer = NEWER_NAMES.get(function, function)
    return newer if hasattr(dist, newer) else function


@cache
def _reduce_op(op: str) -> Any:
    if op == "premul_sum":
        return dist._make_nccl_premul_sum(float(PREMUL_SCALE))
    return getattr(dist.ReduceOp, op.upper())


def lazy_start_arguments(torch_backend: str) -> dict[str, Any]:
    """torch 2.15's NCCL backend starts at once even with no `device_id`. Since 2.16 an option defers that."""
    if torch_backend != "nccl" or not dist.is_nccl_available():
        return {}
    options: Any = dist.ProcessGroupNCCL.Options()
    if not hasattr(options, "lazy_init"):
        return {}
    options.lazy_init = True
    return {"pg_options": options}


@contextmanager
def as_local_rank(device: Device) -> Iterator[None]:
    """With no `device_id`, torch 2.15's NCCL backend binds to the device of LOCAL_RANK, not to the current one."""
    own = os.environ.get("LOCAL_RANK", "0")
    os.environ["LOCAL_RANK"] = own if device.is_host else str(device.torch_device.index)
    try:
        yield
    finally:
        os.environ["LOCAL_RANK"] = own


def is_in_step(group: Any, device: Device, *patience: timedelta) -> bool:
    """Whether the ranks' next calls still pair up."""
    ones = torch.ones(1, dtype=torch.int32, device="cpu").to(device.torch_device)
    dist.all_reduce(ones, group=group, async_op=True).wait(*patience)
    return bool(ones.cpu().item() == dist.get_world_size(group))


def abandon(group: Any, device: Device) -> None:
    """Close a group whose ranks are out of step, so that calls on it raise and do not pair with the wrong ones."""
    with suppress(AttributeError, RuntimeError):  # not every backend can be closed
        backend = group._get_backend(device.torch_device)
        if backend.name() != "gloo":
            (getattr(backend, "abort", None) or backend._shutdown)()
            return
        # Gloo has no abort, but closes all of a device's connections when a receive on it times out.
        devices, peer = len(backend.options._devices), (group.rank() + 1) % group.size()
        for tag in range(1 << 30, (1 << 30) + devices):
            with suppress(RuntimeError):
                backend.recv([torch.empty(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=1))
