"""Input as people type it gets the right reading, or a message that names the cause."""

import pytest
import torch
from conftest import command

from collective_truth import UsageError, run
from collective_truth.plan.collectives import CALLED_BY, NEWER_NAMES
from collective_truth.plan.files import load_request
from collective_truth.plan.request import Request, parse_arm
from collective_truth.plan.suites import SUITES, suite_cases


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "p.yaml").write_text(text, "utf-8")
        return load_request(str(tmp_path / "p.yaml"), Request())

    return read


@pytest.mark.parametrize("text", ["a:X=1,Y=2", "a:X=1, Y=2", "a:X=1;Y=2", "a:W=0 X=lo,lo,Y=2", "a:'X=1 Y=2'"])
def test_an_arm_does_not_take_two_variables_for_one(text):
    with pytest.raises(UsageError, match=r"would set X to .*with spaces"):
        parse_arm(text)


@pytest.mark.parametrize(
    "setting",
    [
        "GLOO_SOCKET_IFNAME=lo,lo",
        "HIP_VISIBLE_DEVICES=1,0",
        "PYTORCH_CUDA_ALLOC_CONF=a:1,b:2",
        "NCCL_IB_HCA==mlx5_0:1,mlx5_1:1",
        "NCCL_ALGO=ring;allreduce:tree",
        "KMP_AFFINITY=verbose,granularity=fine",
    ],
)
def test_a_value_may_be_a_list(setting):
    assert parse_arm(f"a:{setting}").asked == setting


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a:X=\u201c1 2\u201d", "curly quotes"),
        ("\u2018a:X=1\u2019", "curly quotes"),
        ("a:NCCL_DEBUG=on", "not a switch.*INFO"),
        ("a:X=1\xa0", "non-breaking"),
    ],
)
def test_bad_arms_name_the_cause(text, said):
    with pytest.raises(UsageError, match=said):
        parse_arm(text)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("counts: [1,024]", "commas in 1,024 could group thousands"),
        ("counts: [33, 65,536]", "commas in 65,536 could"),
        ("counts: [1,024,2,048]", "could group thousands"),
        ("counts: 1,024", "one value or several"),
        ("counts: [1M]", "Write 1000000, or 1Mi for 1048576"),
        ("counts: [4 MiB]", "in elements"),
        ("counts: [1.000]", "one whole number"),
        ("matrix: {NCCL_BUFFSIZE: [4,194,304]}", "could group thousands"),
        ("matrix:\n  NCCL_PROTO: LL, LL128, Simple", r"one value or several. Write a list as \[a, b\]"),
        ("matrix:\n  NCCL_PROTO: LL Simple", "one value or several"),
        ("backend: rccl, nccl", "one value or several"),
        ("env:\n  NCCL_PROTO: \u201cLL\u201d", "curly quotes"),
        ("arms:\n- name: \u2018a\u2019", "curly quotes"),
        ("description: \u201cnote: this\u201d", "curly quotes"),
        ("env:\n  NCCL_DEBUG: on", "NCCL_DEBUG is not a switch.*INFO"),
        ("matrix: {NCCL_P2P_LEVEL: [off, SYS]}", "NCCL_P2P_LEVEL is not a switch"),
        ('env:\n  NCCL_NVLS_ENABLE: "no"', "in quotes is text. Write 0"),
        ("env: {X=1}", "Write `NAME: value`"),
        ("name: a\nsuite:\xa0quick\nrepeats: 1", "non-breaking"),
        ("```yaml\nsuite: quick\n```", "Remove the ``` lines"),
        ("suite: [quick, huge]", "1:16: unknown suite 'huge'"),
    ],
)
def test_ambiguous_plans_name_the_place_and_the_cause(read, text, said):
    with pytest.raises(UsageError, match=rf"p\.yaml:\d.*{said}|p\.yaml:{said}"):
        read(text)


@pytest.mark.parametrize(
    ("typed", "counts"),
    [
        ("[1,2,64]", (1, 2, 64)),
        ("[1, 128]", (1, 128)),
        ("[1,128,4096]", (1, 128, 4096)),
        ("[4Ki, 1_000]", (4096, 1000)),
    ],
)
def test_lists_of_counts(read, typed, counts):
    assert read(f"counts: {typed}").counts == counts


def test_quotes_make_one_value_of_text(read):
    text = 'env: {NCCL_NET_PLUGIN: "no", TORCH_NCCL_DESYNC_DEBUG: on}\nmatrix:\n  NCCL_PROTO: "LL,Simple"'
    assert [arm.asked for arm in read(text).arms] == [
        "NCCL_NET_PLUGIN=no TORCH_NCCL_DESYNC_DEBUG=1 NCCL_PROTO=LL,Simple"
    ]


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("half", "float16"),
        ("FP32", "float32"),
        ("torch.float16", "float16"),
        (torch.long, "int64"),
        ("BF16", "bfloat16"),
    ],
)
def test_dtypes_by_their_other_names(typed, name):
    assert {case.dtype for case in suite_cases("upstream", 2, dtypes=[typed])} == {name}


@pytest.mark.parametrize("function", ["all_to_all_single", "send", "recv", *NEWER_NAMES])
def test_a_torch_function_chooses_the_cases_that_call_it(function):
    for name in (function, f"torch.distributed.{NEWER_NAMES.get(function, function)}"):
        assert {case.call for case in suite_cases("quick", 2, [name])} == set(CALLED_BY[function])


def test_several_suites_run_each_case_once(read):
    quick, standard = suite_cases("quick", 2), suite_cases("standard", 2)
    both = suite_cases(["quick", "standard"], 2)
    assert set(both) == {*quick, *standard} and len(set(both)) == len(both) < len(quick) + len(standard)
    plan = read("suite: [quick, standard, quick]").resolve("gloo", "cpu", 2)
    assert (plan.suite, plan.cases) == ("quick+standard", tuple(case.id for case in both))
    assert set(suite_cases("all", 2)) == {case for name in set(SUITES) - {"large"} for case in suite_cases(name, 2)}


def test_powers_of_two_with_bare_commas_are_a_list(read):
    assert read("counts: [64,128,256]").counts == (64, 128, 256)


def test_a_repeated_suite_flag_runs_them_all():
    plan = command("run", "--suite=upstream", "--suite=layouts", "--dry-run", "--format=json").json
    assert plan["suite"] == "upstream+layouts"
    assert plan["cases"] == [case.id for name in ("upstream", "layouts") for case in suite_cases(name, 2)]


def test_flags_plans_and_python_read_alike(tmp_path, read):
    flags = ["--suite=upstream", "--collective=all_gather_into_tensor", "--dtype=half", "--count=1Ki"]
    shown = command("run", *flags, "--dry-run", "--format=json").json
    planned = read("suite: upstream\ncollectives: all_gather_into_tensor\ndtypes: half\ncounts: 1Ki").resolve(
        "gloo", "cpu", 2
    )
    asked = {"collectives": "all_gather_into_tensor", "dtypes": torch.half, "counts": "1Ki"}
    result = run(backend="gloo", suite=["upstream"], repeats=1, out=tmp_path / "run", **asked)
    assert result.verdict == "clean"
    assert tuple(shown["cases"]) == planned.cases == result.plan.cases == ("all_gather.single/float16/n=1024",)
    assert tuple(shown["required"]) == planned.required == result.plan.required == ("all_gather.single",)


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"unsafe": "no"}, "True or False"),
        ({"arms": {"a": {"NCCL_DEBUG": True}}}, "not a switch"),
        ({"arms": {"a": {"NCCL_PROTO": ["LL", "Simple"]}}}, "single value"),
        ({"arms": {"a": "X=1"}}, "dict of variables"),
        ({"counts": ["1M"]}, "decimal or binary"),
    ],
)
def test_python_refuses_what_it_would_misread(tmp_path, asked, said):
    with pytest.raises(UsageError, match=said):
        run(backend="gloo", suite="upstream", repeats=1, out=tmp_path / "run", **asked)
