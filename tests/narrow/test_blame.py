"""Whose fault, and since when; and standalone scripts for other routes."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from conftest import command, plugin

from collective_truth.analysis.blame import Comparison, Tries, Way, blame
from collective_truth.backends import GLOO, backend_for
from collective_truth.narrow.bisect import Bisection, Build, _doubt, _Search, bisect, bisect_json
from collective_truth.narrow.lab import Setup
from collective_truth.narrow.shrink import Shrinker, Target, choose_target
from collective_truth.narrow.standalone import run_script, standalone_script
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import Arm, PlannedCall, Stress
from collective_truth.plan.request import Request
from collective_truth.report.formats import FORMATS

TAIL = "all_reduce.out/float32/n=4097/op=premul_sum"
SUM = parse_case("all_reduce/float32/n=64/op=sum")


@pytest.fixture(scope="module")
def releases(host_library):
    broken = [host_library("LOSES_TAIL", f"VERSION={version}") for version in (22803, 22809, 22903)]
    return [*broken, host_library("VERSION=22907"), host_library()]


@pytest.fixture(scope="module")
def two_builds(sweep, releases):
    return sweep(cases=(SUM.id, TAIL), libraries=(releases[1], releases[3]), repeats=4)


def test_the_report_names_the_builds(two_builds):
    said = "wrong in NCCL 2.28.9 and not in NCCL 2.29.7 (4 of 4 trials wrong, against 0 of 4)"
    assert [(each.sentence, [case.id for case in each.cases]) for each in blame(two_builds)] == [(said, [TAIL])]
    for format in ("text", "markdown", "html", "json"):
        assert "in NCCL 2.28.9 and not in NCCL 2.29.7" in " ".join(FORMATS[format]([two_builds]).split())


TORCH, C = Way("torch", "NCCL 2.28.9", "default", False), Way("c", "NCCL 2.28.9", "default", False)


@pytest.mark.parametrize(
    ("failing", "other", "case", "culprit"),
    [
        (Tries(TORCH, 5, 5), Tries(C, 0, 5), SUM, "torch"),
        (Tries(TORCH, 5, 5), Tries(C, 2, 5), SUM, "the library or the machine"),
        (Tries(TORCH, 1, 1), Tries(C, 0, 1), SUM, None),
        (Tries(TORCH, 19, 20), Tries(C, 0, 20), SUM, None),  # a race, which may be the library's
        (Tries(C, 5, 5), Tries(TORCH, 0, 5), SUM, None),
        (Tries(TORCH, 5, 5), Tries(C._replace(library="NCCL 2.29.7"), 0, 5), SUM, None),
        (Tries(TORCH, 5, 5), Tries(C._replace(one_process=True), 0, 5), SUM, None),
        (Tries(TORCH, 5, 5), Tries(C, 0, 5), parse_case("all_gather.list/float32/n=4"), None),
    ],
)
def test_a_culprit_is_named_only_where_nothing_else_differs(failing, other, case, culprit):
    comparison = Comparison(failing, other, [case])
    assert comparison.at_fault == culprit and ("at fault" in comparison.sentence) == bool(culprit)
    if culprit == "torch":
        assert comparison.sentence.startswith("wrong through torch and right through the C API, so torch is at fault")


def test_torch_is_not_blamed_where_the_c_route_ran_another_library_or_the_function_is_the_users(
    sweep, releases, tmp_path
):
    spoil = "import torch.distributed as dist, collective_truth\nreal = dist.all_reduce\n"
    spoil += "def bad(tensor, **k):\n    real(tensor, **k)\n    tensor[2:] += 1\n"
    asked = {"cases": (SUM.id,), "routes": ("torch",), "libraries": (releases[3],)}
    (found,) = blame(sweep(**asked, imports=plugin(tmp_path, spoil + "dist.all_reduce = bad")))
    assert found.sentence.startswith("wrong through torch in Gloo and right through the C API in NCCL 2.29.7, though")
    own = sweep(**asked, imports=plugin(tmp_path, spoil + "collective_truth.override('all_reduce', bad)"))
    assert own.findings and not blame(own)


def test_bisect_finds_the_first_mended_build_and_passes_over_one_that_cannot_load(two_builds, releases, host_library):
    builds = [releases[0], host_library("CRASHES"), *releases[1:]]
    ran = command("bisect", two_builds.path, *(f"--library={path}" for path in builds), "--format=json")
    assert ran.code == 0, ran.out + ran.err
    assert (ran.json["change"], ran.json["before"], ran.json["first"]) == ("vanishes", releases[2], releases[3])
    assert ran.json["builds"][4]["passes"] == ran.json["trials_needed"] >= 3


def bisected(result, *libraries):
    return bisect(result, libraries, None, None, 600, True, lambda text: None)


@pytest.fixture
def on_the_shared_cluster(cluster, monkeypatch):
    monkeypatch.setattr("collective_truth.narrow.bisect.local_cluster", lambda nproc: nullcontext(cluster))


@pytest.mark.usefixtures("on_the_shared_cluster")
def test_a_build_that_never_made_the_failing_call_has_not_passed(sweep, host_library):
    script = (PlannedCall("all_to_all.single/float32/n=4"), PlannedCall(TAIL))
    arm = Arm("a", 1, stress=Stress(programs=1, script=script), route="c", library=host_library("LOSES_TAIL"))
    in_a_program = sweep(cases=(SUM.id,), arms=(arm,))
    on_windows = sweep(cases=(TAIL,), libraries=(host_library("LOSES_TAIL"),), memories=("symmetric",))
    for result, library in ((in_a_program, host_library("BARE")), (on_windows, host_library("ALWAYS_RING"))):
        found = bisected(result, library)
        assert found.builds[0].skipped and found.exit_code == 3 and found.needed == 8


def test_a_failure_outside_any_case_is_sought_after_all_of_them():
    cases = [SUM.id, TAIL, "broadcast/int8/n=3/root=0"]
    lab = SimpleNamespace(request=Request(nproc=2), arm=Arm("a", 1))
    setup = Shrinker(lab, Target("a", 0, "error", None, 1, 1), cases, print).as_it_failed
    assert [case.id for case in (*setup.earlier, setup.case)] == cases


def test_the_build_in_which_it_was_found_is_never_called_free_of_it(two_builds, releases):
    target = choose_target(two_builds, None, None)
    for path, is_doubted in ((releases[1], True), (releases[3], False)):
        assert bool(_doubt(two_builds, Bisection(target, [Build(path, "", passes=9)], 3))) == is_doubted


class Rigged(_Search):
    """Each build is a letter: it Fails, Passes, cannot be tried, or fails Rarely."""

    def _try(self, build):
        build.lab = self
        self.build = build
        self._routing, self._setup = None, Setup(SUM, 2, ())
        super()._try(build)

    def failures(self, setup, trials):
        letter, before = self.build.name, self.build.failures + self.build.passes
        failed = {"F": trials, "R": sum((before + n) % 6 == 2 for n in range(trials))}.get(letter, 0)
        return failed, 0 if letter == "?" else trials - failed


@pytest.mark.parametrize(
    ("letters", "first", "code"),
    [
        ("PPPPFFFFFFF", 4, 0),
        ("FFFFFFFPP", 7, 0),
        ("PPFFPP", 2, 0),
        ("?PF?", 2, 0),
        ("PP?FF", 3, 3),
        ("FFF", None, 3),
        ("PPRR", 2, 0),
        ("F", None, 1),
        ("P", None, 0),
        ("?", None, 3),
    ],
)
def test_the_search_and_its_exit_codes(letters, first, code):
    builds = [Build(str(at), letter) for at, letter in enumerate(letters)]
    found = Bisection(Target("a", 0, "wrong", SUM.id, 5, 5), builds, needed=3)
    Rigged(found, None, None, None, lambda text: None).run()
    assert (bisect_json(found)["first"], found.exit_code) == (first and str(first), code)
    if "R" in letters:  # it was rarer there than in the run
        assert builds[1].passes == found.needed > 30
    if len(letters) > 10:
        assert sum(bool(build.failures + build.passes) for build in builds) <= 6


@pytest.mark.long
def test_shrink_asks_the_runs_other_builds_and_writes_a_script_on_the_c_api(two_builds, tmp_path):
    ran = command("shrink", two_builds.path, "--trust", "--format=json", "--out", tmp_path / "shrunk")
    assert ran.code == 0, ran.out + ran.err
    assert (ran.json["smallest_failing"], ran.json["fewest_ranks"], ran.json["script_fails"]) == (4097, 1, True)
    assert ran.json["blame"][0].startswith("wrong in NCCL 2.28.9 and not in NCCL 2.29.7")
    assert "collective_truth" not in (tmp_path / "shrunk/repro.py").read_text()


SCRIPTS = {
    "c": (
        *(
            "gather/int32/n=3/root=1",
            "gather.single/int32/n=3/root=1",
            "all_to_all.uneven/int8/n=4",
            "all_reduce.out/float32/n=5/op=avg/group=twin",
        ),
        *("reduce.out/bfloat16/n=9/op=premul_sum/root=0/via=device_scalar", "all_gather.single/float32/n=7/mode=mixed"),
    ),
    "functional": ("all_gather.list/int32/n=3", "all_to_all.uneven/int8/n=4", "broadcast.out/float32/n=5/root=1"),
    "coalesced": ("all_reduce/int32/n=9/op=max", "all_gather.single/float32/n=7/mode=grouped"),
    "dtensor": (
        "redistribute/float32/n=5/op=sum/columns=3/mesh=flat/placed=P.S1/to=S0.R",
        *("redistribute/int32/n=1/columns=3/placed=S0/to=S1", "reduce_scatter.single/float32/n=4/op=sum"),
    ),
}


@pytest.mark.parametrize("route", SCRIPTS)
def test_a_script_of_a_healthy_route_passes(route, host_library, tmp_path):
    if route == "dtensor" and torch.__version__ < "2.5":
        pytest.skip("DTensor is not public")
    *earlier, case = map(parse_case, SCRIPTS[route])
    setup, arm, backend = Setup(case, 2, (), tuple(earlier)), Arm("a", 1, route=route), GLOO
    if route == "c":
        arm, backend = replace(arm, library=host_library(), memory="symmetric"), backend_for("nccl", "cpu")
    if route == "functional":
        setup = setup.with_program([PlannedCall(each.id, lag=2) for each in (*earlier, case)])
    (path := tmp_path / "repro.py").write_text(standalone_script(setup, backend, arm, (), False))
    ran = run_script(path, setup, 120)
    assert ran.outcome == "pass" and "collective_truth" not in path.read_text(), ran.output
