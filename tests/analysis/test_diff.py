"""`env`, and `diff` between fingerprints and real runs."""

import json
import sys

import pytest
from conftest import command

from collective_truth.analysis.diff import Side, confounds, diff_sides, load_side
from collective_truth.errors import UsageError
from collective_truth.machine.compare import compare
from collective_truth.machine.facts import env_text
from collective_truth.report.diff import DIFF_FORMATS, diff_json

WITHOUT_TORCH = [
    sys.executable,
    "-c",
    "import sys; sys.modules['torch'] = None; from collective_truth.cli.app import main; main()",
]
SUM = ("all_reduce/float32/n=64/op=sum/values=full_range",)


def test_env_is_portable_and_can_be_laid_beside_a_run(clean_run, tmp_path):
    ran = command("env", "--backend", "gloo")
    assert ran.code == 0
    assert sys.prefix + "/" not in ran.out
    (tmp_path / "env.txt").write_text(ran.out)
    diff = command("diff", tmp_path / "env.txt", clean_run, "--format", "json").json
    assert {"backend", "torch.version", "os.kernel", "library.libtorch_cpu.sha256"} <= diff["same"].keys()
    assert (diff["outcomes_differ"], diff["b"]["verdict"]) == (None, "clean")


def test_env_without_torch_gives_the_host():
    facts = command("env", "--format", "json", prefix=WITHOUT_TORCH, env={"NCCL_PROTO": "LL"}).json
    assert facts["torch.version"].startswith("unknown: torch is not installed")
    assert (facts["env.NCCL_PROTO"], "os.kernel" in facts) == ("LL", True)


def test_env_does_not_fall_back_from_what_was_asked():
    ran = command("env", "--backend", "gloo", "--import", "no_such_module")
    assert (ran.code, ran.out) == (2, "")


@pytest.mark.parametrize("write", [json.dumps, env_text, lambda facts: f"$ env\n```\n{env_text(facts)}\n```\n"])
def test_saved_output_reads_back_exactly(tmp_path, write):
    facts = {"os.kernel": "6.8", "env.A": "", "env.B": "x\nos.kernel  1", "env.C": '"q"', "conf.~/.n.D": " a  b "}
    (tmp_path / "saved").write_text(write(facts))
    side = load_side(tmp_path / "saved")
    assert (side.fingerprint, side.result) == (facts, None)


@pytest.mark.parametrize("content", [b"", b"hello", b"{", b'{"os.kernel": 1}', b'{"verdict": "clean"}', b"\xff\x00"])
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "other").write_bytes(content)
    with pytest.raises(UsageError, match="is not a run folder"):
        load_side(tmp_path / "other")


def test_a_run_does_not_differ_from_itself(clean_run):
    diff = diff_sides(load_side(clean_run), load_side(clean_run))
    assert (diff.outcomes_differ, diff.facts.differs, diff.confounded, diff.support) == (False, {}, [], {})


def test_different_outcomes_name_every_confounded_axis(clean_run, corrupt_run):
    good, bad = load_side(clean_run), load_side(corrupt_run)
    other = {"library.libtorch_cpu.sha256": "0", "platform.machine": "odd", "gpu.count": "unknown: hidden"}
    diff = diff_sides(good, Side(bad.label, bad.fingerprint | other, bad.result))
    data = diff_json(diff)
    assert [each["axis"] for each in data["confounded"]] == ["injected faults", "library", "platform", "settings"]
    assert data["confounded"][1]["experiment"].startswith("On B's machine")
    assert "gpu.count" in data["not_ruled_out"]["GPU"]
    assert data["chance"] == pytest.approx(1 / 15)  # 2 wrong among 6 trials, both on one side
    assert [(arm["verdicts"], arm["changed"]) for arm in data["arms"]] == [
        (("clean", "corrupt"), True),
        (("clean", "not run"), False),
    ]
    assert {cell["outcomes"] for cell in data["support"]} == {("pass", "wrong")}
    for format in ("text", "markdown"):
        text = DIFF_FORMATS[format](diff)
        assert all(phrase in text for phrase in ("INJECTED", "are confounded", "Raise --repeats", "CHANGED"))


def test_markdown_names_no_host(clean_run):
    run = load_side(clean_run)
    saved = Side("env.txt", {"host.name": "lab-gpu7", "env.LD_LIBRARY_PATH": "/home/alice/lib"})
    text = DIFF_FORMATS["markdown"](diff_sides(run, saved))
    assert "host-1" in text and "lab-gpu7" not in text and "alice" not in text


def test_two_corrupt_runs_are_compared_case_by_case(sweep):
    cases = {"all_gather": "all_gather.list/int8/n=4", "scatter": "scatter/int8/n=4/root=0"}
    runs = (sweep(cases=tuple(cases.values()), inject=(f"bitflip@1:only={name}",)) for name in cases)
    diff = diff_sides(*(load_side(run.path) for run in runs))
    assert {each["case"]: each["change"] for each in diff_json(diff)["cases"]} == {
        cases["all_gather"]: "mended",
        cases["scatter"]: "broke",
    }
    assert DIFF_FORMATS["text"](diff).startswith("The outcomes differ. From A to B: 1 case broke; 1 case mended.")


def test_a_name_or_an_install_path_is_no_axis():
    a = {"host.name": "a", "library.l.path": "/a", "library.l.sha256": "1", "gpu.0.driver": "1", "gpu.0.name": "x"}
    b = {"host.name": "b", "library.l.path": "/b", "library.l.sha256": "1", "gpu.0.driver": "2", "gpu.0.name": "y"}
    assert [each.axis for each in confounds(compare(a, b), "A", "B")] == ["driver", "GPU"]


def test_digests_are_compared_only_at_one_world_size(sweep):
    before, after, larger = (load_side(sweep(cases=SUM, nproc=nproc).path) for nproc in (2, 2, 3))
    same = diff_sides(before, after)
    assert (same.digests_compared, same.digests) == (1, {})
    assert diff_sides(before, larger).digests_compared == 0
    after.result.trials[0].digests[SUM[0], 0] = "other bits"
    changed = diff_sides(before, after)
    assert (list(changed.digests), changed.outcomes_differ) == (list(SUM), False)
    assert "differ in 1 of 1 sum" in DIFF_FORMATS["text"](changed)
