"""A run learns which calls hang, and does not wait for them again and again."""

import signal
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
from conftest import ROOT, command, plugin
from runs import TINY, Background, finished_trials, records

from collective_truth.analysis.summaries import case_outcomes, group_findings
from collective_truth.plan.files import load_request
from collective_truth.plan.model import Arm
from collective_truth.plan.request import Request

MACHINE = str(ROOT / "tests/machine_6565.py")


def waits(result):
    """The seconds for which each hang was waited."""
    return [float(broken.message.split()[-2]) for broken in result.breaks if broken.outcome == "hang"]


@pytest.mark.long
def test_the_rccl_plans_arms_find_the_fault_on_the_machine_of_6565(sweep):
    planned = load_request("rccl", Request()).resolved_arms(2)
    arms = tuple(replace(arm, env={k: v for k, v in arm.env.items() if "CCL_" in k}, case_timeout=3) for arm in planned)
    collectives = ("all_gather", "reduce", "reduce_scatter", "all_reduce")
    result = sweep(repeats=2, arms=arms, collectives=collectives, counts=(33,), imports=(MACHINE,))
    assert result.verdict == "corrupt" and all(arm.counts["wrong"] == 2 for arm in result.arms)
    assert {finding.collective for finding in result.findings} == {"all_gather", "reduce_scatter"}
    assert all(group.bug.url.endswith("6565") for group in group_findings(result))
    assert {broken.case.partition("/")[0] for broken in result.breaks} == {"reduce"}
    lazy = sum(arm.init == "lazy" for arm in arms)
    assert len(waits(result)) == len(arms) + 2 and waits(result).count(3) <= 1 + lazy


def test_doctor_finds_the_fault_on_the_machine_of_6565(tmp_path):
    ran = command("doctor", "--backend=gloo", "--import", MACHINE, "--out", tmp_path)
    assert ran.code == 1 and ran.out.startswith("Communication corrupts data.") and "issues/6565" in ran.out


def test_a_library_that_always_hangs_costs_one_timeout_and_a_short_one_for_each_arm(sweep):
    arms = tuple(Arm(name, 0, case_timeout=1.5) for name in "abcd")
    result = sweep(repeats=10, arms=arms, collectives=("broadcast", "all_reduce"), inject=("hang@1:above=0",))
    assert result.verdict == "inconclusive" and all(arm.cut and arm.ran == 1 for arm in result.arms)
    assert waits(result) == [1.5, *[1] * (len(result.breaks) - 1)] and len(result.breaks) <= 7


def test_an_arm_that_does_not_hang_keeps_every_case(sweep):
    arms = (Arm("bad", 0, case_timeout=2), Arm("good", 0, {"GLOO_FIX": "1"}))
    fault = "hang@1:only=all_reduce,above=64,unless=GLOO_FIX=1"
    result = sweep(repeats=5, arms=arms, collectives=("all_reduce",), counts=(1, 99), dtypes=("int8",), inject=(fault,))
    bad, good = result.arms
    assert good.counts["pass"] == 5 and not any(trial.skipped for trial in good.trials)
    assert bad.trials[-1].outcome == "pass" and len(result.breaks) <= 5 and result.verdict == "inconclusive"
    assert case_outcomes(result)["all_reduce/int8/n=1/op=sum"] == "pass"


@pytest.mark.long
def test_doctor_says_that_communication_hangs_and_which_switch_avoids_it(tmp_path):
    words = ["--inject=hang@1:only=all_gather,unless=TORCH_GLOO_LAZY_INIT=1", "--timeout=12", "--format=json"]
    ran = command("doctor", "--backend=gloo", *words, "--out", tmp_path)
    assert (ran.code, ran.json["answer"]) == (3, "communication hangs")
    assert ran.json["export"] == "export TORCH_GLOO_LAZY_INIT=1"
    limits = [broken["message"] for run in ran.json["runs"] for broken in run["breaks"]]
    assert limits.count("no progress for 12 s") == 1 and len(limits) <= 8


def test_a_start_may_take_longer_than_a_call(sweep, tmp_path):
    slow = """
import time, torch.distributed as dist
start = dist.init_process_group
dist.init_process_group = lambda *args, **kwargs: (time.sleep(3), start(*args, **kwargs))
"""
    assert Request().resolve("nccl", "cuda", 8).start_timeout == 120
    result = sweep(suite="upstream", timeout=2, start_timeout=120, imports=plugin(tmp_path, slow))
    assert result.verdict == "clean"


@pytest.mark.parametrize("who", ["the launcher", pytest.param("everything", marks=pytest.mark.long)])
def test_a_suspension_is_no_hang(who, tmp_path, marked):
    """Rank 1 holds rank 0 in its call until the suspension is over."""
    held = f"""
import os, time, torch.distributed as dist, collective_truth
def all_gather(*args, **kwargs):
    open({str(tmp_path / "in call")!r}, "w").close()
    while dist.get_rank() == 1 and not os.path.exists({str(tmp_path / "go")!r}):
        time.sleep(0.01)
    dist.all_gather(*args, **kwargs)
collective_truth.override("all_gather", all_gather)
"""
    (tmp_path / "plan.yaml").write_text(f"timeout: 10\nrepeats: 1\nimport: {plugin(tmp_path, held)[0]}")
    run = Background("run", tmp_path / "plan.yaml", *TINY, "--out", tmp_path / "run", env=marked.env)
    run.wait_for((tmp_path / "in call").exists)
    stopped = marked.processes() if who == "everything" else [psutil.Process(run.process.pid)]
    for number, pause in ((signal.SIGSTOP, 11), (signal.SIGCONT, 0.5)):
        for process in stopped:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        time.sleep(pause)
    (tmp_path / "go").touch()
    assert run.finish().code == 0 and finished_trials(tmp_path / "run") == [("default", 0)]
    assert {end["outcome"] for end in records(tmp_path / "run", 0, "end")} == {"finished"}
