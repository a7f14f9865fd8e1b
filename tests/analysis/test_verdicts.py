"""What may and may not be called clean or corrupt, on real Gloo."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from conftest import plugin

from collective_truth import load
from collective_truth.analysis.summaries import case_outcomes
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import Case, parse_case
from collective_truth.plan.collectives import ALL, COLLECTIVES, Piece
from collective_truth.plan.model import Arm
from collective_truth.plan.request import Request
from collective_truth.report.coverage import not_tested
from collective_truth.report.run import headline
from collective_truth.report.words import library

GATHER, BROADCAST = "all_gather.list/float32/n=64", "broadcast/float32/n=64/root=0"


@pytest.mark.parametrize(("dtype", "op"), [("int32", "max"), ("float32", "min"), ("uint8", "bor"), ("int64", "band")])
@pytest.mark.parametrize("world", [2, 3, 8])
def test_in_as_many_trials_as_ranks_every_rank_decides_every_position(dtype, op, world):
    deciders = []
    for trial in range(world):
        truth = Truth(f"7/arm/{trial}", Case("all_reduce", dtype, 257, op), world)
        *shares, result = (truth.elements.decode(truth.message(Piece(r, ALL, 257)).tile) for r in (*range(world), ALL))
        deciders.append(np.argmax(np.array(shares) == result, axis=0))
    assert (np.sort(deciders, axis=0) == np.arange(world)[:, None]).all()


def test_one_ranks_lost_element_of_a_max_is_found(sweep, tmp_path):
    text = """
import torch, torch.distributed as dist, collective_truth
def all_reduce(tensor, **options):
    if dist.get_rank() == 1:
        tensor[-1] = False if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).min
    dist.all_reduce(tensor, **options)
collective_truth.override("all_reduce", all_reduce)
"""
    cases = ("all_reduce/int32/n=257/op=max", "all_reduce/bool/n=37/op=max")
    result = sweep(repeats=6, cases=cases, imports=plugin(tmp_path, text))
    assert {finding.case for finding in result.findings} == set(cases)


def test_the_seed_chooses_which_call_goes_first():
    plans = [Request(seed=seed).resolve("gloo", "cpu", 2) for seed in range(len(COLLECTIVES))]
    assert {parse_case(plan.cases[plan.order(0)[0]]).call for plan in plans} == set(COLLECTIVES)


WORKS_ONCE = """
import torch.distributed as dist, collective_truth
real, calls = dist.all_gather, []
def all_gather(*args, **kwargs):
    calls.append(1)
    if len(calls) > 1:
        raise NotImplementedError("out of handles")
    return real(*args, **kwargs)
"""


def test_a_built_in_backend_cannot_refuse_with_an_unknown_message(sweep, tmp_path):
    imports = plugin(tmp_path, WORKS_ONCE + "dist.all_gather = all_gather")
    result = sweep(cases=(GATHER, "all_gather.list/int8/n=1"), imports=imports)
    assert (result.verdict, result.trials[0].outcome) == ("inconclusive", "error")


def test_a_function_that_declines_most_cases_is_named_in_the_headline(sweep, tmp_path):
    imports = plugin(tmp_path, WORKS_ONCE + "collective_truth.override('all_gather', all_gather)")
    result = sweep(suite="upstream", rotate=False, imports=imports)
    assert result.verdict == "clean" and headline(result).endswith("all_gather was checked in only 1 of 12 cases")


def test_a_case_refused_in_one_trial_and_checked_in_another_is_an_error(sweep, tmp_path):
    imports = plugin(tmp_path, WORKS_ONCE + "collective_truth.override('all_gather', all_gather)")
    result = sweep(repeats=2, cases=(GATHER, "all_gather.uneven/int8/n=1"), required=(), imports=imports)
    assert result.verdict == "inconclusive" and [broken.case for broken in result.breaks] == [GATHER]


def test_a_call_that_was_just_made_cannot_be_refused(sweep, tmp_path):
    imports = plugin(tmp_path, WORKS_ONCE + "collective_truth.override('all_gather', all_gather)")
    result = sweep(cases=("all_gather.list/bool/n=1", BROADCAST), rotate=False, required=(), imports=imports)
    assert list(case_outcomes(result).values()) == ["broke", "pass"]


SWALLOWS = """
import contextlib, os, time, torch.distributed as dist, collective_truth
def broadcast(tensor, *args, **kwargs):
    if dist.get_rank() == 0:
        {failure}
    with contextlib.suppress(RuntimeError):  # as a library does that aborts when its peer has gone
        dist.broadcast(tensor, *args, **kwargs)
collective_truth.override("broadcast", broadcast)
"""


@pytest.mark.parametrize("failure", ["raise RuntimeError('boom')", "os._exit(9)", "time.sleep(600)"])
def test_a_wrong_output_is_no_corruption_where_a_peer_failed_in_that_call(sweep, tmp_path, failure):
    imports, arms = plugin(tmp_path, SWALLOWS.format(failure=failure)), (Arm("a", 1, case_timeout=2),)
    result = sweep(cases=(BROADCAST, GATHER), arms=arms, imports=imports)
    assert (result.verdict, result.findings) == ("inconclusive", [])
    assert case_outcomes(result) == {BROADCAST: "broke", GATHER: "pass"}


def test_a_wrong_output_stays_where_the_peer_failed_only_later(sweep):
    faults = ("bitflip@1:only=all_gather", "crash@0:only=broadcast")
    result = sweep(cases=(GATHER, BROADCAST), rotate=False, inject=faults)
    assert result.verdict == "corrupt" and {finding.case for finding in result.findings} == {GATHER}


def test_a_rank_that_is_still_starting_when_another_fails_does_not_end_the_trial(sweep, tmp_path):
    text = """
import os, time, torch.distributed as dist, collective_truth
from collective_truth.records.trial import Order
start = dist.init_process_group
def slow_start(*args, **kwargs):
    # Marked beforehand: rank 0 may fail so soon that the start itself raises here.
    if first := kwargs["rank"] == 1 and not os.path.exists(marker := __file__ + ".once"):
        open(marker, "w").close()
    start(*args, **kwargs)
    time.sleep(600 if first else 0)
def boom(*args, **kwargs):
    raise RuntimeError("boom")
dist.init_process_group = slow_start
collective_truth.override("broadcast", boom)
"""
    result = sweep(cases=(BROADCAST, GATHER), rotate=False, imports=plugin(tmp_path, text))
    assert case_outcomes(result) == {BROADCAST: "broke", GATHER: "pass"}


def test_a_line_that_looks_like_our_heading_is_only_a_line(sweep, tmp_path):
    text = "print('#### collective-truth launch=9.9 stream=output\\nafter it')"
    result = sweep(cases=(GATHER,), imports=plugin(tmp_path, text))
    assert (result.verdict, result.doubts) == ("clean", [])


def test_a_preload_that_never_loaded_is_not_clean(sweep, tmp_path):
    (tmp_path / "text.so").write_text("no library")
    arms = (Arm("a", 1, {"LD_PRELOAD": str(tmp_path / "text.so")}), Arm("b", 1))
    result = sweep(cases=(GATHER,), arms=arms)
    assert [trial.outcome for trial in result.trials] == ["error", "pass"]
    assert "text.so, which did not load" in result.breaks[0].message


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_preload_is_hashed_whatever_its_name(sweep, tmp_path):
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "mine.so"], input=b"int x;", check=True)
    arms = (Arm("a", 1, {"LD_PRELOAD": "mine.so", "LD_LIBRARY_PATH": str(tmp_path)}),)
    result = sweep(cases=(GATHER,), arms=arms)
    hashes = [digest for path, digest in result.trials[0].software[0].libraries.items() if "mine.so" in path]
    assert result.verdict == "clean" and list(map(len, hashes)) == [64]


def test_the_headlines_bound_is_the_weakest_arms(sweep):
    result = sweep(cases=(GATHER,), repeats=None, arms=(Arm("a", 4), Arm("b", 2)))
    assert result.bound == result.arms[1].bound and "still allows 78% to fail in one arm" in headline(result)


def test_every_version_and_transport_that_ran_is_named(sweep):
    result = sweep(cases=(GATHER,), arms=(Arm("a", 1), Arm("b", 1)))
    result.plan, result.shared_device = replace(result.plan, backend="nccl"), True
    for arm, version, transport in zip(result.arms, ("2.28.9", "2.32.7"), ("NET/Socket", "P2P"), strict=True):
        seen = replace(arm.observed, library="NCCL", version=version, transports=(transport,))
        arm.observed = arm.trials[0].observed = seen
    assert library(result) == "NCCL 2.28.9 and NCCL 2.32.7"
    assert next(not_tested(result)) == "Transports that no log shows: shared memory. Ranks shared a GPU."


def test_what_was_not_tested_comes_from_the_cases_that_ran(sweep):
    cases = (BROADCAST, f"{GATHER}/mode=late", f"{GATHER}/mode=graph", "all_gather.list/float8_e5m2/n=1")
    said = "\n".join(not_tested(sweep(nproc=3, cases=cases)))
    for words in (
        "Roots: ranks 1, 2.",
        "subgroups",
        "side streams, graphs.",
        "all_gather.single",
        "e4m3fn, float8_e5m2.",
    ):
        assert words in said
    assert "in flight" not in said


@pytest.mark.parametrize(("fault", "verdict"), [("bitflip", "corrupt"), ("unwritten", "inconclusive")])
def test_a_wrong_output_in_a_call_that_was_interrupted_is_never_forgotten(sweep, copy_of, fault, verdict):
    folder = copy_of(sweep(cases=("all_gather.list/float32/n=8",), inject=(f"{fault}@0",)).path)
    path = folder / "ranks/0001.jsonl"
    records = [json.loads(line) for line in path.read_text().splitlines()]
    next(record for record in records if record["type"] == "end").update({"outcome": "interrupted", "pass": []})
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    result = load(folder)
    assert result.verdict == verdict and any("as the run was cut off" in d for d in result.doubts) == (
        verdict != "corrupt"
    )
