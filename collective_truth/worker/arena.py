"""The memory of one call: a single allocation that holds its tensors between guard zones."""

import sys
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from collective_truth.oracle.blueprint import Blueprint, TensorPlace
from collective_truth.oracle.comparison import Difference
from collective_truth.plan.cases import KERNEL_THRESHOLD
from collective_truth.worker.device import Device
from collective_truth.worker.transfer import InPlace, Staged, Transfer

if TYPE_CHECKING:
    from collective_truth.worker.accelerated import Accelerated

KERNEL_DEVICES = ("cuda",)
"""ROCm's devices go by this name too."""
_HOLE = 4 * 512
"""Room for a few of the allocator's smallest blocks."""


class Arenas:
    """Makes arenas on one device, each with the fastest way of filling and checking it that can be trusted."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._plain: Transfer = InPlace() if device.is_host else Staged(device)
        self._accelerated: Accelerated | None = None
        self._load_failure: str | None = None
        self.kernel_used = False
        """Whether a call was given memory that the kernel had filled, and was to check."""

    @property
    def kernel_distrust(self) -> str | None:
        """Why the kernel was not used for a case of its size, or no longer is."""
        return self._accelerated.distrust if self._accelerated else self._load_failure

    @cached_property
    def _kernel(self) -> "Accelerated | None":
        if self.device.torch_device.type in KERNEL_DEVICES:
            try:
                from collective_truth.worker.accelerated import Accelerated

                accelerated = Accelerated(self.device)
                accelerated.proves_itself()
                self._accelerated = accelerated
            except Exception as error:  # whatever a vendor's Triton raises, the host can still do the work
                self._load_failure = f"it failed to load: {error!r:.200}"
        if reason := self.kernel_distrust:
            print(f"collective-truth: checking on the host, not with the kernel: {reason}", file=sys.stderr)
        return self._accelerated

    def transfer_for(self, nbytes: int) -> Transfer:
        if nbytes >= KERNEL_THRESHOLD and self._kernel and self._kernel.trusted:
            return self._kernel
        return self._plain

    def prepare(self, blueprint: Blueprint) -> "Arena":
        transfer = self.transfer_for(blueprint.size)
        # Leave a hole just before the arena. If the library takes a scratch tensor from torch's allocator and
        # overruns it, it is then likely to hit our first guard zone instead of memory that nobody checks.
        hole = None if self.device.is_host else self.device.allocate(_HOLE)
        memory = self.device.allocate(blueprint.size)
        del hole
        transfer.fill(memory, blueprint.regions)
        if transfer is self._accelerated:
            if self._accelerated.confirms_fill(memory, blueprint.regions):
                self.kernel_used = True
            else:
                transfer = self._plain
                transfer.fill(memory, blueprint.regions)
        return Arena(blueprint, memory, transfer)


class Arena:
    def __init__(self, blueprint: Blueprint, memory: torch.Tensor, transfer: Transfer) -> None:
        self.blueprint, self.memory, self._transfer = blueprint, memory, transfer

    def tensors(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The inputs and the outputs."""
        typed = self.memory.view(getattr(torch, self.blueprint.truth.case.dtype))

        def views(places: list[TensorPlace]) -> list[torch.Tensor]:
            return [typed.as_strided(place.shape, place.strides, place.offset) for place in places]

        inputs = views(self.blueprint.inputs)
        return inputs, inputs if self.blueprint.outputs is self.blueprint.inputs else views(self.blueprint.outputs)

    def differences(self) -> Iterator[Difference]:
        return self._transfer.differences(self.memory, self.blueprint.regions)
