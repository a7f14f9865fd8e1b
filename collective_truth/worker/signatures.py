"""Which arguments of each torch.distributed function are read and which are written."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from collective_truth.plan.collectives import FUNCTIONS, NEWER_NAMES

Part = tuple[torch.Tensor, int | None]
"""A slot, and the rank that it came from where there is just one."""

_SIGNATURES = {name: inspect.signature(getattr(dist, name)) for name in FUNCTIONS}


class Traffic(NamedTuple):
    inputs: list[torch.Tensor]
    outputs: list[Part]
    op: str | None
    ranks: list[int]
    is_async: bool


def traffic(function: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Traffic:
    bound = _SIGNATURES[function].bind(*args, **kwargs)
    bound.apply_defaults()
    named = bound.arguments
    first, *rest = named.values()  # a function's first two arguments are its tensors
    second = rest[0] if rest else None
    group = first[0].group if function == "batch_isend_irecv" else named["group"]
    ranks, me = dist.get_process_group_ranks(group or dist.group.WORLD), dist.get_rank()
    inputs, outputs = _tensors(function, named, first, second, ranks, me)
    return Traffic(
        inputs, outputs, _op_name(named["op"]) if "op" in named else None, ranks, named.get("async_op", False)
    )


def _tensors(
    function: str, named: dict[str, Any], first: Any, second: Any, ranks: list[int], me: int
) -> tuple[list[torch.Tensor], list[Part]]:
    def slots(tensors: Any, sizes: list[int] | None = None) -> list[torch.Tensor]:
        if not isinstance(tensors, torch.Tensor):
            return list(tensors or ())
        return list(tensors.split(sizes) if sizes else tensors.tensor_split(len(ranks)))

    def from_each(tensors: Any) -> list[Part]:
        return list(zip(slots(tensors, named.get("output_split_sizes")), ranks, strict=False))

    match FUNCTIONS[function], function:
        case "all_gather", _:
            return [second], from_each(first)
        case "all_to_all", _:
            return slots(second, named.get("input_split_sizes")), from_each(first)
        case "reduce_scatter", _:
            return slots(second), [(first, None)]
        case "all_reduce" | "reduce", _:
            return [first], [(first, None)] if named.get("dst", me) == me else []
        case "gather", _:
            return [first], from_each(second)
        case "scatter", _:
            return slots(second), [(first, named["src"] or 0)]
        case _, "broadcast" | "recv":
            return ([first], []) if named["src"] == me else ([], [(first, named["src"])])
        case _, "send":
            return [first], []
    sends = [operation.tensor for operation in first if operation.op is dist.isend]
    return sends, [(operation.tensor, operation.peer) for operation in first if operation.op is not dist.isend]


def _op_name(op: Any) -> str:
    return next((name for name in ("SUM", "AVG") if op == getattr(dist.ReduceOp, name)), "OTHER")


@cache
def current_name(function: str) -> str:
    """torch 2.13 renamed two functions, and warns about their old names."""
    newer = NEWER_NAMES.get(function, function)
    return newer if hasattr(dist, newer) else function
