"""What the suites cross, computed from their cases."""

from bisect import bisect_left
from itertools import combinations, product

import pytest

from collective_truth.oracle.blueprint import footprint
from collective_truth.plan.collectives import COLLECTIVES
from collective_truth.plan.dtypes import DTYPES
from collective_truth.plan.programs import MODES
from collective_truth.plan.suites import suite_cases

MIB = 1 << 20
SIZE_BOUNDS = (4096, MIB // 4, 8 * MIB, 64 * MIB)
SIZE_CLASSES = range(len(SIZE_BOUNDS) + 1)
EVERY_MODE = (None, *MODES)


def dtype_class(name):
    dtype = DTYPES[name]
    return dtype.kind.removeprefix("u"), min(dtype.itemsize, 4)


def size_class(case, world):
    """By the most that the first rank sends or receives."""
    shape = case.shape(0, len(case.members(world)))
    elements = max(sum(piece.elements for piece in flow(shape)) for flow in (case.row.sends, case.row.receives))
    return bisect_left(SIZE_BOUNDS, elements * DTYPES[case.dtype].itemsize)


@pytest.fixture(scope="module", params=[2, 3, 8, 64])
def world(request):
    return request.param


@pytest.fixture(scope="module")
def cases(world):
    return [case for case in suite_cases("standard+ordering", world) if case.count]


def test_every_pair_of_collective_dtype_class_size_class_and_mode_is_covered(cases, world):
    axes = (COLLECTIVES, set(map(dtype_class, DTYPES)), SIZE_CLASSES, EVERY_MODE)
    points = {(case.call, dtype_class(case.dtype), size_class(case, world), case.mode) for case in cases}
    missing = set()
    for a, b in combinations(range(len(axes)), 2):
        missing |= set(product(axes[a], axes[b])) - {(point[a], point[b]) for point in points}
    assert missing == set(product(("send_recv", "batch_isend_irecv"), ("late", "graph")))  # these have no such form


def test_the_main_collectives_meet_every_size_and_mode_in_both_16_bit_types(cases, world):
    main = ("all_gather.single", "all_reduce", "reduce_scatter.single")
    whole_vectors = (case for case in cases if case.count % 8 == 0)
    points = {(case.call, case.dtype, size_class(case, world), case.mode) for case in whole_vectors}
    assert points >= set(product(main, ("float16", "bfloat16"), SIZE_CLASSES, EVERY_MODE))


def test_a_ranks_memory_does_not_grow_with_the_world(cases, world):
    assert max(footprint(case, len(case.members(world))) for case in cases) < 129 * MIB
