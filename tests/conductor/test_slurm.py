"""Under a real Slurm: a controller and two nodes on this machine's loopback, started and stopped here."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from conftest import ROOT, Marked, command, wait_until
from runs import TINY, finished_trials, free_port, kill_everything

from collective_truth.analysis.verdict import load

pytestmark = pytest.mark.long

# The other ranks find rank 0 by the first node's name. Slurm allows no second node beside a "localhost".
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/linear
SlurmdParameters=config_overrides
MessageTimeout=60
NodeName=127.0.0.1 NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=second NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])


@pytest.fixture(scope="module")
def slurm():
    """Gives a function that runs one of Slurm's commands."""
    if absent := [name for name in ("slurmctld", "slurmd", "srun", "munged") if not shutil.which(name, path=PATH)]:
        pytest.skip(f"{absent[0]} is not installed: apt-get install slurm-wlm munge")
    if os.geteuid():
        pytest.skip("slurmd must run as root")
    with tempfile.TemporaryDirectory() as name:  # pytest's own paths are too long for a socket
        folder, mark, daemons = Path(name), Marked(), []
        ports = [free_port() for _ in range(3)]
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, ports=ports, host=host))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        common = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH, "GLOO_SOCKET_IFNAME": "lo"}

        def start(*words):
            daemons.append(subprocess.Popen(words, env=common | mark.env, stdin=subprocess.DEVNULL))

        def ask(*words, env=None, cwd=None):
            return command(*words, prefix=[], env=common | mark.env | (env or {}), cwd=cwd)

        def ready():
            assert all(daemon.poll() is None for daemon in daemons), "a daemon has ended"
            return ask("sinfo", "--noheader", "--format=%D %t").out == "2 idle\n"

        try:
            folder.chmod(0o755)
            files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
            start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
            wait_until((folder / "munge.socket").exists)
            start("slurmctld", "-D")
            for node in ("127.0.0.1", "second"):
                start("slurmd", "-D", "-N", node)
            wait_until(ready)
            yield ask
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(60)
            kill_everything(mark)


@pytest.mark.parametrize("nodes", [1, 2])
def test_srun(nodes, slurm, tmp_path, marked):
    words = ["collective-truth", "run", *TINY, "--repeats=3", "--out", tmp_path, "--format=json"]
    ran = slurm("srun", f"--nodes={nodes}", "--ntasks=2", *words, env=marked.env)
    assert ran.code == 0, ran.err
    assert (ran.json["verdict"], ran.json["nproc"], len(ran.json["nodes"])) == ("clean", 2, nodes)
    marked.assert_none_left()


def submit(slurm, *words, options=(), **how):
    return slurm("sbatch", "--nodes=2", *options, ROOT / "docs/examples/qualify.sbatch", *TINY, *words, **how)


def test_the_example_names_a_bad_sender(slurm, tmp_path, marked):
    options = ["--wait", "--ntasks-per-node=2"]
    ran = submit(slurm, "--repeats=1", "--inject=bad-sender@3", options=options, env=marked.env, cwd=tmp_path)
    (printed,) = (path.read_text() for path in tmp_path.glob("*.out"))
    assert ran.code == 1, printed
    assert "CORRUPT" in printed and "sender rank 3" in printed
    assert [node.ranks for node in load(*tmp_path.glob("runs/*")).nodes] == [[0, 1], [2, 3]]
    marked.assert_none_left()


def test_the_example_finishes_a_job_that_was_cancelled(slurm, tmp_path, marked):
    folder = tmp_path / "run"
    how = {"env": marked.env | {"RUN_FOLDER": str(folder)}, "cwd": tmp_path}
    job = submit(slurm, "--repeats=100", options=["--parsable"], **how).out.strip()
    wait_until(lambda: finished_trials(folder), 240)
    assert slurm("scancel", job).code == 0
    marked.assert_none_left(90)
    assert load(folder).stopped

    assert submit(slurm, "--repeats=100", options=["--wait"], **how).code == 0, load(folder).doubts
    assert sorted(finished_trials(folder)) == [("default", number) for number in range(100)]
