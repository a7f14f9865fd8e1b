"""The c route, on a library for host memory that has NCCL's ABI or FlagCX's."""

import shutil
import subprocess
from dataclasses import replace

import pytest
from conftest import command

from collective_truth import UsageError, load
from collective_truth.analysis.summaries import case_outcomes, unchecked_cases
from collective_truth.backends.c_api import Library
from collective_truth.machine.host import library_hash
from collective_truth.narrow.lab import Setup
from collective_truth.narrow.standalone import perf_command
from collective_truth.plan.cases import parse_case
from collective_truth.plan.collectives import FORMS, REDISTRIBUTE
from collective_truth.plan.dtypes import DTYPES
from collective_truth.plan.model import Arm, Stress
from collective_truth.plan.suites import grid, suite_cases
from collective_truth.report.coverage import untested_topics
from collective_truth.report.data import result_json

ROWS = [row for row in FORMS.values() if row.name != REDISTRIBUTE]
SUM, GATHER = "all_reduce.out/float32/n=64/op=sum", "all_gather.single/float32/n=64"


def ids(cases, world):
    return tuple(dict.fromkeys(case.id for case in cases if not case.obstacle(world)))


EVERY_FORM = ids(
    [
        *grid(ROWS, ["float32"], (0, 37, 9000), roots=(0, 2)),
        *(case for group in ("evens", "tail", "twin") for case in grid(ROWS, ["int32"], [5], group=group)),
        *(case for mode in ("late", "reused", "grouped", "mixed") for case in grid(ROWS, ["uint8"], [9], mode=mode)),
        *grid(ROWS, ["bfloat16"], [33], ("avg", "premul_sum"), offset=1),
        *grid(ROWS, ["float64"], [33], in_place=True),
        *grid([FORMS["all_reduce.out"]], DTYPES, [37], ("sum", "product", "min", "max", "avg", "premul_sum")),
        *grid([FORMS["reduce.out"]], ["float16"], [37], ["premul_sum"], via="device_scalar"),
    ],
    3,
)


def test_every_form_is_right_in_each_kind_of_process_and_memory(sweep, host_library):
    arms = tuple(Arm(process, 1, process=process) for process in ("rank", "node"))
    memories = ("default", "registered", "symmetric")
    result = sweep(3, cases=EVERY_FORM, required=(), arms=arms, libraries=(host_library(),), memories=memories)
    assert (result.verdict, result.doubts) == ("clean", [])
    outcomes = {parse_case(case): outcome for case, outcome in case_outcomes(result).items()}
    assert {case.call for case, outcome in outcomes.items() if outcome == "pass"} == {row.id for row in ROWS}
    left_out = {(case.dtype, outcome) for case, outcome in outcomes.items() if outcome != "pass"}
    assert left_out == {("bool", "skipped"), ("complex64", "skipped")} | {
        (name, "unsupported") for name in DTYPES if name.startswith("float8")
    }
    assert {(arm.observed.library, arm.observed.version) for arm in result.arms} == {("NCCL", "2.30.0")}
    hashes = {digest for record in result.software for digest in record.libraries.values()}
    assert hashes == {library_hash(host_library()), None}


def test_flagcxs_abi_is_a_second_row(sweep, host_library):
    cases = ids([*grid(ROWS, ["float32"], [37]), *grid(ROWS[:2], ["int32", "float8_e5m2"], [5], group="tail")], 3)
    library = host_library("FLAGCX")
    result = sweep(3, cases=cases, required=(), libraries=(library,), memories=("default", "symmetric"))
    assert (result.verdict, result.doubts, result.arms[0].observed.library) == ("clean", [], "FlagCX")
    assert list(unchecked_cases(result, "unsupported")) == ["the library has no float8_e5m2"]
    with pytest.raises(UsageError, match="FlagCX needs a process for each rank"):
        sweep(cases=(SUM,), libraries=(library,), process="node")


def test_a_missing_symbol_is_unsupported(sweep, host_library):
    needs = {"AlltoAll": "all_to_all.single/int8/n=3", "Gather": "gather.single/int8/n=3/root=0"}
    needs |= {"Scatter": "scatter.single/int8/n=3/root=1", "CommSplit": f"{SUM}/group=twin"}
    result = sweep(cases=(*needs.values(), SUM), required=(), libraries=(host_library("BARE"),))
    assert result.verdict == "clean"
    assert unchecked_cases(result, "unsupported") == {f"the library has no nccl{k}": [v] for k, v in needs.items()}
    result = sweep(cases=(SUM,), libraries=(host_library("BARE"),), memories=("symmetric",))
    assert result.verdict == "inconclusive"
    assert list(unchecked_cases(result, "unsupported")) == ["the library has no ncclMemAlloc"]


def test_a_path_that_the_log_does_not_show_is_not_clean(sweep, host_library):
    arms = (
        Arm("ring", 1, route="c", library=host_library("ALWAYS_RING"), memory="symmetric"),
        Arm("silent", 1, route="c", library=host_library(), memory="registered", debug_log=False),
        Arm("kernels", 1, {"NCCL_CTA_POLICY": "2"}, route="c", library=host_library(), memory="symmetric"),
        Arm("fine", 1, route="c", library=host_library(), memory="symmetric"),
    )
    assert sweep(cases=(SUM, GATHER), arms=arms).doubts == [
        "arm ring: the log does not show that symmetric memory was used",
        "arm silent: the log does not show that registered memory was used",
        "arm kernels: the log does not show that the copy engines were used",
    ]


def test_a_call_that_fails_after_it_has_returned_is_an_error_and_not_corruption(sweep, host_library):
    result = sweep(cases=("all_reduce.out/float32/n=77/op=sum",), libraries=(host_library("FAILS_LATER"),))
    assert result.verdict == "inconclusive" and "ncclRemoteError" in result.breaks[0].reason


@pytest.mark.parametrize("process", ["rank", "node"])
def test_faults_are_planted_in_it_and_in_its_groups(sweep, host_library, process):
    cases = (SUM, f"{GATHER}/mode=mixed", "gather.single/int8/n=3/root=1")
    result = sweep(cases=cases, libraries=(host_library(),), process=process, inject=("bitflip@1",))
    # One wrong byte may by chance fit an earlier kind too.
    assert {(f.case, f.rank, "flipped-bits" in f.kinds) for f in result.findings} == {(case, 1, True) for case in cases}
    lone = sweep(cases=(SUM,), libraries=(host_library(),), process="node", inject=("lone-refusal@1",))
    assert lone.trials[0].outcome == "error"


def test_stress_groups_calls_and_loops_on_symmetric_memory_with_a_small_log(sweep, host_library):
    arm = Arm("a", 1, stress=Stress(programs=14, counts=(5, 40)), process="node", memory="symmetric", route="c")
    cases = ids((c for c in suite_cases("quick", 3, counts=(5, 40), routes=["c"]) if c.dtype == "float32"), 3)
    result = sweep(3, cases=cases, required=(), arms=(arm,), libraries=(host_library(),), seed=3)
    assert (result.verdict, result.doubts) == ("clean", [])
    assert result.stress.covered["manner:in a group"] and result.stress.caught == result.stress.planted > 0
    lines = (result.path / "ranks/0000.log").read_text().count("[Symmetric]")
    assert 0 < lines < 4 * len(cases) + 512 < result.stress.calls


def test_a_loop_gives_every_pass_new_bytes(sweep, host_library):
    """The output that is left unwritten would be right, if it were that of the pass before."""
    stress = Stress(programs=1, counts=(5,), loops=1)
    arm = Arm(
        "a", 1, stress=stress, route="c", backend="nccl", library=host_library("STALE_EVERY=3000"), process="node"
    )
    result = sweep(cases=("all_reduce.out/float32/n=5/op=sum",), arms=(arm,))
    assert [(f.rank, f.kind, f.place.program, f.place.call) for f in result.findings] == [
        (1, "never-written", 0, (3000 - 2) % 1024)
    ]
    assert result_json(result)["stress"]["covered"]["manner"]["in a loop"] == result.stress.calls == 4096


def test_files_that_are_no_such_library_are_named_for_what_they_are(host_library, tmp_path):
    def compiled(name, source, *more):
        words = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", *more, "-o", tmp_path / name]
        subprocess.run(words, input=source, text=True, check=True)
        return str(tmp_path / name)

    (tmp_path / "text.so").write_text("INPUT(libnccl.so.2)")
    (tmp_path / "cut.so").write_bytes(b"\x7fELF\2\1\1")
    code = '__attribute__((section("{}"))) int code = 1; int ncclAllReduce;'
    expected = {
        str(tmp_path / "text.so"): "is not a shared library",
        str(tmp_path / "cut.so"): "cannot load .* too short",
        compiled("other.so", "int other;"): "is not NCCL, RCCL or FlagCX",
        compiled("half.so", "int ncclAllReduce() { return 0; }"): "has no ncclGetVersion",
        compiled("user.so", "int ncclGroupEnd(); int f() { return ncclGroupEnd(); }", host_library()): "only links to",
        compiled("amd.so", code.format(".hip_fatbin")): "built for AMD GPUs, and this run is on NVIDIA GPUs",
    }
    for path, message in expected.items():
        with pytest.raises(UsageError, match=message):
            Library(path, "cuda")
    with pytest.raises(UsageError, match="built for NVIDIA GPUs, and this run is on AMD GPUs"):
        Library(compiled("nvidia.so", code.format(".nv_fatbin")), "hip")


def test_one_that_crashes_as_it_loads_is_bad_usage(sweep, host_library):
    with pytest.raises(UsageError, match=r"cannot load .*libcrashes.so: the process was killed by signal 6"):
        sweep(cases=(SUM,), libraries=(host_library("CRASHES"),))


def test_a_folder_that_names_a_library_needs_consent_and_finds_it_from_anywhere(host_library, tmp_path):
    (work := tmp_path / "work").mkdir()
    shutil.copy(host_library("LOSES_TAIL"), work / "my build.so")
    case = "--case=all_reduce.out/float32/n=4097/op=premul_sum"
    ran = command("run", "--library=my build.so", case, "--repeats=1", "--out=first", "--format=json", cwd=work)
    assert ran.code == 1 and ran.json["findings"][0]["kind"] == "never-written", ran.out + ran.err
    assert str(tmp_path) not in (work / "first/plan.json").read_text()
    refused = command("replay", work / "first", cwd=tmp_path)
    assert refused.code == 2 and f"load {work / 'my build.so'}" in refused.err
    assert command("replay", work / "first", "--trust", "--out=again", cwd=tmp_path).code == 1
    assert load(tmp_path / "again").findings == load(work / "first").findings
    (work / "my build.so").unlink()
    assert "missing" in command("replay", work / "first", "--trust", cwd=tmp_path).err
    assert "missing" in command("run", "--library=my build.so", cwd=work).err


def test_windows_are_let_go_without_error_on_nccl_2_27(sweep, host_library):
    result = sweep(cases=(SUM, GATHER), libraries=(host_library("VERSION=22707"),), memories=("symmetric",))
    assert (result.verdict, result.breaks) == ("clean", [])


@pytest.mark.parametrize("suite", ["quick", "standard", "ordering"])
def test_each_suite_reaches_ddas_two_shot_all_reduce_by_default(sweep, host_library, suite):
    sums = suite_cases(suite, 3, ["all_reduce"], routes=["c"])
    cases = [case for case in sums if case.dtype == "bfloat16" and case.op == "sum" and 1000 <= case.count < 1 << 20]
    result = sweep(3, cases=ids(cases, 3), required=(), libraries=(host_library("BAD_TWO_SHOT"),))
    assert result.verdict == "corrupt"


def test_where_ranks_share_a_process_the_report_says_that_dda_was_not_reached(sweep, host_library):
    result = sweep(cases=(SUM,), libraries=(host_library(),), process="node")

    def gaps(backend, process):
        arms = tuple(replace(arm, backend=backend, process=process) for arm in result.plan.arms)
        return untested_topics(replace(result, plan=replace(result.plan, arms=arms)))

    assert "DDA" in gaps("rccl", "node")
    assert "DDA" not in gaps("rccl", "rank") + gaps("nccl", "node")


def test_the_command_for_rccl_tests_gives_each_rank_a_process_as_dda_needs():
    setup = Setup(parse_case("all_reduce/float32/n=64/op=sum"), 8, ())
    assert perf_command(setup, "rccl", Arm("a", 1)).startswith("mpirun -np 8 all_reduce_perf -b 256 -e 256 -g 1 ")
    assert perf_command(setup, "rccl", Arm("a", 1, process="node")).startswith("all_reduce_perf -b 256 -e 256 -g 8 ")
