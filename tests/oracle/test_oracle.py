"""The oracle alone, at world sizes that nobody launches."""

import random
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from collective_truth.oracle.blueprint import Blueprint
from collective_truth.oracle.elements import elements_of
from collective_truth.oracle.tiles import BLOCK, Message
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import ALL, Piece
from collective_truth.plan.dtypes import DTYPES, OPS, PREMUL_SCALE, has_exact_truth
from collective_truth.plan.suites import SUITES, suite_cases

PAIRS = [(name, op) for name, dtype in DTYPES.items() for op, kinds in OPS.items() if dtype.kind in kinds]
WORLDS = st.one_of(st.integers(1, 9), st.sampled_from([31, 32, 33, 255, 257, 1000, 4096]))

# The library's side, written apart from the oracle: arithmetic in the dtype itself, rounding at every step.
NATIVE = {"sum": np.add, "avg": np.add, "premul_sum": np.add, "product": np.multiply, "min": np.minimum}
NATIVE |= {"max": np.maximum, "band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}


def inputs_of(truth):
    lane = np.bool_ if truth.case.dtype == "bool" else truth.elements.lane
    return [np.frombuffer(truth.message(Piece(r, ALL, truth.case.count)).tile, lane) for r in range(truth.world)]


def library_result(shares, op, world, shuffler, divide_first=False):
    """Reduces along a random tree."""
    shares, lane = list(shares), shares[0].dtype
    whole = lane.kind in "iu"

    def divide(values):
        if whole:
            return (values.astype(object) // world).astype(lane)
        return (
            values * np.array(1 / world).astype(lane) if divide_first else (values.astype(float) / world).astype(lane)
        )

    if op == "premul_sum":
        shares = [share * np.array(PREMUL_SCALE).astype(lane) for share in shares]
    if op == "avg" and divide_first:
        shares = list(map(divide, shares))
    shuffler.shuffle(shares)
    while len(shares) > 1:
        at = shuffler.randrange(len(shares) - 1)
        shares[at] = NATIVE[op](shares[at], shares.pop())
    assert shares[0].dtype == lane
    return (divide(shares[0]) if op == "avg" and not divide_first else shares[0]).tobytes()


def accepted(truth, got):
    expected, decode = truth.message(Piece(ALL, ALL, truth.case.count)).tile, truth.elements.decode
    leniency = truth.reduction(ALL).leniency
    if got == expected or leniency is None:
        return got == expected
    values, wanted = decode(got), decode(expected)
    return bool(((values == wanted) | leniency(values, wanted, np.arange(len(values)))).all())


@pytest.mark.parametrize(("dtype", "op"), PAIRS)
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(world=WORLDS, count=st.integers(1, 70), seed=st.integers(0, 2**32), divide_first=st.booleans())
def test_any_order_gives_the_expected_result(dtype, op, world, count, seed, divide_first):
    world = world if has_exact_truth(DTYPES[dtype], op, world) else 3
    truth = Truth(str(seed), Case("all_reduce", dtype, count, op), world, seed % 3)
    assert accepted(truth, library_result(inputs_of(truth), op, world, random.Random(seed), divide_first))


@pytest.mark.parametrize(("dtype", "op"), PAIRS)
@pytest.mark.parametrize(("world", "count"), [(2, 1), (3, 1), (8, 1), (8, 64), (33, 7), (300, 1000)])
def test_dropping_any_one_rank_shows(dtype, op, world, count):
    if not has_exact_truth(DTYPES[dtype], op, world):
        assert op == "avg"
        return
    case, hidden = Case("all_reduce", dtype, count, op), set(range(world))
    for number in range(Truth("t", case, world).rounds):
        truth = Truth("t", case, world, number)
        shares = inputs_of(truth)
        before, after = [None], [None]
        for first, last in zip(shares[:-1], shares[:0:-1], strict=True):
            before.append(first if before[-1] is None else NATIVE[op](before[-1], first))
            after.append(last if after[-1] is None else NATIVE[op](after[-1], last))
        for rank in list(hidden):
            rest = [part for part in (before[rank], after[world - 1 - rank]) if part is not None]
            if not accepted(truth, library_result(rest, op, world, random.Random(0))):
                hidden.remove(rank)
    assert not hidden


@pytest.mark.parametrize(
    ("dtype", "op"), [("bfloat16", "sum"), ("float8_e5m2", "sum"), ("int32", "bor"), ("bool", "sum")]
)
def test_every_one_of_4096_ranks_matters(dtype, op):
    case, world = Case("all_reduce", dtype, 3 * 4096, op), 4096
    truth = Truth("t", case, world)
    assert truth.rounds == 1
    reduction = truth.reduction(ALL)
    shares = np.array([reduction.share(rank) for rank in range(world)])
    assert reduction.combine.reduce(shares, dtype=shares.dtype).tolist() == reduction.combined(shares).tolist()
    for rank in random.Random(0).sample(range(world), 12):
        assert (reduction.combine.reduce(np.delete(shares, rank, 0)) != reduction.combine.reduce(shares)).any()


@pytest.mark.parametrize("dtype", ["int32", "float32", "bfloat16", "uint8"])
def test_ops_differ_on_each_ops_inputs(dtype):
    for op in (op for name, op in PAIRS if name == dtype):
        truth = Truth("t", Case("all_reduce", dtype, 64, op), 4)
        for other in (other for name, other in PAIRS if name == dtype and other != op):
            if (op, other) in (("bor", "max"), ("band", "min")) and dtype == "uint8":
                continue  # the decider holds every bit, so it is also the largest
            with np.errstate(all="ignore"):
                assert not accepted(truth, library_result(inputs_of(truth), other, 4, random.Random(0))), (op, other)


def test_a_hidden_cast_to_bfloat16_shows():
    truth = Truth("t", Case("all_reduce", "float32", 4, "sum"), 2)
    narrowed = [share.astype(elements_of("bfloat16").lane).astype(np.float32) for share in inputs_of(truth)]
    assert not accepted(truth, reduce(np.add, narrowed).tobytes())


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float8_e4m3fn"])
def test_sums_have_fractions_both_signs_and_range(dtype):
    first, second = (share.astype(float) for share in inputs_of(Truth("t", Case("all_reduce", dtype, 257, "sum"), 2)))
    assert (first * second < 0).any() and (first * second > 0).any() and (first != np.trunc(first)).any()
    assert dtype == "float8_e4m3fn" or np.abs(first).max() > np.finfo(np.float16).max


def test_payloads_differ_by_trial_case_round_source_destination_and_position():
    def tile(trial="1/a/0", count=512, number=0, source=0, destination=1):
        truth = Truth(trial, Case("all_to_all.list", "int64", count), 4, number)
        return truth.message(Piece(source, destination, count)).tile[:4096]

    tiles = [tile(), tile("2/a/0"), tile("1/b/0"), tile("1/a/1"), tile(count=513), tile(number=1)]
    values = np.frombuffer(b"".join([*tiles, tile(source=2), tile(destination=2)]), np.int64)
    assert len(set(values)) == len(values)


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "bool"])
def test_payloads_use_every_bit_and_are_never_zero_poison_or_special(dtype):
    elements = elements_of(dtype)
    payload = elements.payload("x", 8192)
    values, bits = elements.decode(payload), np.frombuffer(payload, elements.bits)
    assert (values != 0).all() and np.isfinite(values).all()
    assert (bits != np.frombuffer(elements.poison(payload), elements.bits)).all()
    assert np.bitwise_and.reduce(bits) == 0 and ~np.bitwise_or.reduce(bits) == 0


def test_one_bool_shows_both_values():
    case = Case("broadcast", "bool", 1, root=0)
    rounds = range(Truth("t", case, 2).rounds)
    assert {Truth("t", case, 2, number).message(Piece(0, ALL, 1)).tile for number in rounds} == {b"\0", b"\1"}


def test_a_long_message_notices_blocks_that_change_places():
    message = Message(elements_of("uint8").payload("x", BLOCK), 5 * BLOCK + 7, "t")
    content = bytearray(message.read(0, message.nbytes))
    assert message.differences(memoryview(content)) == []
    content[:BLOCK], content[3 * BLOCK : 4 * BLOCK] = content[3 * BLOCK : 4 * BLOCK], content[:BLOCK]
    content[-1] ^= 1
    assert message.differences(memoryview(content)) == [0, 3 * BLOCK, 5 * BLOCK]


def test_long_reductions_follow_their_inputs_rotations():
    count = 3 * BLOCK // 4 + 5
    truth = Truth("t", Case("all_reduce", "float32", count, "sum"), 3)
    whole = [np.frombuffer(truth.message(Piece(r, ALL, count)).read(0, 4 * count), np.float32) for r in (0, 1, 2, ALL)]
    assert np.array_equal(whole[0] + whole[1] + whole[2], whole[3])


@pytest.mark.parametrize("suite", [suite for suite in SUITES if suite != "large"])
def test_every_tensor_lies_between_guards(suite):
    for case in random.Random(0).choices(suite_cases(suite, 3), k=60):
        regions = Blueprint(Truth("t", case, len(case.members(3))), 1).regions
        assert regions[0].role == regions[-1].role == "guard"
        assert all(region.before.nbytes >= 256 for region in regions if region.role == "guard")
        assert all(a.offset + a.before.nbytes == b.offset for a, b in zip(regions, regions[1:], strict=False))  # noqa: RUF007
