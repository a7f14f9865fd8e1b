"""A finding links to the public report that it looks like, and to no other."""

from dataclasses import replace

import pytest
from conftest import ROOT

from collective_truth import load
from collective_truth.analysis.known_bugs import known_bug
from collective_truth.analysis.result import ArmResult, Finding, Trial
from collective_truth.analysis.summaries import bug_for
from collective_truth.records.common import Node

MACHINE = (str(ROOT / "tests" / "machine_6565.py"),)


def number(bug):
    return bug and bug.url.rpartition("/")[2]


def links(result):
    return {(finding.collective, number(bug_for(result, finding))) for finding in result.findings}


@pytest.mark.parametrize("nproc", [2, 3])
def test_every_finding_on_the_machine_of_6565_links_to_it(sweep, nproc):
    result = sweep(nproc, imports=MACHINE, collectives=("all_gather", "reduce_scatter", "all_reduce"), locate=False)
    assert links(result) == {("all_gather", "6565"), ("reduce_scatter", "6565")} and not result.breaks
    kinds = {(finding.case.partition("/")[0], finding.rank, finding.kind) for finding in result.findings}
    last = nproc - 1
    assert {("all_gather.single", last, "never-written"), ("reduce_scatter.list", last, "other-rank-data")} <= kinds
    # Each form is enough by itself.
    (trial,) = result.trials
    everything = trial.findings
    for call in ("all_gather.list", "all_gather.single", "reduce_scatter.list", "reduce_scatter.single"):
        trial.findings = [finding for finding in everything if finding.case.startswith(call)]
        result.arms[0].zeroed_ring_order = None
        assert {number(bug_for(result, finding)) for finding in trial.findings} == {"6565"}
    trial.findings = [*everything, replace(everything[0], case="all_reduce/float32/n=33/op=sum")]
    result.arms[0].zeroed_ring_order = None
    assert bug_for(result, everything[0]) is None


@pytest.mark.parametrize("name", ["selftest-nccl", "selftest-gloo-3"])
def test_of_all_the_planted_faults_only_slot_collapse_looks_like_6565(name):
    result = load(ROOT / "logs" / name)
    for trial in result.trials:  # so that a wrong all_reduce does not settle it
        trial.findings = [finding for finding in trial.findings if finding.collective != "all_reduce"]
        result.arms[0].zeroed_ring_order = None
    linked = {result.plan.arm(f.arm).inject[0].partition("@")[0] for f in result.findings if known_bug(result, f)}
    assert linked == {"slot-collapse"}
    assert not any(bug_for(result, finding) for finding in result.findings)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gloo-layouts", {("broadcast", "192920"), ("reduce", "192920"), ("scatter", "192920")}),
        ("nccl-layouts", {("all_gather", "163483")}),
        (
            "nccl-one-rank",
            {("all_reduce", "1950"), ("all_reduce", "190745"), ("reduce", "190745"), ("reduce_scatter", "170922")},
        ),
        ("flagcx", set()),
    ],
)
def test_recorded_findings_link_to_the_reports_of_them(name, expected):
    assert {link for link in links(load(ROOT / "logs" / name)) if link[1]} == expected


def test_a_link_needs_its_backend_its_ranks_and_its_gpu():
    recorded = load(ROOT / "logs" / "nccl-one-rank")
    tail = next(finding for finding in recorded.findings if finding.kind == "never-written")
    average = replace(tail, case=tail.case.replace("premul_sum", "avg"))
    float8 = Finding(tail.arm, 0, 0, "all_reduce/float8_e5m2/n=37/op=avg", ("unexplained",), "")

    def linked(findings, nproc, architecture="gfx1100"):
        result = replace(
            recorded,
            plan=replace(recorded.plan, backend="rccl", nproc=nproc),
            arms=[ArmResult(recorded.arms[0].arm, 1, [Trial(tail.arm, 0, findings=findings)])],
            nodes=[Node("a", [0, 1], [], {"device.0.architecture": architecture})],
        )
        return {link for _, link in links(result)}

    assert linked(recorded.findings, 1) == {"1950", "190745", "170922"}
    assert linked(recorded.findings, 2) == {None, "190745"}
    assert linked([average], 1) == {"1950"}
    assert linked([float8], 2, "gfx950") == {None}
    assert linked([replace(float8, case=float8.case.replace("avg", "sum"))], 2, "gfx942") == {None}
    assert linked([float8], 2, "gfx1100") == {"10374"}
    assert linked([float8], 2, "gfx942:sramecc+:xnack-") == {"10374"}
