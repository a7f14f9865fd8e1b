"""Whole-range sums, uneven reduce_scatter and conjugate views: the oracle alone, then on real Gloo."""

import random

import gloo_history
import numpy as np
import pytest
import torch
from conftest import plugin
from test_oracle import accepted, inputs_of, library_result

from collective_truth.analysis.summaries import bug_for
from collective_truth.memory.buffers import Memory, views
from collective_truth.memory.device import Device
from collective_truth.oracle.blueprint import Blueprint
from collective_truth.oracle.comparison import examine
from collective_truth.oracle.diagnosis import Context
from collective_truth.oracle.tiles import BLOCK
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import Case, parse_case
from collective_truth.plan.collectives import ALL, Piece
from collective_truth.plan.dtypes import DTYPES
from collective_truth.plan.suites import suite_cases

SUMMED = [name for name in DTYPES if name != "bool"]
ANY_FINITE = {c.dtype: c for c in suite_cases("numerics", 2, ["all_reduce"]) if c.values == "any_finite"}


def rounds_of(case, world):
    return [Truth("t", case, world, number) for number in range(Truth("t", case, world).rounds)]


@pytest.mark.parametrize("dtype", SUMMED)
@pytest.mark.parametrize("world", [1, 2, 3, 8, 300])
def test_any_order_gives_a_whole_range_sum_and_a_lost_share_does_not(dtype, world):
    truth = Truth("t", Case("all_reduce", dtype, 4096, "sum", values="any_finite"), world)
    shares = inputs_of(truth)
    for seed in range(2):
        assert accepted(truth, library_result(shares, "sum", world, random.Random(seed)))
    assert world == 1 or not accepted(truth, library_result(shares[1:], "sum", world, random.Random(0)))


@pytest.mark.parametrize("dtype", SUMMED)
def test_whole_range_sums_are_many_reach_both_ends_and_never_overflow(dtype):
    truths = rounds_of(ANY_FINITE[dtype], 2)
    elements = truths[0].elements
    first, second, total = (
        elements.decode(b"".join(truth.message(Piece(rank, ALL, truth.case.count)).tile for truth in truths))
        for rank in (0, 1, ALL)
    )
    assert len(set(zip(first.tolist(), second.tolist(), strict=True))) > (200_000 if elements.itemsize > 1 else 30_000)
    if elements.dtype.floating:
        assert np.isfinite(total).all()
        assert set(np.frexp(first)[1].tolist()) >= set(range(elements.lowest_exponent, elements.highest_exponent + 1))
    else:
        assert (first.astype(object) + second.astype(object) == total.astype(object)).all()
        assert len(set((first >> (8 * elements.itemsize - 8)).tolist())) == 256


def test_a_whole_range_sum_may_round_either_way_but_no_further():
    truth = Truth("t", ANY_FINITE["bfloat16"], 2)
    first, second = (share.astype(np.float32) for share in inputs_of(truth))
    truncated = ((first + second).view(np.uint32) >> 16).astype(np.uint16)
    assert accepted(truth, truncated.tobytes())
    truncated[0] ^= 4
    assert not accepted(truth, truncated.tobytes())


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
@pytest.mark.parametrize("values", [None, "special"])
def test_wide_unsigned_types_show_a_signed_comparison(dtype, values):
    truth = Truth("t", Case("all_reduce", dtype, 64, "min", values=values), 2)
    shares = inputs_of(truth)
    assert accepted(truth, np.minimum(*shares).tobytes())
    assert not accepted(truth, np.minimum(*(share.view(dtype[1:]) for share in shares)).tobytes())


def test_numerics_finds_gloos_float16_sum_fault_where_it_exists(sweep):
    result = sweep(cases=(ANY_FINITE["float16"].id,), seed=1)
    assert result.verdict == ("corrupt" if gloo_history.DROPS_FLOAT16_TERMS else "clean")
    assert all(bug_for(result, finding).url.endswith("152300") for finding in result.findings)


@pytest.mark.parametrize("count", [0, 1, BLOCK // 4 - 1, BLOCK])
def test_each_uneven_result_is_the_sum_of_the_shares_sent_to_it(count):
    truth = Truth("t", Case("reduce_scatter.uneven", "int32", count, "sum"), 4)

    def values(source, destination):
        message = truth.message(Piece(source, destination, count))
        return np.frombuffer(message.read(0, message.nbytes), np.int32)

    results = [values(ALL, rank) for rank in range(4)]
    assert [len(result) - count for result in results] == [0, 1, 2, 0]
    for rank, result in enumerate(results):
        assert np.array_equal(sum(values(source, rank) for source in range(4)), result)


@pytest.mark.skipif(not gloo_history.HAS_LIST_REDUCE_SCATTER, reason="Gloo refuses it")
def test_an_uneven_reduce_scatter_that_stops_at_the_shortest_slot_is_caught(sweep, tmp_path):
    shortest = """
import torch.distributed as dist
real = dist.reduce_scatter
def cut(output, inputs, **options):
    count = min(map(len, inputs))
    return real(output[:count], [each[:count] for each in inputs], **options)
dist.reduce_scatter = cut
"""
    result = sweep(
        3, cases=("reduce_scatter.uneven/float32/n=33/op=sum",), imports=plugin(tmp_path, shortest), locate=False
    )
    assert {(f.rank, f.kind, f.wrong) for f in result.findings} == {(1, "never-written", 1), (2, "never-written", 2)}


def judged(case, library):
    """What is found on rank 0 of 2, when `library` is given every rank's input and rank 0's output."""
    truth, memory = Truth("t", parse_case(case), 2), Memory(Device(torch.device("cpu")))
    blueprints = [Blueprint(truth, rank) for rank in range(2)]
    buffers = [memory.prepare(blueprint.regions, blueprint.size) for blueprint in blueprints]
    inputs = [views(b.memory, "complex64", own.inputs)[0] for b, own in zip(buffers, blueprints, strict=True)]
    library(inputs, views(buffers[0].memory, "complex64", blueprints[0].outputs)[0])
    return examine(blueprints[0], buffers[0].differences(), Context(range(2)))


def memory_of(tensor):
    return tensor.conj() if tensor.is_conj() else tensor


@pytest.mark.parametrize(("side", "wrong"), [("both", 0), ("in", 96), ("out", 96), ("odd_ranks", 48)])
def test_a_conjugate_view_means_what_it_does_to_torch(side, wrong):
    case = f"all_gather.single/complex64/n=48/layout=conjugate/side={side}"
    assert judged(case, lambda inputs, output: output.copy_(torch.cat(inputs))) is None
    raw = judged(case, lambda inputs, output: memory_of(output).copy_(torch.cat(list(map(memory_of, inputs)))))
    assert (raw.wrong if raw else 0) == wrong


def test_a_zero_sum_of_conjugate_views_may_have_either_sign(monkeypatch):
    monkeypatch.setattr("collective_truth.oracle.reductions.Sum.share", lambda self, rank: np.full(96, 1 - 2 * rank))
    case = "all_reduce/complex64/n=48/op=sum/layout=conjugate/side=both"
    assert judged(case, lambda inputs, output: memory_of(output).add_(memory_of(inputs[1]))) is None
    assert judged(case, lambda inputs, output: None).wrong == 48


def test_conjugate_views_on_gloo_are_refused_or_checked_and_never_hang(sweep):
    result = sweep(3, suite="layouts", dtypes=("complex64",), counts=(48,), locate=False)
    assert not result.breaks
    assert any("conjugated" in reason for reason in result.trials[0].unsupported)
    assert not any(bug_for(result, finding) for finding in result.findings if "conjugate" in finding.case)
