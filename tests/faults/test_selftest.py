"""The self-test passes, and can fail."""

import gloo_history
import pytest
from conftest import command

from collective_truth import load
from collective_truth.analysis.selftest import fault_rows, selftest_failures
from collective_truth.plan.faults import FAULTS
from collective_truth.plan.request import CASES, fault_arms
from collective_truth.watcher.selftest import selftest_of_watch

PLANTABLE = [fault for fault in FAULTS if fault != "avg-as-sum" or gloo_history.HAS_AVG]
NO_COMPARISON = """
from collective_truth.memory import transfer
real = transfer.differences_in
transfer.differences_in = lambda region, *rest: () if region.role == {role!r} else real(region, *rest)
"""
NO_SECOND_LOOK = """
import sys
if "watch" in sys.orig_argv:
    from collective_truth.watcher import compare
    compare._changed_inputs = lambda *arguments: ()
"""


@pytest.fixture(scope="module")
def passed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("selftest")
    return command("selftest", "--backend=gloo", "--nproc=2", "--format=json", "--out", folder), folder


def test_every_fault_is_caught_and_named_on_every_rank(passed):
    ran, _ = passed
    assert (ran.code, ran.json["failures"]) == (0, [])
    assert [(row["fault"], row["rank"]) for row in ran.json["faults"]] == [(f, r) for f in PLANTABLE for r in (0, 1)]
    assert all(row["fired"] and row["caught"] and row["right_rank"] and row["right_kind"] for row in ran.json["faults"])


def test_so_is_every_fault_in_a_watched_job(passed):
    rows = passed[0].json["watch"]["faults"]
    assert len(rows) == 12 and all(row["caught"] and row["right_rank"] and row["right_kind"] for row in rows)


def test_it_fails_if_watch_does_not_look_at_inputs_again(passed, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(NO_SECOND_LOOK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert "watch did not catch and name root-bit@1" in selftest_of_watch(load(passed[1])).failures


def test_so_too_on_the_middle_one_of_three_ranks(sweep):
    result = sweep(nproc=3, repeats=None, cases=CASES, arms=fault_arms(range(1, 2)), locate=False)
    assert [row.fault for row in fault_rows(result) if row.ok] == PLANTABLE
    assert selftest_failures(result) == ["not every fault was planted on every rank"]


@pytest.mark.parametrize(
    ("role", "missed", "still_caught"), [("output", "bitflip", "overrun"), ("guard", "overrun", "bitflip")]
)
def test_it_fails_without_the_comparison_or_the_guard_check(sweep, tmp_path, role, missed, still_caught):
    (tmp_path / f"no_{role}.py").write_text(NO_COMPARISON.format(role=role))
    arms = tuple(arm for arm in fault_arms(range(2)) if arm.name.startswith((missed, still_caught)))
    result = sweep(cases=CASES, arms=arms, imports=(str(tmp_path / f"no_{role}.py"),))
    assert {(row.fault, row.fired, row.caught) for row in fault_rows(result)} == {
        (missed, True, False),
        (still_caught, True, True),
    }
    assert f"{missed}@1 was not caught and named" in selftest_failures(result)


def test_it_fails_without_one_ranks_records(passed, copy_of):
    folder = copy_of(passed[1])
    (folder / "ranks/0001.jsonl").unlink()
    failures = selftest_failures(load(folder))
    assert "bitflip@1 was not caught and named" in failures and "records are missing" in failures
