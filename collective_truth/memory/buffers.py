"""Buffers on one device: giving one, filling its regions, and comparing them."""

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import cycle
from typing import TYPE_CHECKING, NamedTuple

import torch

from collective_truth.memory.device import Device
from collective_truth.memory.transfer import InPlace, Staged, Transfer
from collective_truth.oracle.blueprint import Region, TensorPlace
from collective_truth.oracle.comparison import Difference
from collective_truth.plan.cases import KERNEL_THRESHOLD

if TYPE_CHECKING:
    from collective_truth.memory.accelerated import Accelerated


KERNEL_DEVICES = ("cuda",)
"""ROCm's devices go by this name too."""
_HOLE = 4 * 512
"""Room for a few of the allocator's smallest blocks."""


class Memory:
    """Each buffer gets the fastest way of filling and checking it that can be trusted."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._plain: Transfer = InPlace() if device.is_host else Staged(device)
        self.kernel_threshold = KERNEL_THRESHOLD
        self._accelerated: Accelerated | None = None
        self._load_failure: str | None = None
        self.kernel_used = False
        """Whether a call was given memory that the kernel had filled, and was to check."""
        self.stamps_distrust: str | None = None
        """Why the kernel for small calls, having been used, no longer is."""
        self._lent: Iterator[torch.Tensor] | None = None

    @property
    def kernel_distrust(self) -> str | None:
        """Why the kernel was not used for a case of its size, or no longer is."""
        return self._accelerated.distrust if self._accelerated else self._load_failure

    @cached_property
    def _kernel(self) -> "Accelerated | None":
        if self.device.torch_device.type in KERNEL_DEVICES:
            try:
                from collective_truth.memory.accelerated import Accelerated

                accelerated = Accelerated(self.device)
                accelerated.proves_itself()
                self._accelerated = accelerated
            except Exception as error:  # whatever a vendor's Triton raises, the host can still do the work
                self._load_failure = f"it failed to load: {error!r:.200}"
        if reason := self.kernel_distrust:
            print(f"collective-truth: checking on the host, not with the kernel: {reason}", file=sys.stderr)
        return self._accelerated

    @cached_property
    def can_stamp(self) -> bool:
        """Whether the kernel for small calls has proved itself here."""
        if self.device.torch_device.type not in KERNEL_DEVICES:
            return False
        try:
            from collective_truth.memory.stamps import failure_in_proof

            reason = failure_in_proof(self.device)
        except Exception as error:  # as above
            reason = f"it failed to load: {error!r:.200}"
        if reason:
            print(f"collective-truth: checking small calls on the host, not with the kernel: {reason}", file=sys.stderr)
        return not reason

    def lend(self, pieces: Sequence[torch.Tensor]) -> None:
        """From now on, these are what `allocate` gives, in turn."""
        self._lent = cycle(pieces)

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Memory that a library will be given."""
        return next(self._lent).narrow(0, 0, nbytes) if self._lent else self.device.allocate(nbytes)

    def transfer_for(self, nbytes: int) -> Transfer:
        if nbytes >= self.kernel_threshold and self._kernel and self._kernel.trusted:
            return self._kernel
        return self._plain

    def prepare(self, regions: Sequence[Region], nbytes: int) -> "Buffer":
        """One allocation, with every region as it must be before the call."""
        self.transfer_for(nbytes)  # loading the kernel allocates too
        # Leave a hole just before it. If the library takes a scratch tensor from torch's allocator and overruns
        # it, it is then likely to hit our first guard zone instead of memory that nobody checks.
        hole = None if self.device.is_host else self.device.allocate(_HOLE)
        memory = self.allocate(nbytes)
        del hole
        return self.fill(memory, regions)

    def fill(self, memory: torch.Tensor, regions: Sequence[Region]) -> "Buffer":
        transfer = self.transfer_for(len(memory))
        transfer.fill(memory, regions)
        if transfer is self._accelerated:
            if self._accelerated.confirms_fill(memory, regions):
                self.kernel_used = True
            else:
                transfer = self._plain
                transfer.fill(memory, regions)
        return Buffer(memory, regions, transfer)


class Buffer(NamedTuple):
    memory: torch.Tensor
    regions: Sequence[Region]
    transfer: Transfer

    def differences(self) -> Iterator[Difference]:
        """From what the regions must hold after the call."""
        return self.transfer.differences(self.memory, self.regions)


def views(memory: torch.Tensor, dtype: str, places: Sequence[TensorPlace]) -> list[torch.Tensor]:
    typed = memory.view(getattr(torch, dtype))
    first = typed.storage_offset()
    return [
        (typed.conj() if place.conjugate else typed).as_strided(place.shape, place.strides, first + place.offset)
        for place in places
    ]
