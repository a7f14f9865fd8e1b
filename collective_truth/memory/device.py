"""The little that is asked of a device: allocate, copy and wait. Its operators are suspects: no truth needs one."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import psutil
import torch

from collective_truth.machine.software import usable_devices

_BALLAST = 16 << 20


class Device:
    def __init__(self, device: torch.device, sharers: int = 1) -> None:
        """`sharers` is how many ranks draw on the same memory."""
        self.torch_device, self.sharers = device, sharers
        self.is_host = device.type == "cpu"
        self.module: Any = getattr(torch, device.type)
        self.copy_kernel: Callable[[torch.Tensor, torch.Tensor, bool], None] | None = None
        """Takes the place of the runtime's copy, once it has been proved."""
        self.can_produce_early = False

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

    def allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.torch_device)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """In the order of the current stream."""
        if self.copy_kernel:
            self.copy_kernel(target, source, False)
        else:
            target.copy_(source)

    def copy_early(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Where the device can, the next kernel is told that it may start before this one has written anything."""
        if self.copy_kernel and self.can_produce_early:
            self.copy_kernel(target, source, True)
        else:
            self.copy(target, source)

    def start_load(self) -> None:
        """Compute, and copies to and from the host, on streams of their own. Nothing reads their results."""
        numbers, staged, copied = self._load
        with self._aside(-2):
            for _ in range(8):
                numbers.sin_()
        with self._aside(-3):
            staged.copy_(copied.copy_(staged, non_blocking=True), non_blocking=True)

    def _aside(self, number: int) -> AbstractContextManager[Any]:
        return self.on_stream(number) if self.has_streams else nullcontext()

    @cached_property
    def _load(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        nbytes = _BALLAST // 64 if self.is_host else _BALLAST
        numbers = torch.ones(nbytes // 4, dtype=torch.float32, device=self.torch_device)
        return numbers, self.staging(nbytes, pinned=True), self.allocate(nbytes)

    def keep_busy(self) -> None:
        for _ in range(64):
            self.copy(*self._ballast)

    @cached_property
    def _ballast(self) -> list[torch.Tensor]:
        return [self.allocate(_BALLAST) for _ in range(2)]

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

    def on_stream(self, number: int) -> AbstractContextManager[Any]:
        """Each number is another side stream."""
        return self.module.stream(self._streams[number])

    def mark(self) -> Callable[[], None]:
        """What it returns makes the stream that is current then wait for the one that is current now."""
        earlier = self.module.current_stream(self.torch_device)
        return lambda: self.module.current_stream(self.torch_device).wait_stream(earlier)

    @cached_property
    def _streams(self) -> dict[int, Any]:
        return defaultdict(lambda: self.module.Stream(self.torch_device))

    @property
    def _side_stream(self) -> Any:
        return self._streams[-1]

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
