"""Plans as people type them, and what is said of bad ones."""

import pytest
from conftest import command
from hypothesis import given, settings
from hypothesis import strategies as st

from collective_truth.errors import UsageError
from collective_truth.plan.cases import parse_case
from collective_truth.plan.collectives import COLLECTIVES
from collective_truth.plan.dtypes import DTYPES, OPS
from collective_truth.plan.faults import parse_injection
from collective_truth.plan.files import bundled_plans, load_request
from collective_truth.plan.request import Request, parse_arm
from collective_truth.plan.suites import SUITES, suite_cases

GOOD = "backend: gloo\nsuite: upstream\nrepeats: 3\narms:\n  - name: a\n    env:\n      NCCL_BUFFSIZE: 010\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        (tmp_path / "p.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_request(str(tmp_path / "p.yaml"), Request(**flags))

    return read


def test_the_6565_plan_is_the_published_sweep():
    plan = load_request("rccl-6565", Request()).resolve("nccl", "cuda", 2)
    off = {"NCCL_P2P_DISABLE": "1"}
    assert {arm.name: (arm.repeats, arm.env) for arm in plan.arms} == {
        "default": (20, {}),
        "p2pdisable": (20, off),
        "prod": (20, {**off, "HSA_ENABLE_SDMA": "0"}),
        "ch1": (15, {**off, "NCCL_MIN_NCHANNELS": "1", "NCCL_MAX_NCHANNELS": "1"}),
        **{f"ch{n}": (15, {**off, "NCCL_MIN_NCHANNELS": str(n)}) for n in (4, 8, 16)},
        "shmoff": (15, {"NCCL_SHM_DISABLE": "1"}),
    }
    assert (len(plan.cases), plan.cold) == (24, "exec")


@pytest.mark.parametrize("name", bundled_plans())
def test_bundled_plans_resolve_and_unsafe_arms_are_opt_in(name):
    safe, all_arms = (load_request(name, Request(unsafe=unsafe)).resolved_arms(2) for unsafe in (None, True))
    assert safe and {arm.name for arm in all_arms} - {arm.name for arm in safe} == {
        arm.name for arm in all_arms if arm.env.get("NCCL_PROTO") == "LL128"
    }


@pytest.mark.parametrize("typed", ["010", "1,0", "0x10", "1e3", "1.10", "1_000", "12:30", "^LL128", "off", "no", "é"])
def test_values_stay_as_typed(read, typed):
    assert read(f"env:\n  MY_SETTING: {typed}\n").arms[0].env == {"MY_SETTING": typed}


@pytest.mark.parametrize(("typed", "number"), [("true", "1"), ("True", "1"), ("on", "1"), ("off", "0"), ("no", "0")])
def test_a_switch_in_words_means_what_it_says(read, typed, number):
    assert read(f"env:\n  NCCL_P2P_DISABLE: {typed}\n").arms[0].env == {"NCCL_P2P_DISABLE": number}
    assert parse_arm(f"a:NCCL_P2P_DISABLE={typed}").env == {"NCCL_P2P_DISABLE": number}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_change_nothing(read, encoding):
    assert read(GOOD.replace("\n", "\r\n").encode(encoding)) == read(GOOD)


def test_a_matrix_gives_every_combination(read):
    text = "arms:\n  - name: ch\n    matrix: {A+B: [1, 4]}\n    env: {C: x}\nmatrix:\n  P: [0, 1]\n  Q: [a, b]\n"
    arms = {arm.name: arm.env for arm in read(text).arms}
    assert list(arms) == ["ch-1", "ch-4", "P=0-Q=a", "P=0-Q=b", "P=1-Q=a", "P=1-Q=b"]
    assert arms["ch-4"] == {"A": "4", "B": "4", "C": "x"}


def test_anchors_and_merges_work(read):
    text = "arms:\n  - {name: a, env: &base {X: 1, Y: 2}}\n  - {name: b, env: {<<: *base, Y: 3}}\n"
    assert read(text).arms[1].env == {"X": "1", "Y": "3"}


def test_flags_override_the_plan(read):
    plan = read(GOOD, repeats=7, suite="quick", arms=(parse_arm("z:K='two words'"),)).resolve("gloo", "cpu", 2)
    assert [(arm.name, arm.repeats, arm.env) for arm in plan.arms] == [("z", 7, {"K": "two words"})]
    assert plan.suite == "quick"


BOMB = "env: &a0 {X: 1}\narms:\n" + "".join(
    f"- {{name: a{n}, env: &a{n + 1} {{<<: [*a{n}, *a{n}]}}}}\n" for n in range(60)
)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("arms:\n  - name: a\n    repeat: 3\n", r"p.yaml:3:5: unknown key 'repeat'. Did you mean 'repeats'"),
        ("arms:\n  - name: a\n  - name: a\n", r"p.yaml:3:5: duplicate arm name 'a'"),
        ("repeats: 0\n", r"p.yaml:1:10: repeats must be a whole number from 1"),
        ("suite: quik\n", r"p.yaml:1:8: unknown suite 'quik'. Did you mean 'quick'"),
        ("env:\n  A: 1\n  A: 2\n", r"p.yaml:3:3: duplicate key 'A'"),
        ("env: {HIP_VISIBLE_DEVICES: 1,0}\n", r"p.yaml:1:.*quote a value that has a comma"),
        ("env: {GLOO_SOCKET_IFNAME: lo,lo}\n", r"p.yaml:1:.*quote a value that has a comma"),
        ("env:\n  A:\n", r"p.yaml:2:.*A has no value"),
        ("env:\n  A=1\n", r"p.yaml:2:3: env must be `name: value` pairs"),
        ("env:\n  RANK: 3\n", r"p.yaml:2:9: RANK is set by the harness"),
        ("arms: []\n", r"p.yaml:1:7: arms is an empty list"),
        ("arms:\n\t- name: a\n", r"p.yaml:2:1: not valid YAML.*spaces, not tabs"),
        ("", "the plan is empty"),
        (b"name: \xff\n", "not UTF-8"),
        ("matrix:\n" + "".join(f"  V{n}: [1, 2, 3]\n" for n in range(40)), "at most 4096 arms"),
        ("env: " + "[" * 100, "nest at most 16 deep"),
        ("env: &a {<<: *a}\n", "nested more than 16 deep"),
        ("#" * 2**21, "at most 1048576 bytes"),
    ],
    ids=range(18),
)
def test_bad_plans_name_the_place_and_the_cause(read, text, said):
    with pytest.raises(UsageError, match=said):
        read(text)


def test_merges_of_merges_do_not_explode(read):
    assert read(BOMB).arms[-1].env == {"X": "1"}


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.integers(0, len(GOOD)), st.integers(0, 9), st.text(":-[]{}&*!|>'\"#,?\n\t <0é", max_size=4)))
)
def test_any_edit_gives_a_plan_that_checks_something_or_a_refusal(tmp_path_factory, edits):
    text, path = GOOD, tmp_path_factory.getbasetemp() / "edited.yaml"
    for at, length, inserted in edits[:4]:
        text = text[:at] + inserted + text[at + length :]
    path.write_text(text, "utf-8")
    try:
        plan = load_request(str(path), Request()).resolve("gloo", "cpu", 2)
    except UsageError as refusal:
        assert "edited.yaml" in str(refusal)
    else:
        assert plan.cases and all(arm.repeats > 0 and arm.name for arm in plan.arms)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["no-such-plan"], "no such file"),
        (["--repeats", "0"], "repeats must be from 1"),
        (["--suite", "huge"], "unknown suite"),
        (["--dtype", "float33"], "Did you mean 'float32'"),
        (["--count", "-1"], "count must be from 0"),
        (["--inject", "bitflip@2"], "rank that does not exist"),
        (["--arm", "a:B"], "cannot read --arm"),
        (["--arm", "a:", "--arm", "a:"], "duplicate arm name"),
        (["--suite=standard", "--case=broadcast/int8/n=1/root=0"], "cannot be combined"),
        (["--backend", "rccl"], "not built with RCCL"),
        (["--count", "1M"], "Write 1000000, or 1Mi for 1048576"),
    ],
)
def test_bad_flags_exit_2_and_write_nothing(tmp_path, words, said):
    ran = command("run", *words, cwd=tmp_path)
    assert (ran.code, ran.out, list(tmp_path.iterdir())) == (2, "", []) and said in ran.err


def test_a_dry_run_needs_no_backend(tmp_path):
    ran = command("run", "rccl-6565", "--dry-run", cwd=tmp_path)
    assert "135 trials of 24 cases, in 8 arms" in ran.out and not list(tmp_path.iterdir())


@pytest.mark.parametrize("suite", SUITES)
def test_case_ids_are_distinct_and_parse_back(suite):
    cases = suite_cases(suite, 3)
    assert [parse_case(case.id) for case in cases] == cases and len({case.id for case in cases}) == len(cases)


def test_standard_covers_what_it_promises():
    cases = suite_cases("standard", 6)
    assert {case.call for case in cases} == {case.call for case in suite_cases("quick", 6)} == set(COLLECTIVES)
    assert {case.dtype for case in cases} == set(DTYPES) and {case.op for case in cases} == {None, *OPS}
    assert {case.root for case in cases if case.call == "gather"} == set(range(6))
    assert {case.count for case in cases} >= {*range(65), 4097, 262_140, 262_141}


def test_flags_choose_cases_directly():
    chosen = suite_cases("upstream", 2, ["all_reduce", "all_gather.single"], ["bf16"], [5])
    assert [case.id for case in chosen] == ["all_reduce/bfloat16/n=5/op=sum", "all_gather.single/bfloat16/n=5"]


def test_each_collective_gets_to_go_first():
    plan = Request(seed=0).resolve("gloo", "cpu", 2)
    ids, orders = plan.cases, [plan.order(trial) for trial in range(len(COLLECTIVES))]
    assert [parse_case(ids[order[0]]).call for order in orders] == list(COLLECTIVES)
    assert all(sorted(order) == list(range(len(ids))) for order in orders)


def test_conditions_replace_a_faults_own():
    assert parse_injection("crash@1").calls == 1
    assert (parse_injection("crash@1:above=9").calls, parse_injection("crash@1:above=9").above) == (None, 9)
