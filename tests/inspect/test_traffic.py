"""`stress --like`, from each kind of input."""

import json
import pickle
import sys
import tracemalloc

import pytest
import torch
from conftest import command

from collective_truth.errors import UsageError
from collective_truth.inspect.traffic import read_traffic
from collective_truth.plan.model import Stress
from collective_truth.plan.stress import Menu


def line(name, count, dtype=9, op=0, root=0, comm="0xa0", ranks=4, pid=7, more="", host="node", end=""):
    return (
        f"{host}:{pid}:{pid} [0] NCCL INFO {name}: opCount 1f sendbuff 0x7f00 recvbuff (nil) {more}count {count} "
        f"datatype {dtype} op {op} root {root} comm {comm} [nranks={ranks}] stream 0x55{end}\n"
    )


LOG = [
    line("AllGather", 300),
    line("AllGather", 300, pid=8),
    "1: " + line("AllReduce", 64, dtype=7, op=2, comm="0xb0", ranks=2, more="acc (nil) "),
    "node:7:7 [0] NCCL INFO Connected all rings\n",
    line("Broadcast", 5, dtype=4, root=3),
    line("AllReduce", 1, comm="0xc0", ranks=1),
    line("ReduceScatter", 300, dtype=7, comm="0xd0"),
    line("Send", 9, dtype=7, root=1),
]
CASES = [
    "all_gather.single/bfloat16/n=300",
    "all_reduce/float32/n=64/op=max/group=ranks_0_1",
    "broadcast/int64/n=5/root=3",
    "reduce_scatter.single/float32/n=300/op=sum/group=twin",
    "send_recv/float32/n=9/root=1/group=ranks_0_1",
]


def traffic_of(tmp_path, content):
    (path := tmp_path / "job.log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_traffic(path)


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n").replace(" ", "\xa0")])
def test_a_log_gives_one_process_in_order(tmp_path, saved):
    traffic = traffic_of(tmp_path, saved("".join(LOG)))
    assert (traffic.world, traffic.cases(4)) == (4, (CASES, ["a call in a group of one rank communicates nothing"]))
    assert traffic.cases(2)[0][1:3] == ["all_reduce/float32/n=64/op=max/group=twin", "broadcast/int64/n=5/root=1"]


@pytest.mark.parametrize("name", ["mscclpp_ncclAllReduce", "mscclFuncAllReduce"])
def test_calls_that_msccl_carried_are_made_too(tmp_path, name):
    assert traffic_of(tmp_path, line(name, 64) + LOG[0]).cases(4) == (["all_reduce/bfloat16/n=64/op=sum", CASES[0]], [])


DDA = "node:7:7 [0] NCCL INFO AllReduce impl selected: algo DDA-IPC\n"
DDA_KERNEL = (
    "node:7:7 [0] NCCL INFO AllReduce: taking DDA fabric LL path: nRanks=4 nNodes=1 count=8 datatype=7 bytes=32\n"
)
DDA_SET_UP = "node:7:9 [0] NCCL INFO ncclDdaIpcCommInit: scratch 1024 bytes\n"


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (DDA, "AllReduce by DDA"),
        (DDA_KERNEL, "AllReduce by DDA"),
        (DDA_SET_UP + DDA.replace("-IPC", "") + DDA_KERNEL, "AllReduce by DDA"),
        (DDA_SET_UP, "may have taken it with no line"),
        (line("PutSignal", 8), "no PutSignal"),
        (line("HierarchicalAllGather-Inter", 8), "no HierarchicalAllGather-Inter"),
        (line("AllReduce", 8, more="acc 0x7f80 "), "bias"),
        (line("AlltoAllv", 0), "no sizes"),
        (line("AllReduce", 8)[:90] + "\n", "cut short"),
        (line("AllReduce", 8).partition("INFO ")[2], "lost their prefix"),
        (line("Send", 8, root=2, end=" task 0 globalrank 2"), "to itself"),
        (
            "node:7:9 [1] NCCL INFO comm 0xa0 rank 3 nranks 4 cudaDev 0 - Init COMPLETE\n" + line("Recv", 8, root=3),
            "itself",
        ),
    ],
)
def test_each_call_that_cannot_be_made_is_counted_with_its_reason(tmp_path, lines, reason):
    made, (left_out,) = traffic_of(tmp_path, LOG[0] + lines).cases(4)
    assert made == CASES[:1] and reason in left_out


def test_dda_is_no_gap_when_it_was_off_and_an_error_when_it_took_every_call(tmp_path):
    off = "node:7:7 [0] NCCL INFO RCCL_DDA_ENABLE set by environment to 0.\n"
    assert traffic_of(tmp_path, DDA_SET_UP + off + LOG[0]).cases(4) == (CASES[:1], [])
    with pytest.raises(UsageError, match="RCCL_DDA_ENABLE=0"):
        traffic_of(tmp_path, DDA * 3)


def test_a_rank_that_sends_to_every_rank_sends_to_itself_once(tmp_path):
    made, left_out = traffic_of(tmp_path, "".join(line("Send", 8, root=peer) for peer in range(4))).cases(4)
    assert len(made) == 3 and len(left_out) == 1


def test_a_dump_counts_what_cannot_be_made(tmp_path):
    names = ("all_reduce", "send 1->1", "novelty", "all_reduce_barrier")
    entries = [{"profiling_name": f"nccl:{name}", "input_sizes": [[8]], "input_dtypes": ["Float"]} for name in names]
    made, left_out = traffic_of(tmp_path, json.dumps({"entries": [*entries, {"profiling_name": "nccl:reduce"}]})).cases(
        2
    )
    assert made == ["all_reduce/float32/n=8/op=sum"]
    for word, reason in zip(("itself", "novelty", "barrier", "no size"), left_out, strict=True):
        assert word in reason


def test_one_pid_on_two_hosts_is_two_processes_but_output_before_a_hosts_name_makes_none(tmp_path):
    log = [line("AllGather", 300, host=host) for host in ("node-1", "node-11", "4.2it/snode-1", "node-11", "node-1")]
    assert traffic_of(tmp_path, "".join(log)).cases(4) == (CASES[:1] * 3, [])


def test_a_long_log_is_never_held_whole(tmp_path):
    (path := tmp_path / "job.log").write_text(("step 1, loss 2.5" * 60 + "\n") * 40_000 + LOG[0])
    tracemalloc.start()
    try:
        assert read_traffic(path).cases(4) == (CASES[:1], [])
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_programs_keep_the_order_and_fit_in_memory():
    like = ("all_reduce/float32/n=50000000/op=sum", *CASES * 200, "all_reduce/float32/n=50000000/op=max")
    menu = Menu(set(like) - {CASES[2]}, (), Stress(like=like), 4, True)
    programs = [[call.case for call in menu.program("", number)] for number in range(3)]
    assert programs[0] + programs[1] == [case for case in like if case != CASES[2]] and programs[2] == programs[0]


@pytest.mark.parametrize(
    ("content", "said"),
    [(pickle.dumps({}), "pickle"), ("", "no call"), ('{"entries": 3}', "flight recorder"), ('{"a": 1}', "no call")],
)
def test_bad_input(tmp_path, content, said):
    with pytest.raises(UsageError, match=said):
        traffic_of(tmp_path, content)


DUMPS = """
import os, torch, torch.distributed as dist
rank = int(os.fork() == 0)
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
dist.all_reduce(torch.ones(3, 5))
dist.barrier()
dist.all_gather([torch.ones(7).long() for _ in range(2)], torch.ones(7).long())
dist.broadcast(torch.ones(9).half(), 0, dist.new_group())
if rank == 0:
    open("dump.json", "wb").write(torch._C._distributed_c10d._dump_fr_trace_json())
dist.barrier()
os._exit(0)
"""


@pytest.mark.skipif(not hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"), reason="Gloo has no recorder here")
def test_a_real_flight_recorders_dump(tmp_path):
    command("-c", DUMPS, prefix=[sys.executable], cwd=tmp_path, env={"TORCH_FR_BUFFER_SIZE": "100"})
    assert read_traffic(tmp_path / "dump.json").cases(2)[0] == [
        "all_reduce/float32/n=15/op=sum",
        "all_gather.list/int64/n=7",
        "broadcast/float16/n=9/root=0/group=twin",
    ]
    inspected = command("inspect", "dump.json", cwd=tmp_path)
    assert inspected.code == 2 and "stress --like" in inspected.err


def test_a_fault_in_the_jobs_calls_is_found_and_shrunk(tmp_path):
    log = [line("AllReduce", 300_000, 7, ranks=3), line("AllReduce", 64, 7, comm="0xb", ranks=2), line("Reduce", 1, 12)]
    (tmp_path / "job.log").write_text("".join(log[:2]) + log[2].replace("nranks=4", "nranks=3"))
    like = ["stress", "--like=job.log", "--backend=gloo", "--calls=100"]
    ran = command(*like, "--inject=bitflip@1:nth=20", "--out=run", "--format=json", cwd=tmp_path)
    assert ran.code == 1 and ran.json["nproc"] == 3 and ran.json["findings"][0]["place"], ran.err
    stress = json.loads((tmp_path / "run/plan.json").read_text())["plan"]["arms"][0]["stress"]
    assert len(stress["like"]) == 2 and stress["left_out"] == ["stress has no reduce of type 12"]
    assert "1 of the job's calls: stress has no reduce" in command("report", "run", "--verbose", cwd=tmp_path).out
    assert command(*like, "--dtype=half", cwd=tmp_path).code == 2
