"""Keeping scripts: pins, the store, downloads and patterns. Nothing here starts torch."""

import hashlib
import json
import subprocess
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from typer.testing import CliRunner

from collective_truth.analysis import script as patterns
from collective_truth.analysis.script import matching_lines
from collective_truth.cli.commands import app
from collective_truth.records.run import Pin
from collective_truth.upstream.store import PINS, kept, names

CONTENT = b"# caf\xe9, which is not UTF-8\nprint('ALL CORRECT')\n"
STORED = Path(".collective-truth/upstream/mine/script.py")


@pytest.fixture(autouse=True)
def folder_with_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("check.py").write_bytes(CONTENT)
    monkeypatch.setitem(PINS, "known", replace(Pin.of("known", CONTENT), sees="rank 0 only", pass_pattern="FINE"))


def upstream(*words):
    return CliRunner().invoke(app, ["upstream", *words])


def test_a_script_is_kept_byte_for_byte_and_out_of_git():
    md5 = hashlib.md5(CONTENT).hexdigest()
    added = upstream("add", "check.py", "--name", "mine", "--md5", md5.upper())
    assert added.exit_code == 0 and md5 in added.output
    assert STORED.read_bytes() == CONTENT
    subprocess.run(["git", "init", "-q"], check=True)
    assert subprocess.check_output(["git", "status", "--porcelain"], text=True) == "?? check.py\n"


def test_pinned_bytes_get_the_pin_under_any_name():
    upstream("add", "check.py", "--name", "mine")
    assert kept("mine").pin == replace(PINS["known"], name="mine")


@pytest.mark.parametrize(
    ("content", "line_ends"),
    [(CONTENT.replace(b"\n", b"\r\n"), True), (CONTENT.rstrip(), True), (CONTENT + b"#\n", False)],
)
def test_other_bytes_are_refused_under_a_pins_name(content, line_ends):
    Path("check.py").write_bytes(content)
    refused = upstream("add", "check.py", "--name", "known")
    assert refused.exit_code == 2 and PINS["known"].md5 in refused.output
    assert ("line ends" in refused.output) == line_ends
    assert names() == []


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["add", "check.py", "--name", "rccl-6565"], "does not match the pin"),
        (["add", "check.py", "--name", "mine", "--md5", "0" * 32], "--md5"),
        (["add", "check.py", "--name", "../mine"], "name"),
        (["add", "absent.py", "--name", "mine"], "cannot read"),
        (["add", "check.py", "--name", "mine", "--fail-pattern", "("], "regular expression"),
        (["add", "check.py", "--name", "mine", "--pass-pattern", ".*"], "prints nothing"),
        (["run", "known"], "upstream fetch known"),
        (["audit", "mine"], "upstream add"),
        (["fetch", "mine"], "unknown pin"),
    ],
)
def test_bad_input_is_refused(words, complaint):
    refused = upstream(*words)
    assert refused.exit_code == 2 and complaint in refused.output
    assert names() == []


def test_a_name_is_reused_only_on_request():
    upstream("add", "check.py", "--name", "mine")
    Path("check.py").write_bytes(b"pass\n")
    assert upstream("add", "check.py", "--name", "mine").exit_code == 2
    assert kept("mine").content == CONTENT
    assert upstream("add", "check.py", "--name", "mine", "--replace").exit_code == 0
    assert kept("mine").content == b"pass\n"


def test_a_script_changed_in_the_store_does_not_run():
    upstream("add", "check.py", "--name", "mine")
    STORED.write_bytes(CONTENT + b"#\n")
    refused = upstream("run", "mine", "--out", "run")
    assert refused.exit_code == 2 and "md5" in refused.output and not Path("run").exists()
    states = {row["name"]: row["state"] for row in json.loads(upstream("list", "--format", "json").output)}
    assert states["mine"].startswith("damaged") and states["rccl-6565"] == "not fetched"


def test_fetch_keeps_only_the_pinned_bytes(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("other.py").write_bytes(b"pass\n")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            for name, complaint in (("other.py", "does not match"), ("absent.py", "404")):
                refused = upstream("fetch", "known", "--url", f"{address}/{name}")
                assert refused.exit_code == 2 and complaint in refused.output and names() == []
            assert upstream("fetch", "known", "--url", f"{address}/check.py").exit_code == 0
        finally:
            server.shutdown()
    assert kept("known").content == CONTENT


def test_the_default_patterns_read_only_what_a_script_claims():
    failures = ["3 FAILING CASES\n", "10 FAILING CASES\n", "ALL CORRECT2 FAILING CASES\n"]
    passes = ["==> ALL CORRECT\n", "ALL CORRECTALL CORRECT\n", failures[-1]]
    neither = [
        "0 FAILING CASES\n",
        "NOT ALL CORRECT\n",
        "",
        "s.py:3: FutureWarning: old\n  print('ALL CORRECT' if gather() else '1 FAILING CASES')\n",
        "[rank0]:   File \"s.py\", line 3, in f\n[rank0]:     print('1 FAILING CASES' if f() else 'ALL CORRECT')\n",
    ]
    outputs = failures + passes + neither
    assert set(matching_lines(Pin.fail_pattern, outputs)) == set(failures)
    assert set(matching_lines(Pin.pass_pattern, outputs)) == set(passes)


@pytest.mark.parametrize("pattern", ["(a+)+b", "("])
def test_an_endless_or_broken_pattern_gives_no_answer(pattern, monkeypatch):
    monkeypatch.setattr(patterns, "_CPU_SECONDS", 0.1)
    assert matching_lines(pattern, ["a" * 100]) is None
