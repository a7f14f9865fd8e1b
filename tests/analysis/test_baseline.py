"""A baseline is green on known faults, and on nothing else."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from conftest import ROOT, command, plugin
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from collective_truth import UsageError, load
from collective_truth.analysis.baseline import baseline_of, signs
from collective_truth.analysis.baseline_file import baseline_text, load_baseline
from collective_truth.analysis.news import against
from collective_truth.analysis.patterns import contract, expand
from collective_truth.analysis.result import Finding
from collective_truth.evidence.sources import seal
from collective_truth.plan.model import Arm, Stress
from collective_truth.plan.suites import suite_cases
from collective_truth.report.formats import FORMATS

GATHER, SUM, SMALL_SUM = "all_gather.list/float32/n=64", "all_reduce/int32/n=64/op=sum", "all_reduce/int32/n=2/op=sum"
CASES = (GATHER, SUM, SMALL_SUM)
KNOWN = "bitflip@1:only=all_reduce,above=8"
FILE = f"""\
known:
  - reason: ticket 12
    kind: flipped-bits
    case: {SUM}
backend: gloo
nproc: 2
arms: {{default: torch}}
cases: [{GATHER}, "all_reduce/int32/n={{2,64}}/op=sum"]
"""


@pytest.fixture(scope="module")
def known(sweep):
    return sweep(cases=CASES, inject=(KNOWN,))


@pytest.fixture
def held(tmp_path):
    """A result against an earlier one, through the file that we write; or against the text of a file."""

    def hold(result, earlier=FILE):
        text = earlier if isinstance(earlier, str) else baseline_text(baseline_of([earlier], ""))
        (tmp_path / "known.yaml").write_bytes(text.encode())
        return against(result, load_baseline(tmp_path / "known.yaml"))

    return hold


def test_known_faults_are_green_under_another_seed_and_the_verdict_stays(sweep, known, held):
    again = sweep(cases=CASES, inject=(KNOWN,), seed=known.plan.seed + 1)
    for result in (held(again, known), held(again), load(again.path, baseline=known.path)):
        assert (result.verdict, result.exit_code, list(result.news.known)) == ("corrupt", 0, [SUM])
    assert json.loads(FORMATS["json"]([result]))["new_findings"] == []
    root = ElementTree.fromstring(FORMATS["junit"]([held(again)]))
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "0", "0", "3"]
    assert root.find(f".//*[@name='{SUM}']/skipped").get("message") == "known failure: ticket 12"


@pytest.mark.parametrize("name", ["gloo-layouts", "nccl-standard", "nccl-one-rank", "flagcx", "nccl-stress"])
def test_the_file_of_a_real_run_accepts_that_run(held, name):
    result = load(ROOT / "logs" / name)
    assert held(result, result).exit_code == 0


@pytest.mark.parametrize(
    ("fault", "case"),
    [
        ("bitflip@1:only=all_reduce", SMALL_SUM),
        ("zeroed@0:only=all_reduce,above=8", SUM),
        ("overrun@1:only=all_reduce,above=8", SUM),
    ],
    ids=["another case", "another kind", "more damage beside it"],
)
def test_a_new_fault_is_red(sweep, known, held, fault, case):
    result = held(sweep(cases=CASES, inject=(fault,) if case == SMALL_SUM else (KNOWN, fault)), known)
    assert result.exit_code == 1 and {finding.case for finding in result.news.findings} == {case}
    assert {finding["case"] for finding in json.loads(FORMATS["json"]([result]))["new_findings"]} == {case}
    assert "NEW CORRUPTION" in FORMATS["brief"]([result]) and f"--case={case}" in FORMATS["brief"]([result])


def test_a_fault_is_known_only_in_its_own_arm(sweep, held):
    arms = (Arm("plain", 1), Arm("tuned", 1, {"GLOO_TUNED": "1"}))
    before, after = (sweep(cases=CASES, arms=arms, inject=(KNOWN + only,)) for only in (",when=GLOO_TUNED=1", ""))
    assert {finding.arm for finding in held(after, before).news.findings} == {"plain"}
    mended = held(before, after)
    assert (mended.exit_code, mended.news.fixed) == (0, {SUM: ["plain"]})


@pytest.mark.parametrize(
    ("old", "new", "code", "said"),
    [
        (f"case: {SUM}", "case: all_reduce/*/n=64/*", 0, "NOTHING NEW"),
        (f"case: {SUM}", "case: all_reduce/*", 1, "too wide"),
        (f"case: {SUM}", 'case: "*"', 1, "too wide"),
        ("kind:", "route: functional\n    kind:", 1, "NEW CORRUPTION"),
        ("kind:", "rank: 0\n    kind:", 1, "not on rank 1"),
        ("kind:", "rank: [0-1]\n    kind:", 0, "NOTHING NEW"),
        ("kind:", 'rank: "*"\n    kind:', 0, "NOTHING NEW"),
        ("kind:", "kind:", 0, "name no ranks"),
        ("kind:", "stress: true\n    kind:", 1, "NEW CORRUPTION"),
        ("gloo", "nccl", 1, "says nothing of gloo"),
        ("nproc: 2", "nproc: 4", 1, "at 4 ranks"),
        ("default: torch", "default: functional", 1, "no longer run"),
        ("default: torch", "default: torch, lazy: torch", 3, "arm lazy is no longer run"),
        ("{2,64}", "{2,64,65}", 3, "No longer checked: all_reduce/int32/n=65"),
        ("nproc", "functions: [mine.all_reduce]\nnproc", 3, "mine.all_reduce is no longer checked"),
        ("nproc", "stress: true\nnproc", 3, "no calls back to back"),
    ],
)
def test_an_edited_file_covers_no_more_than_it_says(known, held, old, new, code, said):
    result = held(known, FILE.replace(old, new))
    assert result.exit_code == code and said in FORMATS["text"]([result])


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"memory": "default"}, 3),
        ({"process": "rank"}, 3),
        ({"library": None}, 3),
        ({"backend": "flagcx"}, 3),
        ({"library": "/tomorrow/libnccl.so.2"}, 0),
    ],
)
def test_an_arm_must_still_reach_the_library_in_the_same_way(held, change, code):
    def run_with(**changed):
        result = load(ROOT / "logs/nccl-quick")
        way = {
            "route": "c",
            "library": "/today/libnccl.so",
            "backend": "nccl",
            "memory": "symmetric",
            "process": "node",
        }
        for arm in result.arms:
            arm.arm = replace(arm.arm, **way | changed)
        return replace(result, plan=replace(result.plan, arms=tuple(arm.arm for arm in result.arms)))

    assert held(run_with(**change), run_with()).exit_code == code


def test_a_run_on_less_hardware_is_not_green(clean_run, held):
    result = load(clean_run)
    on_gpus = replace(result, plan=replace(result.plan, device="cuda"))
    pairs = [(result, on_gpus), (result, replace(result, nodes=result.nodes * 2))]
    for now, before in [*pairs, (replace(on_gpus, shared_device=True), on_gpus)]:
        assert (held(now, before).exit_code, held(before, before).exit_code) == (3, 0)


def test_a_pattern_that_is_too_wide_is_red_before_the_day_that_it_would_hide(clean_run, held):
    result = load(clean_run)
    entry = 'known:\n  - {reason: any, kind: zeroed, case: "*"}\n'
    result = held(result, baseline_text(baseline_of([result], "")).replace("known:\n", entry))
    assert result.exit_code == 3 and "too wide" in FORMATS["brief"]([result])


def test_planted_faults_excuse_no_real_ones(known, held):
    real = replace(known, plan=replace(known.plan, arms=tuple(replace(arm, inject=()) for arm in known.plan.arms)))
    assert (held(real, known).exit_code, held(real, real).exit_code) == (1, 0)


def test_kinds_that_change_with_the_seed_are_not_new(sweep, held):
    path = sweep(cases=CASES, inject=("bitflip@1",)).path

    def seen_as(case, kinds, slots):
        result = load(path)
        (trial,) = result.trials
        result.findings[:] = trial.findings[:] = [
            replace(f, kinds=kinds, parts=tuple(structs.replace(f.parts[0], kinds=[kind]) for kind in slots))
            if f.case == case
            else f
            for f in trial.findings
        ]
        return result

    assert [held(seen_as(case, ("nan",), ["nan"]), load(path)).exit_code for case in (SMALL_SUM, SUM)] == [0, 1]
    assert held(seen_as(SMALL_SUM, ("input-changed",), []), load(path)).exit_code == 1
    both = ("zeroed", "unexplained")
    assert held(seen_as(GATHER, both, both), seen_as(GATHER, both, [])).exit_code == 0


def test_a_known_case_that_is_now_refused_is_not_fixed(sweep, held, tmp_path):
    declines = """
import torch.distributed as dist, collective_truth
def all_reduce(tensor, **options):
    if len(tensor) == 64:
        raise NotImplementedError
    dist.all_reduce(tensor, **options)
collective_truth.override("all_reduce", all_reduce)
"""
    refused = sweep(cases=CASES, imports=plugin(tmp_path, declines))
    result = held(refused)
    assert (result.verdict, result.exit_code, list(result.news.unsupported)) == ("clean", 3, [SUM])
    assert ElementTree.fromstring(FORMATS["junit"]([result])).find(f".//*[@name='{SUM}']/error") is not None
    assert held(refused, refused).exit_code == 0


def test_a_case_that_is_now_supported_is_listed_as_fixed(known, held):
    entry = f"known:\n  - {{reason: no such call, kind: unsupported, case: {GATHER}}}\n"
    assert held(known, FILE.replace("known:\n", entry)).news.fixed == {GATHER: ["default"]}


def test_a_crash_is_new_until_it_is_listed(sweep, known, held):
    crashed = sweep(cases=CASES, inject=(KNOWN, "crash@1:only=all_gather"))
    result = held(crashed, known)
    assert (result.exit_code, [broken.case for broken in result.news.breaks]) == (3, [GATHER])
    assert held(crashed, crashed).exit_code == 0


@pytest.mark.parametrize(
    ("file", "dropped", "said"),
    [
        ("ranks/0001.jsonl", '"role":"control","case"', "control was missed"),
        ("run.jsonl", '"finished"', "incomplete"),
        ("ranks/0000.jsonl", '"type":"end"', "cut off"),
        ("ranks/0001.jsonl", f'"case":"{SUM}","kinds"', "records are lost"),
    ],
)
def test_what_a_known_fault_would_overshadow_is_not_green(known, held, copy_of, file, dropped, said):
    path = (folder := copy_of(known.path)) / file
    path.write_text("".join(line for line in path.read_text().splitlines(True) if dropped not in line))
    seal(folder)
    result = held(load(folder))
    assert (result.verdict, result.exit_code) == ("corrupt", 3) and said in " ".join(result.news.doubts)
    if said != "records are lost":
        with pytest.raises(UsageError, match="cannot be a baseline"):
            load_baseline(folder)


def test_stress_goes_on_past_known_faults_and_still_sees_new_ones(sweep, held):
    asked = {"cases": CASES, "stress": Stress(calls=300)}
    stopped = sweep(**asked, inject=(KNOWN,))
    assert held(stopped, stopped).exit_code == 3  # it never got to its programs
    result = held(sweep(**asked, inject=(KNOWN,), expects_faults=True, required=()), stopped)
    assert (result.exit_code, result.stress.wrong) == (0, 0) and result.stress.calls >= 300
    rare = sweep(**asked, inject=(KNOWN, "zeroed@0:nth=100"), expects_faults=True, required=())
    assert {(finding.kind, bool(finding.place)) for finding in held(rare, stopped).news.findings} == {("zeroed", True)}
    assert held(rare, rare).exit_code == 0
    rare.trials[0].stress = replace(rare.trials[0].stress, wrong=100)
    assert "may be new" in held(rare, rare).news.doubts[0]


def test_a_control_missed_among_programs_counts_even_beside_a_finding(sweep, held):
    folder = sweep(cases=CASES, stress=Stress(calls=1), inject=(KNOWN,), expects_faults=True, required=()).path
    path = folder / "ranks/0000.jsonl"
    path.write_text(path.read_text().replace('"caught":', '"was_caught":'))
    seal(folder)
    assert "control among its stress programs was missed" in " ".join(held(load(folder)).news.doubts)


def test_readings_that_fit_by_chance_are_no_new_kind():
    def of(*kinds):
        return signs(Finding("default", 0, 0, SUM, kinds, ""))

    assert of("contribution-missing", "unexplained") == of("unexplained") == {frozenset(["unexplained"])}
    assert of("zeroed", "nan", "input-changed") == {frozenset(["zeroed", "nan"]), frozenset(["input-changed"])}


def test_a_file_as_an_editor_saves_it(known, held):
    assert held(known, "\ufeff" + FILE.replace("\n", "\r\n")).exit_code == 0


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (FILE, "", "baseline is empty"),
        ("    kind", "\tkind", "not tabs"),
        (SUM, f"\u201c{SUM}\u201d", "curly quotes"),
        ("nproc: 2", "nproc: 2\nnproc: 3", "duplicate key"),
        ("ticket 12", '" "', "say why"),
        ("    kind: flipped-bits\n", "", "needs kind"),
        ("flipped-bits", '"*"', "unknown kind"),
        ("flipped-bits", "[]", "empty list"),
        (SUM, '""', "cannot read the pattern"),
        (SUM, "all_reduce/{int32/*", "cannot read the pattern"),
        (SUM, "*/n=64", "Put quotes"),
        (SUM, '"*"\n    stress: true', "any collective"),
        (GATHER, '"*"', "takes no"),
        ("cases:", "#", "needs cases"),
        ("kind:", "rank: 2\n    kind:", "from 0 to 1"),
        ("kind:", "from: [1-0]\n    kind:", "cannot read the rank"),
        ("kind:", "trials: 3 of 2\n    kind:", "as in 2 of 20"),
        ("kind:", "size: huge\n    kind:", "unknown size"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(known, held, old, new, complaint):
    with pytest.raises(UsageError, match=complaint):
        held(known, FILE.replace(old, new))


@settings(max_examples=25, deadline=None)
@given(st.lists(st.sampled_from([case.id for case in suite_cases("quick+layouts", 2)]), max_size=200))
def test_patterns_stand_for_exactly_their_cases(cases):
    assert sorted(case for pattern in contract(cases) for case in expand(pattern)) == sorted(set(cases))


def test_the_commands(known, tmp_path):
    assert [command("baseline", known.path, cwd=tmp_path).code for _ in range(2)] == [0, 2]
    files = ["--write=out/a.xml", "--write=a.json"]
    ran = command("report", known.path, "--baseline=baseline.yaml", *files, cwd=tmp_path)
    assert ran.code == 0 and ran.out.startswith("CORRUPT") and "NOTHING NEW" in ran.out
    assert ElementTree.parse(tmp_path / "out/a.xml").getroot().get("failures") == "0"
    assert json.loads((tmp_path / "a.json").read_text())["baseline"]["nothing_new"]


def test_gloos_handling_of_nan_is_known_under_any_seed(sweep, held):
    """At three ranks, the seed decides whose input wins."""
    cases = tuple(
        f"all_reduce/{dtype}/n=13/op={op}/values={values}"
        for dtype in ("float16", "float32", "float64")
        for op in ("min", "max")
        for values in ("nan_first", "nan_last")
    )
    first, second = (sweep(3, cases=cases, seed=seed, locate=False) for seed in (1, 2))
    assert (first.verdict, held(first, second).exit_code, held(second, first).exit_code) == ("corrupt", 0, 0)
    assert held(sweep(3, cases=cases, inject=("zeroed@1",), locate=False), first).exit_code == 1


def test_a_bit_flipped_in_a_share_is_known_whatever_the_sum_then_looks_like(sweep, held):
    cases = tuple(f"all_reduce/int32/n={count}/op=sum" for count in range(40, 72))
    first, second = (sweep(cases=cases, seed=seed, inject=("bad-sender@1",)) for seed in (1, 2))
    assert [finding.kinds for finding in first.findings] != [finding.kinds for finding in second.findings]
    assert held(second, first).exit_code == 0
