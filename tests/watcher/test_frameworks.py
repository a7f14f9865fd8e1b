"""The scenes of `framework_scenes.py`. Each runs in a default group of its own, and so is judged on its own."""

import sys
from pathlib import Path

import framework_scenes
import pytest
import torch
from conftest import command

import collective_truth
from collective_truth.analysis.verdict import judge
from collective_truth.evidence.reader import read_runs
from collective_truth.records.watch import Watched
from collective_truth.report.formats import BRIEF, FORMATS

EXPECTED = {
    "wrong_overflow_flag_lost": ("corrupt", "ranks 0, 1 on"),
    "wrong_largest_gradient": ("corrupt", "a result that the inputs cannot give"),
    "wrong_in_gathers_of_which_only_the_last_is_waited_for": ("inconclusive", "only 20 of 40 calls"),
    "wrong_initial_weights_on_the_root": ("corrupt", "changed the data that rank 1"),
    "wrong_shard_after_its_gather": ("corrupt", "changed the data that rank 0"),
    "wrong_in_its_own_all_reduce_for_inference": ("inconclusive", "used DeepSpeed's own all-reduce"),
    "wrong_in_every_async_collective": ("corrupt", "wrong data in 9 of 9"),
    "wrong_in_steps_that_overflow": ("inconclusive", "only 15 of 20 calls"),
    "wrong_bucket_while_the_next_is_filled": ("inconclusive", "another view of it"),
    "wrong_bfloat16_share_in_a_wide_group": ("inconclusive", "on at least one group: all_reduce bfloat16 sum"),
    "wrong_coalesced_buckets": ("corrupt", "all_reduce number 2"),
    "wrong_activation_after_its_send": ("corrupt", "changed the data that rank 0"),
    "wrong_in_the_embedding_group": ("inconclusive", "no call was checked in full on group 1 (ranks 0, 1)"),
    "wrong_in_one_large_call_among_small_ones": ("inconclusive", "40 of 41 calls and 0% of the data"),
    "wrong_in_an_experts_own_all_to_all": ("inconclusive", "ranks 0, 1 loaded DeepEP's"),
    "wrong_maximum_of_the_logits": ("inconclusive", "all_reduce float32 max"),
    "wrong_tokens_from_the_dispatcher": ("corrupt", "from those that rank 0 sent"),
    "wrong_in_the_last_of_a_bucket": ("corrupt", "all_reduce number 2"),
    "wrong_on_a_replica_group_that_skips_the_dispatcher": ("inconclusive", "backend directly"),
    "wrong_on_a_replica_group_written_in_python": ("inconclusive", "written in Python"),
    "wrong_in_a_group_that_numbers_its_ranks_from_0": ("corrupt", "different bits from those that rank 2 sent"),
    "wrong_on_a_gpu_group_that_torch_never_calls": ("inconclusive", "group tensor-parallel, which is for GPUs"),
    "wrong_on_a_rank_that_makes_no_call": ("inconclusive", "no call of ranks 2, 3 was checked"),
    "healthy_gathers_of_which_only_the_last_is_waited_for": ("inconclusive", "only 1 of 4 calls"),
    "healthy_parameter_partitioned_before_the_wait": ("inconclusive", "pointed it at other memory"),
    "healthy_weights_transposed_on_one_rank": ("inconclusive", "different memory layouts"),
    "healthy_storage_shrunk_before_the_wait": ("inconclusive", "freed a tensor"),
    "healthy_lists_of_tensors": ("clean", "2 calls not checked: they passed a list"),
    "healthy_message_used_after_a_barrier": ("inconclusive", "could tell that the call had ended"),
    "healthy_functional_result_used_after_a_barrier": ("inconclusive", "could tell that the call had ended"),
    "healthy_result_used_after_the_future_of_a_barrier": ("inconclusive", "could tell that the call had ended"),
    "healthy_gather_into_scratch": ("inconclusive", "overlap in memory"),
}
"""The verdict, and words of the short report. Every other scene is healthy and clean."""
CLEAN_ON_SOME_RELEASES = ("healthy_splits_that_torch_refuses", "healthy_input_reused_after_a_barrier")
"""Releases of Gloo differ in how much of these calls they leave to the wait."""

SCENES = [name for name in vars(framework_scenes) if name.startswith(("wrong_", "healthy_"))]
NEED_A_NEWER_TORCH = {
    "wrong_on_a_gpu_group_that_torch_never_calls": "2.6",
    "healthy_calls_that_are_only_timed": "2.8",
    "healthy_plain_call_that_compiled_code_waits_for": "2.6",
    "healthy_default_group_set_directly": "2.8",
}
SCENES = [name for name in SCENES if torch.__version__ >= NEED_A_NEWER_TORCH.get(name, "2.4")]


def ranks_of(name):
    return 4 if "four ranks" in (getattr(framework_scenes, name).__doc__ or "") else 2


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Each scene's result, as if the job had run no other."""
    found = {}
    for ranks in (2, 4):
        folder = tmp_path_factory.mktemp("scenes")
        names = [name for name in SCENES if ranks_of(name) == ranks]
        job = [sys.executable, Path(__file__).with_name("scenes.py"), "+".join(names), ranks]
        ran = command("watch", "--out=run", "--", *job, cwd=folder, timeout=900)
        assert collective_truth.load(folder / "run").job_code == 0, ran.err
        for restart, name in enumerate(names):
            (evidence,) = read_runs([folder / "run"])
            others = [each for each in evidence.journal if not isinstance(each, Watched)]
            # That scene begins a second default group, and it is the last.
            world = evidence.entries(Watched)[-1 if name == "healthy_default_group_set_directly" else restart]
            evidence.journal = [world, *others]
            found[name] = judge(evidence)
    return found


@pytest.mark.parametrize("name", SCENES)
def test_scene(results, name):
    verdict, words = EXPECTED.get(name, ("clean", "corruption was not observed"))
    if name in CLEAN_ON_SOME_RELEASES and results[name].verdict == "inconclusive":
        verdict, words = "inconclusive", "not checked"
    report = " ".join(FORMATS[BRIEF]([results[name]]).split())
    assert results[name].verdict == verdict and words in report, report
    assert verdict != ("clean" if name.startswith("wrong_") else "corrupt")
