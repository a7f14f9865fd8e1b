"""The little that is asked of a device: allocate, copy and wait. Its operators are suspects: no truth needs one."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any

import psutil
import torch

from collective_truth.machine.software import usable_devices

_BALLAST = 16 << 20


@cache
def _shared_stream(device: torch.device, number: int) -> Any:
    """torch has only 32 streams on a device, and hands out the same ones again after that."""
    return getattr(torch, device.type).Stream(device)


class Device:
    """As one rank uses it."""

    def __init__(self, device: torch.device, sharers: int = 1) -> None:
        """`sharers` is how many ranks draw on the same memory."""
        self.torch_device, self.sharers = device, sharers
        self.is_host = device.type == "cpu"
        self.module: Any = getattr(torch, device.type)
        self.copy_kernel: Callable[[torch.Tensor, torch.Tensor, bool], None] | None = None
        """Takes the place of the runtime's copy, once it has been proved."""
        self.can_produce_early = False
        self._own: int | None = None
        """Which of its own streams the rank is in. None: it is in torch's current one."""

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

    @property
    def amd_architecture(self) -> str | None:
        """Such as gfx942, or None where the device is no AMD GPU."""
        if self.torch_device.type != "cuda" or not torch.version.hip:
            return None
        return str(self.module.get_device_properties(self.torch_device).gcnArchName).partition(":")[0]

    def allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.torch_device)

    def at(self, address: int, nbytes: int) -> torch.Tensor:
        """Memory that a library has allocated."""
        storage = torch._C._construct_storage_from_data_pointer(address, self.torch_device, nbytes)
        return self.allocate(0).set_(storage, 0, (nbytes,), (1,))

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """In the order of the rank's stream."""
        with self.in_its_stream():
            if self.copy_kernel:
                self.copy_kernel(target, source, False)
            else:
                target.copy_(source)

    def copy_early(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Where the device can, the next kernel is told that it may start before this one has written anything."""
        if self.copy_kernel and self.can_produce_early:
            with self.in_its_stream():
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
        if self.is_host or not self.has_streams:
            return nullcontext()
        return self.module.stream(_shared_stream(self.torch_device, number))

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
        return int(self.module.mem_get_info(self.torch_device.index)[0]) // self.sharers

    @property
    def has_streams(self) -> bool:
        return not self.is_host and hasattr(self.module, "Stream")

    def selected(self) -> AbstractContextManager[Any]:
        """Kernels are launched on the current device, and a process may hold several."""
        return nullcontext() if self.is_host else self.module.device(self.torch_device.index)

    def use_own_streams(self) -> None:
        """Ranks in one process cannot share torch's current stream: each one's call waits for the others'."""
        self._own = 0 if self.has_streams else None

    @property
    def stream(self) -> Any:
        return self.module.current_stream(self.torch_device) if self._own is None else self._streams[self._own]

    @property
    def stream_handle(self) -> int | None:
        """As the vendor's runtime knows it."""
        return getattr(self.stream, f"{self.torch_device.type}_stream") if self.has_streams else None

    def in_its_stream(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._own is None else self._in_own_stream()

    @contextmanager
    def _in_own_stream(self) -> Iterator[None]:
        """torch's own context takes longer than a small call does."""
        before = self.module.current_stream(self.torch_device.index)
        self.module.set_stream(self.stream)
        try:
            yield
        finally:
            self.module.set_stream(before)

    def catch_up(self) -> None:
        """Memory is filled in torch's current stream."""
        if self._own is not None:
            self.stream.wait_stream(self.module.current_stream(self.torch_device))

    @contextmanager
    def on_stream(self, number: int) -> Iterator[None]:
        """Each number is another side stream."""
        if self._own is None:
            with self.module.stream(self._streams[number]):
                yield
            return
        before, self._own = self._own, number
        try:
            yield
        finally:
            self._own = before

    def mark(self) -> Callable[[], None]:
        """What it returns makes the stream that the rank is in then wait for the one that it is in now."""
        earlier = self.stream
        return lambda: self.stream.wait_stream(earlier)

    @cached_property
    def _streams(self) -> dict[int, Any]:
        return defaultdict(lambda: self.module.Stream(self.torch_device))

    @property
    def _side_stream(self) -> Any:
        return _shared_stream(self.torch_device, -1)

    def fork(self) -> Callable[[], AbstractContextManager[None]]:
        """Marks this point. The context's copies follow only the work before it, and are complete when it ends."""
        if not self.has_streams:
            return nullcontext
        self._side_stream.wait_stream(self.module.current_stream(self.torch_device))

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

    def new_graph(self, *peers: "Device") -> tuple[Any, AbstractContextManager[Any]]:
        """A graph, and the context in which calls are captured into it. `peers` are the process's other ranks."""
        graph = getattr(self.module, self._graph_class)()
        if self._own is not None:
            branched = _BranchedGraph(graph, self, peers)
            return branched, branched.capturing()
        # The library's own threads go on using the device during the capture.
        return graph, self.module.graph(graph, capture_error_mode="thread_local")

    def is_capturing(self) -> bool:
        with self.in_its_stream():
            return self.has_graphs and bool(self.module.is_current_stream_capturing())


class _BranchedGraph:
    """One graph, with a branch for each of the ranks on a device."""

    def __init__(self, graph: Any, first: Device, peers: Sequence[Device]) -> None:
        self._graph, self._first, self._peers = graph, first, peers
        self.reset = graph.reset

    def _branch(self) -> None:
        for peer in self._peers:
            peer.stream.wait_stream(self._first.stream)

    def _join(self) -> None:
        for peer in self._peers:
            self._first.stream.wait_stream(peer.stream)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        # Relaxed, since the library may connect in this very thread.
        with self._first.module.graph(self._graph, stream=self._first.stream, capture_error_mode="relaxed"):
            self._branch()
            try:
                yield
            finally:
                self._join()

    def replay(self) -> None:
        self._join()
        with self._first.in_its_stream():
            self._graph.replay()
        self._branch()
