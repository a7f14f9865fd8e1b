"""Calls back to back, on real Gloo, with faults planted from outside."""

import json
import signal

import gloo_history
import pytest
from conftest import command, plugin
from runs import Background
from test_programs import DEVICE

from collective_truth import UsageError, load, stress
from collective_truth.evidence.sources import seal
from collective_truth.narrow.replay import replay_request
from collective_truth.plan.model import Arm, PlannedCall, Stress
from collective_truth.report.data import result_json
from collective_truth.report.formats import FORMATS

SUMS = {"collectives": ("all_reduce",), "dtypes": ("float32", "bfloat16")}
WRAPPED = """
import os, time, torch, torch.distributed as dist, collective_truth
calls = last = 0
def all_reduce(tensor, async_op=False, **options):
    global calls, last
    calls, rank, sent = calls + 1, dist.get_rank(), tensor.clone()
    if async_op or {declines}:
        raise NotImplementedError
    dist.all_reduce(tensor, **options)
    if tensor.numel() and {when}:
        {then}
    last = tensor.numel()
collective_truth.override("all_reduce", all_reduce)
"""


def library(tmp_path, when="False", then="tensor.view(torch.uint8)[-1] ^= 16", declines="False"):
    return plugin(tmp_path, WRAPPED.format(when=when, then=then, declines=declines))


def scripted(sweep, calls, **fields):
    arms = (Arm("a", 1, stress=Stress(programs=1, script=tuple(calls))),)
    return sweep(cases=("all_reduce/float32/n=8/op=sum",), arms=arms, **fields)


@pytest.mark.parametrize("nproc", [2, 3])
def test_gloo_gives_no_false_alarm_and_the_report_says_what_was_covered(sweep, nproc):
    healthy = ("all_reduce", "all_gather", "broadcast", "reduce", "gather", "all_to_all", "send_recv")
    asked = healthy if gloo_history.IGNORES_REDUCE_SCATTER_OP else ()
    result = sweep(nproc, collectives=asked, stress=Stress(calls=3000), seed=nproc)
    assert (result.verdict, result.doubts) == ("clean", [])
    report = result_json(result)
    totals = report["stress"]
    assert report["calls"] == totals["calls"] + result.cases_checked and totals["calls"] >= 3000
    assert sum(totals["covered"]["call"].values()) == totals["calls"]
    assert {"async", "reused buffer"} <= set(totals["covered"]["manner"])
    assert totals["caught"] == totals["planted"] >= nproc and totals["bound"] == pytest.approx(
        3 / (totals["calls"] - totals["covered"]["size"].get("empty", 0)), 0.01
    )
    assert f"{totals['calls']:,} calls back to back" in FORMATS["text"]([result]).splitlines()[0]


@pytest.fixture(scope="module")
def rare(sweep, tmp_path_factory):
    imports = library(tmp_path_factory.mktemp("rare"), when="rank == 1 and calls > 700 and not globals().get('done')",
                      then="tensor.view(torch.uint8)[-1] ^= 16; globals()['done'] = True")  # fmt: skip
    arms = (Arm("first", 1), Arm("second", 1))
    return sweep(**SUMS, arms=arms, stress=Stress(seconds=600), imports=imports)


def test_what_was_named_or_written_must_be_called_back_to_back(sweep, tmp_path):
    cases = ("all_reduce/float32/n=8/op=sum", "broadcast/int8/n=8/root=0")
    result = sweep(cases=cases, stress=Stress(calls=600), imports=library(tmp_path, declines="calls > 1"))
    assert result.verdict == "inconclusive" and result.stress.calls >= 600
    assert [doubt.rpartition(".")[2] for doubt in result.doubts] == ["all_reduce was not called back to back"] * 2


def test_it_stops_at_the_first_finding_and_names_the_calls_before(rare):
    (finding,) = rare.findings
    assert (finding.rank, finding.kind, len(finding.place.before)) == (1, "flipped-bits", 8)
    assert 600 < rare.stress.calls < 3000 and "--keep-going" in rare.arms[1].cut
    assert f"--program={finding.place.program}" in FORMATS["text"]([rare])


def test_a_replay_makes_the_same_calls(rare, sweep):
    (finding,) = rare.findings
    for programs, findings in ((None, [finding]), (range(finding.place.program, finding.place.program + 1), [])):
        request = replay_request(rare, "first", 0, None, True, programs)
        again = sweep(repeats=None, arms=request.arms, cases=request.cases, seed=request.seed, imports=request.imports)
        assert [(f.case, f.place, f.parts) for f in again.findings] == [(f.case, f.place, f.parts) for f in findings]


def test_with_keep_going_all_are_counted_and_few_are_kept(sweep, tmp_path):
    asked = Stress(calls=3000, keep_going=True)
    result = sweep(**SUMS, counts=(9,), stress=asked, imports=library(tmp_path, when="rank == 0 and calls > 100"))
    assert len(result.findings) <= 64 and result.stress.calls - 100 < result.findings_total <= result.stress.calls


@pytest.mark.long
def test_shrink_cuts_a_fault_of_order_to_two_calls_and_its_script_shows_it(sweep, tmp_path):
    imports = library(tmp_path, when="tensor.dtype == torch.bfloat16 and tensor.numel() < 1000 and last > 1 << 16")
    result = sweep(**SUMS, stress=Stress(seconds=600), imports=imports)
    ran = command("shrink", result.path, "--trust", "--format=json", "--out", tmp_path / "least")
    large, small = (call["case"].split("/") for call in ran.json["calls"])
    assert (ran.code, large[2], small[1:3], ran.json["script_fails"]) == (0, "n=65537", ["bfloat16", "n=1"], True)


@pytest.mark.parametrize("count", [64, 40_000])
@pytest.mark.parametrize("how", [{}, {"buffer": 1}, {"lag": 2}])
def test_outputs_inputs_and_guards_are_all_checked(sweep, count, how):
    calls = [PlannedCall(f"all_gather.single/float32/n={count + at}", **how) for at in range(4)]
    faults = {"dropped-tail": "never-written", "overrun": "guard-overwritten", "changed-input": "input-changed"}
    result = scripted(sweep, calls, inject=tuple(f"{fault}@1:nth={at}" for at, fault in enumerate(faults, 3)))
    assert [(f.place.call, f.rank, f.kind) for f in result.findings] == [
        (at, 1, k) for at, k in enumerate(faults.values(), 1)
    ]


@pytest.mark.parametrize("nproc", [2, 3])
def test_one_peers_stale_share_is_named(sweep, tmp_path, nproc):
    text = """
import torch.distributed as dist
real, sent = dist.all_reduce, []
def all_reduce(tensor, **options):
    sent.append(tensor.clone())
    if len(sent) == 4 and dist.get_rank() == 1:
        tensor.copy_(sent[-2])
    real(tensor, **options)
dist.all_reduce = all_reduce
"""
    calls = [PlannedCall("all_reduce/bfloat16/n=500/op=sum", buffer=1)] * 4
    result = scripted(sweep, calls, nproc=nproc, imports=plugin(tmp_path, text))
    assert [(f.place.call, f.summary) for f in result.findings] == [
        (2, "the output has rank 1's share of an earlier call")
    ] * nproc


def test_a_result_that_is_fed_on_too_early_is_wrong_in_the_next_call(sweep, tmp_path):
    text = """
import torch.distributed as dist
reduce, gather, pending = dist.all_reduce, dist.all_gather, []
def all_reduce(tensor, **options):
    pending.append(tensor) if tensor.numel() == 64 else reduce(tensor, **options)
def all_gather(*arguments, **options):
    gather(*arguments, **options)
    while pending:
        reduce(pending.pop())
dist.all_reduce, dist.all_gather = all_reduce, all_gather
"""
    for fed, wrong in ((False, set()), (True, {1})):
        calls = [PlannedCall("all_reduce/int32/n=64/op=sum"), PlannedCall("all_gather.list/int32/n=64", fed=fed)]
        assert {f.place.call for f in scripted(sweep, calls, imports=plugin(tmp_path, text)).findings} == wrong


@pytest.mark.parametrize(
    ("name", "manner"), [("right", None), ("ignores_the_stream", "side stream"), ("captures_its_input", "graph replay")]
)
def test_streams_and_graphs_on_a_model_of_a_device(sweep, tmp_path, name, manner):
    imports = plugin(tmp_path, f"{DEVICE}\ncollective_truth.override('all_reduce', {name})")
    cases = [f"all_reduce/float32/n={count}/op=sum" for count in (5, 900)]
    calls = [PlannedCall(case, buffer=1, stream=stream) for stream in (0, 1, 2, 0) for case in cases]
    calls += [PlannedCall(case, replay=replay) for replay in (1, 2, 3) for case in cases]
    result = scripted(sweep, calls, imports=imports)
    assert result.verdict == ("corrupt" if manner else "clean")
    assert all(manner in finding.place.how for finding in result.findings)


@pytest.mark.parametrize("blind", ["Stencil.matches = lambda *a: True", "Batch.damage = lambda *a: None"])
def test_a_stream_that_sees_nothing_misses_its_controls(sweep, tmp_path, blind):
    text = f"from collective_truth.worker.batch import Batch, Stencil\n{blind}"
    result = scripted(sweep, [PlannedCall("broadcast/int8/n=9/root=1")], imports=plugin(tmp_path, text))
    assert result.verdict == "inconclusive" and "control among its stress programs was missed" in result.doubts[0]


def test_a_function_may_decline_some_sizes_but_not_on_one_rank_alone(sweep, tmp_path):
    result = sweep(**SUMS, stress=Stress(calls=600), seed=1, imports=library(tmp_path, declines="tensor.numel() % 2"))
    assert result.verdict == "clean" and result.stress.refused and result.stress.calls >= 600
    imports = library(tmp_path, declines="rank == 1 and tensor.numel() == 7")
    calls = [PlannedCall(f"all_reduce/float32/n={count}/op=sum") for count in (7, 9)]
    result = scripted(sweep, calls, imports=imports, timeout=6, start_timeout=60)
    assert (result.verdict, result.breaks[0].origin, result.breaks[0].outcome) == ("inconclusive", (1,), "error")


def test_a_function_that_returns_its_result_is_checked_by_that(sweep, tmp_path):
    text = """
import torch.distributed as dist, collective_truth
def all_reduce(tensor, async_op=False, **options):
    dist.all_reduce(result := tensor.clone(), **options)
    return {}
collective_truth.override("all_reduce", all_reduce)
"""
    for returned, verdict in (("result", "clean"), ("result + 1", "corrupt"), ("result[1:]", "inconclusive")):
        imports = plugin(tmp_path, text.format(returned))
        result = sweep(cases=("all_reduce/float32/n=8/op=sum",), stress=Stress(calls=100), imports=imports)
        assert result.verdict == verdict
    assert "Return the result, or write it in place" in result.breaks[0].message


@pytest.mark.parametrize(("then", "outcome"), [("time.sleep(600)", "hang"), ("os._exit(0)", "error")])
def test_a_hang_or_a_crash_names_its_program_and_is_no_corruption(sweep, tmp_path, then, outcome):
    imports = library(tmp_path, when="rank == 1 and calls > 600", then=then)
    result = sweep(**SUMS, counts=(9,), stress=Stress(seconds=600), imports=imports, timeout=4, start_timeout=60)
    (broken,) = result.breaks
    assert (result.verdict, broken.outcome, broken.origin) == ("inconclusive", outcome, (1,))
    assert broken.phase in ("program 1", "program 2")


def test_a_lost_record_of_the_programs_is_not_clean(sweep, copy_of):
    folder = copy_of(scripted(sweep, [PlannedCall("broadcast/int8/n=9/root=1")]).path)
    assert load(folder).verdict == "clean"
    path = folder / "ranks/0001.jsonl"
    path.write_text("".join(line for line in path.open() if json.loads(line)["type"] != "stream"))
    seal(folder)
    assert "records of its stress programs are missing" in load(folder).doubts[0]


def test_the_default_run_includes_some_and_a_chosen_suite_does_not(sweep, tmp_path):
    imports = library(tmp_path, when="calls > 30")
    default, chosen = sweep(imports=imports, seed=0, repeats=2), sweep(imports=imports, suite="quick")
    own = [[finding for finding in each.findings if finding.collective == "all_reduce"] for each in (default, chosen)]
    assert gloo_history.IGNORES_REDUCE_SCATTER_OP or (own[0] and all(finding.place for finding in own[0]))
    assert (own[1], chosen.stress.calls) == ([], 0)


@pytest.mark.long
def test_ctrl_c_keeps_what_was_checked_and_a_resume_finishes(tmp_path, marked):
    imports = library(tmp_path, when="calls > 2000 and not os.path.exists(__file__ + '.go')",
                      then="open(__file__ + '.go', 'w'); time.sleep(600)")  # fmt: skip
    words = ["stress", "--case=all_reduce/float32/n=8/op=sum", "--calls=3k", "--import", *imports, "--format=json"]
    running = Background(*words, "--out", tmp_path / "run", env=marked.env)
    running.wait_for((tmp_path / "plugin.py.go").exists)
    running.process.send_signal(signal.SIGINT)
    stopped = running.finish()
    assert (stopped.code, stopped.json["complete"]) == (3, False) and 1400 < stopped.json["stress"]["calls"] <= 2000
    resumed = command(*words, "--out", tmp_path / "run", "--resume")
    assert resumed.code == 0 and 3000 <= resumed.json["stress"]["calls"] < 3512
    assert command("bundle", tmp_path / "run", cwd=tmp_path).code == 0


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"calls": 0}, "at least 1"),
        ({"calls": "many"}, "Write 5000"),
        ({"duration": -1}, "above 0"),
        ({"cases": ["all_reduce/float32/n=9/op=sum/mode=graph"]}, "its own modes"),
        ({"cases": ["all_reduce/float32/n=9/op=sum/group=tail"]}, "one rank"),
        ({"suite": "quick"}, "draws its own"),
        ({"cases": ["all_reduce/float32/n=9/op=sum/values=special"]}, "Give all_reduce"),
    ],
)
def test_bad_input_is_refused(options, said):
    with pytest.raises(UsageError, match=said):
        stress(backend="gloo", **options)


def test_after_a_case_breaks_the_programs_still_draw_from_those_before_it(sweep):
    cases = ("all_reduce/int32/n=8/op=sum", "broadcast/int8/n=8/root=0", "all_gather.list/int8/n=8")
    result = sweep(cases=cases, stress=Stress(calls=2000), seed=0, inject=("crash@1:only=broadcast",))
    assert result.stress.covered["call:all_reduce"] and not result.stress.covered["call:broadcast"]


def test_a_function_that_declines_one_type_is_still_called_async_in_the_others(sweep, tmp_path):
    text = """
import torch, torch.distributed as dist, collective_truth
def all_reduce(tensor, async_op=False, **options):
    if tensor.dtype == torch.bfloat16:
        raise NotImplementedError
    None if async_op else dist.all_reduce(tensor, **options)
collective_truth.override("all_reduce", all_reduce)
"""
    assert sweep(**SUMS, stress=Stress(calls=1), imports=plugin(tmp_path, text)).verdict == "corrupt"


@pytest.mark.parametrize("returned", ["fresh", "torch.cat(fresh)"])
def test_a_list_of_results_may_be_returned_too(sweep, tmp_path, returned):
    text = f"""
import torch, torch.distributed as dist, collective_truth
def all_gather(outputs, mine, async_op=False, **options):
    dist.all_gather(fresh := [torch.empty_like(each) for each in outputs], mine, **options)
    return {returned}
collective_truth.override("all_gather", all_gather)
"""
    result = sweep(cases=("all_gather.list/int32/n=8",), stress=Stress(calls=1), imports=plugin(tmp_path, text))
    assert (result.verdict, result.doubts) == ("clean", [])


def test_a_rank_that_waits_for_a_slow_group_has_not_hung(sweep, tmp_path):
    calls = [PlannedCall("all_reduce/float32/n=8/op=sum/group=tail")] * 25
    imports = library(tmp_path, when="True", then="time.sleep(0.2)")
    assert scripted(sweep, calls, nproc=3, imports=imports, timeout=4, start_timeout=60).verdict == "clean"
