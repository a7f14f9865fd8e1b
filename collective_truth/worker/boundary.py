"""The functions that cases call: torch.distributed's public ones, or a user's own in their place."""

from collections.abc import Callable, Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from collective_truth.plan.dtypes import PREMUL_SCALE
from collective_truth.worker.injector import Injector
from collective_truth.worker.signatures import FUNCTIONS, current_name


def boundary(overrides: Mapping[str, Callable[..., Any]], injector: Injector) -> SimpleNamespace:
    functions = {name: overrides.get(name) or getattr(dist, current_name(name)) for name in FUNCTIONS}
    return SimpleNamespace(
        **{name: injector.wrap(name, function) for name, function in functions.items()},
        verdict_all_reduce=injector.wrap("all_reduce", dist.all_reduce, verdict=True),
        P2POp=dist.P2POp,
        isend=dist.isend,
        irecv=dist.irecv,
    )


@cache
def reduce_op(op: str) -> Any:
    if op == "premul_sum":
        return dist._make_nccl_premul_sum(float(PREMUL_SCALE))
    return getattr(dist.ReduceOp, op.upper())
