"""torch's coalesced calls, which hand the library several tensors at once."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import Call
from collective_truth.plan.dtypes import PREMUL_SCALE
from collective_truth.routes import Issue
from collective_truth.routes.torch import RecipeRoute, current_name

_CALLS = ("all_reduce", "all_gather.single", "reduce_scatter.single")
_PARTS = 3


def coalesce(name: str, tensors: list[list[torch.Tensor]], op: Any, group: Any, wait: bool) -> Any:
    """`op` is an op's name, or the factor of a pre-multiplied sum."""
    options = {"group": group}
    if op:
        options["op"] = getattr(dist.ReduceOp, op.upper()) if isinstance(op, str) else dist._make_nccl_premul_sum(op)
    with dist._coalescing_manager(group, async_ops=not wait) as work:
        for arguments in tensors:
            getattr(dist, name)(*arguments, **options)
    return work


def _recipe(case: Case, calls: Sequence[Call], blocking: bool) -> "partial[Any]":
    tensors = [call.inputs if case.row.overwrites else [*call.outputs, *call.inputs] for call in calls]
    op = float(PREMUL_SCALE) if case.op == "premul_sum" else case.op
    return partial(coalesce, current_name(case.row.functions[0]), tensors, op, calls[0].communicator, blocking)


class CoalescedRoute(RecipeRoute):
    refusals = (r"does not support \w+_coalesced", r"unsupported device type \w+")

    @classmethod
    def cannot_make(cls, case: Case) -> str | None:
        return None if case.call in _CALLS else "such call"

    @staticmethod
    def recipe(case: Case, call: Call, blocking: bool) -> "partial[Any]":
        """An all_reduce goes as several parts. The other calls cannot be cut, and meet others only in a group."""
        if case.row.overwrites and not case.layout and case.count >= _PARTS:
            cuts = (0, 1, case.count // 2 + 1, case.count)
            parts = [call._replace(inputs=[call.inputs[0][cuts[at] : cuts[at + 1]]]) for at in range(_PARTS)]
            return _recipe(case, parts, blocking)
        return _recipe(case, [call], blocking)

    @staticmethod
    def recipe_together(group: Sequence[tuple[Case, Call]]) -> "partial[Any]":
        return _recipe(group[0][0], [call for _, call in group], True)

    def issue_together(self, group: Sequence[Issue]) -> None:
        self.ask_outside_a_group(group[0][0], group[0][1][0])
        self.recipe_together([(case, calls[0]) for case, calls in group])()

    def issue(self, case: Case, calls: Sequence[Call], blocking: bool) -> Any:
        self.ask_outside_a_group(case, calls[0])
        return super().issue(case, calls, blocking)

    def recover(self, case: Case, communicator: Any) -> None:
        """torch leaves its list of calls open after an exception, and would only add later ones to it."""
        with suppress(AttributeError):  # it is private; the call below is what decides
            dist.distributed_c10d._world.pg_coalesce_state.pop(communicator, None)
        self.require_in_step(communicator)
