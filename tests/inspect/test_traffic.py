"""`stress --like`, from each kind of input."""

import json
import pickle
import sys

import pytest
import torch
from conftest import command

from collective_truth.errors import UsageError
from collective_truth.inspect.traffic import read_traffic
from collective_truth.plan.model import Stress
from collective_truth.plan.stress import Menu


def line(name, count, dtype=9, op=0, root=0, comm="0xa0", ranks=4, pid=7, more=""):
    return (
        f"node:{pid}:{pid} [0] NCCL INFO {name}: opCount 1f sendbuff 0x7f00 recvbuff (nil) {more}count {count} "
        f"datatype {dtype} op {op} root {root} comm {comm} [nranks={ranks}] stream 0x55\n"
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
    assert (traffic.world, traffic.cases(4)) == (4, (CASES, []))
    assert traffic.cases(2)[0][1:3] == ["all_reduce/float32/n=64/op=max/group=twin", "broadcast/int64/n=5/root=1"]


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


def test_a_fault_in_the_jobs_calls_is_found_and_shrunk(tmp_path):
    log = [line("AllReduce", 300_000, 7, ranks=3), line("AllReduce", 64, 7, comm="0xb", ranks=2), line("Reduce", 1, 12)]
    (tmp_path / "job.log").write_text("".join(log[:2]) + log[2].replace("nranks=4", "nranks=3"))
    like = ["stress", "--like=job.log", "--backend=gloo", "--calls=100"]
    ran = command(*like, "--inject=bitflip@1:nth=20", "--out=run", "--format=json", cwd=tmp_path)
    assert ran.code == 1 and ran.json["nproc"] == 3 and ran.json["findings"][0]["place"], ran.err
    stress = json.loads((tmp_path / "run/plan.json").read_text())["plan"]["arms"][0]["stress"]
    assert len(stress["like"]) == 2 and stress["left_out"] == ["stress has no reduce of type 12"]
    assert command(*like, "--dtype=half", cwd=tmp_path).code == 2
