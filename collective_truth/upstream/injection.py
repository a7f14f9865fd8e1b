"""Plants faults in a script's own calls, by working out which arguments of each function are read and written."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from collective_truth.faults.injector import Injector, Traffic
from collective_truth.plan.collectives import FUNCTIONS
from collective_truth.routes.torch import current_name

Part = tuple[torch.Tensor, int | None]
"""A slot, and the rank that it came from where there is just one."""

_SIGNATURES = {name: inspect.signature(getattr(dist, name)) for name in FUNCTIONS}


def inject(injector: Injector) -> None:
    """Only torch.distributed's public names are replaced. torch calls its private ones, so no call is hit twice.

    P2POp accepts only torch's own isend and irecv, which are not among these.
    """
    for name in FUNCTIONS if injector.planted else ():
        for spelling in {name, current_name(name)}:
            setattr(dist, spelling, _with_faults(injector, name, getattr(dist, spelling)))


def _with_faults(injector: Injector, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def faulty(*args: Any, **kwargs: Any) -> Any:
        batched = name == "batch_isend_irecv"

        def wait(result: Any) -> None:
            for work in result if batched else [result]:
                work.wait()

        result = injector.around(traffic(name, args, kwargs), lambda: function(*args, **kwargs), wait)
        return [result] if batched and not isinstance(result, list) else result

    return faulty


def traffic(function: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Traffic:
    bound = _SIGNATURES[function].bind(*args, **kwargs)
    bound.apply_defaults()
    named = bound.arguments
    first, *rest = named.values()  # a function's first two arguments are its tensors
    second = rest[0] if rest else None
    group = first[0].group if function == "batch_isend_irecv" else named["group"]
    ranks, me = dist.get_process_group_ranks(group or dist.group.WORLD), dist.get_rank()
    inputs, outputs = _tensors(function, named, first, second, ranks, me)
    op = _op_name(named["op"]) if "op" in named else None
    blocking = function != "batch_isend_irecv" and not named.get("async_op")
    return Traffic(FUNCTIONS[function], inputs, outputs, op, ranks, blocking)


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
    return next((name for name in ("sum", "avg") if op == getattr(dist.ReduceOp, name.upper())), "other")
