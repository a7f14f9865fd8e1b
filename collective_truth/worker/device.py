"""The little that is asked of a device: allocate, copy and wait. Its operators are suspects, and never used."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import psutil
import torch
import torch.distributed as dist


def _is_rocm(kind: str) -> bool:
    return kind == "cuda" and bool(torch.version.hip)


def device_count(kind: str) -> int:
    module = getattr(torch, kind)
    if _is_rocm(kind) and module.is_available():
        module.init()  # until then torch asks amdsmi, which can say 0 where HIP works (pytorch 186516)
    return int(module.device_count())


def usable_devices(kind: str) -> list[int]:
    """The indexes that ranks take: on ROCm, not a processor's integrated GPU if there are cards beside it."""
    visible = list(range(device_count(kind)))
    if not _is_rocm(kind):
        return visible
    return [index for index in visible if not torch.cuda.get_device_properties(index).is_integrated] or visible


def lazy_start_arguments(torch_backend: str) -> dict[str, Any]:
    """torch 2.15's NCCL backend starts at once even with no `device_id`. Since 2.16 an option defers that."""
    if torch_backend != "nccl" or not dist.is_nccl_available():
        return {}
    options: Any = dist.ProcessGroupNCCL.Options()
    if not hasattr(options, "lazy_init"):
        return {}
    options.lazy_init = True
    return {"pg_options": options}


class Device:
    def __init__(self, device: torch.device, sharers: int = 1) -> None:
        """`sharers` is how many ranks draw on the same memory."""
        self.torch_device, self.sharers = device, sharers
        self.is_host = device.type == "cpu"
        self.module: Any = getattr(torch, device.type)

    @staticmethod
    def select(kind: str, local_rank: int, reverse: bool = False, sharers: int = 1) -> "Device":
        """Make this rank's device current, without allocating on it."""
        if kind == "cpu":
            return Device(torch.device("cpu"), sharers)
        usable = usable_devices(kind)
        if not usable:
            raise RuntimeError(f"no {kind} device is visible")
        index = usable[(-1 - local_rank if reverse else local_rank) % len(usable)]
        getattr(torch, kind).set_device(index)
        return Device(torch.device(kind, index), sharers)

    @contextmanager
    def as_local_rank(self) -> Iterator[None]:
        """With no `device_id`, torch 2.15's NCCL backend binds to the device of LOCAL_RANK, not to the current one."""
        own = os.environ.get("LOCAL_RANK", "0")
        os.environ["LOCAL_RANK"] = own if self.is_host else str(self.torch_device.index)
        try:
            yield
        finally:
            os.environ["LOCAL_RANK"] = own

    def start_group(self, torch_backend: str, lazy: bool, **arguments: Any) -> None:
        """`init_process_group`, on this device."""
        eager = {"device_id": None if self.is_host else self.torch_device}
        with self.as_local_rank():
            dist.init_process_group(
                torch_backend, **arguments, **(lazy_start_arguments(torch_backend) if lazy else eager)
            )

    def allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.torch_device)

    def staging(self, nbytes: int, pinned: bool) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=pinned and not self.is_host)

    def synchronize(self) -> None:
        if not self.is_host:
            self.module.synchronize(self.torch_device)

    def free_bytes(self) -> int | None:
        """This rank's part of what is free; None where the device does not say."""
        if self.is_host:
            return int(psutil.virtual_memory().available) // self.sharers
        if not hasattr(self.module, "mem_get_info"):
            return None
        self.module.empty_cache()
        return int(self.module.mem_get_info()[0]) // self.sharers

    @property
    def has_streams(self) -> bool:
        return not self.is_host and hasattr(self.module, "Stream")

    @cached_property
    def _side_stream(self) -> Any:
        return self.module.Stream()

    def fork(self) -> Callable[[], AbstractContextManager[None]]:
        """Marks this point. The context's copies follow only the work before it, and are complete when it ends."""
        if not self.has_streams:
            return nullcontext
        self._side_stream.wait_stream(self.module.current_stream())

        @contextmanager
        def aside() -> Iterator[None]:
            with self.module.stream(self._side_stream):
                yield
            self._side_stream.synchronize()

        return aside

    @property
    def has_graphs(self) -> bool:
        return hasattr(self.module, self._graph_class)

    @property
    def _graph_class(self) -> str:
        return f"{self.torch_device.type.upper()}Graph"

    def new_graph(self) -> tuple[Any, AbstractContextManager[Any]]:
        """A graph, and the context in which calls are captured into it."""
        graph = getattr(self.module, self._graph_class)()
        # The library's own threads go on using the device during the capture.
        return graph, self.module.graph(graph, capture_error_mode="thread_local")

    def is_capturing(self) -> bool:
        return self.has_graphs and bool(self.module.is_current_stream_capturing())
