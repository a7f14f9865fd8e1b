"""A library's CI: its collective under the suites, with proof that the test could have failed."""

from pathlib import Path

import collective_truth

MINE = {"imports": [Path(__file__).with_name("my_all_reduce.py")], "collectives": ["all_reduce"], "backend": "gloo"}


def test_it_is_exact(tmp_path: Path) -> None:
    result = collective_truth.run(**MINE, nproc=3, repeats=2, out=tmp_path)
    assert result.verdict == "clean", result.frame("findings")


def test_a_lost_share_would_be_caught(tmp_path: Path) -> None:
    result = collective_truth.run(**MINE, repeats=1, inject=["missing-contribution@1"], out=tmp_path)
    assert {finding.rank for finding in result.findings} == {1}
