"""DTensor's changes of placement. The plain collectives that are such changes go this way too."""

from functools import cache, partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh

from collective_truth.backends import Backend
from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import Call
from collective_truth.plan.placements import FLAT, grid_shape, shard_of
from collective_truth.routes.torch import RecipeRoute

_AS_PLACEMENTS = {
    **dict.fromkeys(("all_gather.list", "all_gather.single"), ("S0", "R")),
    **dict.fromkeys(("all_reduce", "all_reduce.out"), ("P", "R")),
    "reduce_scatter.single": ("P", "S0"),
}


@cache
def mesh_of(device: str, shape: tuple[int, ...], flattened: bool) -> tuple[Any, Any]:
    """A mesh, and its one-dimensional form. Its names keep it apart from the others in DTensor's caches."""
    names = tuple(f"{'flat' if flattened else 'plain'}_{axis}_of_{len(shape)}" for axis in range(len(shape)))
    mesh = init_device_mesh(device, shape, mesh_dim_names=names)
    return mesh, mesh._flatten() if flattened else mesh


def redistribute(
    local: torch.Tensor,
    outputs: list[torch.Tensor],
    shape: tuple[int, int],
    placed: list[str],
    to: list[str],
    op: str | None,
    mesh: tuple[tuple[int, ...], bool],
    wait: bool,
) -> Any:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    old, new = (
        [Replicate() if word == "R" else Partial(str(op)) if word == "P" else Shard(int(word[1])) for word in words]
        for words in (placed, to)
    )
    ranks = mesh_of(local.device.type, *mesh)[len(placed) == 1]
    tensor = DTensor.from_local(local, ranks, old, run_check=False, shape=torch.Size(shape), stride=(shape[1], 1))
    result = tensor.redistribute(ranks, new, async_op=not wait).to_local()

    def finish() -> None:
        # A result of another size must show as a wrong one, not as our exception.
        values, start = result.reshape(-1), 0
        for output in outputs:
            part = values[start : start + len(output)]
            output[: len(part)].copy_(part)
            start += len(output)
        assert len(values) <= start, f"the local tensor has {len(values)} elements, and not {start}"

    return finish() if wait else SimpleNamespace(wait=finish)


class DTensorRoute(RecipeRoute):
    @classmethod
    def lacking(cls, backend: Backend, world: int) -> str | None:
        return None if find_spec("torch.distributed.tensor._api") else "DTensor is public only from torch 2.5"

    @classmethod
    def cannot_make(cls, case: Case) -> str | None:
        if not case.placed and case.call not in _AS_PLACEMENTS:
            return "such call"
        if case.op not in (None, "sum", "avg", "min", "max", "product"):
            return f"partial {case.op}"
        unusual = case.layout or case.in_place or case.group or case.mode == "graph" or not case.count
        return "layouts, subgroups, graphs, empty tensors or calls in place" if unusual else None

    @staticmethod
    def recipe(case: Case, call: Call, blocking: bool) -> "partial[Any]":
        me, world = call.shape.me, call.shape.world
        placed, to = (case.placed, case.to) if case.placed and case.to else _AS_PLACEMENTS[case.call]
        rows = case.count * (1 if case.placed or case.collective == "all_reduce" else world)
        shape, mesh = (rows, case.columns or 1), (grid_shape(world) if case.mesh else (world,), case.mesh == FLAT)
        shard = shard_of(placed, *shape, me, world)
        local = call.inputs[0].view(len(shard.rows), len(shard.columns))
        return partial(
            redistribute, local, call.outputs, shape, placed.split("."), to.split("."), case.op, mesh, blocking
        )
