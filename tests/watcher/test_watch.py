"""`watch` on real jobs, with faults planted on the wire."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from conftest import COMMAND, TORCHRUN, command, wait_until

import collective_truth
from collective_truth.report.formats import BRIEF, FORMATS

HERE = Path(__file__).parent
HOST = socket.gethostname()
JOBS = ["ddp", "ddp_bf16", "ddp_overflow", "fsdp", "tensor_parallel", "compiled", "pipeline", "plain"]
if torch.__version__ < "2.6":
    JOBS.remove("fsdp")  # it needs a GPU there
FLOAT32_JOBS = ["ddp", "tensor_parallel", "pipeline", *(["fsdp_float32"] if "fsdp" in JOBS else [])]


@pytest.fixture(scope="session")
def flip(tmp_path_factory):
    """The environment in which one rank's nth sizeable receive has a bit flipped: a high one, or a low one."""
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    library = tmp_path_factory.mktemp("flip") / "flip.so"
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "wire_flip.c", "-o", library, "-ldl"], check=True)
    return lambda rank, nth, high=False: {"LD_PRELOAD": str(library), "FLIP": f"{rank} {nth} {3 * high}"}


def scene(name, ranks=2):
    return [sys.executable, str(HERE / "scenes.py"), name, *([str(ranks)] if ranks else [])]


def job(ranks, steps, *names):
    return [*TORCHRUN, "--standalone", f"--nproc-per-node={ranks}", HERE / "job.py", "cpu", steps, *names]


def watch(folder, words, *options, env=None, timeout=300):
    ran = command("watch", "--out=run", *options, "--", *words, cwd=folder, env=env, timeout=timeout)
    return ran, collective_truth.load(folder / "run")


def start(folder, words, *options, env=None):
    words = [*COMMAND, "watch", "--out=run", *options, "--", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
    return subprocess.Popen(words, cwd=folder, env={**os.environ, **(env or {})}, start_new_session=True, **pipes)


def test_healthy_jobs_raise_no_alarm_and_have_the_same_losses(tmp_path):
    ran, result = watch(tmp_path, job(3, 9, *JOBS), "--twice=3")
    assert not result.findings and not result.watched[0].touched, ran.err
    assert all("checked in full" in doubt for doubt in result.doubts)  # they have 16-bit sums, and large maxima
    assert ran.out == command(*job(3, 9, *JOBS), prefix=[]).out and len(ran.out.splitlines()) == len(JOBS)
    seen = result.to_json()["watch"]
    assert seen["checked"] + sum(seen["partly"].values()) == seen["calls"] > 250
    assert seen["made_twice"] > 20 and seen["job_exit_code"] == 0
    collectives = "all_reduce reduce broadcast all_gather reduce_scatter all_to_all gather scatter send_recv"
    assert {sort.split()[0] for sort in seen["covered"]} >= set(collectives.split())
    assert "the infinity went in" in seen["nonfinite"][0] and seen["rounding_bounds"]["float32"] < 1e-5
    assert (tmp_path / "run/run.jsonl").stat().st_size < 40_000


def test_float32_training_is_clean(tmp_path):
    ran, result = watch(tmp_path, job(3, 6, *FLOAT32_JOBS))
    seen = result.to_json()["watch"]
    assert (ran.code, seen["checked"]) == (0, seen["calls"]), ran.err


@pytest.mark.long
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_no_false_alarm_in_many_calls(tmp_path, ranks):
    ran, result = watch(tmp_path, job(ranks, 1200, *JOBS), timeout=3600)
    world = result.watched[0]
    assert (world.findings, world.touched, world.unchecked) == ([], [], {}), ran.err
    assert result.job_code == 0 and world.calls > 34_000


@pytest.mark.parametrize("name", [name for name in ("ddp", "fsdp") if name in JOBS])
def test_a_bit_on_the_wire_is_caught_and_placed(tmp_path, flip, name):
    ran, result = watch(tmp_path, job(2, 8, name), env=flip(1, 10, high=True))
    assert ran.code == 1 and "flipped a bit" in ran.err
    first = result.findings[0]
    assert "called from job.py:" in first.summary and "on the default group" in first.summary
    assert any(finding.rank == 1 for finding in result.findings) and first.summary.endswith("in block 0")
    assert ran.err.index("collective-truth: CORRUPT") < ran.err.index("CORRUPT: wrong data in 1 of")


@pytest.fixture(scope="module")
def corrupt(tmp_path_factory, flip):
    folder = tmp_path_factory.mktemp("corrupt")
    ran, result = watch(folder, [*scene("gather", 3), "--hf-token", "hunter2hunter2"], env=flip(2, 8))
    assert ran.code == 1
    return result


def test_a_lowest_bit_in_moved_data_names_the_link(corrupt):
    (finding,) = corrupt.findings
    assert finding.summary == (
        "all_gather number 2 on the default group, 2,000 float32, called from scenes.py:25: "
        f"rank 2 on {HOST} holds different bits from those that rank {finding.sources[0]} sent, in block 0"
    )
    assert [suspect.receiver for suspect in corrupt.suspects.named] == [2] and corrupt.suspects.hosts == [HOST]


def test_its_folder_is_an_ordinary_one(corrupt, tmp_path, clean_run):
    for name, render in FORMATS.items():
        text = render([corrupt])
        assert "scenes.py:25" in text and "hunter2" not in text and "cold start" not in text.lower(), name
    assert len(FORMATS[BRIEF]([corrupt]).splitlines()) < 24
    assert command("bundle", corrupt.path, "--out", tmp_path / "b.zip").code == 0
    with zipfile.ZipFile(tmp_path / "b.zip") as bundle:
        assert f'"{HOST}"'.encode() not in bundle.read("run.jsonl")
    assert collective_truth.load(tmp_path / "b.zip").verdict == "corrupt"
    assert command("diff", corrupt.path, clean_run, "--format=json").json["outcomes_differ"]
    for words in (["shrink"], ["replay"], ["baseline"], ["run", "--resume", "--out"]):
        ran = command(*words, corrupt.path, cwd=tmp_path)
        assert ran.code == 2 and "watched job" in ran.err


def test_a_changed_folder_is_not_clean(corrupt, copy_of):
    journal = copy_of(corrupt.path) / "run.jsonl"
    world, *rest = journal.read_text().splitlines()
    journal.write_text("\n".join([json.dumps({**json.loads(world), "findings": [], "wrong": 0}), *rest]))
    assert collective_truth.load(journal.parent).verdict == "inconclusive"


def test_a_message(tmp_path, flip):
    _, result = watch(tmp_path, scene("messages"), env=flip(1, 3))
    assert result.findings[0].summary.startswith("message number 3 from rank 0 to rank 1 on the default group")


def test_an_error_within_rounding_needs_the_call_made_twice(tmp_path, flip):
    for folder, options, kinds in (("once", [], set()), ("twice", ["--twice=1"], {"unrepeatable"})):
        (tmp_path / folder).mkdir()
        ran, result = watch(tmp_path / folder, scene("sums"), *options, env=flip(1, 1))
        assert "flipped a bit" in ran.err and {finding.kind for finding in result.findings} == kinds


def test_a_nan_that_went_in_is_the_jobs_and_one_that_appeared_is_not(tmp_path, flip):
    ran, result = watch(tmp_path, scene("nan+ones"), env=flip(1, 1, high=True))
    assert [trial.outcome for trial in result.trials] == ["empty", "wrong"]  # a sum of NaN is not checked
    assert f"the NaN went in on rank 1 on {HOST}" in result.to_json()["watch"]["nonfinite"][0]
    assert ran.code == 1 and "NaN or infinity appeared inside the call" in result.findings[0].summary
    assert "Not the library's doing" in ran.err


def test_a_nan_that_follows_a_wrong_result_is_not_laid_on_the_job(tmp_path, flip):
    ran, result = watch(tmp_path, scene("ones_twice"), env=flip(1, 1, high=True))
    assert ran.code == 1 and "Perhaps caused by the wrong result: all_reduce number 2" in ran.err
    assert not any("library's doing" in render([result]) for render in FORMATS.values())


@pytest.mark.parametrize(("name", "about"), [("unlike_ops", "op of call number 2"), ("unlike_sizes", "size")])
def test_ranks_that_disagree(tmp_path, name, about):
    ran, result = watch(tmp_path, scene(name))
    assert ran.code == 3 and result.doubts[0].startswith(f"the ranks disagree on the {about}")


def test_unusual_calls_are_no_false_alarm_and_those_unseen_are_named(tmp_path):
    ran, result = watch(tmp_path, scene("unusual"), "--twice=2")
    assert (result.job_code, ran.out.count("refused:")) == (0, 2), ran.err
    assert all("checked in full" in doubt for doubt in result.doubts) and not result.findings
    reasons = " ".join(result.to_json()["not_tested"])
    assert all(words in reasons for words in ("sparse", "did not wait", "raised an error", "from any rank", "directly"))
    assert "shared memory" in reasons and result.to_json()["watch"]["covered"]["all_reduce float64 sum"] == 1


def test_a_write_to_another_bucket_excuses_nothing(tmp_path, flip):
    assert watch(tmp_path, scene("buckets"), env=flip(1, 1, high=True))[0].code == 1


def test_what_a_signal_handler_raises_reaches_the_job(tmp_path):
    assert watch(tmp_path, scene("preempted"))[0].out.count("handled") == 2


def test_ranks_make_the_same_calls_twice_though_one_has_had_a_call_refused(tmp_path):
    ran, result = watch(tmp_path, scene("refused_on_one_rank"), "--twice=3")
    assert result.job_code == 0 and not result.findings, ran.err


def test_a_job_that_writes_before_it_waits_is_not_blamed_on_the_library(tmp_path):
    ran, result = watch(tmp_path, scene("touched"))
    assert ran.code == 3 and "before it waited" in result.doubts[0]


def test_every(tmp_path):
    ran, result = watch(tmp_path, scene("many"), "--every=10")
    assert ran.code == 0 and 35 < result.calls < 45 and "of 400 that were made" in ran.err


def test_a_job_that_dies_keeps_its_finding_and_its_code(tmp_path, flip):
    ran, result = watch(tmp_path, scene("dies"), env=flip(1, 3))
    assert (ran.code, result.job_code) == (1, 7)
    assert result.doubts[0] == "the job failed: it exited with 7" and "died or lost touch" in result.doubts[1]


def test_no_call_is_inconclusive_and_the_job_keeps_its_own_startup(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('its own')")
    ran, result = watch(tmp_path, [sys.executable, "-c", "print('out')"], env={"PYTHONPATH": str(tmp_path)})
    assert (ran.code, ran.out) == (3, "its own\nits own\nout\n") and "no call was watched" in result.doubts[0]


@pytest.mark.parametrize("words", [["--every=0", "true"], ["--twice=0", "true"], ["--", "no-such-program"], []])
def test_bad_usage(tmp_path, words):
    assert command("watch", *words, cwd=tmp_path).code == 2 and not any(tmp_path.iterdir())


COUNTS_SIGNALS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
while True:
    open("ready", "w").close()
    signal.sigwait([signal.SIGUSR1])
    print("usr1", flush=True)
    while signal.sigtimedwait([signal.SIGUSR1], 1):
        print("again", flush=True)
"""


def test_signals_reach_the_job_once(tmp_path):
    watcher = start(tmp_path, [sys.executable, "-c", COUNTS_SIGNALS])
    for send in (watcher.send_signal, partial(os.killpg, watcher.pid), None):
        wait_until((tmp_path / "ready").exists)
        (tmp_path / "ready").unlink()
        if send:
            send(signal.SIGUSR1)
    watcher.terminate()
    out, err = watcher.communicate(timeout=60)
    assert (watcher.returncode, out) == (3, "usr1\n" * 2) and "ended by SIGTERM" in err


def test_the_job_outlives_the_watcher_and_a_finding_is_on_disk_before_it_is_printed(tmp_path, flip):
    watcher = start(tmp_path, scene("pauses"), env=flip(1, 1))
    assert any("collective-truth: CORRUPT" in line for line in watcher.stderr)
    watcher.kill()
    assert collective_truth.load(tmp_path / "run").verdict == "corrupt"
    (tmp_path / "go").touch()
    assert "The job goes on" in watcher.communicate(timeout=90)[1] and (tmp_path / "finished").exists()


def test_a_folder_that_cannot_be_written_does_not_stop_the_job(tmp_path):
    (tmp_path / "go").touch()
    limited = ["sh", "-c", 'ulimit -S -f 0; exec "$@"', "-", *COMMAND]
    unlimited = ["sh", "-c", 'ulimit -S -f unlimited; exec "$@"', "-", *scene("pauses")]
    ran = command("watch", "--", *unlimited, prefix=limited, cwd=tmp_path)
    assert ran.code == 3 and "could not be written" in ran.err and (tmp_path / "finished").exists()


def node_of(rank, port):
    return {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("disks", [("a", "b"), ("a", "a")], ids=["own disks", "a shared disk"])
def test_each_node_may_have_its_own_watch_command(tmp_path, flip, port, disks):
    for disk in set(disks):
        (tmp_path / disk).mkdir()
    nodes = [start(tmp_path / d, scene("gather", None), env=node_of(r, port) | flip(1, 2)) for r, d in enumerate(disks)]
    said = [node.communicate(timeout=120)[1] for node in nodes]
    assert [node.returncode for node in nodes] == [1, 1], said
    assert collective_truth.load(*{tmp_path / disk / "run" for disk in disks}).doubts == []


def test_a_rank_that_is_not_watched_is_missing(tmp_path, port):
    other = subprocess.Popen(scene("gather", None), env={**os.environ, **node_of(1, port)})
    ran, result = watch(tmp_path, scene("gather", None), env=node_of(0, port))
    assert (other.wait(60), ran.code, result.doubts[0]) == (0, 3, "rank 1 never reached the watcher")


def test_a_requeued_job_starts_and_gets_the_next_folder(tmp_path):
    for folder in ("run", "run.2", "run.3"):
        ran = command("watch", "--out=run/", "--", sys.executable, "-c", "print('started')", cwd=tmp_path)
        assert ran.out == "started\n" and collective_truth.load(tmp_path / folder).sealed
    assert "the folder is run.3" in ran.err and "--resume" not in ran.err


def listening(process):
    return {
        each.laddr.ip: each.laddr.port
        for each in psutil.Process(process.pid).net_connections()
        if each.status == "LISTEN"
    }


def test_on_one_node_it_listens_on_loopback_alone_and_drops_idle_strangers(tmp_path):
    watcher = start(tmp_path, scene("pauses"))
    wait_until((tmp_path / "paused").exists)
    ports = listening(watcher)
    try:
        assert list(ports) == ["127.0.0.1"]
        with socket.create_connection(("127.0.0.1", ports["127.0.0.1"]), timeout=60) as stranger:
            assert stranger.recv(1) == b"" and watcher.poll() is None
    finally:
        (tmp_path / "go").touch()
        watcher.communicate(timeout=90)
    assert watcher.returncode == 0


@pytest.mark.parametrize("how", ["a rank says so", "the job runs srun", "the user says so"])
def test_it_listens_for_other_hosts_when_the_job_has_ranks_there(tmp_path, how):
    (tmp_path / "srun").write_text('#!/bin/sh\n"$@"\n')
    (tmp_path / "srun").chmod(0o755)
    words = ["sh", "-c", './srun "$@"; true', "-"] if how == "the job runs srun" else []
    options = ["--remote"] if how == "the user says so" else []
    elsewhere = {"RANK_1_HOST": "another"} if how == "a rank says so" else {}
    watcher = start(tmp_path, [*words, *scene("pauses")], *options, env=elsewhere)
    wait_until(lambda: "0.0.0.0" in listening(watcher))
    (tmp_path / "go").touch()
    said = watcher.communicate(timeout=90)[1]
    assert watcher.returncode == 0, said


def test_a_restart_that_could_not_be_watched_is_not_forgotten(tmp_path):
    ran, result = watch(tmp_path, scene("breaks_the_store+sums"))
    assert (ran.code, result.job_code) == (3, 0) and "watching could not begin" in result.doubts[0]


def test_a_stage_that_sets_its_own_pythonpath_is_not_passed_over(tmp_path):
    stages = ["sh", "-c", '"$1" "$2" sums 2 && PYTHONPATH= "$1" "$2" lingers 2', "-", *scene("sums")[:2]]
    ran, result = watch(tmp_path, stages)
    assert (ran.code, result.job_code) == (3, 0) and "used torch.distributed unwatched" in result.doubts[0]


GOES_ON_IN_A_THREAD = """
import multiprocessing, threading, time, torch, torch.distributed as dist
def train():
    time.sleep(0.5)
    for _ in range(10):
        dist.all_reduce(torch.ones(8))
def main(rank):
    dist.init_process_group("gloo", "file://{store}", rank=rank, world_size=2)
    threading.Thread(target=train).start()
for rank in range(2):
    multiprocessing.get_context("fork").Process(target=main, args=[rank]).start()
"""


def test_calls_after_a_ranks_function_has_returned_are_watched(tmp_path):
    ran, result = watch(tmp_path, [sys.executable, "-c", GOES_ON_IN_A_THREAD.format(store=tmp_path / "store")])
    assert result.calls == 10, ran.err


LOSES_A_RANK_BEFORE_INIT = """
import os, pathlib, time, torch, torch.distributed as dist
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
def meet(name):
    pathlib.Path(f"{name}-{rank}").touch()
    while not pathlib.Path(f"{name}-{1 - rank}").exists():
        time.sleep(0.02)
if attempt == 0 and rank == 1:
    meet("lost")
    raise SystemExit(1)
dist.init_process_group("gloo")
if attempt == 0:
    meet("lost")
    time.sleep(600)
group = dist.new_group(group_desc="attempt") if attempt == 1 else [dist.new_group(), dist.new_group()][1]
for _ in range(5):
    dist.all_reduce(torch.full([100], attempt + 1.0), group=group)
dist.destroy_process_group()
meet(f"ended-{attempt}")
raise SystemExit(attempt == 1)
"""


@pytest.mark.skipif(torch.__version__ < "2.8", reason="Gloo cannot yet start without its peers, as NCCL does")
def test_restarts_stay_apart_after_a_rank_has_died_before_init(tmp_path):
    (tmp_path / "job.py").write_text(LOSES_A_RANK_BEFORE_INIT)
    launch = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=2", "job.py"]
    ran, result = watch(tmp_path, launch, env={"TORCH_GLOO_LAZY_INIT": "1"})
    assert [trial.outcome for trial in result.trials] == ["error", "pass", "pass"], ran.err


def test_no_call_is_made_twice_on_a_group_that_another_job_shares(tmp_path):
    other = subprocess.Popen(scene("shared_with_another_job", 1), cwd=tmp_path, env={**os.environ, "PLACE": "1"})
    ran, result = watch(tmp_path, scene("shared_with_another_job", 1), "--twice=1", env={"PLACE": "0"})
    assert (other.wait(60), result.job_code, ran.code) == (0, 0, 3) and "not watched as part of this job" in " ".join(
        ran.err.split()
    )


STARTS_AGAIN_ON_ONE_PORT = """
import multiprocessing, socket, time, torch, torch.distributed as dist
def main(rank):
    dist.init_process_group("gloo", "tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(8), async_op=True)
    dist.barrier()
    dist.all_reduce(torch.ones(8), async_op=True)
    time.sleep(1)
    dist.destroy_process_group()
    if rank == 0:
        socket.create_server(("127.0.0.1", {port})).close()
        print("the port is free")
for rank in range(2):
    multiprocessing.get_context("fork").Process(target=main, args=[rank]).start()
"""


def test_the_jobs_store_goes_with_its_group(tmp_path, port):
    ran, _ = watch(tmp_path, [sys.executable, "-c", STARTS_AGAIN_ON_ONE_PORT.format(port=port)])
    assert "the port is free" in ran.out, ran.err


def test_from_inside(tmp_path, flip):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/taken").touch()
    ran = command(*scene("sums+gather"), prefix=[], cwd=tmp_path, env={"INSIDE": "run", **flip(1, 18)})
    result = collective_truth.load(tmp_path / "run.2")
    assert ran.code == 0 and "CORRUPT: wrong data in 1 of 6 watched calls" in ran.err
    assert ([trial.outcome for trial in result.trials], result.doubts) == (["pass", "wrong"], [])


def test_stress_like_a_watched_job(corrupt, tmp_path):
    result = collective_truth.stress(like=corrupt.path, calls=600, backend="gloo", out=tmp_path / "like")
    assert (result.verdict, result.plan.nproc, result.plan.cases) == ("clean", 3, ("all_gather.list/float32/n=2000",))
    assert result.stress.calls >= 600
