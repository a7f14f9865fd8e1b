"""One rank's part in watching: it numbers calls as every other rank does, and digests what goes in and comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch

from collective_truth.watcher.buffers import Buffer
from collective_truth.watcher.bypasses import Bypasses
from collective_truth.watcher.callers import is_the_jobs
from collective_truth.watcher.digest import Weights
from collective_truth.watcher.groups import CallSequence, Groups
from collective_truth.watcher.link import Link
from collective_truth.watcher.meeting import complain
from collective_truth.watcher.wire import Ending, Kind, Signature, as_json

if TYPE_CHECKING:
    from collective_truth.watcher.device import DeviceDigests, Promised

_signature_bytes = lru_cache(maxsize=4096)(as_json)


def is_sampled(number: int, every: int) -> bool:
    """Samples by steps of the golden ratio, so that no period of the job's can hide a call."""
    return (number - 1) * 0x9E3779B9 % 2**32 * every < 2**32


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Unseen(Exception):
    """A call cannot be checked, for the reason given in the report's words."""


@dataclass(slots=True, eq=False)
class Call:
    """One numbered call, with the digests that have been taken of it so far."""

    sequence: int
    number: int
    is_summed: bool
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    digests: "list[bytes | Promised]"
    repeat: Sequence[Buffer] = ()
    """The outputs of the same call, made a second time."""
    has_inputs_after: bool = False


class Recorder:
    def __init__(self, link: Link, seed: bytes, every: int, twice: int | None) -> None:
        self.link, self.every, self.twice = link, every, twice
        self.groups = Groups(link)
        self.bypasses = Bypasses(link)
        self.has_failed = False
        self._has_stopped = False
        self._weights = Weights(seed)
        self._devices: dict[torch.device, DeviceDigests] = {}

    def guarded(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls one of our functions. If it fails, that ends the watching, and not the job."""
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
        """Reports the first failure of watching. After this the job cannot be called clean."""
        if not self.has_failed:
            self.has_failed = True
            self.link.send(Kind.FAILED, what[:300].encode(errors="replace"))

    def announce(
        self, sequence: CallSequence, signature: Signature, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
    ) -> Call:
        """Gives the next call of a sequence its number, and tells the watcher of it."""
        sequence.calls += 1
        self.link.send(Kind.ISSUED, _signature_bytes(signature), sequence.id, sequence.calls)
        return Call(sequence.id, sequence.calls, signature.op is not None, inputs, outputs, [])

    def report(self, call: Call, excuse: int) -> None:
        """Sends the digests of a call that has ended."""
        ending = bytes(Ending(excuse, bool(call.repeat), call.has_inputs_after))
        self.link.send_digests(Kind.DONE, [ending, *call.digests], call.sequence, call.number)
        call.digests = []

    def pass_over(self, call: Call, reason: str) -> None:
        """Tells the watcher why a call will have no digests."""
        self.link.send(Kind.UNSEEN, reason.encode(), call.sequence, call.number)
        call.digests = []

    def reason_from(self, error: Exception) -> str:
        """Gives the reason that a call goes unchecked, after an exception while we digested it."""
        if isinstance(error, Unseen):
            return str(error)
        if is_the_jobs(error):
            raise error
        self.fail(f"a digest failed: {type(error).__name__}: {error}")
        return "their digest failed"

    def digest(self, buffer: Buffer, is_summed: bool) -> "bytes | Promised":
        """Digests a buffer as it is now; on a GPU, as it is at this point of the current stream."""
        tensor = buffer.tensor()
        if tensor is None:
            raise Unseen("the job freed a tensor, or pointed it at other memory, before it waited")
        # This keeps the memory alive, should another thread point the tensor elsewhere while we read.
        storage = tensor.untyped_storage()
        address = buffer.start
        if buffer.layout:
            with torch._C._DisableTorchDispatch():
                tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
            address = tensor.data_ptr()
        taker = self._weights if tensor.is_cpu else self._digests_on(tensor.device)
        digest = taker.digest(address, buffer.element, buffer.slots, is_summed)
        del storage
        return digest

    def _digests_on(self, device: torch.device) -> "DeviceDigests":
        if device not in self._devices:
            from collective_truth.watcher.device import DeviceDigests

            with torch._C._DisableTorchDispatch():
                self._devices[device] = DeviceDigests(device, self._weights)
        return self._devices[device]
