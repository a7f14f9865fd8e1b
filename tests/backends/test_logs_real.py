"""Real logs. They belong to others, so they are kept beside the repository and not in it."""

from pathlib import Path

import pytest

from collective_truth.inspect.verdict import inspect_text

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the collection of real logs is not at ../shared/data")
SOCKET = ("NET/Socket",)

FACTS = {
    "rccl-6565/stage1.log": ("RCCL", "2.30.4", 2, ("SHM",), None),
    "rccl-6565/stage2b-raw.log": ("RCCL", None, None, (), "inconclusive"),
    "logs/nccl-2.28.9-socket-4ch.log": ("NCCL", "2.28.9", 4, SOCKET, None),
    "logs/nccl-2.28.9-socket-16ch.log": ("NCCL", "2.28.9", 16, SOCKET, None),
    "logs/nccl-2.27.5-shm.log": ("NCCL", "2.27.5", 2, ("SHM",), None),
    "logs/nccl-2.26.2-srun-prefix.log": ("NCCL", "2.26.2", None, (), None),
    "logs/nccl-2.29.7-one-rank-mixed.log": ("NCCL", "2.29.7", 64, (), "inconclusive"),
    "logs/rccl-2.30.4-xgmi-direct-pointer.log": ("RCCL", "2.30.4", 8, ("P2P",), None),
    "logs/rccl-2.16.5-mi250x-2node-initfail.log": ("RCCL", "2.16.5", 4, (*SOCKET, "P2P"), None),
    "logs/nccl-tests-old-na-validation-off.log": (None, None, None, (), "inconclusive"),
    "logs/nccl-tests-wrong-scientific.log": (None, None, None, (), "corrupt"),
}


def inspected(name):
    return inspect_text((DATA / name).read_text())


@pytest.mark.parametrize("name", FACTS)
def test_known_facts(name):
    inspection = inspected(name)
    seen = inspection.observed
    assert (seen.library, seen.version, seen.channels, seen.transports, inspection.verdict) == FACTS[name]


@pytest.mark.parametrize(("mode", "runner"), [("homo", "homo"), ("host", "host"), ("c2c", "hybrid"), ("uni", "uni")])
def test_flagcx_runners(mode, runner):
    seen = inspected(f"logs/flagcx-0.13.0-{mode}.log").observed
    assert (seen.library, seen.runners) == ("FlagCX", (runner,))


def test_counts_in_scientific_notation_name_their_sizes():
    assert inspected("logs/nccl-tests-wrong-scientific.log").wrong_sizes[-2:] == (8388608, 536870912)


def test_both_aborted_runs_are_seen():
    runs = inspected("rccl-6565/stage2b-raw.log").runs
    assert ["invalid device function" in run.abort for run in runs] == [True, True]


def test_failed_initialisation_is_named():
    assert "aborted" in inspected("logs/rccl-2.16.5-mi250x-2node-initfail.log").reasons[-1]
