"""torch's own all-reduce kernels on symmetric memory: one-shot out of place, and two-shot in place."""

import os
from functools import partial
from types import MappingProxyType, SimpleNamespace
from typing import Any

import torch

from collective_truth.backends import Backend
from collective_truth.memory.pool import WINDOWS, Pool, Windows
from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import Call
from collective_truth.routes import Opening
from collective_truth.routes.torch import RecipeRoute


def allocate(nbytes: int, device: torch.device, group: Any) -> torch.Tensor:
    import torch.distributed._symmetric_memory as symmetric

    memory = symmetric.empty(nbytes, dtype=torch.uint8, device=device)
    symmetric.rendezvous(memory, group)
    return memory


def all_reduce(tensor: torch.Tensor, output: torch.Tensor | None, group: Any) -> Any:
    if output is None:
        torch.ops.symm_mem.two_shot_all_reduce_(tensor, "sum", group.group_name)
    else:
        torch.ops.symm_mem.one_shot_all_reduce_out(tensor, "sum", group.group_name, output)
    return SimpleNamespace(wait=lambda: None)  # it is in the stream already


class SymmetricMemoryRoute(RecipeRoute):
    refusals = (r"must be at least \d+-byte aligned",)
    on_one_device = MappingProxyType(
        {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1", "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1"}
    )

    def __init__(self, opening: Opening) -> None:
        if opening.devices[0].sharers > 1:
            os.environ.update({**self.on_one_device, **os.environ})
        super().__init__(opening)
        self._kept: list[Windows] = []
        self.pool = Pool(self._windows)

    def _windows(self, nbytes: int) -> Windows:
        """Never freed: a peer may still have them mapped."""
        self._kept.append([list(allocate(WINDOWS * nbytes, self._device.torch_device, self._group).split(nbytes))])
        return self._kept[-1]

    @classmethod
    def lacking(cls, backend: Backend, world: int) -> str | None:
        if backend.device != "cuda" or not hasattr(torch.ops.symm_mem, "one_shot_all_reduce_out"):
            return "it needs a CUDA or ROCm device, and torch 2.6 or later"
        return None if 2 <= world <= 8 else "it needs 2 to 8 ranks"

    @classmethod
    def cannot_make(cls, case: Case) -> str | None:
        plain_sum = (case.collective, case.op, case.layout, case.group) == ("all_reduce", "sum", None, None)
        return None if plain_sum and case.dtype in ("float32", "bfloat16") else "call but sums of float32 or bfloat16"

    @staticmethod
    def recipe(case: Case, call: Call, blocking: bool) -> "partial[Any]":
        return partial(all_reduce, call.inputs[0], None if case.row.overwrites else call.outputs[0], call.communicator)
