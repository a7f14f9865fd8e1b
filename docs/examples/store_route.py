"""A toy route: sums that travel through the key-value store. Copy it into collective_truth/routes/."""

import itertools
from collections.abc import Sequence

import torch

from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import Call
from collective_truth.routes import Opening, Route


class StoreRoute(Route):
    def __init__(self, opening: Opening) -> None:
        super().__init__(opening)
        self._numbers = itertools.count()

    def obstacle(self, case: Case) -> str | None:
        plain_sum = (case.call, case.op, case.layout, case.group) == ("all_reduce", "sum", None, None)
        return None if plain_sum and case.dtype in ("int32", "float32") and case.count else "only plain 32-bit sums"

    def issue(self, case: Case, calls: Sequence[Call], blocking: bool) -> None:
        store, number = self.opening.store, next(self._numbers)
        for call in calls:
            store.set(f"sum/{number}/{call.shape.me}", call.inputs[0].cpu().numpy().tobytes())
        for call in calls:
            shares = [bytearray(store.get(f"sum/{number}/{rank}")) for rank in range(call.shape.world)]
            call.outputs[0].copy_(sum(torch.frombuffer(share, dtype=call.outputs[0].dtype) for share in shares))
