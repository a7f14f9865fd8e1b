"""Real sweeps, on real torchrun and real Gloo."""

import json
import sys
from pathlib import Path

import gloo_history
import pytest
from conftest import ROOT, SMALL, TORCHRUN, command, plugin

from collective_truth import load
from collective_truth.analysis.result import upper_bound
from collective_truth.analysis.summaries import case_outcomes, digest_disagreements, group_findings
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import Arm
from collective_truth.report.formats import FORMATS

WITNESS = """
import os, sys
with open(os.environ["WITNESS"], "a") as file:
    at_start = dict(pair.split("=", 1) for pair in open("/proc/self/environ").read().split("\\0") if pair)
    print(os.getpid(), at_start.get("EARLY"), os.environ.get("GLOO_LATE"), file=file)
print("said from", os.getcwd())
sys.stderr.write("no newline, and a bad byte: "); sys.stderr.flush(); os.write(2, b"\\xff")
"""


def assert_only_gloos_own_fault(result):
    """Clean; or, where reduce_scatter ignores its op, that fault under every op and nothing else."""
    faulty = [case for case in map(parse_case, result.plan.cases) if gloo_history.gets_the_sum_instead(case)]
    expected = {(case.call, case.op) for case in faulty if result.plan.nproc > 1}
    found = [parse_case(finding.case) for finding in result.findings]
    assert {(case.call, case.op) for case in found} == expected
    assert all("wrong-op" in finding.kinds for finding in result.findings)
    assert (result.verdict, result.doubts) == ("corrupt" if expected else "clean", [])


def test_a_bundled_plan_runs_by_name_and_reads_its_devices_back(tmp_path, marked):
    secrets = {"MY_API_TOKEN": "hunter2", "NCCL_SECRET_KEY": "hunter2", "GLOO_INHERITED": "yes"}
    ran = command("run", "gloo", "--repeats=1", "--format=json", cwd=tmp_path, env=marked.env | secrets)
    code, verdict, outcome = (1, "corrupt", "wrong") if gloo_history.IGNORES_REDUCE_SCATTER_OP else (0, "clean", "pass")
    assert (ran.code, ran.json["verdict"]) == (code, verdict)
    assert [(arm[outcome], arm["observed"]["channels"]) for arm in ran.json["arms"]] == [(1, 1), (1, 2), (1, 4), (1, 1)]
    assert all(control["caught"] for control in ran.json["controls"])
    (folder,) = (tmp_path / "runs").iterdir()
    assert_only_gloos_own_fault(load(folder))
    evidence = "".join(file.read_text() for file in folder.rglob("*") if file.is_file())
    assert "env.GLOO_INHERITED" in evidence
    assert not any(private in evidence for private in ("hunter2", str(tmp_path), sys.prefix + "/lib"))
    marked.assert_none_left()


def test_under_the_users_torchrun_every_record_is_written_and_the_verdict_said(tmp_path):
    launcher = [*TORCHRUN, "--standalone", "--nproc-per-node=3", "-m", "collective_truth"]
    ran = command("run", *SMALL, "--repeats=2", "--inject=bitflip@2", "--out", tmp_path, prefix=launcher)
    assert ran.code == 1 and ran.out.count("CORRUPT: wrong data in 2 of 2") == 1
    report = command("report", tmp_path, "--format=json")
    assert report.code == 1 and report.json["complete"] and {f["rank"] for f in report.json["findings"]} == {2}


def test_damage_on_rank_1_exits_1_even_when_the_verdict_all_reduce_returns_zero(tmp_path):
    faults = ["--inject=bitflip@1", "--inject=lying-verdict@all"]
    ran = command("run", *SMALL, "--repeats=1", *faults, "--format=json", "--out", tmp_path)
    assert ran.code == 1
    assert {(f["rank"], f["kind"]) for f in ran.json["findings"]} == {
        (1, "flipped-bits"),
        (0, "verdict-mismatch"),
        (1, "verdict-mismatch"),
    }


def test_every_rank_learns_the_failure_count(corrupt_run):
    for rank, own in ((0, 0), (1, 24)):
        records = map(json.loads, (corrupt_run / f"ranks/000{rank}.jsonl").read_text().splitlines())
        verdict = next(record for record in records if record["type"] == "verdict")
        assert (verdict["sent"], verdict["total"], verdict["nonces_agree"]) == (own, 24, True)


@pytest.mark.parametrize("cold", ["fork", "exec"])
def test_each_trial_is_a_new_process_with_its_own_arms_variables(sweep, tmp_path, cold):
    seen = {"WITNESS": str(tmp_path / "seen")}
    arms = (Arm("set", 2, {**seen, "EARLY": "1", "GLOO_LATE": "2"}), Arm("unset", 1, seen))
    result = sweep(suite="upstream", nproc=1, repeats=None, arms=arms, cold=cold, imports=plugin(tmp_path, WITNESS))
    pids, *variables = zip(*map(str.split, (tmp_path / "seen").read_text().splitlines()), strict=True)
    assert result.verdict == "clean" and len(set(pids)) == 4  # with the control
    assert list(zip(*variables, strict=True))[:3] == [("1", "2"), ("None", "None"), ("1", "2")]
    log = (result.path / "ranks/0000.log").read_text()
    assert log.count("said from <cwd>\nno newline, and a bad byte: \\xff\n") == 4


def test_the_first_thing_after_init_is_a_checked_call(sweep, tmp_path):
    tracer = """
import torch, torch.distributed as dist
from collective_truth.memory.device import Device
def traced(owner, name):
    real = getattr(owner, name)
    setattr(owner, name, lambda *a, **k: (print("called", name), real(*a, **k))[1])
for name in ("init_process_group", "barrier", "all_reduce", "all_gather"):
    traced(dist, name)
traced(Device, "allocate")
"""
    result = sweep(suite="upstream", imports=plugin(tmp_path, tracer))
    calls = [line[7:] for line in (result.path / "ranks/0001.log").read_text().splitlines() if line[:6] == "called"]
    assert calls[:3] == ["init_process_group", "allocate", "all_gather"] and "barrier" not in calls


@pytest.mark.parametrize(
    ("suite", "nproc"),
    [("quick", 1), ("quick", 3), ("standard", 2), pytest.param("ordering", 3, marks=pytest.mark.long)],
)
def test_gloo_gives_no_false_alarm(sweep, suite, nproc):
    result = sweep(suite=suite, nproc=nproc)
    assert_only_gloos_own_fault(result)
    assert set(case_outcomes(result).values()) <= {"pass", "wrong", "unsupported", "skipped"}
    assert result.cases_checked > len(result.plan.cases) / 3


def test_the_layouts_suite_finds_gloos_strided_faults(sweep):
    result = sweep(suite="layouts")
    found = {(f.case, f.rank): set(f.kinds) for f in result.findings}
    assert found["broadcast/float32/n=48/root=0/layout=strided/side=both", 1] == {"never-written", "guard-overwritten"}
    assert ("broadcast/float32/n=48/root=0/layout=strided/side=both", 0) not in found
    assert "guard-overwritten" in found["all_reduce/float32/n=48/op=sum/layout=strided/side=both", 0]
    assert any(group.bug and group.bug.url.endswith("192920") for group in group_findings(result))
    assert not result.breaks


def test_the_numerics_suite_finds_gloos_nan_fault_and_nothing_else(sweep):
    result = sweep(suite="numerics", nproc=3, repeats=2, dtypes=("float32", "bfloat16", "uint8"), locate=False)
    findings = [f for f in result.findings if not gloo_history.gets_the_sum_instead(parse_case(f.case))]
    assert findings and all("values=nan_" in finding.case for finding in findings)
    assert any("some positions" in finding.summary for finding in result.findings)
    assert result.trials[0].digests and digest_disagreements(result) == {"ranks": [], "trials": [], "arms": []}


def test_a_case_too_large_for_memory_is_skipped_by_name(sweep):
    huge, small = f"all_reduce/float64/n={2**40}/op=sum", "broadcast/uint8/n=70000000/root=0"
    result = sweep(cases=(huge, small))
    assert case_outcomes(result) == {huge: "skipped", small: "pass"}
    assert f"skipped (not enough free memory): {huge}" in FORMATS["text"]([result])


@pytest.mark.parametrize("asked", [{"dtypes": ("float8_e5m2",)}, {"counts": (0,)}])
def test_an_arm_that_checked_nothing_is_inconclusive(sweep, asked):
    result = sweep(suite="upstream", **asked)
    assert result.verdict == "inconclusive" and "checked nothing" in result.doubts[0]


def test_a_hang_names_the_case_and_shows_each_ranks_stack(sweep):
    result = sweep(suite="upstream", arms=(Arm("a", 1, inject=("hang@1",), case_timeout=2), Arm("b", 1)))
    (hang,) = result.breaks
    assert (hang.outcome, hang.origin, hang.phase, hang.case) == ("hang", (1,), "case", result.plan.cases[0])
    assert "in hang" in hang.ranks[1].stack and "in all_gather" in hang.ranks[0].stack
    assert [trial.outcome for trial in result.trials] == ["hang", "pass"] and result.exit_code == 3


def test_three_crashes_in_a_row_skip_that_collective_and_hide_nothing_else(sweep):
    faults = ("crash@1:only=all_reduce", "zeroed@0:only=broadcast")
    result = sweep(collectives=("all_reduce", "broadcast"), inject=faults)
    assert [(b.outcome, b.origin, b.case) for b in result.breaks] == [("error", (1,), c) for c in result.plan.cases[:3]]
    assert case_outcomes(result)[result.plan.cases[3]] == "not run"
    assert {f.collective for f in result.findings} == {"broadcast"} and result.verdict == "corrupt"
    assert any("The rest of all_reduce was skipped" in note for note in result.notes)


def test_an_exception_on_every_rank_is_an_error_unless_it_is_a_known_refusal(sweep, tmp_path):
    text = """
import collective_truth
def boom(*args, **kwargs):
    raise RuntimeError("boom")
collective_truth.override("broadcast", boom)
"""
    result = sweep(cases=("broadcast/int8/n=3/root=0", "all_gather.list/int8/n=3"), imports=plugin(tmp_path, text))
    assert list(case_outcomes(result).values()) == ["broke", "pass"] and result.verdict == "inconclusive"


def test_a_broken_copy_is_named_and_the_collective_is_not_blamed(sweep, tmp_path):
    text = """
import torch
from collective_truth.memory import buffers, transfer
buffers.InPlace = lambda: transfer.Staged(buffers.Device(torch.device("cpu")))  # go through copies, as on a GPU
real = torch.Tensor.copy_
torch.Tensor.copy_ = lambda self, other: real(self, other & 0xFE if other.dtype == torch.uint8 else other)
"""
    result = sweep(suite="upstream", imports=plugin(tmp_path, text))
    assert len(result.findings) > 2 and {finding.kind for finding in result.findings} == {"copy-broken"}
    assert "the collective is not to blame" in FORMATS["text"]([result]).splitlines()[0]


def test_a_checker_that_sees_nothing_misses_its_control(sweep, tmp_path):
    blind = "from collective_truth.oracle.tiles import Message\nMessage.differences = lambda *arguments: []"
    result = sweep(suite="upstream", imports=plugin(tmp_path, blind))
    assert result.arms[0].counts["pass"] == 1
    assert result.verdict == "inconclusive" and "control was missed" in result.doubts[0]


def test_a_named_collective_or_an_override_that_went_unchecked_is_not_clean(sweep, tmp_path):
    text = """
import collective_truth
def refuse(*args, **kwargs):
    raise NotImplementedError
collective_truth.override("all_reduce", refuse)
"""
    result = sweep(collectives=("all_reduce", "broadcast"), imports=plugin(tmp_path, text))
    assert result.verdict == "inconclusive" and "checked no case of all_reduce" in result.doubts[0]
    assert result.doubts[1].startswith("no checked case called") and "was tested" not in FORMATS["text"]([result])


def test_a_wait_that_returns_early_is_caught(sweep, tmp_path):
    text = """
import torch.distributed as dist, collective_truth
from collective_truth.memory.device import Device
pending = []
class Early:
    def wait(self): pass
collective_truth.override("all_reduce", lambda t, async_op, **k: pending.append((t, k)) or Early())
Device.synchronize = lambda self: [dist.all_reduce(t, **k) for t, k in (pending.pop(0) for _ in list(pending))]
"""
    result = sweep(cases=("all_reduce/float32/n=64/op=sum/mode=late",), imports=plugin(tmp_path, text))
    assert {finding.kind for finding in result.findings} == {"never-written"}


def test_a_fault_that_never_fires_is_not_clean(sweep):
    assert sweep(suite="upstream", inject=("avg-as-sum@0",)).doubts == ["the injected fault avg-as-sum@0 never fired"]


@pytest.mark.parametrize("fault", ["bitflip", "dropped-tail", "overrun"])
def test_a_fault_reaches_every_collective(sweep, fault):
    result = sweep(dtypes=("int32",), counts=(9,), inject=(f"{fault}@all",))
    fired = {(firing.case, firing.rank) for firing in result.trials[0].firings}
    assert {(finding.case, finding.rank) for finding in result.findings} == fired
    accepted = {case.call for case in map(parse_case, result.plan.cases) if not gloo_history.refuses(case)}
    assert {parse_case(case).call for case, _ in fired} == accepted and len(accepted) >= 12


def test_a_soak_cycles_through_the_arms_until_its_time_is_up(sweep):
    result = sweep(suite="upstream", duration=1.5, arms=(Arm("a", 1), Arm("b", 1)))
    first, second = (arm.counts["pass"] for arm in result.arms)
    assert result.verdict == "clean" and first - second in (0, 1) and second >= 1 and result.seconds >= 1.5
    assert result.cases_checked == 24 * (first + second)


def test_an_arm_with_no_effect_is_called_out(sweep):
    arms = (
        Arm("default", 1),
        Arm("shmoff", 1, {"NCCL_SHM_DISABLE": "1"}),
        Arm("two", 1, {"GLOO_SOCKET_IFNAME": "lo,lo"}),
    )
    default, shmoff, two = sweep(suite="upstream", arms=arms).arms
    assert shmoff.notes == [
        "had no effect: it ran with the same configuration as default",
        "Gloo does not read NCCL_SHM_DISABLE",
    ]
    assert default.notes == two.notes == []


def test_bounds():
    assert round(upper_bound(0, 15), 3) == 0.181 and round(upper_bound(1, 20), 3) == 0.216
    assert upper_bound(5, 5) == 1 and upper_bound(0, 0) is None


def test_report_needs_no_torch_and_never_says_fixed(clean_run):
    script = "import sys; sys.modules['torch'] = None; from collective_truth.cli.app import main; main()"
    ran = command("report", clean_run, prefix=[sys.executable, "-c", script])
    assert ran.code == 0 and "not observed" in ran.out and "fixed" not in ran.out


@pytest.mark.parametrize(
    "words", [["--backend", "flagcx"], ["--backend", "nonesuch"], ["--backend=gloo", "--import=absent"]]
)
def test_what_is_missing_is_an_error_and_never_a_fallback(tmp_path, words):
    ran = command("run", *words, cwd=tmp_path)
    assert ran.code == 2 and words[-1].rpartition("=")[2] in ran.err and not list(tmp_path.iterdir())


def test_a_third_partys_backend_needs_no_change_to_our_code(tmp_path):
    extension = ["--import", ROOT / "docs/examples/store_backend.py", "--backend=store", "--device=cpu"]
    cases = ["--collective=all_gather.list", "--collective=all_reduce", "--count=33"]
    ran = command("run", *extension, *cases, "--repeats=2", "--inject=one-in-k@1", "--format=json", "--out", tmp_path)
    assert (ran.code, ran.json["arms"][0]["wrong"], ran.json["arms"][0]["pass"]) == (1, 1, 1)
    assert "only SUM is implemented" in ran.json["unsupported"] and load(tmp_path).plan.backend == "store"


def test_only_the_cuda_backends_could_name_torch_cuda():
    cuda_only = {"upstream", "watcher"}
    sources = [path for path in Path(ROOT, "collective_truth").rglob("*.py") if cuda_only.isdisjoint(path.parts)]
    assert [path.name for path in sources if "torch.cuda." in path.read_text()] == ["software.py"]  # ROCm's
