"""Runs that end badly: nothing is lost, nothing is left running, and --resume finishes them."""

import ipaddress
import json
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
from conftest import COMMAND, command
from runs import TINY, Background, contents, finished_trials, kill_everything, records

from collective_truth.analysis.verdict import load
from collective_truth.conductor.job import Job
from collective_truth.conductor.progress import Progress
from collective_truth.conductor.resume import stored_run
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import claim, new_header, require_unused
from collective_truth.plan.model import Arm
from collective_truth.plan.request import Request

CASES = ("all_gather.list/float32/n=64",)


@pytest.fixture(scope="module")
def resume(cluster):
    """Finishes a run of three ranks on the shared cluster, as `run --resume` would on one of its own."""
    return lambda folder, **asked: Job(Request(**asked), folder, True, Progress()).conduct(cluster)


def kill_after(folder, marker, keep_journal=1):
    """Leaves a finished run as a kill would have, just after each rank's first line that holds `marker`."""
    (folder / "SHA256SUMS").unlink()
    for path in folder.glob("ranks/*.jsonl"):
        content = path.read_bytes()
        path.write_bytes(content[: content.index(marker) + len(marker)])
    journal = folder / "run.jsonl"
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:keep_journal]))
    return folder


def preempt(run, marked):
    for process in marked.processes():
        with suppress(psutil.NoSuchProcess):
            process.terminate()


ENDINGS = {
    "kill -9 of the launcher": lambda run, marked: run.process.kill(),
    "kill -9 of everything": lambda run, marked: kill_everything(marked),
    "Ctrl-C": lambda run, marked: run.process.send_signal(signal.SIGINT),
    "SIGTERM to every process": preempt,
}


@pytest.mark.long
def test_one_run_outlives_every_kind_of_ending(tmp_path, marked):
    folder, words = tmp_path / "run", [*TINY, "--repeats", 100_000]
    env, done = marked.env | {"TMPDIR": str(tmp_path)}, []
    for ending, end in ENDINGS.items():
        run = Background("run", *words, "--out", folder, env=env)
        enough = len(done) + 2
        run.wait_for(lambda: len(finished_trials(folder)) >= enough)  # noqa: B023
        end(run, marked)
        ran = run.finish()
        marked.assert_none_left(60)
        if "kill -9" not in ending:
            assert ran.code == 3 and ran.out.startswith("INCONCLUSIVE: the run is incomplete"), (ending, ran)
        earlier, done, result = done, finished_trials(folder), load(folder)
        assert done[: len(earlier)] == earlier and len(set(done)) == len(done), ending
        assert (result.verdict, result.arms[0].counts["pass"], result.breaks) == ("inconclusive", len(done), []), ending
        assert result.stopped, ending
        words = ["--resume"]


@pytest.fixture
def small_disk(tmp_path):
    def mount(*options):
        return subprocess.run(["mount", *options, tmp_path], capture_output=True, text=True)

    if (mounted := mount("-t", "tmpfs", "-o", "size=36k", "tmpfs")).returncode:
        pytest.skip(f"needs the right to mount a tmpfs: {mounted.stderr}")
    yield tmp_path, lambda: mount("-o", "remount,size=8m").check_returncode()
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk(small_disk, marked):
    disk, make_room = small_disk
    ran = command("run", *TINY, "--repeats", 30, "--out", disk / "run", "--format", "json", env=marked.env)
    marked.assert_none_left()
    assert (ran.code, ran.json["complete"]) == (3, False), ran.err
    assert "No space left on device" in ran.json["doubts"][0]
    assert 0 < ran.json["arms"][0]["pass"] == len(finished_trials(disk / "run")) < 30

    make_room()
    ran = command("run", *TINY, "--repeats", 30, "--out", disk / "run", "--resume", "--format", "json")
    assert (ran.code, ran.json["doubts"], ran.json["arms"][0]["pass"]) == (0, [], 30)
    assert sorted(finished_trials(disk / "run")) == [("default", number) for number in range(30)]


@pytest.fixture(scope="module")
def three_trials(sweep):
    return sweep(nproc=3, repeats=3, cases=CASES, seed=5).path


@pytest.mark.parametrize("marker", [b'{"type":"ope', b'"trial":1', b'"type":"end"', b'"role":"control"', b'"kinds":'])
def test_resume_finishes_and_counts_nothing_twice(marker, three_trials, copy_of, resume):
    folder = kill_after(copy_of(three_trials), marker)
    assert load(folder).verdict == "inconclusive"
    result = resume(folder)
    assert (result.doubts, result.verdict, result.sealed, result.arms[0].counts["pass"]) == ([], "clean", True, 3)
    assert sorted(finished_trials(folder, 3)) == [("default", number) for number in range(3)]


def test_half_a_finding_is_never_forgotten(three_trials, copy_of, resume):
    folder = kill_after(copy_of(three_trials), b'"trial":1,"attempt":0,"members":[[0,3]]}\n')
    with (folder / "ranks/0001.jsonl").open("a") as file:
        file.write('{"type":"finding","launch":"0.1","case":"all_')
    result = resume(folder)
    assert (result.verdict, result.arms[0].counts["pass"]) == ("inconclusive", 3)
    assert "is truncated or damaged" in result.doubts[0]


def test_resuming_a_finished_run_changes_nothing(three_trials, copy_of, resume):
    folder = copy_of(three_trials)
    assert resume(folder).verdict == "clean"
    assert contents(folder) == contents(three_trials)


def test_a_run_killed_before_its_first_record(tmp_path, resume):
    claim(tmp_path, new_header(Request(repeats=2, cases=CASES).resolve("gloo", "cpu", 3)))
    assert load(tmp_path).verdict == "inconclusive"
    result = resume(tmp_path)
    assert (result.verdict, result.arms[0].counts["pass"]) == ("clean", 2)


def test_a_run_killed_while_writing_its_plan_is_simply_started_again(tmp_path):
    (tmp_path / "ranks").mkdir()
    (tmp_path / ".plan.json.0123").write_text('{"form')
    with pytest.raises(UsageError, match="leave --resume out"):
        stored_run(tmp_path, Request())
    require_unused(tmp_path)


@pytest.mark.parametrize("marker", [b'"kinds":["flipped-bits"]}]}\n', b'"trial":1'], ids=["in its trial", "after it"])
def test_an_earlier_wrong_result_stays(marker, sweep, resume):
    folder = sweep(nproc=3, repeats=2, cases=CASES, inject=("bitflip@all:every=2",), locate=False).path
    result = resume(kill_after(folder, marker))
    assert (result.verdict, result.doubts) == ("corrupt", [])
    assert ([trial.outcome for trial in result.trials], len(result.findings)) == (["wrong", "pass"], 3)


@pytest.mark.parametrize(
    ("asked", "what"),
    [
        ({"repeats": 4}, "arms"),
        ({"arms": (Arm("default", 0, {"GLOO_SOCKET_IFNAME": "lo,lo"}),)}, "arms"),
        ({"inject": ("bitflip@1",)}, "arms"),
        ({"suite": "upstream"}, "cases"),
        ({"seed": 6}, "seed"),
        ({"nproc": 2}, "nproc"),
        ({"backends": ("nccl",)}, "backend"),
        ({"duration": 5.0}, "duration"),
    ],
)
def test_a_changed_plan_is_refused(asked, what, three_trials, copy_of, resume):
    folder = kill_after(copy_of(three_trials), b'"trial":1')
    before = contents(folder)
    with pytest.raises(UsageError, match=rf"the plan has changed \({what}\)"):
        resume(folder, **asked)
    assert contents(folder) == before


@pytest.mark.parametrize("key", ["torch.version", "library.libtorch_cpu.sha256", "env.GLOO_DEVICE_TRANSPORT"])
def test_changed_software_is_refused(key, three_trials, copy_of, resume):
    folder = kill_after(copy_of(three_trials), b'"trial":1')
    session = json.loads((folder / "run.jsonl").read_text())
    session["nodes"][0]["fingerprint"][key] = "another"
    (folder / "run.jsonl").write_text(json.dumps(session) + "\n")
    before = contents(folder)
    with pytest.raises(UsageError, match=f"has changed: {key} was another"):
        resume(folder)
    assert contents(folder) == before


def test_a_soak_goes_on_for_the_time_that_is_left(sweep, resume):
    arms = (Arm("one", 1), Arm("two", 1))
    folder = kill_after(sweep(nproc=3, cases=CASES, arms=arms, duration=1.0).path, b'"arm":"two"')
    result, done = resume(folder), finished_trials(folder, 3)
    assert (result.verdict, result.doubts) == ("clean", [])
    assert result.seconds >= 1 and len(set(done)) == len(done) == sum(arm.counts["pass"] for arm in result.arms)
    assert all(arm.counts["pass"] for arm in result.arms)


HOPELESS = {
    "error": Arm("hopeless", 0, {"GLOO_SOCKET_IFNAME": "absent0"}),
    "hang": Arm("hopeless", 0, inject=("hang@1",), case_timeout=0.5),
}


@pytest.mark.parametrize("outcome", HOPELESS)
def test_a_hopeless_arm_is_cut_short(outcome, sweep):
    result = sweep(repeats=6, cases=CASES, arms=(HOPELESS[outcome], Arm("sound", 0)))
    hopeless, sound = result.arms
    assert (hopeless.counts[outcome], hopeless.counts["missing"], sound.counts["pass"]) == (3, 3, 6)
    assert result.verdict == "inconclusive"
    assert "arm hopeless was cut short: its first 3 trials all hung or failed at the start" in result.doubts


@pytest.mark.parametrize(("marker", "journal"), [(b'"trial":2', 1), (b'"trial":4', 2)], ids=["before", "after"])
def test_an_arm_is_cut_once_across_sessions(marker, journal, sweep, resume):
    folder = sweep(nproc=3, repeats=6, cases=CASES, arms=(HOPELESS["error"], Arm("sound", 0))).path
    result = resume(kill_after(folder, marker, journal))
    assert [arm.ran for arm in result.arms] == [3, 6]
    assert (folder / "run.jsonl").read_text().count('"type":"cut"') == 1


def test_an_arm_that_sometimes_works_is_not_cut(sweep):
    result = sweep(repeats=7, cases=CASES, inject=("crash@1:every=2",))
    assert (result.arms[0].cut, result.arms[0].ran) == (None, 7)


def test_an_existing_folder_is_never_overwritten(three_trials, copy_of, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "todo.txt").write_text("mine")
    for folder in (copy_of(three_trials), tmp_path / "notes"):
        before, ran = contents(folder), command("run", *TINY, "--out", folder)
        assert (ran.code, contents(folder)) == (2, before)
        assert "never overwritten" in ran.err


def test_two_runs_at_once_keep_apart_and_on_loopback(tmp_path, marked, resume):
    """Both hold still in their second trial, with their communicators open."""
    words = [*TINY, "--arm", "sound", "--arm", "held:GLOO_HELD=1", "--inject", "hang@1:when=GLOO_HELD=1"]
    prefix = ["env", "-C", tmp_path, "-u", "GLOO_SOCKET_IFNAME", *COMMAND]
    runs = [Background("run", *words, "--nproc", n, "--timeout", 600, env=marked.env, prefix=prefix) for n in (2, 3)]
    runs[1].wait_for(lambda: sum(bool(records(folder, 1, "fired")) for folder in tmp_path.glob("runs/*")) == 2)
    folders = sorted(tmp_path.glob("runs/*"), key=lambda folder: load(folder).plan.nproc)
    assert [load(folder).arms[0].counts["pass"] for folder in folders] == [1, 1]

    workers = [process for process in marked.processes() if "collective_truth.worker" in process.cmdline()]
    pids = {worker.pid for worker in workers}
    addresses = {ipaddress.ip_address(socket.laddr.ip) for socket in psutil.net_connections() if socket.pid in pids}
    assert addresses and all(address.is_loopback for address in addresses)
    assert load(folders[0]).variables["GLOO_SOCKET_IFNAME"] == "lo"
    with pytest.raises(UsageError, match="still going"):
        resume(folders[1])

    for run in runs:
        run.process.terminate()
    assert [run.finish().code for run in runs] == [3, 3]
    marked.assert_none_left()
