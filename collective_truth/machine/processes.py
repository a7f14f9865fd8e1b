"""The life of our processes: none outlives the one that started it, and time spent suspended is nobody's fault."""

import ctypes
import os
import re
import signal
import sys
import time
from contextlib import suppress

from collective_truth.errors import UsageError

_PR_SET_PDEATHSIG = 1
_RTLD_DI_LINKMAP = 2
_LIBC = ctypes.CDLL(None)


class Stopwatch:
    """Seconds for which this process was running. It must be read several times a second."""

    _LONGEST_STEP = 0.5

    def __init__(self) -> None:
        self._last, self._seconds = time.monotonic(), 0.0

    def read(self, running: bool = True) -> float:
        """With `running` false, the time since the last reading does not count either."""
        before, self._last = self._last, time.monotonic()
        if running:
            self._seconds += min(self._last - before, self._LONGEST_STEP)
        return self._seconds


def python_running(module: str) -> list[str]:
    """As `python -m`, but without the working folder on the path: its files are the user's, or a stranger's."""
    start = "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    return [sys.executable, "-c", start + "runpy.run_module(sys.argv.pop(1), None, '__main__', True)", module]


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def preloads() -> dict[str, str | None]:
    """Each entry of LD_PRELOAD -> its file, or None where the loader passed over it, as it does with only a warning.

    Ask before importing torch, which may load a library of the same name.
    """
    files: dict[str, str | None] = dict.fromkeys(re.findall("[^ :]+", os.environ.get("LD_PRELOAD", "")))
    for entry in files:
        with suppress(OSError):
            handle, found = ctypes.CDLL(entry, os.RTLD_NOLOAD)._handle, ctypes.POINTER(_LinkMap)()
            ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(handle), _RTLD_DI_LINKMAP, ctypes.byref(found))
            files[entry] = os.path.realpath(os.fsdecode(found.contents.name))
    return files


def require_loaded(entries: dict[str, str | None]) -> list[str]:
    if missing := [entry for entry, file in entries.items() if file is None]:
        raise UsageError(
            f"LD_PRELOAD names {missing[0]}, which did not load: it is missing, or no library for this machine"
        )
    return [file for file in entries.values() if file]


def die_with_parent(parent: int, how: signal.Signals) -> None:
    """Have the kernel send `how` when `parent` ends, even by kill -9."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, int(how))
    if os.getppid() != parent:
        os.kill(os.getpid(), how)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_tree(leader: int) -> None:
    """Also the descendants that have left its process group."""
    import psutil

    with suppress(psutil.Error):
        for process in [*psutil.Process(leader).children(recursive=True), psutil.Process(leader)]:
            with suppress(psutil.Error):
                process.kill()
    kill_group(leader)


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
