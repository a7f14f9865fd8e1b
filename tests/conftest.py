"""Helpers that drive the real command, and so real torchrun and real Gloo."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

# A background job inherits an ignored Ctrl-C, and would pass that on to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "collective_truth"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
SMALL = ["--backend", "gloo", "--suite", "upstream"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a module's fixture go to one worker, which then makes it once."""
    for item in items:
        if any(each[-1].scope == "module" for each in item._fixtureinfo.name2fixturedefs.values()):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command(*words, cwd=None, env=None, prefix=COMMAND, timeout=300):
    done = subprocess.run(
        [*prefix, *map(str, words)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    return Ran(done.returncode, done.stdout, done.stderr)


def plugin(tmp_path, text):
    """A file for `imports`."""
    # Python takes a file of the same size, written in the same second, for the one that it has cached.
    shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
    (path := tmp_path / "plugin.py").write_text(text)
    return (str(path),)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


class Marked:
    """An environment that every descendant inherits, so that survivors can be found."""

    def __init__(self):
        self.env = {"COLLECTIVE_TRUTH_TEST_MARK": secrets.token_hex(8)}

    def processes(self):
        everything = psutil.process_iter(["environ", "status"])
        living = (p for p in everything if p.info["status"] != psutil.STATUS_ZOMBIE)
        return [p for p in living if self.env.items() <= (p.info["environ"] or {}).items()]

    def assert_none_left(self, seconds=15):
        wait_until(lambda: not self.processes(), seconds)


@pytest.fixture
def marked():
    mark = Marked()
    yield mark
    for process in mark.processes():
        with suppress(psutil.NoSuchProcess):  # it may follow its parent
            process.kill()


@pytest.fixture(scope="session")
def cluster():
    """One torchrun of three ranks, for the many tests that only need a plan run on it."""
    from collective_truth.conductor.launchers import local_cluster

    with local_cluster(3) as started:
        yield started


@pytest.fixture(scope="session")
def sweep(cluster, tmp_path_factory):
    """Runs a request, given as keywords, on the shared cluster, and returns its Result."""
    from collective_truth.conductor.choice import choose_stack
    from collective_truth.conductor.progress import Progress
    from collective_truth.conductor.routing import Routing
    from collective_truth.conductor.sweep import Sweep
    from collective_truth.plan.request import Request

    stack = choose_stack(cluster, Request(backends=("gloo",)))

    def run(nproc=2, repeats=1, first_call=0, **fields):
        plan = Routing(cluster, stack, Request(repeats=repeats, first_call=first_call, **fields), nproc).plan()
        return Sweep(cluster, stack, plan, Progress()).run(tmp_path_factory.mktemp("run"))

    return run


@pytest.fixture(scope="session")
def clean_run(sweep):
    """Two arms of two trials. Never change it: take `copy_of` it."""
    from collective_truth.plan.model import Arm

    arms = (Arm("default", 2), Arm("two", 2, {"GLOO_SOCKET_IFNAME": "lo,lo"}))
    return sweep(suite="upstream", repeats=2, arms=arms).path


@pytest.fixture(scope="session")
def corrupt_run(sweep):
    """Two trials with a bit flipped on rank 1."""
    return sweep(suite="upstream", repeats=2, inject=("bitflip@1",)).path


@pytest.fixture(scope="session")
def host_library(tmp_path_factory):
    """Compiles routes/host_library.c, with any of its switches."""
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    folder, mailbox = tmp_path_factory.mktemp("libraries"), tmp_path_factory.mktemp("m")

    def build(*switches):
        if not (path := folder / f"lib{'-'.join(switches).lower() or 'host'}.so").exists():
            options = [f'-DMAILBOX="{mailbox}"', *(f"-D{switch}" for switch in switches), "-O1", "-shared", "-fPIC"]
            subprocess.run(["cc", *options, ROOT / "tests/routes/host_library.c", "-o", path], check=True)
        return str(path)

    return build


@pytest.fixture
def copy_of(tmp_path):
    return lambda folder: Path(shutil.copytree(folder, tmp_path / f"copy-{secrets.token_hex(3)}"))
