"""Runs a job as the child of its watcher, with its files, output and signals its own."""

import os
import resource
import signal
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from collective_truth.analysis.result import Result
from collective_truth.errors import UsageError
from collective_truth.machine.facts import fields, read
from collective_truth.records.spans import from_mask
from collective_truth.records.watch import Watch
from collective_truth.watcher.descendants import STARTUP
from collective_truth.watcher.server import TICK, Server
from collective_truth.watcher.wire import SETTINGS, as_json

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)


class _Bystander:
    """An idle process, in which signals stay pending. What it gets was sent to everyone, so the job has had it too."""

    def __init__(self) -> None:
        words = [sys.executable, "-ISc", "import os; os.read(0, 1)"]
        self._process = Popen(words, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL)

    def signals(self) -> set[int]:
        """It then ends."""
        pending = int(fields(read(Path(f"/proc/{self._process.pid}/status")), ":").get("ShdPnd", "0"), 16)
        self._process.kill()
        self._process.communicate()
        return {bit + 1 for bit in from_mask(pending)}


def program_of(words: Sequence[str]) -> str:
    """Its other arguments may be secrets, and are never recorded."""
    named = [words[0], *(word for word in words[1:] if word.endswith((".py", ".sh")) and os.path.isfile(word))]
    return " ".join(map(os.path.basename, named))


def take_more_files() -> None:
    """One for each rank."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def watch_command(words: list[str], out: Path, watch: Watch, passed_on: Collection[int], is_remote: bool) -> Result:
    """Runs the job to its end. The signals to be `passed_on` are blocked, in every thread.

    `is_remote` says that the job starts its ranks on other hosts.
    """
    server, bystander = Server(out, watch), _Bystander()
    if is_remote:
        server.listener.admit_other_hosts()
    path = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, SETTINGS: as_json(server.settings).decode()}
    try:
        # Python ignores these two for itself.
        job = os.posix_spawnp(words[0], words, environment, setsigmask=(), setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    except OSError as error:
        raise UsageError(f"cannot run {words[0]}: {error.strerror}") from None
    take_more_files()
    while not (ended := os.waitpid(job, os.WNOHANG))[0]:
        if sent := signal.sigtimedwait(passed_on, 0 if server.turn() else TICK):
            time.sleep(TICK)
            ours = {sent.si_signo, *(each.si_signo for each in iter(partial(signal.sigtimedwait, passed_on, 0), None))}
            shared, bystander = bystander.signals(), _Bystander()
            for number in ours - shared:
                os.kill(job, number)
    return server.conclude(os.waitstatus_to_exitcode(ended[1]), lambda: bool(signal.sigtimedwait(_ENDING, TICK)))
