"""Runs a job as the child of its watcher, with its files, output and signals its own."""

import os
import resource
import signal
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from collective_truth.analysis.result import Result
from collective_truth.errors import UsageError
from collective_truth.records.run import Watch
from collective_truth.watcher.server import TICK, Server
from collective_truth.watcher.wire import SETTINGS, as_json

_STARTUP = str(Path(__file__).with_name("startup"))
_FROM_THE_KERNEL = 128
"""The si_code of a terminal's Ctrl-C, which the job has had too."""
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)


def program_of(words: Sequence[str]) -> str:
    """Its other arguments may be secrets, and are never recorded."""
    named = [words[0], *(word for word in words[1:] if word.endswith((".py", ".sh")) and os.path.isfile(word))]
    return " ".join(map(os.path.basename, named))


def take_more_files() -> None:
    """One for each rank."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def watch_command(words: list[str], out: Path, watch: Watch, passed_on: Collection[int]) -> Result:
    """The signals to be `passed_on` are blocked, in every thread."""
    server = Server(out, watch)
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, SETTINGS: as_json(server.settings).decode()}
    try:
        # Python ignores these two for itself.
        job = os.posix_spawnp(words[0], words, environment, setsigmask=(), setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    except OSError as error:
        raise UsageError(f"cannot run {words[0]}: {error.strerror}") from None
    take_more_files()
    while not (ended := os.waitpid(job, os.WNOHANG))[0]:
        sent = signal.sigtimedwait(passed_on, 0 if server.turn() else TICK)
        # A hang-up comes from the kernel too, but to the leader of the session alone.
        if sent and (
            sent.si_code != _FROM_THE_KERNEL or (sent.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid())
        ):
            os.kill(job, sent.si_signo)
    return server.conclude(os.waitstatus_to_exitcode(ended[1]), lambda: bool(signal.sigtimedwait(_ENDING, TICK)))
