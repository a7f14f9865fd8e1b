"""Damage done by hand to a right result, and what is said of it."""

import numpy as np
import pytest
from msgspec import json

from collective_truth.oracle import comparison
from collective_truth.oracle.blueprint import Blueprint
from collective_truth.oracle.comparison import differences_in, examine
from collective_truth.oracle.diagnosis import Context
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import parse_case
from collective_truth.plan.collectives import ALL, Piece


class Scene:
    """Rank 1's memory after a correct call."""

    def __init__(self, case, world=2):
        self.truth = Truth("t", parse_case(case), world)
        self.blueprint = Blueprint(self.truth, 1)
        self.memory = bytearray(b"".join(r.after.read(0, r.after.nbytes) for r in self.blueprint.regions))
        lane = self.truth.elements.lane
        self.slots = [
            np.frombuffer(self.memory, lane, r.after.nbytes // lane.itemsize, r.offset) for r in self.blueprint.received
        ]

    def poison(self, slot):
        before = self.blueprint.received[slot].before
        return np.frombuffer(before.read(0, before.nbytes), self.truth.elements.lane)

    def share(self, rank):
        return np.frombuffer(self.truth.message(Piece(rank, ALL, self.truth.case.count)).tile, self.truth.elements.lane)

    def finding(self):
        view, regions = memoryview(self.memory), self.blueprint.regions
        found = (d for r in regions for d in differences_in(r, view[r.offset : r.offset + r.after.nbytes]))
        return json.decode(json.encode(examine(self.blueprint, found, Context(range(self.truth.world)))))


def test_a_right_result_has_no_finding():
    assert Scene("all_gather.single/float32/n=70000").finding() is None


def test_slot_collapse_is_told_slot_by_slot():
    scene = Scene("all_gather.single/float32/n=64")
    scene.slots[0][:], scene.slots[1][:] = scene.slots[1], scene.poison(1)
    assert scene.finding()["summary"] == "slot 0 holds rank 1's data, slot 1 was never written"


def test_ranges_counts_and_samples_span_blocks():
    scene = Scene("broadcast/int32/n=100000/root=0")
    right = int(scene.slots[0][5])
    scene.slots[0][[5, *range(16000, 40000), 99_999]] = 0
    (part,) = scene.finding()["parts"]
    assert (part["wrong"], part["ranges"], part["kinds"]) == (
        24_002,
        [[5, 6], [16000, 40000], [99_999, 100_000]],
        ["zeroed"],
    )
    assert part["samples"][0]["got"] == "0 (0x00000000)" and part["samples"][0]["expected"].startswith(f"{right} (")


def test_flipped_bits_are_named():
    scene = Scene("broadcast/int64/n=9/root=0")
    scene.slots[0][3] ^= 1 << 41
    assert scene.finding()["summary"] == "the output has bit 41 flipped"


def test_every_kind_that_fits_is_listed_in_the_fixed_order():
    scene = Scene("all_reduce/float32/n=64/op=sum")
    scene.slots[0][:] = scene.share(1)
    assert scene.finding()["kinds"] == ["never-written", "contribution-missing"]


@pytest.mark.parametrize(
    ("sign", "words"), [(-1, "lacks rank 5's contribution"), (1, "has rank 5's contribution twice")]
)
def test_the_rank_whose_share_is_wrong_is_named(sign, words):
    scene = Scene("all_reduce/float64/n=64/op=sum", world=40)
    scene.slots[0] += sign * scene.share(5)
    assert scene.finding()["summary"] == f"the output {words}"


def test_another_op_is_named():
    scene = Scene("all_reduce/int32/n=64/op=max", world=4)
    scene.slots[0][:] = np.minimum.reduce([scene.share(rank) for rank in range(4)])
    assert "holds the min, not the max" in scene.finding()["summary"]


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_a_shift_is_seen_in_any_width(dtype):
    scene = Scene(f"broadcast/{dtype}/n=999/root=0")
    scene.slots[0][10:500] = scene.slots[0][13:503].copy()
    assert scene.finding()["kinds"] == ["permuted"]


def test_noise_is_not_given_a_story():
    scene = Scene("all_gather.single/int8/n=4096")
    scene.slots[0][:] = np.random.default_rng(0).integers(1, 127, 4096)
    assert scene.finding()["kinds"] == ["unexplained"]


def test_average_has_a_tolerance_only_where_it_must_round():
    for world, tolerated in ((3, True), (4, False)):
        scene = Scene("all_reduce/float32/n=8/op=avg", world)
        scene.slots[0][2] = np.nextafter(scene.slots[0][2], np.float32(0))
        assert (scene.finding() is None) == tolerated


def test_a_bool_sum_may_leave_a_two_but_a_move_may_not():
    for case, tolerated in (("all_reduce/bool/n=64/op=sum", True), ("broadcast/bool/n=64/root=0", False)):
        scene = Scene(case)
        scene.slots[0][scene.slots[0].argmax()] = 2
        assert (scene.finding() is None) == tolerated


def test_nan_may_win_everywhere_but_not_here_and_there():
    scene = Scene("all_reduce/float32/n=6/op=max/values=nan_last")
    scene.slots[0][:4] = np.nan
    assert "nan" in scene.finding()["kinds"]
    scene.slots[0][:] = np.nan
    assert scene.finding() is None


def test_a_finding_survives_a_failure_to_explain_it(monkeypatch):
    monkeypatch.setattr(comparison.Diagnosis, "explanations", lambda self: 1 / 0)
    scene = Scene("broadcast/int32/n=4/root=0")
    scene.slots[0][0] = 0
    assert scene.finding()["kinds"] == ["unexplained"]


def test_a_whole_nodes_missing_shares_are_named():
    scene = Scene("all_reduce/float32/n=64/op=sum", world=8)
    scene.slots[0] -= scene.share(2) + scene.share(3)
    assert scene.finding()["summary"] == "the output lacks the share of ranks 2, 3"
