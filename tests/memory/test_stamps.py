"""The kernel that fills and checks a loop: on a GPU where there is one, else in Triton's interpreter."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace

import pytest
from test_kernel import KIND

from collective_truth.memory import buffers, stamps
from collective_truth.memory.buffers import Memory
from collective_truth.memory.device import Device
from collective_truth.oracle.stock import Stock
from collective_truth.plan.model import PlannedCall
from collective_truth.worker.batch import Arena, Batch, Layout
from collective_truth.worker.checker import Group, HeldRank

SOURCE = Path(stamps.__file__).read_text()
SAME, STORE = "tl.load(place + byte, mask=inside) == truth", "tl.store(place + byte, truth, mask=inside)"
CASES = (
    "all_gather.single/int8/n=7/offset=3",
    "gather.single/float32/n=8200/root=0",
    "reduce/float64/n=9/op=sum/root=0",
)


@pytest.fixture
def mutate(monkeypatch, tmp_path):
    def mutate(old, new):
        assert SOURCE.count(old) == 1
        (path := tmp_path / "mutant.py").write_text(SOURCE.replace(old, new))
        spec = importlib.util.spec_from_file_location("mutant", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setattr(stamps, "_stamp", module._stamp)

    return mutate


@pytest.mark.parametrize(
    ("mutation", "failure"),
    [
        ((SAME, SAME), None),
        ((SAME, "(tl.load(place + byte, mask=inside) ^ truth) & 127 == 0"), "it miscounted flipped bits"),
        ((SAME, f"({SAME}) | (byte == 2047)"), "it miscounted flipped bits"),
        ((STORE, STORE.replace("mask=inside", "mask=byte <= nbytes")), "it filled wrongly"),
        (("(tl.load(row + 4) + first)", "tl.load(row + 4)"), "it filled wrongly"),
    ],
)
def test_only_the_real_kernel_passes_its_proof(mutate, mutation, failure):
    mutate(*mutation)
    assert stamps.failure_in_proof(Device.select(KIND, 0)) == failure


@pytest.fixture
def batch(monkeypatch):
    """Rank 1's, of two."""
    monkeypatch.setattr(buffers, "KERNEL_DEVICES", (KIND,))
    held, calls = HeldRank(1, Memory(Device.select(KIND, 0)), print), [PlannedCall(case) for case in CASES]
    held.memory.can_stamp = True
    checker = SimpleNamespace(group=lambda name: Group(None, range(2), [held]), members=range(2))
    made = Batch(checker, held, Arena(held.memory, False), Stock("t"), calls, Layout(calls, [], 2, is_loop=True))
    made.stamp_on_the_device()
    return made


def holds_what_its_blueprints_say(batch):
    images = (b"".join(r.before.read(0, r.before.nbytes) for r in batch.blueprint(at).regions) for at in range(3))
    memories = (batch.memory_of(at, case).cpu().numpy().tobytes() for at, case in enumerate(CASES))
    return all(memory.startswith(image) for memory, image in zip(memories, images, strict=True))


def test_each_pass_is_filled_as_the_host_would_and_damage_is_found(batch):
    for first in (1031, 2062):
        batch.fill(first)
        assert holds_what_its_blueprints_say(batch)
        assert batch.to_examine() == [0]  # the one call with an output here, which nothing has written
    batch.flip(1, batch.blueprint(1).size - 300)
    assert batch.to_examine() == [0, 1] and batch.damage(1).kinds == ("guard-overwritten",)
    assert batch.held.memory.stamps_distrust is None


def test_a_bad_fill_never_reaches_the_library(batch, mutate):
    batch.fill(1031)
    mutate(STORE, STORE.replace("truth", "truth ^ (byte == 3).to(tl.uint8)"))
    batch.fill(2062)
    assert holds_what_its_blueprints_say(batch) and batch.held.memory.stamps_distrust == "it filled wrongly"


def test_a_kernel_that_goes_blind_is_caught_by_the_host(batch, mutate):
    mutate(SAME, "inside")
    batch.fill(1031)
    assert batch.to_examine() == [0] and batch.held.memory.stamps_distrust == "it disagreed with the host"
