"""The paths by which RCCL bypasses the ring. No RCCL runs here: the lines follow the formats in its source."""

from dataclasses import replace

import pytest
from conftest import ROOT, plugin

from collective_truth import load
from collective_truth.analysis.blame import blame
from collective_truth.analysis.effects import describe_effects, paths_not_taken
from collective_truth.analysis.result import ArmResult, Trial
from collective_truth.backends.nccl import NCCL, RCCL
from collective_truth.conductor.routing import Routing
from collective_truth.inspect.verdict import as_text as inspection_text
from collective_truth.inspect.verdict import inspect_text
from collective_truth.machine.settings import arm_variables
from collective_truth.narrow.doctor import Diagnosis
from collective_truth.narrow.doctor_pages import doctor_brief, doctor_document
from collective_truth.plan.files import load_request
from collective_truth.plan.model import Arm, Stress
from collective_truth.plan.request import Request
from collective_truth.records.trial import Build
from collective_truth.report.document import as_text
from collective_truth.report.run import run_document


def log(*messages):
    return "".join(f"node:7:7 [0] NCCL INFO {message}\n" for message in messages)


def call(name, count=4096):
    return (
        f"{name}: opCount 0 sendbuff 0x70 recvbuff 0x70 count {count} datatype 9 op 0 root 0 comm 0xa0 [nranks=8] "
        "stream 0xb0"
    )


def start(version="2.30.7"):
    return log(f"RCCL version : {version}-HEAD:abcdef0", "comm:0xa0, nRanks:8, nNodes:1, coll channels:8 collnet")


RING = log("Broadcast: 64 Bytes -> Algo RING proto LL channel{Lo..Hi}={0..0}")
DDA = log("AllReduce impl selected: algo DDA-IPC")
DDA_SET_UP = log("ncclDdaIpcCommInit: scratch 1024 bytes, IpcGpuBarrier nBlocks=24")
FABRIC = log(
    "AllGather impl selected: algo DDA",
    "AllGather: taking DDA fabric LL128 path: nRanks=4 nNodes=1 sendcount=8 datatype=7 totalBytes=128",
)


@pytest.mark.parametrize(
    ("lines", "shown"),
    [
        (DDA, "AllReduce DDA: sizes not in the log"),
        (FABRIC, "AllGather DDA LL128: 128 bytes"),
        (log("AllGather impl selected: algo Direct"), "AllGather DIRECT: sizes not in the log"),
        (log("RCCL DIRECT ALLGATHER count = 8, msgSize = 256, comm = 0xa0"), "AllGather DIRECT: 256 bytes"),
        (log("RCCL DIRECT REDUCE-SCATTER recvcount=8 msgSize=512 rank=0"), "ReduceScatter DIRECT: 512 bytes"),
        (log(call("mscclFuncAllReduce") + " task 0 globalrank 3"), "AllReduce MSCCL: 8192 bytes"),
        (log(call("mscclpp_ncclAllGather", 16)), "AllGather MSCCL++: 256 bytes"),
    ],
)
def test_inspect_shows_each_path(lines, shown):
    inspection = inspect_text(lines)
    assert inspection.observed.library == "RCCL" and len(inspection.observed.tuning) == 1
    assert shown in inspection_text(inspection)


def test_a_path_that_was_refused_or_only_intended_is_not_shown():
    lines = log("RCCL DIRECT ALLGATHER has been disabled.", "AllReduce impl selected: algo SYM", call("AllReduce"))
    assert RCCL.read_log(lines).tuning == ()


@pytest.mark.parametrize("line", [call("AllReduce") + " task 0 globalrank 3", "## [1.5] [00:00] 000001 KL HWID 4200"])
def test_lines_that_only_rccl_writes(line):
    assert inspect_text(log(line)).observed.library == "RCCL"


def notes(backend, *runs):
    arms = [ArmResult(arm, 1, [Trial(arm.name, 0, "pass", observed=backend.read_log(text))]) for arm, text in runs]
    describe_effects(backend, arms)
    return ["; ".join(arm.notes) for arm in arms]


def dda_notes(default, switched):
    off = Arm("off", 1, {"RCCL_DDA_ENABLE": "0"})
    return notes(RCCL, (Arm("default", 1), start() + RING + default), (off, start() + RING + switched))


def test_a_switch_is_judged_only_by_what_the_logs_show():
    assert dda_notes(DDA_SET_UP, DDA_SET_UP) == [
        "RCCL set up DDA, but the log does not show which calls took it, if any",
        "no log can confirm the effect of RCCL_DDA_ENABLE",
    ]
    assert dda_notes(DDA, "") == ["some calls bypassed the ring and the tree, by DDA", ""]
    assert "it asked for RCCL_DDA_ENABLE=0, but DDA was used" in dda_notes(DDA, DDA)[1]


def test_a_protocol_is_judged_only_where_the_log_gives_protocols():
    forced = Arm("forced", 1, {"NCCL_PROTO": "LL"})
    assert (
        notes(RCCL, (Arm("default", 1), start()), (forced, start()))[1] == "no log can confirm the effect of NCCL_PROTO"
    )
    assert "but DDA was used for AllReduce" in notes(RCCL, (forced, start() + RING + DDA))[0]


@pytest.mark.parametrize("stress", [None, Stress(seconds=1)])
def test_rccl_is_asked_for_the_lines_that_show_its_paths(stress):
    assert "COLL" in arm_variables(RCCL, Arm("a", 1, stress=stress), {})["NCCL_DEBUG_SUBSYS"]
    assert "COLL" not in arm_variables(NCCL, Arm("a", 1, stress=stress), {})["NCCL_DEBUG_SUBSYS"]


@pytest.mark.parametrize("name", ["no-dda", "no-direct", "no-msccl", "no-mscclpp", "ring"])
def test_doctor_tries_each_switch_that_the_plan_has_an_arm_for(name):
    assert load_request("rccl", Request()).resolve("rccl", "cuda", 8).arm(name).env in RCCL.safe_switches


def with_log(result, text, nproc=8):
    """Returns a real run's result as it would be had the library written that log."""
    for arm in result.arms:
        for trial in arm.trials:
            trial.observed = RCCL.read_log(text)
    describe_effects(RCCL, result.arms)
    return replace(result, plan=replace(result.plan, nproc=nproc))


def pages(result):
    """The full report and doctor's page, each on one line."""
    documents = run_document(result), doctor_document(Diagnosis.of([result]))
    return [" ".join(as_text(document).split()) for document in documents]


def test_reports_show_the_paths_that_were_taken_and_those_that_were_not(clean_run):
    for page in pages(with_log(load(clean_run), start() + DDA)):
        assert "AllReduce ? DDA" in page
        assert "RCCL's own paths that no log shows: DIRECT, MSCCL, MSCCL++." in page


@pytest.mark.parametrize(
    ("version", "count", "known"), [("2.20.5", 12_288, True), ("2.20.5", 12_800, False), ("2.21.5", 4096, False)]
)
def test_calls_on_the_one_pass_path_are_told_of_with_the_workaround(clean_run, version, count, known):
    result = with_log(load(clean_run), start(version) + log(call("mscclFuncAllReduce", count)))
    assert result.verdict == "clean"
    for page in (*pages(result), str(doctor_brief(Diagnosis.of([result])))):
        assert ("RCCL_MSCCL_ENABLE=0 avoids it" in page) == known


OWN_ORDER = """
import torch, torch.distributed as dist
from collective_truth import override

def one_pass(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
    if op != dist.ReduceOp.SUM or async_op:
        raise NotImplementedError
    shares = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(shares, tensor, group)
    me = dist.get_rank(group)
    tensor.copy_(sum(shares[me:] + shares[:me]))

override("all_reduce", one_pass)
"""


def test_ranks_that_sum_in_their_own_order_are_no_finding_and_link_to_the_known_fault(sweep, tmp_path):
    cases = ("all_reduce/float32/n=4096/op=sum", "all_reduce/float32/n=4096/op=sum/values=full_range")
    result = sweep(3, cases=cases, imports=plugin(tmp_path, OWN_ORDER))
    assert result.verdict == "clean" and not result.suspects.named
    report = pages(with_log(result, start("2.18.6")))[0]
    assert "ranks differ in 1 of 1 sums" in report and "rccl/pull/1375" in report
    assert "1375" not in pages(with_log(result, start("2.22.3")))[0]


def test_the_known_fault_needs_its_library_release_ranks_collective_and_size():
    from collective_truth.analysis.known_bugs import known_rounding_difference

    facts = ["RCCL", "2.20.5", 8, "all_reduce", 25_599]
    assert known_rounding_difference(*facts).workaround == "RCCL_MSCCL_ENABLE=0"
    for place, other in enumerate(["NCCL", "2.18.6", 2, "reduce", 25_600]):
        assert known_rounding_difference(*facts[:place], other, *facts[place + 1 :]) is None


def missed_paths(memory, env, text):
    arm = Arm("a", 1, env, route="c", memory=memory)
    trial = Trial("a", 0, "pass", passed=1, observed=NCCL.read_log(text))
    result = replace(load(ROOT / "logs" / "nccl-c"), arms=[ArmResult(arm, 1, [trial], observed=trial.observed)])
    return "".join(paths_not_taken(result))


def test_nccl_2_28_shows_its_copy_engines_by_setting_them_up():
    def missed(version, *more):
        symmetric = "AllReduce [Symmetric]: 64 Bytes -> Kernel Any nchannels 1"
        return missed_paths(
            "symmetric", {"NCCL_CTA_POLICY": "2"}, log(f"NCCL version {version}+cuda13.0", symmetric, *more)
        )

    assert not missed("2.28.9", "Init CE, rank 0 baseUCSymReadyPtr 0x70")
    assert "copy engines" in missed("2.28.9")
    assert "copy engines" in missed("2.30.7", "Init CE, rank 0 baseUCSymReadyPtr 0x70")
    assert missed("2.27.7").endswith("They need NCCL 2.28")


@pytest.mark.parametrize(
    ("memory", "name"), [("registered", "NCCL_LOCAL_REGISTER"), ("symmetric", "NCCL_CUMEM_ENABLE")]
)
def test_rccl_is_told_to_use_the_memory_and_a_miss_says_why(memory, name):
    def fitted(backend, env):
        routing = Routing.__new__(Routing)
        routing.build, routing._sharers = lambda arm: Build(backend, (2, 30, 7), ""), 1
        return routing.fitted(Arm("a", 1, env, route="c", memory=memory)).env

    assert (fitted("rccl", {}), fitted("rccl", {name: "0"}), fitted("nccl", {})) == ({name: "1"}, {name: "0"}, {})
    assert missed_paths(memory, {}, start()).endswith(f"RCCL needs {name}=1 for that")


def test_the_switch_for_a_kind_of_memory_does_not_keep_its_arm_from_being_compared(sweep, host_library):
    arms = tuple(
        Arm(memory, 1, route="c", library=host_library(), memory=memory) for memory in ("default", "symmetric")
    )
    result = sweep(cases=("all_gather.single/float32/n=64",), arms=(arms[0], replace(arms[1], inject=("bitflip@1",))))
    result.arms[1].arm = replace(arms[1], backend="rccl", env={"NCCL_CUMEM_ENABLE": "1"})
    assert "wrong on symmetric memory" in blame(result)[0].sentence


LOGS_ALL_ALONG = """
import os, torch
from collective_truth.worker.stream import Stream

torch.version.hip = "7.0"
check, files = Stream.check, []

def log_and_check(*arguments):
    if not files:
        files.append(open(os.environ["NCCL_DEBUG_FILE"], "a"))
    print("node:7:7 [0] NCCL INFO pre-adjustment threadThreshold:16 nBytes:4 nc:2", file=files[0], flush=True)
    return check(*arguments)

Stream.check = log_and_check
"""


def test_on_rocm_the_log_of_stress_ends_after_its_first_program(sweep, host_library, tmp_path):
    arm = Arm("a", 1, stress=Stress(programs=4, counts=(5,)), route="c", library=host_library(), process="node")
    result = sweep(cases=("all_reduce/float32/n=5/op=sum",), arms=(arm,), imports=plugin(tmp_path, LOGS_ALL_ALONG))
    assert (result.verdict, result.stress.programs) == ("clean", 4)
    assert (result.path / "ranks/0000.log").read_text().count("pre-adjustment") == 1
