"""The Python interface."""

import json
import socket

import pytest
from conftest import TORCHRUN, command

import collective_truth

JOB = """
import json, random, sys
import numpy, torch, torch.distributed as dist
import collective_truth

def states():
    return random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

def outcome(*args, **kwargs):
    try:
        return collective_truth.check(*args, **kwargs).verdict
    except (collective_truth.CorruptionError, collective_truth.InconclusiveError) as error:
        return [type(error).__name__, str(error), sorted({finding.rank for finding in error.check.findings})]

def lossy(tensor, **options):
    if tensor.dtype == torch.float32:
        tensor.copy_(tensor.bfloat16())
    return dist.all_reduce(tensor, **options)

calls = []

def failing(tensor, **options):
    dist.all_reduce(tensor, **options)
    if dist.get_rank() == 2 and len(tensor) == 64 and (calls.append(1) or len(calls) == 2):  # in the last call
        raise RuntimeError("boom")

dist.init_process_group("gloo")
before, pair = states(), dist.new_group([1, 2])
seen = {"clean": outcome(), "again": outcome(), "injected": outcome(inject=["bitflip@1"])}
seen["lossy"] = outcome(functions={"all_reduce": lossy})
seen["failing"] = outcome(functions={"all_reduce": failing}, counts=[64], dtypes=["int8"], suite="upstream")
seen["idle"] = outcome(functions={"all_reduce": lossy}, collectives="broadcast", inject="avg-as-sum@1")
seen["pair"] = outcome(pair, inject=["zeroed@2"]) if dist.get_rank() else None
blamed = []
for asked in ({}, {"collectives": "all_reduce", "suite": "upstream"}):
    try:
        collective_truth.check(inject=["bad-sender@2"], **asked)
    except collective_truth.CorruptionError as error:
        suspects = error.check.suspects
        blamed.append([str(error)[:22], [[each.sender, each.receiver] for each in suspects.named], suspects.hosts])
seen["blamed"] = blamed
seen["state_kept"] = states() == before
dist.all_reduce(total := torch.ones(1))
json.dump({**seen, "job_goes_on": total.item()}, open(f"{sys.argv[1]}/{dist.get_rank()}.json", "w"))
dist.destroy_process_group()
"""


def test_check_ends_alike_on_every_rank_and_leaves_the_job_alone(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    ran = command("--standalone", "--nproc-per-node=3", tmp_path / "job.py", tmp_path, prefix=TORCHRUN)
    assert ran.code == 0, ran.err
    zero, one, two = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3))
    assert one == two and zero == {**one, "pair": None}
    assert (one["clean"], one["again"], one["state_kept"], one["job_goes_on"]) == ("clean", "clean", True, 3)
    assert one["injected"][::2] == ["CorruptionError", [1]] and one["pair"][::2] == ["CorruptionError", [2]]
    assert one["blamed"] == [["suspect: sender rank 2", [[2, None]], [socket.gethostname()]]] * 2
    assert one["lossy"][::2] == ["CorruptionError", [0, 1, 2]]
    assert one["idle"] == ["InconclusiveError", "no case of all_reduce was checked", []]
    assert one["failing"] == ["InconclusiveError", "rank 2: RuntimeError: boom", []]


def test_load_gives_frames(corrupt_run, clean_run):
    result = collective_truth.load(str(corrupt_run))
    assert result.frame().loc[0, ["arm", "trials", "wrong"]].tolist() == ["default", 2, 2]
    assert result.frame("findings").groupby("rank").size().to_dict() == {1: 48}
    assert result.frame("trials").outcome.tolist() == ["wrong"] * 2 and len(result.frame("cases")) == 24
    assert collective_truth.load(clean_run).frame("findings").empty


def test_bad_input_raises_before_anything_starts(tmp_path):
    with pytest.raises(collective_truth.UsageError, match="Did you mean 'all_reduce'"):
        collective_truth.run(collectives="allreduce", backend="gloo", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
