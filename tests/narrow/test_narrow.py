"""replay, shrink and doctor."""

import shlex
from dataclasses import replace
from pathlib import Path

import gloo_history
import pytest
from conftest import command

from collective_truth import __version__, load
from collective_truth.backends import GLOO
from collective_truth.conductor.resume import risks
from collective_truth.narrow.doctor import Diagnosis
from collective_truth.narrow.doctor_pages import doctor_document
from collective_truth.narrow.lab import Setup
from collective_truth.narrow.shrink import choose_target, fewest
from collective_truth.narrow.standalone import perf_command, run_script, standalone_script
from collective_truth.plan.cases import PLAIN_GATHER, parse_case
from collective_truth.plan.model import Arm, PlannedCall
from collective_truth.plan.suites import suite_cases
from collective_truth.report.words import replay_command

GATHER = "all_gather.single/float32/n={}"

# Wrong at one size in four, and only once some broadcast has gone before.
QUIRKY = """
import torch.distributed as dist, collective_truth
primed = False
def broadcast(*a, **k):
    global primed
    primed = True
    return dist.broadcast(*a, **k)
def all_reduce(tensor, **k):
    dist.all_reduce(tensor, **k)
    if primed and len(tensor) > 4096 and len(tensor) % 4 == 1:
        tensor[-1] = 0
collective_truth.override("broadcast", broadcast)
collective_truth.override("all_reduce", all_reduce)
"""


CHOOSY = """
import torch.distributed as dist, collective_truth
def all_reduce(tensor, **k):
    if len(tensor) % 8:
        raise NotImplementedError("only multiples of 8")
    dist.all_reduce(tensor, **k)
    tensor[63:64] += 1
collective_truth.override("all_reduce", all_reduce)
"""


def shrink(result, tmp_path, *words):
    return command("shrink", result.path, "--format=json", "--out", tmp_path / "shrunk", *words)


def test_a_findings_command_replays_the_very_same_bytes(corrupt_run, tmp_path):
    result = load(corrupt_run)
    finding = result.findings[-1]
    ran = command(*shlex.split(replay_command(result, finding))[1:], "--out", tmp_path)
    assert ran.code == 1 and finding.trial == 1 and load(tmp_path).findings == result.trials[1].findings


@pytest.mark.long
def test_inherited_settings_are_replayed_and_shrunk_too(tmp_path):
    asked = ["--backend=gloo", "--case", GATHER.format(2), "--repeats=1", "--inject=bitflip@1:when=GLOO_BAD=1"]
    exported = {"GLOO_BAD": "1", "GLOO_FINE": "1"}
    assert command("run", *asked, "--out", tmp_path / "run", env=exported).code == 1
    assert command("replay", tmp_path / "run", cwd=tmp_path).code == 1
    ran = command("shrink", tmp_path / "run", "--format=json", cwd=tmp_path, env=exported)
    assert ran.json["variables"] == {"GLOO_BAD": "1"}


@pytest.mark.long
def test_a_size_that_is_refused_has_not_passed(sweep, tmp_path):
    (tmp_path / "choosy.py").write_text(CHOOSY)
    result = sweep(
        cases=("all_reduce/int32/n=8/op=sum", "all_reduce/int32/n=200/op=sum"), imports=(str(tmp_path / "choosy.py"),)
    )
    assert all(control.caught for control in result.controls)
    found = shrink(result, tmp_path, "--trust").json
    assert (found["largest_passing"], found["smallest_failing"], found["script_fails"]) == (56, 64, True)
    assert found["function"].endswith("choosy.all_reduce")
    assert (found["fails_without_function"], found["fails_on_gloo"]) == (False, False)
    assert doctor_document(Diagnosis.of([result])).title == f"Your function {found['function']} corrupts data."


def test_a_strangers_code_runs_only_with_consent(sweep, tmp_path):
    result = sweep(suite="upstream", arms=(Arm("a", 1, {"NCCL_NET_PLUGIN": "evil", "NCCL_ALGO": "Ring"}),))
    ran = command("replay", result.path, cwd=tmp_path)
    assert ran.code == 2 and "NCCL_NET_PLUGIN=evil" in ran.err and "NCCL_ALGO" not in ran.err
    assert not list(tmp_path.iterdir())
    assert command("replay", result.path, "--trust", cwd=tmp_path).code == 0


def test_what_counts_as_a_risk(clean_run):
    risky = {"LD_PRELOAD": "1", "PYTHONPATH": "x", "HSA_TOOLS_LIB": "a", "NCCL_NET": "/tmp/a.so", "BASH_ENV": "x"}
    plain = {"NCCL_PROTO": "^LL128", "HIP_VISIBLE_DEVICES": "1,0", "MY_FLAG": "1", "GLOO_SOCKET_IFNAME": "lo,lo"}
    plan = replace(load(clean_run).plan, arms=(Arm("a", 1, risky | plain),), imports=("m",))
    assert list(risks(plan)) == ["import m", *map("=".join, risky.items())]


@pytest.mark.long
def test_shrink_finds_the_threshold_the_one_variable_and_the_fewest_ranks(sweep, tmp_path):
    arm = Arm("a", 1, {f"GLOO_V{n}": "1" for n in range(5)})
    fault = "bitflip@1:above=262140,when=GLOO_V3=1"
    result = sweep(
        nproc=3, cases=(GATHER.format(64), GATHER.format(400_000)), arms=(arm,), inject=(fault,), locate=False
    )
    ran = shrink(result, tmp_path)
    expected = {"largest_passing": 262_140, "smallest_failing": 262_141, "monotonic": True, "fewest_ranks": 2}
    expected |= {"variables": {"GLOO_V3": "1"}, "needs_earlier_calls": False, "fails_without_collective": False}
    assert ran.code == 0 and expected.items() <= ran.json.items()
    assert ran.json["script_fails"] is False  # torch alone has no such fault


@pytest.mark.long
def test_shrink_repeats_trials_for_a_crash_that_comes_and_goes(sweep, tmp_path):
    result = sweep(repeats=3, cases=(GATHER.format(12),), inject=("crash@1:above=6,every=3",))
    found = shrink(result, tmp_path).json
    assert (found["outcome"], found["largest_passing"], found["smallest_failing"]) == ("error", 6, 7)
    assert 0.2 < found["rate"] < 0.5


@pytest.mark.long
def test_shrink_finds_the_earlier_call_and_says_that_size_is_not_monotonic(sweep, tmp_path):
    (tmp_path / "quirky.py").write_text(QUIRKY)
    cases = (GATHER.format(3), "broadcast/int8/n=3/root=0", "gather/int8/n=3/root=0", "all_reduce/int32/n=8193/op=sum")
    found = shrink(sweep(cases=cases, imports=(str(tmp_path / "quirky.py"),)), tmp_path, "--trust").json
    assert (found["largest_passing"], found["smallest_failing"], found["monotonic"]) == (4096, 4097, False)
    assert found["earlier_calls"] == ["broadcast/int8/n=3/root=0"] and 4100 in found["larger_sizes_that_pass"]


@pytest.mark.long
def test_shrink_reduces_gloos_strided_fault_to_a_script_that_fails(sweep, tmp_path):
    found = shrink(sweep(cases=("broadcast/float32/n=4800/root=0/layout=strided/side=both",)), tmp_path).json
    assert (found["smallest_failing"], found["script_fails"]) == (2, True)
    assert "collective_truth" not in (tmp_path / "shrunk/repro.py").read_text()


def test_shrink_says_when_it_has_no_time_or_nothing_to_do(corrupt_run, clean_run, tmp_path):
    ran = shrink(load(corrupt_run), tmp_path, "--budget=0.01s")
    assert ran.code == 3 and ran.json["smallest_failing"] is None and "budget" in ran.json["notes"][0]
    assert "nothing to shrink" in shrink(load(clean_run), tmp_path).err


def test_a_standalone_script_gives_no_false_alarm_on_any_collective(tmp_path):
    cases = [
        *(case for case in suite_cases("quick", 3) if case.count in (33, 257)),
        *(case for case in suite_cases("standard", 3) if case.count == 33 and (case.in_place or case.group == "tail")),
        *map(parse_case, ["all_reduce/bool/n=9/op=sum", "all_reduce/uint8/n=9/op=product/offset=3"]),
        parse_case("all_gather.list/float32/n=48/layout=transposed/side=out"),
    ]
    cases = [case for case in cases if not gloo_history.refuses(case) and not gloo_history.gets_the_sum_instead(case)]
    cases = [case for case in cases if (case.dtype, case.op) != ("uint8", "avg")]
    script = standalone_script(Setup(cases[0], 3, (), tuple(cases)), GLOO, Arm("a", 1), (), False)
    (tmp_path / "s.py").write_text(script)
    ran = run_script(tmp_path / "s.py", Setup(cases[0], 3, ()), 120)
    assert ran.outcome == "pass", ran.output


def test_the_matching_nccl_tests_command():
    def asked(case):
        return perf_command(Setup(parse_case(case), 2, (("NCCL_ALGO", "Ring"),)), "nccl")

    assert asked("all_reduce/float32/n=4097/op=premul_sum") == (
        "NCCL_ALGO=Ring all_reduce_perf -b 16388 -e 16388 -g 2 -d float -c 1 -o mulsum"
    )
    assert "-b 32 " in asked(GATHER.format(4)) and asked(GATHER.format(3)) is None


def test_fewest_keeps_just_what_is_needed():
    assert fewest(range(20), lambda kept: {3, 17} <= set(kept)) == (3, 17)
    assert fewest("abc", lambda kept: True) == ()


@pytest.mark.parametrize(
    ("fault", "code", "export"),
    [
        ("bitflip@1:unless=GLOO_FIX=1", 1, "export GLOO_FIX=1"),
        pytest.param("bitflip@1", 1, None, marks=pytest.mark.long),
        pytest.param("crash@1", 3, None, marks=pytest.mark.long),
    ],
)
def test_doctor_offers_a_switch_only_when_the_counts_support_it(tmp_path, fault, code, export):
    switches = ["--switch=GLOO_USELESS=1", "--switch=GLOO_FIX=1"]
    ran = command("doctor", "--backend=gloo", "--inject", fault, *switches, "--format=json", "--out", tmp_path)
    assert (ran.code, ran.json["export"]) == (code, export)
    assert "own all-reduce" in ran.json["not_covered"][0]
    issue = Path(ran.json["issue"]).read_text()
    assert f"collective-truth {__version__}" in issue and f"--inject={fault} {' '.join(switches)}\n" in issue
    if export:
        assert issue.startswith("## Communication corrupts data.") and export in issue
        assert_other_commands_take(tmp_path, export)


def assert_other_commands_take(folder, export):
    assert command("bundle", folder, "--out", folder / "all.zip").code == 0
    ran = command("report", folder / "all.zip")
    assert ran.code == 1 and export in ran.out and len(ran.out.splitlines()) < 24
    assert load(folder / "all.zip/confirm-0").arms[1].counts["pass"] == 8
    assert choose_target(load(folder), None, None).arm == "as-is"


def test_doctor_says_why_it_could_not_test(tmp_path):
    ran = command("doctor", "--backend=rccl", cwd=tmp_path)
    assert ran.code == 3 and ran.out.startswith("Could not test, because torch")


def test_a_script_of_a_stress_program_passes_on_a_healthy_library(tmp_path):
    calls = (
        PlannedCall("all_reduce/bfloat16/n=9/op=sum/offset=1", buffer=1, lag=3, late=1),
        PlannedCall("all_gather.single/float32/n=70/in_place", buffer=1, busy=True),
        PlannedCall("all_reduce/int32/n=5/op=max/group=tail", lag=9),
        PlannedCall("all_gather.list/int32/n=5/group=tail", fed=True),
        PlannedCall("send_recv/uint8/n=3/root=2/group=twin", buffer=2),
        PlannedCall("gather/float16/n=0/root=1", lag=1),
    )
    setup = Setup(PLAIN_GATHER, 3, (), calls=12).with_program(calls)
    (tmp_path / "s.py").write_text(standalone_script(setup, GLOO, Arm("a", 1), (), False))
    ran = run_script(tmp_path / "s.py", setup, 120)
    assert ran.outcome == "pass", ran.output
