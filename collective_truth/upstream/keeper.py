"""What torchrun starts on each rank: it runs the script under the watchdog, and writes the rank's records.

It exits with 0 whatever the script does, or torchrun would kill the other ranks before their stacks were taken.
Its standard input is a pipe that nobody writes to, whose end means that the run is over, even after kill -9.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from collective_truth.backends import backend_for
from collective_truth.evidence.folder import whole_lines
from collective_truth.evidence.inherited import LIBRARY_PREFIXES
from collective_truth.evidence.portable import Portable
from collective_truth.evidence.withheld import Secrets
from collective_truth.launch.environment import inherited_environment
from collective_truth.launch.lifetime import describe_exit, die_with_parent, python_running
from collective_truth.launch.processes import Interpreter, Recipe
from collective_truth.launch.recorder import LaunchRecorder, RankFiles
from collective_truth.launch.watchdog import Ending, Watchdog
from collective_truth.plan.model import Arm
from collective_truth.upstream.pins import COPY
from collective_truth.worker.order import Order

JOB = "job.json"
OUTCOME = "outcome"
"""In each rank's scratch folder, once its records are written."""

_STDIN = 0


class _ScriptProcess(Interpreter):
    """Started only when its order comes, since its output goes straight to the order's folder."""

    def __init__(self, script: Path, env: dict[str, str]) -> None:
        self._script, self.recipe = script, Recipe("exec", env)

    def begin(self, order: Order) -> None:
        ours, theirs = socket.socketpair()
        arguments = map(str, (self._script, theirs.fileno(), os.getpid()))
        with theirs, order.log("output").open("ab") as output:
            self._process = subprocess.Popen(
                [*python_running("collective_truth.upstream.shim"), *arguments],
                env=self.recipe.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())
        super().begin(order)
        self.pid = self._process.pid

    def poll(self) -> None:
        """The shim sends nothing: its connection only wakes the watchdog when it closes."""
        if self.connection.poll():
            super().poll()
        self.exit_code = self._process.poll()


class _Peers:
    def __init__(self, scratch: Path) -> None:
        self.connections = [_STDIN]
        self._stop, self._signalled = scratch / "stop", False
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, frame: setattr(self, "_signalled", True))

    def orders(self) -> str | None:
        if self._signalled or wait(self.connections, 0):
            return "interrupted"
        return "stopped" if self._stop.exists() else None

    def stalled(self) -> None:
        self._stop.touch()

    def are_running(self) -> bool:
        return True


def _watch(order: Order, script: Path, peers: _Peers, recorder: LaunchRecorder) -> Ending:
    process = _ScriptProcess(script, inherited_environment(backend_for(order.backend, order.device)) | order.env)
    software: dict[str, Any] = {"type": "software", "mapped": []}

    def on_event(event: dict[str, Any]) -> None:
        if event["type"] == "mapped":
            software["mapped"].append(event["what"])
        elif event["type"] == "software":
            software.update(event)
        else:
            recorder.on_event(event)

    ending = Watchdog(process, order, peers).watch(on_event)
    code = process.exit_code or 0
    # A script never tells the watchdog that it has finished; its exit code does.
    if ending.outcome == "error" and code == 0:
        ending.outcome = "finished"
    elif ending.outcome == "error" and not ending.raised:
        ending.message = f"the script {describe_exit(code)}"
    if ending.outcome != "finished":
        peers.stalled()
    recorder.on_event({**software, "exit": code})
    return ending


def main(scratch: Path) -> None:
    peers = _Peers(scratch)
    die_with_parent(os.getppid(), signal.SIGTERM)
    if peers.orders() == "interrupted":
        return
    job, rank = json.loads((scratch / JOB).read_bytes()), int(os.environ["RANK"])
    order, folder = Order(**job["orders"][rank]), Path(job["folder"])
    with closing(RankFiles(folder, rank, Portable(str(scratch)), copied=False)) as files:
        files.record("start", **job["start"])
        # The fingerprint has the library's hash, unless the arm makes the loader find another.
        hashes = rank == 0 and any(name.startswith("LD_") for name in order.env)
        secrets = Secrets.around([Arm("", 0, order.env)], LIBRARY_PREFIXES)
        recorder = LaunchRecorder(files, job["start"]["launch"], (), (), hashes, secrets)
        ending = _watch(order, folder / COPY, peers, recorder)
        streams = ("output", *backend_for(order.backend, order.device).debug_file_variables)
        recorder.finish(ending, {stream: whole_lines(order.log(stream)) for stream in streams})
    Path(order.folder, OUTCOME).write_text(ending.outcome)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
