"""The seam between the checker and a library."""

import shutil

import pytest
from conftest import ROOT, command, plugin

BATCH, AFTER = "batch_isend_irecv/float32/n=64", "all_reduce/float32/n=64/op=sum"
LEAVES_ITS_BATCH_OPEN = """
import collective_truth, torch.distributed as dist
def refuse(operations):
    dist.distributed_c10d._world.pg_coalesce_state[operations[0].group] = []  # as an exception inside a batch does
    raise NotImplementedError
collective_truth.override("batch_isend_irecv", refuse)
collective_truth.override("all_reduce", dist.all_reduce)
"""
NO_RECOVERY = "from collective_truth.routes.torch import TorchRoute\nTorchRoute.recover = lambda *arguments: None"


@pytest.mark.parametrize(("extra", "verdict"), [("", "clean"), (NO_RECOVERY, "corrupt")])
def test_calls_after_a_refused_batch_are_right_only_because_it_is_closed(sweep, tmp_path, extra, verdict):
    result = sweep(cases=(BATCH, AFTER), required=(), imports=plugin(tmp_path, LEAVES_ITS_BATCH_OPEN + extra))
    assert result.verdict == verdict, result.doubts


def test_a_group_that_a_refusal_has_broken_is_an_error_and_not_corruption(sweep, tmp_path):
    text = LEAVES_ITS_BATCH_OPEN + "dist.all_reduce = lambda *a, **k: type('Work', (), {'wait': lambda self: None})()"
    result = sweep(cases=(BATCH, "broadcast/int8/n=3/root=0"), required=(), imports=plugin(tmp_path, text))
    assert "no longer works after it refused" in result.breaks[0].ranks[0].message


@pytest.fixture(scope="module")
def with_toy_routes(tmp_path_factory):
    """A copy of the package, to which the manual's example is added as it says; and again, holding its node."""
    root = tmp_path_factory.mktemp("copy")
    routes = shutil.copytree(ROOT / "collective_truth", root / "collective_truth") / "routes"
    example = (ROOT / "docs/examples/store_route.py").read_text()
    (routes / "store.py").write_text(example)
    (routes / "node.py").write_text(example.replace("(Route):\n", "(Route):\n    holds_node = True\n\n"))
    words = ["run", "--backend=gloo", "--collective=all_reduce", "--repeats=1", "--format=json"]
    return lambda *more: command(*words, *more, cwd=tmp_path_factory.mktemp("cwd"), env={"PYTHONPATH": str(root)})


def test_routes_multiply_the_arms_and_each_says_what_it_cannot_make(with_toy_routes):
    ran = with_toy_routes("--route=store", "--route=node", "--nproc=3")
    assert ran.code == 0, ran.out + ran.err
    assert [(arm["name"], arm["pass"]) for arm in ran.json["arms"]] == [("default/store", 1), ("default/node", 1)]
    assert list(ran.json["skipped"]) == ["only plain 32-bit sums"]
    assert [control["caught"] for control in ran.json["controls"]] == [True] * 3


def test_a_fault_is_laid_at_its_rank_where_one_process_holds_them_all(with_toy_routes):
    ran = with_toy_routes("--route=node", "--inject=bitflip@1")
    assert ran.code == 1 and {(f["rank"], f["kind"]) for f in ran.json["findings"]} == {(1, "flipped-bits")}


def test_an_unknown_route_is_bad_usage(tmp_path):
    ran = command("run", "--backend=gloo", "--route=troch", cwd=tmp_path)
    assert ran.code == 2 and "torch" in ran.err and not list(tmp_path.iterdir())
