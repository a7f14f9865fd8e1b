"""float8 in the OCP and FNUZ encodings, on models of RCCL and of the GPUs that it runs on."""

import pytest
from conftest import plugin

from collective_truth.analysis.summaries import case_outcomes, unchecked_cases
from collective_truth.backends import backend_for
from collective_truth.narrow.lab import Setup
from collective_truth.narrow.standalone import run_script, standalone_script
from collective_truth.plan.cases import parse_case
from collective_truth.plan.collectives import FORMS
from collective_truth.plan.model import Arm, PlannedCall, Stress
from collective_truth.plan.suites import grid
from collective_truth.report.coverage import not_tested
from collective_truth.report.data import result_json

TYPES = ("float8_e4m3fn", "float8_e5m2")
PRODUCT = "all_reduce/float8_e4m3fn/n=37/op=product"
OPS = ("sum", "product", "min", "max", "avg")
ON_GPU = "from collective_truth.memory.device import Device\nDevice.amd_architecture = {!r}\n"
# Gloo has no float8, so the bytes are gathered and then reduced as RCCL would on an MI300.
FNUZ_UNDER_TORCH = """
import torch, torch.distributed as dist
FNUZ = {torch.float8_e4m3fn: torch.float8_e4m3fnuz, torch.float8_e5m2: torch.float8_e5m2fnuz}
REDUCE = {"SUM": torch.sum, "PRODUCT": torch.prod, "MIN": torch.amin, "MAX": torch.amax, "AVG": torch.mean}
real = dist.all_reduce

def all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, **options):
    if tensor.dtype not in FNUZ:
        return real(tensor, op, group, **options)
    shares = [torch.empty_like(tensor.view(torch.uint8)) for _ in range(dist.get_world_size(group))]
    dist.all_gather(shares, tensor.view(torch.uint8), group)
    result = REDUCE[op.name](torch.stack(shares).view(FNUZ[tensor.dtype]).double(), 0)
    tensor.view(FNUZ[tensor.dtype]).copy_(result)

dist.all_reduce = all_reduce
"""


def cases_of(forms, ops):
    rows = [FORMS[form] for form in forms]
    cases = [
        *grid(rows, TYPES, [37], ["product"], group="tail"),
        *grid(rows, TYPES, [37], ops),
        *grid(rows[:1], TYPES, [4096], values="any_finite"),
    ]
    return tuple(case.id for case in cases)


def says_fnuz(result):
    return any("as FNUZ" in sentence for sentence in not_tested(result))


@pytest.fixture
def on_gpu(sweep, host_library, tmp_path):
    """Runs the C route with a build of the host library, as if on that AMD GPU."""

    def run(architecture, *switches, nproc=2, **fields):
        imports = plugin(tmp_path, ON_GPU.format(architecture))
        return sweep(nproc, libraries=(host_library(*switches),), imports=imports, **fields)

    return run


@pytest.mark.parametrize(("gpu", "encoding"), [("gfx942", "FNUZ"), ("gfx1100", "OCP")])
def test_a_right_library_is_clean_in_either_encoding(on_gpu, gpu, encoding):
    cases = cases_of(("all_reduce", "reduce_scatter.single", "reduce.out"), (*OPS, "premul_sum"))
    arms = (Arm("rank", 1, process="rank", route="c"), Arm("node", 1, process="node", route="c", memory="symmetric"))
    result = on_gpu(gpu, f"FLOAT8={encoding}", nproc=3, cases=cases, arms=arms)
    assert (result.verdict, result.doubts) == ("clean", [])
    assert set(case_outcomes(result).values()) == {"pass"}
    assert says_fnuz(result) == (encoding == "FNUZ")


def test_and_through_torch(sweep, tmp_path):
    imports = plugin(tmp_path, ON_GPU.format("gfx942") + FNUZ_UNDER_TORCH)
    result = sweep(3, cases=cases_of(["all_reduce"], OPS), imports=imports, first_call=None)
    assert (result.verdict, result.doubts) == ("clean", [])
    assert set(case_outcomes(result).values()) == {"pass"} and says_fnuz(result)


@pytest.mark.parametrize("replayed", [False, True])
def test_and_in_stress(on_gpu, replayed):
    """A replayed program has had no float8 case before it."""
    calls = (PRODUCT, "reduce_scatter.single/float8_e5m2/n=5/op=premul_sum")
    script = tuple(map(PlannedCall, calls)) if replayed else ()
    arm = Arm("a", 1, stress=Stress(programs=2, counts=(5, 37), script=script))
    cases = ("all_reduce/float32/n=5/op=sum",) if replayed else calls
    result = on_gpu("gfx942", "FLOAT8=FNUZ", cases=cases, arms=(arm,))
    assert (result.verdict, result.doubts) == ("clean", [])
    assert result.stress.covered["op:product"] and says_fnuz(result)


@pytest.mark.parametrize(
    ("gpu", "version", "verdict"),
    [
        (None, 22707, "corrupt"),
        ("gfx950", 22707, "corrupt"),
        ("gfx1201", 22707, "corrupt"),
        ("gfx1201", 22203, "clean"),
    ],
)
def test_fnuz_is_wrong_where_no_right_library_uses_it(on_gpu, gpu, version, verdict):
    assert on_gpu(gpu, "FLOAT8=FNUZ", f"VERSION={version}", cases=(PRODUCT,)).verdict == verdict


@pytest.mark.parametrize("encoding", ["OCP", "FNUZ"])
def test_a_wrong_product_is_not_taken_for_the_other_encoding(on_gpu, encoding):
    result = on_gpu("gfx942", f"FLOAT8={encoding}", "HALVES_PRODUCTS", cases=(PRODUCT,))
    assert {(finding.rank, finding.kind) for finding in result.findings} == {(0, "wrong-op"), (1, "wrong-op")}


def assert_first_sums_were_lost(result):
    """The control starts a communicator of its own, whose first sum is the verdict."""
    in_trial, in_control = result.findings
    assert in_trial.rank == 1 and "float8's encoding" in in_trial.summary
    assert (in_control.rank, in_control.case) == (1, "verdict")


@pytest.mark.parametrize("encoding", ["OCP", "FNUZ"])
def test_the_call_that_shows_the_encoding_hides_no_fault_of_a_first_call(on_gpu, encoding):
    result = on_gpu("gfx942", f"FLOAT8={encoding}", "FIRST_IS_LOST", nproc=3, cases=(PRODUCT,))
    assert result.verdict == "corrupt"
    assert_first_sums_were_lost(result)


def test_nor_does_it_before_a_stress_program(on_gpu):
    arm = Arm("a", 1, stress=Stress(programs=1, script=(PlannedCall(PRODUCT),)))
    result = on_gpu("gfx942", "FLOAT8=FNUZ", "FIRST_IS_LOST", cases=("broadcast/int8/n=5/root=0",), arms=(arm,))
    assert_first_sums_were_lost(result)
    assert "float8's encoding" in result_json(result)["findings"][0]["summary"]


def test_a_library_without_float8_is_unsupported_and_one_rank_is_not_judged(on_gpu):
    cases = (PRODUCT, "all_reduce/float32/n=5/op=sum")
    result = on_gpu("gfx942", cases=cases, required=())
    assert (result.verdict, case_outcomes(result)[PRODUCT]) == ("clean", "unsupported")
    alone = on_gpu("gfx942", "FLOAT8=FNUZ", nproc=1, cases=cases, required=())
    assert list(unchecked_cases(alone, "skipped").values()) == [[PRODUCT]]


def test_a_standalone_script_uses_the_runs_encoding(host_library, tmp_path):
    earlier = ("all_reduce/float8_e5m2/n=9/op=premul_sum", "all_gather.single/float32/n=3")
    setup = Setup(parse_case(PRODUCT), 2, (), tuple(map(parse_case, earlier)))
    arm = Arm("a", 1, route="c", library=host_library("FLOAT8=FNUZ"))
    script = standalone_script(setup, backend_for("nccl", "cpu"), arm, (), False, fnuz=True)
    (path := tmp_path / "repro.py").write_text(script)
    ran = run_script(path, setup, 120)
    assert ran.outcome == "pass", ran.output
