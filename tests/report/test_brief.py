"""The answer on one screen, the commands in reports, and the issue that is pasted."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path
from tempfile import gettempdir

import pytest
from conftest import ROOT
from msgspec import structs

from collective_truth import UsageError, load
from collective_truth.analysis.result import Finding
from collective_truth.analysis.summaries import find_faults, sole_sender
from collective_truth.cli.output import Printer
from collective_truth.plan.model import Arm
from collective_truth.report.brief import Brief, as_screen
from collective_truth.report.document import Command
from collective_truth.report.formats import FORMATS
from collective_truth.report.markdown import GITHUB_LIMIT, as_markdown
from collective_truth.report.run import run_document

LOGS = ["blind-spot/script", "flagcx", "gloo-layouts", "nccl-one-rank", "nccl-stress", "selftest-nccl"]


def as_a_shell_reads(command, **env):
    done = subprocess.run(["/bin/sh", "-c", f"printf '%s\\n' {command}"], env=env, capture_output=True, text=True)
    return done.stdout.splitlines()


@pytest.mark.parametrize("name", LOGS)
def test_every_answer_fits_the_screen(name):
    result = load(ROOT / "logs" / name)
    for path in ("runs/a", "/".join(["deep"] * 40)):
        lines = FORMATS["brief"]([replace(result, path=Path(path))]).splitlines()
        assert sum(max(1, -(-len(line) // 80)) for line in lines) < 24
        assert all(len(line) <= 80 for line in lines if "deep" not in line)
        assert lines[0].startswith(result.verdict.upper()) and any(line.startswith("- ") for line in lines)


def test_several_runs_share_one_screen_which_shows_the_worst():
    names = ("nccl-quick", "nccl-layouts", "flagcx")
    text = FORMATS["brief"]([load(ROOT / "logs" / name) for name in names])
    assert len(text.splitlines()) < 24 and text.startswith("CORRUPT") and "Of 3 runs (2 corrupt, 1 clean" in text


def test_no_sender_is_named_where_a_sum_is_wrong_too():
    slot, total = (Finding("default", 0, 0, "", ("zeroed",), "", sources=sources) for sources in ((1,), ()))
    assert (sole_sender([slot]), sole_sender([slot, total])) == (1, None)


def test_one_fault_is_told_once(corrupt_run, capsys):
    result = load(corrupt_run)
    assert Printer("text", False, None)([result]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if line[:2] == "- "] == ["- On rank 1: one or two bits of an element are flipped."]
    assert sum(line.startswith("Not tested: ") for line in lines) == 1 and "--format=markdown" in "".join(lines)
    Printer("text", True, None)([result])
    assert "Findings, the smallest" in capsys.readouterr().out


def test_a_kind_that_fits_by_chance_is_no_second_fault(corrupt_run):
    result = load(corrupt_run)
    *most, last = (replace(finding, kinds=("unexplained",)) for finding in result.findings)
    for stray, faults in ((replace(last, kinds=("flipped-bits",)), 1), (replace(last, rank=0, kinds=("zeroed",)), 2)):
        assert len(find_faults(result, [*most, stray])) == faults


def test_a_long_command_breaks_between_words_and_still_runs():
    words = ["report", "my runs/it's $here", *["--case=all_gather.single/float32/n=64"] * 3]
    command = as_screen(Brief([], [], [], [Command(words, "why")])).removeprefix("Next:\n")
    assert "\\\n" in command and as_a_shell_reads(command) == words


def test_no_command_holds_a_placeholder(corrupt_run):
    result = load(corrupt_run)
    recorded = ["run", "--import=<tmp>/a.py", "--import", "<cwd>/b.py", "<home>/c", "--arm=x:MY_KEY=<withheld> B=1"]
    result.header = structs.replace(result.header, command=recorded)
    for format in ("text", "markdown"):
        (line,) = (line for line in FORMATS[format]([result]).splitlines() if "truth run" in line)
        assert "<" not in line and as_a_shell_reads(line, HOME=str(Path.home()), MY_KEY="k")[2:7] == [
            f"--import={gettempdir()}/a.py",
            "--import",
            "./b.py",
            f"{Path.home()}/c",
            "--arm=x:MY_KEY=k B=1",
        ]


def test_markdown_is_redacted_and_the_terminal_is_not(corrupt_run):
    result = load(corrupt_run)
    result.doubts.append(f"lost {result.nodes[0].name}:29500 at 10.1.2.3, in /home/someone/job")
    assert "lost `host-1:29500` at `<ipv4-1>`, in `<home-of-user-" in FORMATS["markdown"]([result])
    assert "10.1.2.3" in FORMATS["text"]([result])


def test_a_name_in_the_path_of_a_library_is_still_replaced(corrupt_run, copy_of, monkeypatch):
    monkeypatch.setenv("USER", "alice")
    header = json.loads((path := copy_of(corrupt_run) / "plan.json").read_text())
    header["plan"]["arms"][0]["library"] = "/builds/alice/libnccl.so"
    path.write_text(json.dumps(header))
    text = FORMATS["markdown"]([load(path.parent)])
    assert "/libnccl.so" in text and "alice" not in text


def test_markdown_fits_an_issue_and_keeps_the_arm_that_failed(clean_run, corrupt_run):
    result, passing = load(corrupt_run), load(clean_run).arms[0]
    many = [
        replace(passing, arm=Arm(f"arm{n}", 2, {"GLOO_NOTE": "é_" * 200}), trials=[], planned=0) for n in range(240)
    ]
    document = run_document(replace(result, arms=[*many, *result.arms]))
    for documents in ([document], [run_document(result)] * 30):
        text = as_markdown(*documents)
        assert len(text.encode()) < GITHUB_LIMIT and "shortened" in text
        assert all(needed in text for needed in ("| default | 2 | 0 | 2 |", "### Stack", "truth replay"))


def test_files_are_checked_first_and_a_failed_write_keeps_the_verdict(clean_run, corrupt_run, tmp_path):
    (tmp_path / "file").touch()
    for name, complaint in (("a.pdf", "format"), ("plan.json", "evidence"), ("file/a.md", "in the way")):
        with pytest.raises(UsageError, match=complaint):
            Printer("text", False, [tmp_path / name])
    show = Printer("text", False, [tmp_path / "a.md"])
    (tmp_path / "a.md").mkdir()
    assert [show([load(run)]) for run in (clean_run, corrupt_run)] == [3, 1]
