"""torch's functional collectives, which return new tensors: eager, and under torch.compile."""

from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed._functional_collectives as functional

from collective_truth.plan.cases import COMPILED, Case
from collective_truth.plan.collectives import Call
from collective_truth.routes.torch import RecipeRoute

_CALLS = (
    *("all_gather.list", "all_gather.single", "all_reduce", "all_reduce.out", "broadcast.out"),
    *("reduce_scatter.single", "all_to_all.single", "all_to_all.uneven"),
)


def collective(tensor: torch.Tensor, name: str, argument: Any, group: Any) -> torch.Tensor:
    match name:
        case "all_gather":
            return getattr(functional, "all_gather_single", functional.all_gather_tensor)(tensor, 0, group)
        case "reduce_scatter":
            scatter = getattr(functional, "reduce_scatter_single", functional.reduce_scatter_tensor)
            return scatter(tensor, argument, 0, group)
        case "all_to_all":
            return functional.all_to_all_single(tensor, argument[0], argument[1], group)
    return getattr(functional, name)(tensor, argument, group)


def traced(tensor: torch.Tensor, name: str, argument: Any, group: Any) -> torch.Tensor:
    assert torch.compiler.is_compiling(), "torch.compile is turned off"
    return collective(tensor, name, argument, group)


@cache
def compiled() -> Any:
    import torch._dynamo

    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = 1 << 20
    return torch.compile(traced, fullgraph=True, dynamic=False)


def call(function: Any, tensor: torch.Tensor, outputs: list[torch.Tensor], wait: bool, **arguments: Any) -> Any:
    result = function(tensor, **arguments)

    def finish() -> None:
        # As in a model, it is the result's first use that waits for it.
        for output, part in zip(outputs, result.tensor_split(len(outputs)) if outputs[1:] else [result], strict=True):
            output.copy_(part)

    return finish() if wait else SimpleNamespace(wait=finish)


def call_compiled(tensor: torch.Tensor, outputs: list[torch.Tensor], wait: bool, **arguments: Any) -> Any:
    return call(compiled(), tensor, outputs, wait, **arguments)


class FunctionalRoute(RecipeRoute):
    refusals = (r"torch.compile is turned off", r"No working C\+\+ compiler found", r"Dynamo is not supported on .*")

    @classmethod
    def cannot_make(cls, case: Case) -> str | None:
        if case.call not in _CALLS:
            return "such call"
        return "pre-multiplied sum" if case.op == "premul_sum" else "calls in place" if case.in_place else None

    @staticmethod
    def recipe(case: Case, arguments: Call, blocking: bool) -> "partial[Any]":
        shape, argument = arguments.shape, case.op or case.root
        if case.collective == "all_to_all":
            sizes = [[piece.elements for piece in flow(shape)] for flow in (case.row.receives, case.row.sends)]
            argument = sizes if case.row.form == "uneven" else [None, None]  # type: ignore[assignment]
        make = partial(call_compiled) if case.via == COMPILED else partial(call, collective)
        tensors = (arguments.inputs[0], arguments.outputs)
        return partial(make, *tensors, blocking, name=case.collective, argument=argument, group=arguments.communicator)
