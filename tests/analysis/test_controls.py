"""Real damage counts wherever it strikes, and the planted bit never does."""

import json

import pytest
from conftest import command, plugin

from collective_truth import load
from collective_truth.evidence.sources import seal
from collective_truth.plan.model import PlannedCall, Stress
from collective_truth.report.formats import FORMATS

GATHER, SUM = "all_gather.list/float32/n=64", "all_reduce/int32/n=64/op=sum"

# Rank 1's second process is the control's, in a run of one trial.
IN_THE_CONTROL = """
import os, torch, torch.distributed as dist, collective_truth
def all_gather(outputs, tensor, **options):
    dist.all_gather(outputs, tensor, **options)
    if dist.get_rank() == 1:
        if os.path.exists(marker := __file__ + ".once"):
            {damage}
        open(marker, "w").close()
collective_truth.override("all_gather", all_gather)
"""


@pytest.fixture
def damaged_in_the_control(sweep, tmp_path):
    return lambda damage: sweep(cases=(GATHER,), imports=plugin(tmp_path, IN_THE_CONTROL.format(damage=damage)))


@pytest.mark.parametrize(
    ("damage", "kind", "wrong", "sources"),
    [
        ("outputs[0].zero_()", "zeroed", 64, (0,)),
        ("outputs[0].view(torch.int32)[-1] ^= 1", "flipped-bits", 1, (0,)),
        ("outputs[1].view(torch.int32)[-1] ^= 2", "flipped-bits", 1, (1,)),
        ("tensor.view(torch.int32)[0] ^= 1", "input-changed", 1, ()),
    ],
    ids=["another slot", "a bit like the planted one", "the planted element", "the input"],
)
def test_real_damage_in_the_control_is_a_finding(damaged_in_the_control, damage, kind, wrong, sources):
    result = damaged_in_the_control(damage)
    assert result.verdict == "corrupt"
    (finding,) = result.findings
    assert (finding.rank, finding.wrong, finding.sources) == (1, wrong, sources) and kind in finding.kinds
    assert "wrong data in 1 of 2 cold starts" in FORMATS["brief"]([result])
    assert "in the control's call" in FORMATS["text"]([result])


def test_a_control_that_crashes_says_how(damaged_in_the_control):
    result = damaged_in_the_control("raise RuntimeError('out of handles')")
    assert (result.verdict, result.findings) == ("inconclusive", [])
    assert "out of handles" in result.doubts[0]


@pytest.mark.parametrize("lost", ['"type":"fired"', '"type":"start"', '"type":"end"', '"type":"verdict"'])
def test_the_planted_bit_is_no_finding_whatever_record_is_lost(clean_run, copy_of, lost):
    path = (folder := copy_of(clean_run)) / "ranks/0001.jsonl"
    path.write_text("".join(line for line in path.read_text().splitlines(True) if lost not in line))
    seal(folder)
    result = load(folder)
    assert (result.verdict, result.findings) == ("inconclusive", [])


def test_damage_that_only_the_stages_meet_is_a_finding_and_can_be_replayed(sweep, tmp_path):
    result = sweep(nproc=3, cases=(SUM,), inject=("bitflip@1:only=all_reduce", "zeroed@2:only=all_gather"))
    assert {(finding.case, finding.rank) for finding in result.findings} == {(SUM, 1), (GATHER, 2)}
    replayed = command("replay", result.path, f"--case={GATHER}", "--format=json", cwd=tmp_path)
    assert {finding["case"] for finding in json.loads(replayed.out)["findings"]} == {GATHER}


def test_a_control_of_stress_does_not_mend_the_same_bit_flipped_by_the_library(sweep):
    """A call of one element leaves the control nowhere else to go."""
    one_call = Stress(programs=1, script=(PlannedCall("all_reduce/int32/n=1/op=sum"),))
    result = sweep(cases=(GATHER,), stress=one_call, inject=("bitflip@1:only=all_reduce",), required=())
    assert [(finding.rank, finding.kind) for finding in result.findings] == [(1, "flipped-bits")]
    assert result.doubts == []


# A fault that comes and goes: in which of rank 1's processes it strikes, and how, is set in a file.
IN_SOME_STARTS = """
import pathlib, torch, torch.distributed as dist, collective_truth
def all_reduce(tensor, **options):
    dist.all_reduce(tensor, **options)
    if dist.get_rank() == 1:
        damage, *later = (starts := pathlib.Path(__file__).with_name("starts")).read_text().split()
        starts.write_text(" ".join(later))
        getattr(tensor, damage)()
collective_truth.override("all_reduce", all_reduce)
"""


@pytest.mark.parametrize(
    ("trial", "control", "code"),
    [("clone", "zero_", 0), ("zero_", "zero_", 0), ("clone", "neg_", 1), ("zero_", "neg_", 3)],
    ids=["in the control alone", "in both", "another fault", "another fault beside it"],
)
def test_a_known_fault_stays_known_when_it_strikes_the_control(sweep, tmp_path, trial, control, code):
    def run(*starts):
        (tmp_path / "starts").write_text(" ".join(starts))
        return sweep(cases=(SUM,), imports=plugin(tmp_path, IN_SOME_STARTS), repeats=len(starts) - 1)

    known = run("zero_", "clone", "clone")
    result = run(trial, "clone", control)
    assert load(result.path, baseline=known.path).exit_code == code
    if code == 0:
        assert load(known.path, baseline=result.path).exit_code == 0
