"""What every release promises of run folders."""

import json
from hashlib import sha256

import pytest
from conftest import ROOT

from collective_truth import UsageError, load
from collective_truth.evidence.sources import seal
from collective_truth.plan.model import Arm
from collective_truth.records.run import FORMAT
from collective_truth.report import data


def edit_header(folder, change):
    header = json.loads((folder / "plan.json").read_text())
    change(header)
    (folder / "plan.json").write_text(json.dumps(header))


def test_fields_and_records_of_a_later_release_are_passed_over(clean_run, corrupt_run, copy_of):
    for original in (clean_run, corrupt_run):
        folder = copy_of(original)
        edit_header(folder, lambda h: [each.update(later=[1]) for each in (h, h["plan"], *h["plan"]["arms"])])
        for path in folder.rglob("*.jsonl"):
            records = [json.loads(line) | {"later": {}} for line in path.read_text().splitlines()]
            records.insert(2, {"type": "later", "launch": 7})
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        seal(folder)
        one, other = load(folder), load(original)
        assert (one.verdict, one.doubts, one.findings) == (other.verdict, other.doubts, other.findings)


def test_a_later_format_is_refused_and_never_called_clean(clean_run, copy_of):
    edit_header(folder := copy_of(clean_run), lambda header: header.update(format=FORMAT + 1, plan="reshaped"))
    with pytest.raises(UsageError, match=f"format {FORMAT + 1}"):
        load(folder)


def test_every_finding_is_counted_though_few_keep_their_detail(sweep, monkeypatch):
    arms = (Arm("first", 6, inject=("bitflip@1",)), Arm("late", 1, inject=("bitflip@1",)))
    result = sweep(suite="upstream", repeats=None, arms=arms)
    assert len(result.findings) == sum(len(trial.firings) for trial in result.trials) == 7 * 24
    assert {(f.rank, f.kind, f.wrong) for f in result.findings} == {(1, "flipped-bits", 1)}
    detailed = [finding for finding in result.findings if finding.parts]
    assert len(detailed) < 80 and {finding.arm for finding in detailed} == {"first", "late"}
    assert (result.verdict, result.doubts) == ("corrupt", [])
    monkeypatch.setattr(data, "MAX_LISTED", 100)
    report = data.result_json(result)
    assert len(report["findings"]) == len(detailed)
    assert report["findings_total"] == sum(row["count"] for row in report["finding_counts"]) == 7 * 24


RELEASED = {
    "audit/ours": ("corrupt", 226, "047dfc9c"),
    "audit/script": ("corrupt", 15, "ad69b93a"),
    "blind-spot/ours": ("corrupt", 192, "3d32b316"),
    "blind-spot/script": ("clean", 0, "4f53cda1"),
    "flagcx": ("corrupt", 358, "4f9807d7"),
    "flagcx-gather": ("corrupt", 10, "02e469ad"),
    "flaggems": ("corrupt", 8, "eb15c3ae"),
    "gloo-6565": ("clean", 0, "4f53cda1"),
    "gloo-6565-script": ("clean", 0, "4f53cda1"),
    "gloo-layouts": ("corrupt", 144, "dbcb4d61"),
    "gloo-numerics": ("corrupt", 176, "b15f5060"),
    "nccl-6565": ("clean", 0, "4f53cda1"),
    "nccl-6565-script": ("clean", 0, "4f53cda1"),
    "nccl-large": ("corrupt", 1, "43aad6c3"),
    "nccl-layouts": ("corrupt", 176, "2419d4b0"),
    "nccl-one-rank": ("corrupt", 17, "650b640e"),
    "nccl-ordering": ("clean", 0, "4f53cda1"),
    "nccl-quick": ("clean", 0, "4f53cda1"),
    "nccl-standard": ("corrupt", 8, "60f99f9e"),
    "selftest-gloo-3": ("corrupt", 351, "430b8224"),
    "selftest-nccl": ("corrupt", 226, "be63beb3"),
}
"""The verdict, and the count and a hash of the findings, as 0.1.0 gave them."""


@pytest.mark.parametrize("folder", RELEASED)
def test_a_folder_of_format_1_reads_as_it_did_when_released(folder):
    result = load(ROOT / "logs" / folder)
    findings = repr([(f.arm, f.trial, f.rank, f.case, f.summary) for f in result.findings])
    assert (result.verdict, len(result.findings), sha256(findings.encode()).hexdigest()[:8]) == RELEASED[folder]
