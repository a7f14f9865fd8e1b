"""check() never leaves a job with calls that pair wrongly, and its control is exact."""

import json

import pytest
from conftest import TORCHRUN, command

JOB = """
import json, os, sys, time
import torch, torch.distributed as dist
import collective_truth

dist.init_process_group("gloo")
rank, store, seen = dist.get_rank(), dist.distributed_c10d._get_default_store(), {}

def meet(name):
    store.set(f"{name}{rank}", "")
    store.wait([f"{name}0", f"{name}1"])

def attempt(name, skip=False, **options):
    group = dist.new_group()
    try:
        verdict = None if skip else collective_truth.check(group, raises=False, **options).verdict
    except (collective_truth.InconclusiveError, collective_truth.CorruptionError) as error:
        verdict = type(error).__name__
    try:
        dist.all_reduce(total := torch.ones(33), group=group)
        seen[name] = verdict, total[0].item()
    except RuntimeError:
        seen[name] = verdict, "raised"
    meet(name)

calls = []

def damages_the_control(tensor, **options):
    dist.all_reduce(tensor, **options)
    calls.append(1)
    if len(calls) == 2:
        tensor[-1] += 64

def raises_afterwards(tensor, **options):
    dist.all_reduce(tensor, **options)
    if rank:
        raise RuntimeError("boom")
    tensor += 1

def raises_first(tensor, **options):
    if rank:
        raise RuntimeError("boom")
    dist.all_reduce(tensor, **options)

attempt("control", functions={"all_reduce": damages_the_control}, suite="upstream", dtypes=["int32"], counts=[33])
attempt("afterwards", functions={"all_reduce": raises_afterwards})
attempt("first", functions={"all_reduce": raises_first}, timeout=4)
attempt("refusal", inject=["lone-refusal@1"], timeout=4)
attempt("absent", skip=rank == 1, timeout=1)

keys = []
for turn in range(3):
    collective_truth.check()
    dist.barrier()
    keys.append(store.num_keys())
    dist.barrier()
seen["keys"] = keys[2] - keys[1]
json.dump(seen, open(f"{sys.argv[1]}/{rank}.json", "w"))
os._exit(0)
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    (folder / "job.py").write_text(JOB)
    ran = command("--standalone", "--nproc-per-node=2", folder / "job.py", folder, prefix=TORCHRUN)
    assert ran.code == 0, ran.err
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {name: [own[name] for own in ranks] for name in ranks[0]}


def test_real_damage_to_the_controls_element_is_corrupt(seen):
    assert seen["control"] == [["corrupt", 2]] * 2


def test_a_wrong_output_is_no_corruption_where_a_peer_raised_and_the_job_goes_on(seen):
    assert seen["afterwards"] == [["inconclusive", 2]] * 2


@pytest.mark.parametrize("how", ["first", "refusal"])
def test_ranks_that_are_out_of_step_all_raise_and_get_no_garbage(seen, how):
    assert seen[how] == [["InconclusiveError", "raised"]] * 2


def test_nothing_is_called_unless_every_rank_has_come(seen):
    assert seen["absent"] == [["inconclusive", 2], [None, 2]]


def test_no_store_key_is_left_behind(seen):
    assert seen["keys"] == [0, 0]
