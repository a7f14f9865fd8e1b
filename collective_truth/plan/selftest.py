"""The self-test's plan: every fault on every rank, beside an undamaged arm."""

from dataclasses import replace

from collective_truth.errors import UsageError
from collective_truth.plan.model import Arm
from collective_truth.plan.request import Request
from collective_truth.worker.faults import FAULTS

UNDAMAGED = "undamaged"

# Between them these give every fault something to damage, and let each kind be told from the others.
CASES = (
    "all_gather.list/float32/n=64",
    "all_gather.single/float32/n=64",
    "all_reduce/float32/n=64/op=sum",
    "all_reduce/float32/n=64/op=avg",
    "reduce_scatter.single/float32/n=64/op=sum",
    "all_gather.single/float32/n=65/mode=late",
    "all_gather.single/float32/n=262141",
)

_BLOCKED_SECONDS = 3.0


def selftest_request(request: Request, world: int) -> Request:
    if world < 2:
        raise UsageError("this needs at least 2 ranks: many of the faults are between ranks")
    return replace(request, name="selftest", nproc=world, arms=fault_arms(range(world)), cases=CASES, locate=False)


def fault_arms(ranks: range) -> tuple[Arm, ...]:
    """One arm for each fault on each of `ranks`, named as it is injected, after the undamaged one."""
    damaged = (
        Arm(
            name=f"{fault.name}@{rank}",
            repeats=2 if fault.conditions.startswith("every") else 1,  # one trial with it, and one without
            inject=(f"{fault.name}@{rank}",),
            case_timeout=_BLOCKED_SECONDS if fault.name in ("hang", "lone-refusal") else None,
        )
        for fault in FAULTS.values()
        for rank in ranks
    )
    return (Arm(UNDAMAGED, 2), *damaged)
