"""Runs in the background, for tests that interfere with them."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress

import psutil
from conftest import COMMAND, Ran, wait_until

TINY = ["--backend", "gloo", "--case", "all_gather.list/float32/n=64"]


class Background:
    def __init__(self, *words, env, prefix=COMMAND):
        self._streams = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115  (closed in finish)
        self.process = subprocess.Popen(
            [*map(str, prefix), *map(str, words)],
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=self._streams[0],
            stderr=self._streams[1],
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's & would have it ignored
        )

    def wait_for(self, condition):
        wait_until(lambda: self.process.poll() is not None or condition(), 240)
        assert self.process.poll() is None, self.finish()

    def finish(self, seconds=300):
        code, texts = self.process.wait(seconds), []
        for stream in self._streams:
            with stream:
                stream.seek(0)
                texts.append(stream.read())
        return Ran(code, *texts)


def records(folder, rank, kind):
    path = folder / "ranks" / f"{rank:04d}.jsonl"
    found = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):  # the last line may be under way
            found.append(json.loads(line))
    return [record for record in found if record["type"] == kind]


def finished_trials(folder, world=2):
    """(arm, trial) for each launch that every rank finished, from the raw records and not through the product."""
    ends = (records(folder, rank, "end") for rank in range(world))
    whole = set.intersection(*({end["launch"] for end in own if end["outcome"] == "finished"} for own in ends))
    starts = records(folder, 0, "start")
    return [(s["arm"], s["trial"]) for s in starts if s["role"] == "trial" and s["launch"] in whole]


def kill_everything(marked):
    """As a power cut would: all are frozen first, so that none sees another die."""
    while processes := marked.processes():
        for step in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    step(process)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
