"""torch's c10d operators, one row each: which of their tensors are sent and which received, in what slots."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from collective_truth.watcher.buffers import Slots
from collective_truth.watcher.wire import BARRIER, POINT_TO_POINT


class Part(NamedTuple):
    """One call. A coalesced operator makes several."""

    sent: Sequence[Slots]
    received: Sequence[Slots]


class Place(NamedTuple):
    world: int
    is_root: bool


class Operator(NamedTuple):
    call: str
    parts: Callable[..., list[Part]]
    """Of a Place and the operator's own arguments."""
    group: int
    """Where that is among the arguments; the tensors come before it. And likewise:"""
    op: int | None = None
    root: int | None = None
    peer: int | None = None
    tag: int | None = None
    single: int | None = None
    """The list that should hold one tensor. With more, Gloo counts each as a rank of its own."""

    @property
    def is_in_place(self) -> bool:
        """Whether the library may write where the inputs are. Gloo's reduce does so on every rank."""
        return self.call in ("all_reduce", "reduce")


def _cut(tensor: torch.Tensor, slots: int = 1, splits: Sequence[int] = ()) -> list[Slots]:
    elements = tensor.numel() * (2 if tensor.is_complex() else 1)
    if splits:
        return [(tensor, tuple(split * elements // max(1, len(tensor)) for split in splits))]
    return [(tensor, (elements // slots,) * slots)]


def _each(tensors: Sequence[torch.Tensor]) -> list[Slots]:
    return [slots for tensor in tensors for slots in _cut(tensor)]


def _in_place(at: Place, tensors: Any, *_: Any) -> list[Part]:
    return [Part(slots := _cut(tensor), slots) for tensor in tensors]


def _reduce(at: Place, tensors: Any, *_: Any) -> list[Part]:
    return [Part(slots := _each(tensors), slots if at.is_root else [])]


def _broadcast(at: Place, tensors: Any, *_: Any) -> list[Part]:
    return [Part(_each(tensors), []) if at.is_root else Part([], _each(tensors))]


def _gather_lists(at: Place, outputs: Any, inputs: Any, *_: Any) -> list[Part]:
    return [Part(_each(inputs), _each(outputs[0]) if at.is_root else [])]


def _gather_coalesced(at: Place, outputs: Any, inputs: Any, *_: Any) -> list[Part]:
    return [Part(_cut(mine), _each(each)) for mine, *each in zip(inputs, *outputs, strict=False)]


def _gather_single(at: Place, output: Any, mine: Any, *_: Any) -> list[Part]:
    return [Part(_cut(mine), _cut(output, at.world) if at.is_root else [])]


def _scatter_lists(at: Place, outputs: Any, inputs: Any, *_: Any) -> list[Part]:
    return [Part(_each(inputs[0]) if at.is_root else [], _each(outputs))]


def _scatter_single(at: Place, mine: Any, joined: Any, *_: Any) -> list[Part]:
    return [Part(_cut(joined, at.world), _cut(mine))]


def _all_to_all(at: Place, outputs: Any, inputs: Any, *_: Any) -> list[Part]:
    return [Part(_each(inputs), _each(outputs))]


def _all_to_all_single(
    at: Place, output: Any, joined: Any, group: Any, received: Any, sent: Any, *_: Any
) -> list[Part]:
    return [Part(_cut(joined, at.world, sent), _cut(output, at.world, received))]


def _coalesced(single: Callable[..., list[Part]]) -> Callable[..., list[Part]]:
    return lambda at, outputs, inputs, *_: [single(at, *pair)[0] for pair in zip(outputs, inputs, strict=False)]


# Where there is no root, every rank counts as one. A message is a broadcast from its sender.
OPERATORS = {
    "allreduce_": Operator("all_reduce", _in_place, 1, op=2, single=0),
    "allreduce_coalesced_": Operator("all_reduce", _in_place, 1, op=2),
    "reduce_": Operator("reduce", _reduce, 1, op=2, root=3, single=0),
    "broadcast_": Operator("broadcast", _broadcast, 1, root=2, single=0),
    "allgather_": Operator("all_gather.list", _gather_lists, 2, single=1),
    "allgather_coalesced_": Operator("all_gather.list", _gather_coalesced, 2),
    "_allgather_base_": Operator("all_gather.single", _gather_single, 2),
    "allgather_into_tensor_coalesced_": Operator("all_gather.single", _coalesced(_gather_single), 2),
    "gather_": Operator("gather", _gather_lists, 2, root=3, single=1),
    "gather_into_tensor_": Operator("gather", _gather_single, 2, root=3),
    "scatter_": Operator("scatter", _scatter_lists, 2, root=3, single=0),
    "reduce_scatter_": Operator("reduce_scatter.list", _scatter_lists, 2, op=3, single=0),
    "_reduce_scatter_base_": Operator("reduce_scatter.single", _scatter_single, 2, op=3),
    "reduce_scatter_tensor_coalesced_": Operator("reduce_scatter.single", _coalesced(_scatter_single), 2, op=3),
    "alltoall_": Operator("all_to_all.list", _all_to_all, 2),
    "alltoall_base_": Operator("all_to_all.single", _all_to_all_single, 2),
    "send": Operator(POINT_TO_POINT, lambda at, tensors, *_: [Part(_each(tensors), [])], 1, peer=2, tag=3),
    "recv_": Operator(POINT_TO_POINT, lambda at, tensors, *_: [Part([], _each(tensors))], 1, peer=2, tag=3),
    "recv_any_source_": Operator(POINT_TO_POINT, lambda at, tensors, *_: [Part([], _each(tensors))], 1, tag=2),
    "barrier": Operator(BARRIER, lambda *_: [Part([], [])], 1),
}

OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
"""By torch's numbers."""
