"""Many kills, and many trials. Run with -s to see the figures."""

import random
import time
from contextlib import suppress

import psutil
import pytest
from runs import TINY, Background, finished_trials, kill_everything

from collective_truth.analysis.verdict import load

pytestmark = pytest.mark.long


def test_fifty_kills_lose_and_duplicate_nothing(tmp_path, marked):
    kills, repeats, rng = 50, 400, random.Random(0)
    folder, env = tmp_path / "run", marked.env | {"TMPDIR": str(tmp_path)}
    words = [*TINY, "--repeats", repeats, "--inject", "bitflip@1:every=7", "--out", folder]
    done, before = [], {}
    for kill in range(kills):
        run = Background("run", *words, *["--resume"] * (folder / "plan.json").exists(), env=env)
        # Most of a session is its start, so most kills are aimed at the trials, where records are being written.
        if rng.random() < 0.7:
            run.wait_for(lambda: len(finished_trials(folder)) > len(done))  # noqa: B023
            time.sleep(rng.uniform(0, 0.2))
        else:
            time.sleep(rng.uniform(0, 2))
        kill_everything(marked) if rng.random() < 0.5 else run.process.kill()
        assert run.finish().code == -9, kill
        marked.assert_none_left(90)

        written = {path: path.read_bytes() for path in folder.rglob("*.jsonl")}
        assert all(written[path].startswith(content) for path, content in before.items()), kill
        before, done = written, finished_trials(folder)
        assert len(set(done)) == len(done), kill
        if written:
            result = load(folder)
            assert result.verdict != "clean" and not result.breaks, kill
            assert set(done) <= {(t.arm, t.number) for t in result.trials if t.outcome in ("pass", "wrong")}, kill

    assert Background("run", *words, "--resume", env=env).finish(1200).code == 1
    result = load(folder)
    assert (result.doubts, result.sealed) == ([], True)
    assert [trial.outcome for trial in result.trials] == ["pass" if n % 7 else "wrong" for n in range(repeats)]
    assert [finding.trial for finding in result.findings] == list(range(0, repeats, 7))
    print(f"{kills} kills, with {len(done)} of {repeats} trials done by the last. {result.notes[0]}")


def usage(marked, scratch):
    """The least of several looks, so that a trial's own processes and files count as little as can be."""
    looks = []
    while len(looks) < 10:
        processes = marked.processes()
        pids = {process.pid for process in processes if "collective_truth.worker" in command_line(process)}
        with suppress(psutil.Error, OSError):
            lasting = [process for process in processes if process.ppid() not in pids and process.cmdline()]
            looks.append(
                {
                    "processes": len(lasting),
                    "forks": len(processes) - len(lasting),
                    "descriptors": sum(process.num_fds() for process in lasting),
                    "MiB": sum(process.memory_info().rss for process in lasting) / 2**20,
                    "scratch files": len(list(scratch.glob("*/*"))),
                }
            )
    return {name: min(look[name] for look in looks) for name in looks[0]}


def command_line(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []


def test_two_thousand_clean_trials_raise_no_alarm_and_leak_nothing(tmp_path, marked):
    folder, scratch = tmp_path / "run", tmp_path / "scratch"
    scratch.mkdir()
    words = ["--backend", "gloo", "--suite", "upstream", "--repeats", 2000, "--out", folder, "--format", "json"]
    run, rank_0 = Background("run", *words, env=marked.env | {"TMPDIR": str(scratch)}), folder / "ranks/0000.jsonl"

    def usage_after(trials):
        for step in range(0, trials + 1, 100):
            run.wait_for(lambda: rank_0.exists() and rank_0.read_bytes().count(b'"type":"end"') >= step)  # noqa: B023
        return usage(marked, scratch)

    early, late = usage_after(100), usage_after(1800)
    ran = run.finish(1200)
    print(f"after 100 trials: {early}\nafter 1,800: {late}")
    assert (ran.code, ran.json["arms"][0]["pass"], ran.json["findings"]) == (0, 2000, [])
    # What one trial holds while it runs.
    slack = {"processes": 0, "forks": 2, "descriptors": 6, "MiB": 8, "scratch files": 3}
    assert {name: late[name] for name in slack if late[name] > early[name] + slack[name]} == {}
    marked.assert_none_left()
    assert not list(scratch.glob("collective-truth-*"))
