"""One rank's part in watching: it numbers calls as every other rank does, and digests what goes in and comes out."""

import platform
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.utils.weak import TensorWeakRef

from collective_truth.watcher.callers import is_the_jobs
from collective_truth.watcher.digest import CONTROL_ELEMENTS, Element, Weights, control_memory
from collective_truth.watcher.link import Link, complain
from collective_truth.watcher.operators import Part, Slots, element_of
from collective_truth.watcher.wire import CAPTURED, NOT_SAMPLED, Kind, Signature, as_json

if TYPE_CHECKING:
    from collective_truth.watcher.device import DeviceDigests, Promised

_MOST_STREAMS = 1 << 16
"""A job may give each message a tag of its own."""
_MOST_UNWAITED = 256
_CONTROL_SECONDS = 60.0
_signature_bytes = lru_cache(maxsize=4096)(as_json)


def is_sampled(number: int, every: int) -> bool:
    """By steps of the golden ratio, so that no period of the job's can hide a call."""
    return (number - 1) * 0x9E3779B9 % 2**32 * every < 2**32


class Unseen(Exception):
    """With the reason, as the report words it."""


@dataclass(slots=True)
class Stream:
    id: int
    calls: int = 0


@dataclass
class Group:
    """A process group's calls through one library. A group has one for each type of device."""

    name: str
    title: str
    backend: str
    ranks: list[int]
    me: int
    tags_from_anyone: set[int] = field(default_factory=set)
    unwaited: list[Any] = field(default_factory=list)
    """The flights since the latest that the job has waited for."""
    stream: Any = None
    """Ours, for digests behind a future."""

    def note_unwaited(self, flight: Any) -> None:
        self.unwaited[:] = [*self.unwaited[-_MOST_UNWAITED:], flight]


@dataclass(slots=True)
class Call:
    stream: int
    number: int
    is_summed: bool
    sent: "list[bytes | Promised]"
    received: list[tuple[TensorWeakRef, tuple[int, ...]]]
    """Weak, since we may never learn that the call has ended."""
    again: Sequence[Slots] = ()
    """The outputs of its second making."""


class Recorder:
    def __init__(
        self, link: Link, seed: bytes, every: int, twice: int | None, is_receiving: Callable[[], bool]
    ) -> None:
        self.link, self._weights, self._every, self.twice = link, Weights(seed), every, twice
        self._groups: weakref.WeakKeyDictionary[Any, dict[torch.device, Group | None]] = weakref.WeakKeyDictionary()
        self._streams: dict[tuple[object, ...], Stream] = {}
        self._devices: dict[torch.device, DeviceDigests] = {}
        self._controls: dict[tuple[torch.device, Element], tuple[torch.Tensor, bytes, float]] = {}
        self._is_receiving, self._has_failed, self._has_stopped = is_receiving, False, False

    def guarded(self, function: Callable[..., Any], *args: Any) -> Any:
        """A failure ends the watching, and not the job."""
        if self._has_stopped or not self.link.is_alive:
            return None
        try:
            return function(*args)
        except BaseException as error:
            self._has_stopped = True
            self.fail(what := f"watching was ended by {type(error).__name__}: {error}")
            if is_the_jobs(error):
                raise
            complain(what)
            return None

    def fail(self, what: str) -> None:
        """After this the job cannot be called clean."""
        if not self._has_failed:
            self._has_failed = True
            self.link.send(Kind.FAILED, what[:300].encode(errors="replace"))

    def group(self, group: Any, device: torch.device) -> Group | None:
        """None where nothing is communicated."""
        known = self._groups.get(group) or self._groups.setdefault(group, {})
        if device not in known:
            known[device] = self._describe(group, device)
        return known[device]

    def _describe(self, group: Any, device: torch.device) -> Group | None:
        if group.size() < 2 or device.type not in {each.type for each in group._device_types}:
            return None
        backend = group._get_backend(device).name().lower()
        if backend.startswith("fake"):
            return None
        if group not in dist.distributed_c10d._world.pg_group_ranks:
            self.fail("calls on a group that torch.distributed did not make cannot be seen")
            return None
        backend = "rccl" if backend.startswith("nccl") and torch.version.hip else backend
        self.link.send(Kind.FACTS, as_json(_facts(backend, device)))
        title = "" if group is dist.group.WORLD else group.group_desc.replace("undefined", "") or group.group_name
        return Group(group.group_name, title, backend, dist.get_process_group_ranks(group), group.rank())

    def stream(self, group: Group, channel: tuple[int, int, int] | None = None) -> Stream | None:
        """A channel is a sender, a receiver and a tag."""
        if (stream := self._streams.get(key := (group.name, group.backend, channel))) is None:
            if len(self._streams) == _MOST_STREAMS:
                self.fail(f"the job has more than {_MOST_STREAMS:,} groups and tags")
                return None
            ranks = [group.ranks[at] for at in channel[:2]] if channel else group.ranks
            name = int.from_bytes(blake2b(as_json([key, group.ranks]), digest_size=8).digest(), "little")
            stream = self._streams[key] = Stream(name)
            self.link.send(Kind.STREAM, as_json([group.title, ranks]), stream.id)
        return stream

    def announce(self, stream: Stream, signature: Signature) -> Call:
        stream.calls += 1
        self.link.send(Kind.ISSUED, _signature_bytes(signature), stream.id, stream.calls)
        return Call(stream.id, stream.calls, signature.op is not None, [], [])

    def pass_over(self, call: Call, reason: str) -> None:
        self.link.send(Kind.UNSEEN, reason.encode(), call.stream, call.number)

    def begin(self, call: Call, part: Part, obstacle: str | None) -> bool:
        """Digests the inputs. False if the call will not be seen."""
        try:
            if obstacle != CAPTURED and not is_sampled(call.number, self._every):
                raise Unseen(NOT_SAMPLED)
            if obstacle:
                raise Unseen(obstacle)
            for tensor, _ in (*part.sent[:1], *part.received[:1]):
                self._prepare(tensor.device, element_of(tensor.dtype))
            call.sent = [self._digest(*slots, call.is_summed) for slots in part.sent]
            call.received = [(TensorWeakRef(tensor), slots) for tensor, slots in part.received]
            return True
        except Exception as error:
            self._excuse(call, error)
            return False

    def end(self, call: Call, touched: bool = False) -> None:
        """The call has ended, for the current stream, and the job has not yet been told."""
        try:
            outputs = [(reference(), slots) for reference, slots in call.received]
            if not all(_has_memory(tensor) for tensor, _ in outputs):
                raise Unseen("the job freed the output before it waited")
            if outputs and is_capturing(outputs[0][0].device):
                raise Unseen("the job waited for them while it captured a graph")
            received = [self._digest(*slots, call.is_summed) for slots in (*outputs, *call.again)]
            for tensor, _ in call.again:
                if tensor.is_cuda:
                    tensor.record_stream(torch.cuda.current_stream(tensor.device))
            self.link.send_digests(Kind.DONE, [bytes([touched]), *call.sent, *received], call.stream, call.number)
        except Exception as error:
            self._excuse(call, error)
        call.sent, call.again = [], ()

    def _excuse(self, call: Call, error: Exception) -> None:
        if not isinstance(error, Unseen):
            if is_the_jobs(error):
                raise error
            self.fail(f"a digest failed: {type(error).__name__}: {error}")
        self.pass_over(call, str(error) if isinstance(error, Unseen) else "their digest failed")

    def _digest(self, tensor: torch.Tensor, slots: Sequence[int], is_summed: bool) -> "bytes | Promised":
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            with torch._C._DisableTorchDispatch():
                tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        taker = self._weights if tensor.is_cpu else self._devices[tensor.device]
        return taker.digest(tensor.data_ptr(), element_of(tensor.dtype), slots, is_summed)

    def _prepare(self, device: torch.device, element: Element) -> None:
        """A control goes before the first digest of each type, and now and then after."""
        known = self._controls.get((device, element))
        if known and time.monotonic() < known[2]:
            return
        if known is None and device.type != "cpu":
            if self._has_failed:
                raise Unseen("their digest failed")
            # Loading a kernel waits for those that run, and that one may be waiting for what we hold up.
            if self._is_receiving():
                raise Unseen("the kernel could not be loaded while a receive was in flight")
        slots = (CONTROL_ELEMENTS,) * 2
        with torch._C._DisableTorchDispatch():
            if device.type != "cpu" and device not in self._devices:
                from collective_truth.watcher.device import DeviceDigests

                self._devices[device] = DeviceDigests(device, self._weights)
            if known is None:
                words = control_memory(element)
                truth = self._weights.digest(words.ctypes.data, element, slots[:1])
                known = torch.from_numpy(words).to(device), truth, 0.0
        memory, truth, _ = known
        taken = self._devices.get(device, self._weights).digest(memory.data_ptr(), element, slots)
        self.link.send_digests(Kind.CONTROL, [element.dtype.encode() + b"\0", truth, taken])
        self._controls[device, element] = memory, truth, time.monotonic() + _CONTROL_SECONDS


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _has_memory(tensor: torch.Tensor | None) -> bool:
    """Sharded training frees a tensor's storage, and keeps the tensor."""
    return tensor is not None and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)


def _facts(backend: str, device: torch.device) -> dict[str, str]:
    facts = {"backend": backend, "device.type": device.type, "python.version": platform.python_version()}
    facts |= {"torch.version": str(torch.__version__)}
    facts |= {f"torch.{name}": getattr(torch.version, name, None) or "none" for name in ("cuda", "hip")}
    if device.type == "cuda":
        facts |= {"index": str(device.index), f"device.{device.index}.name": torch.cuda.get_device_name(device)}
    if backend in ("nccl", "rccl"):
        facts[f"{backend}.version"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts
