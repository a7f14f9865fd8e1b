"""Exit code 1 means corrupt, and nothing else."""

import os
import subprocess
import sys

import pytest
import typer
from conftest import COMMAND, SMALL, command

from collective_truth import load
from collective_truth.cli.run import selftest
from collective_truth.conductor.job import Job

ENTRY_POINT = [sys.executable, "-c", "import sys; from collective_truth.cli.app import main; sys.exit(main())"]


def redirected(redirection, *words):
    return command(*words, prefix=["bash", "-c", f'exec "$@" {redirection}', "bash", *COMMAND])


def with_no_reader(*words):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        return subprocess.run([*COMMAND, *map(str, words)], stdout=pipe, stderr=pipe, timeout=300).returncode


def test_a_run_outlives_its_reader(tmp_path):
    assert with_no_reader("run", *SMALL, "--repeats=1", "--out", tmp_path / "run") == 0


def test_a_closed_pipe_changes_no_exit_code(clean_run, corrupt_run):
    commands = [["report", clean_run], ["report", corrupt_run], ["--help"], ["--no-such"], ["report", "no-such"]]
    assert [with_no_reader(*words) for words in commands] == [0, 1, 0, 2, 2]


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-"])
def test_lost_output_is_inconclusive_unless_the_run_is_corrupt(clean_run, corrupt_run, redirection):
    for words, code in [(["report", clean_run], 3), (["report", corrupt_run], 1), (["--version"], 3)]:
        ran = redirected(redirection, *words)
        assert ran.code == code and "the output could not be written" in ran.err and "Traceback" not in ran.err


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_message_that_cannot_be_written_changes_no_exit_code(redirection):
    ran = redirected(redirection, "run", "--repeats=0")
    assert (ran.code, ran.out) == (2, "")
    assert redirected(f">/dev/full {redirection}", "--help").code == 3


@pytest.mark.parametrize("prefix", [COMMAND, ENTRY_POINT], ids=["module", "script"])
@pytest.mark.parametrize(
    ("package", "failure"),
    [("typer", "ImportError('broken')"), ("typer", "TypeError('broken')"), ("yaml", "SystemExit('broken')")],
)
def test_a_broken_dependency_is_inconclusive(tmp_path, prefix, package, failure):
    (tmp_path / f"{package}.py").write_text(f"raise {failure}")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    ran = command("run", "--dry-run", prefix=prefix, env={"PYTHONPATH": path})
    assert ran.code == 3 and "broken" in ran.err


def test_a_failed_self_test_is_not_corruption(clean_run, monkeypatch):
    monkeypatch.setattr(Job, "run_here", lambda job: load(clean_run))  # a real run, in which no fault was caught
    with pytest.raises(typer.Exit) as leaving:
        selftest(nproc=2, backend="gloo")
    assert leaving.value.exit_code == 3
