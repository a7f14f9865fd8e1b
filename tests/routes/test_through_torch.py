"""The functional, coalesced and DTensor routes on real Gloo, and how routes multiply the arms."""

import itertools

import pytest
import torch
from conftest import plugin

from collective_truth import UsageError
from collective_truth.analysis.known_bugs import known_bug
from collective_truth.analysis.summaries import case_outcomes
from collective_truth.conductor.choice import choose_stack
from collective_truth.conductor.launchers import local_cluster
from collective_truth.conductor.progress import Progress
from collective_truth.conductor.routing import Routing
from collective_truth.conductor.sweep import Sweep
from collective_truth.plan.cases import COMPILED, parse_case
from collective_truth.plan.model import Arm, Stress
from collective_truth.plan.multiply import multiplied
from collective_truth.plan.placements import PLACEMENTS, grid_shape, shard_of
from collective_truth.plan.request import Request
from collective_truth.plan.suites import redistributions, suite_cases
from collective_truth.report.formats import FORMATS

HAS_DTENSOR = torch.__version__ >= "2.5"
ROUTES = ("functional", "coalesced", *["dtensor"][:HAS_DTENSOR])
SUM = "all_reduce/float32/n=64/op=sum"
EAGER = tuple(
    case.id
    for case in suite_cases("quick", 3, routes=ROUTES)
    if case.via != COMPILED and case.count < 5000 and (case.op == "sum" or case.collective != "reduce_scatter")
)


def test_all_is_every_route_that_the_machine_has_and_the_others_are_named(sweep):
    result = sweep(3, routes=("all",), cases=EAGER, required=())
    assert (result.verdict, result.doubts) == ("clean", [])
    assert {arm.arm.route for arm in result.arms} == {"torch", *ROUTES}
    assert {"c", "symm-mem"} <= set(result.plan.skipped_routes)
    for arm in result.arms:
        checked = {parse_case(case) for at, case in enumerate(result.plan.cases) if arm.checked >> at & 1}
        assert {"all_reduce", "all_gather.single", "reduce_scatter.single"} <= {case.call for case in checked}
        assert any(case.mode == "late" for case in checked)
        assert any(case.mode == "grouped" for case in checked) == (arm.arm.route == "coalesced")
        assert any(case.placed for case in checked) == (arm.arm.route == "dtensor")
    for format in ("text", "json", "markdown"):
        assert "symm-mem" in FORMATS[format]([result])
    with pytest.raises(UsageError, match="route symm-mem is skipped: it needs a CUDA"):
        sweep(routes=("symm-mem",), cases=(SUM,))


SPIES = """
import os, torch, torch.distributed as dist, torch.distributed._functional_collectives as functional
def spoil(module, name):
    real = getattr(module, name)
    setattr(module, name, lambda *a, **k: real(*a, **k) + 1)
if os.environ.get("SPOIL") == "functional":
    spoil(functional, "all_reduce")
elif os.environ.get("SPOIL"):
    dist.ProcessGroup.allreduce_coalesced = lambda self, tensors, options: self.allreduce(tensors[:1], options.reduceOp)
"""


def test_each_route_really_takes_its_own_path(sweep, tmp_path):
    arms = tuple(Arm(name, 1, {"SPOIL": name}) for name in ("functional", "coalesced"))
    imports = plugin(tmp_path, SPIES)
    result = sweep(routes=("torch", *ROUTES), arms=arms, cases=(SUM,), imports=imports)
    wrong = {"functional/functional", "coalesced/coalesced", *["functional/dtensor"][:HAS_DTENSOR]}
    assert {finding.arm for finding in result.findings} == wrong


def test_stress_draws_each_routes_own_calls(sweep):
    arms = tuple(
        Arm(route, 1, route=route, stress=Stress(programs=12, brief=True, counts=(7,))) for route in ROUTES[1:]
    )
    cases = (SUM.replace("64", "7"), f"{SUM}/mode=grouped", "redistribute/float32/n=7/columns=3/placed=S0/to=S1")
    result = sweep(arms=arms, cases=cases, required=(), seed=1)
    assert (result.verdict, result.doubts) == ("clean", [])
    assert result.stress.covered["manner:in a group"]
    assert bool(result.stress.covered["call:redistribute"]) == HAS_DTENSOR


@pytest.mark.skipif(not HAS_DTENSOR, reason="DTensor is not public")
@pytest.mark.long
def test_every_change_of_placement_on_four_ranks(tmp_path):
    cases = tuple(case.id for case in redistributions("float32", 5, 3))
    request = Request(backends=("gloo",), routes=("dtensor",), cases=cases, repeats=1)
    with local_cluster(4) as cluster:
        stack = choose_stack(cluster, request)
        result = Sweep(cluster, stack, Routing(cluster, stack, request, 4).plan(), Progress()).run(tmp_path)
    wrong = {case: outcome for case, outcome in case_outcomes(result).items() if outcome != "pass"}
    # Torch has flattened its collectives since 2.11, and gets uneven shards wrong there.
    known = [f"redistribute/float32/n=5/columns=3/mesh=flat/placed=S0.S0/to={to}" for to in ("R.R", "R.S0")]
    assert wrong == dict.fromkeys(known if torch.__version__ >= "2.11" else [], "wrong")
    assert all(known_bug(result, finding).url.endswith("194457") for finding in result.findings)


@pytest.mark.parametrize("world", [1, 2, 4, 6, 7, 9])
def test_shards_are_those_of_torchs_chunk(world):
    whole = torch.arange(35).view(7, 5)
    for placement, rank in itertools.product(PLACEMENTS, range(world)):
        words, part = placement.split("."), whole
        sizes = grid_shape(world) if words[1:] else (world,)
        for word, size, place in zip(words, sizes, divmod(rank, sizes[1]) if words[1:] else (rank,), strict=True):
            if word[0] == "S":
                chunks = part.chunk(size, int(word[1]))
                part = chunks[place] if place < len(chunks) else part.narrow(int(word[1]), 0, 0)
        shard = shard_of(placement, 7, 5, rank, world)
        assert [5 * row + column for row in shard.rows for column in shard.columns] == part.flatten().tolist()


@pytest.mark.long
def test_compiled_calls_are_compiled_or_named_as_unsupported(sweep):
    arms = (Arm("on", 1), Arm("off", 1, {"TORCHDYNAMO_DISABLE": "1"}))
    result = sweep(routes=("functional",), arms=arms, cases=(SUM, f"{SUM}/via=compiled"))
    assert (result.verdict, [arm.checked for arm in result.arms]) == ("clean", [0b11, 0b01])


def test_libraries_and_memory_imply_the_c_route_and_multiply_only_its_arms():
    def names(*axes):
        return [(arm.name, arm.route) for arm in multiplied([Arm("a", 1)], *axes, None)]

    assert names((), ("/x/lib.so",), ()) == [("a", "c")]
    planned = [Arm("plain", 1), Arm("windows", 1, route="c", memory="symmetric")]
    assert [arm.library for arm in multiplied(planned, (), ("/x/lib.so",), (), None)] == [None, "/x/lib.so"]
    with pytest.raises(UsageError, match="arm windows has a library, memory or process"):
        multiplied(planned, ("torch",), (), (), None)
    assert names((), (), ("default",)) == [("a", "torch")]
    assert names(("torch",), ("/old/lib/lib.so", "/new/lib/lib.so"), ("default", "symmetric")) == [
        ("a/torch", "torch"),
        *((f"a/c/{age}/lib/lib.so/{memory}", "c") for age in ("old", "new") for memory in ("default", "symmetric")),
    ]
