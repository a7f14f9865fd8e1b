"""A known fault stays green while it is unchanged, and is new once it reaches further."""

import pytest
from conftest import plugin

import collective_truth
from collective_truth import load
from collective_truth.analysis.baseline import baseline_of
from collective_truth.analysis.baseline_file import baseline_text, load_baseline
from collective_truth.evidence.sources import seal
from collective_truth.plan.model import PlannedCall, Stress
from collective_truth.plan.stress import Menu
from collective_truth.report.formats import FORMATS

GATHER, SUM = "all_gather.list/float32/n=64", "all_reduce/int32/n=256/op=sum"
MAX = "all_reduce/float32/n=1024/op=max"

LIBRARY = """
import torch, torch.distributed as dist, collective_truth
def all_reduce(tensor, op=dist.ReduceOp.SUM, **options):
    n = tensor.numel()
    is_faulty = op == dist.ReduceOp.MAX and ({sizes})
    if is_faulty and {raises}:
        raise RuntimeError("no kernel")
    work = dist.all_reduce(tensor, op=op, **options)
    if is_faulty:
        tensor.zero_()
    return work
collective_truth.override("all_reduce", all_reduce)
"""


@pytest.fixture
def stress(sweep, tmp_path):
    """Stress of a library whose MAX fails at the sizes that the expression in `n` gives."""

    def run(sizes, raises=False, calls=1, **more):
        imports = plugin(tmp_path, LIBRARY.format(sizes=sizes, raises=raises))
        narrowed = {"collectives": ("all_reduce",), "dtypes": ("float32",)}
        return sweep(**narrowed, stress=Stress(calls=calls), imports=imports, **more)

    return run


@pytest.fixture
def file_of(tmp_path):
    def write(result):
        (path := tmp_path / "known.yaml").write_text(baseline_text(baseline_of([result], "")))
        return path

    return write


@pytest.mark.parametrize(("raises", "code"), [(False, 1), (True, 3)], ids=["wrong data", "an error"])
def test_a_fault_known_at_one_size_is_new_at_others(stress, file_of, raises, code):
    known = file_of(stress("n == 1024", raises))
    unchanged = load(stress("n == 1024", raises, expects_faults=True).path, baseline=known)
    assert (unchanged.exit_code, list(unchanged.news.known)) == (0, [MAX])
    for sizes in ("True", "n >= 1024", "500 < n <= 1024"):
        spread = load(stress(sizes, raises, expects_faults=True).path, baseline=known)
        assert spread.exit_code == code, sizes


def test_a_fault_known_at_every_size_stays_green(stress, file_of):
    known = file_of(stress("True"))
    again = load(stress("True", expects_faults=True).path, baseline=known)
    assert again.exit_code == 0 and again.stress.calls


def test_programs_draw_a_call_with_a_known_fault_at_the_sizes_that_are_clear_of_it(stress, file_of):
    """The new fault spares every size that is tried in isolation."""
    old_fault, new_fault = "600 <= n < 4000", "600 <= n < 4000 or n < 37"
    known = file_of(stress(old_fault))
    asked = {"calls": 1500, "seed": 1, "expects_faults": True, "known_wrong": load_baseline(known).wrong_cases()}
    unchanged = load(stress(old_fault, **asked).path, baseline=known)
    assert unchanged.exit_code == 0 and unchanged.stress.covered["op:max"]
    spread = load(stress(new_fault, **asked).path, baseline=known)
    assert spread.exit_code == 1 and all(finding.place for finding in spread.news.findings)


def test_a_star_may_not_cover_the_sizes_that_pass(stress, file_of):
    result = stress("n == 1024", expects_faults=True)
    known = file_of(result)
    known.write_text(known.read_text().replace(f'case: "{MAX}"', 'case: "all_reduce/float32/*/op=max"'))
    assert "too wide" in load(result.path, baseline=known).news.doubts[0]


def test_a_run_that_did_not_try_the_other_sizes_is_not_green(stress, file_of):
    """As in a folder of an earlier release."""
    result = stress("n == 1024", expects_faults=True)
    known = file_of(result)
    for path in result.path.glob("ranks/*.jsonl"):
        path.write_text("".join(line for line in path.read_text().splitlines(True) if '"launch":"0.2"' not in line))
    seal(result.path)
    held = load(result.path, baseline=known)
    assert held.exit_code == 3 and "may have spread" in " ".join(held.news.doubts)


def test_programs_draw_a_known_faults_call_only_at_the_counts_that_passed():
    passed = [SUM, "all_reduce/int32/n=1024/op=sum", "all_reduce/int32/n=256/op=max"]
    menu = Menu(passed, (), Stress(counts=(256, 1024), only_passed=True), world=2, on_host=True)
    drawn = {call.case.partition("/offset")[0] for number in range(100) for call in menu.program("1", number)}
    assert drawn == set(passed)


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (["bitflip@1:only=all_reduce"], ["bitflip@all:only=all_reduce"], "not on rank 0"),
        (["bad-link@0:from=1"], ["bad-link@0:from=1", "bad-link@0:from=0"], "in data from rank 0"),
        (["dropped-tail@1:only=all_reduce"], ["unwritten@1:only=all_reduce"], "at most 16 elements"),
        (["zeroed@0:only=all_reduce", "bitflip@1:only=all_reduce"], ["zeroed@all:only=all_reduce"], "not on rank 1"),
    ],
    ids=["more ranks", "more senders", "more elements", "another rank's kind"],
)
def test_a_known_fault_that_reaches_further_is_new(sweep, file_of, before, after, said):
    def run(faults):
        return sweep(cases=(GATHER, SUM, "broadcast/int8/n=9/root=0"), inject=tuple(faults))

    known = file_of(run(before))
    assert load(run(before).path, baseline=known).exit_code == 0
    spread = load(run(after).path, baseline=known)
    assert spread.exit_code == 1 and said in FORMATS["text"]([spread])
    assert "A known fault has spread" in FORMATS["brief"]([spread])


@pytest.mark.parametrize(("fault", "code"), [("bitflip", 1), ("crash", 3)])
def test_a_rare_fault_that_becomes_constant_is_new(sweep, file_of, fault, code):
    def run(every):
        return sweep(cases=(SUM, GATHER), repeats=8, inject=(f"{fault}@1:only=all_reduce,every={every}",))

    known = file_of(run(8))
    assert load(run(4).path, baseline=known).exit_code == 0, "that much is chance"
    constant = load(run(1).path, baseline=known)
    assert constant.exit_code == code and "1 of 8 trials, and now fails in 8 of 8" in FORMATS["text"]([constant])


def test_a_fault_known_in_programs_is_new_on_another_rank_or_in_another_class_of_size(sweep, file_of):
    script = tuple(PlannedCall(f"all_reduce/int32/n={count}/op=sum") for count in (64, 100_000))

    def run(fault):
        stress = Stress(programs=1, script=script)
        return sweep(cases=(GATHER,), stress=stress, inject=(fault,), expects_faults=True, required=())

    known = file_of(run("zeroed@1:only=all_reduce,above=64"))
    faults = ("zeroed@1:only=all_reduce,above=64", "zeroed@0:only=all_reduce,above=64", "zeroed@1:only=all_reduce")
    assert [load(run(fault).path, baseline=known).exit_code for fault in faults] == [0, 1, 1]


def test_programs_keep_off_a_known_fault_after_a_known_error_has_restarted_the_trial(sweep, file_of, tmp_path):
    """The async call, which fails here, comes after MAX. So other processes run the programs."""
    fails_if_async = "\n    if options.get('async_op'):\n        raise RuntimeError('no')"
    library = LIBRARY.format(sizes="True", raises=False).replace("tensor.numel()", "tensor.numel()" + fails_if_async)
    asked = {"collectives": ("all_reduce",), "dtypes": ("float32",), "imports": plugin(tmp_path, library), "seed": 1}
    first = sweep(**asked, stress=Stress(calls=1))
    assert first.findings and first.breaks
    known = file_of(first)
    known_wrong = load_baseline(known).wrong_cases()
    again = sweep(**asked, stress=Stress(calls=1500), expects_faults=True, known_wrong=known_wrong)
    assert load(again.path, baseline=known).exit_code == 0 and not again.stress.covered["op:max"]


def test_a_default_run_makes_its_programs_beside_a_known_fault(sweep, file_of, tmp_path):
    """The known fault strikes most sizes that a program could draw. The new one needs a run of like calls."""
    old_fault, new_fault = "zeroed@1:above=300", "bitflip@0:run=8"
    stopped = sweep(inject=(old_fault,))
    known = file_of(stopped)
    assert not stopped.stress.calls and load(stopped.path, baseline=known).exit_code == 0
    asked = {"backend": "gloo", "repeats": 1, "seed": 1, "baseline": known}
    unchanged = collective_truth.run(**asked, inject=[old_fault], out=tmp_path / "unchanged")
    assert unchanged.exit_code == 0 and unchanged.stress.calls
    worse = collective_truth.run(**asked, inject=[old_fault, new_fault], out=tmp_path / "worse")
    assert worse.exit_code == 1 and all(finding.place for finding in worse.news.findings)
