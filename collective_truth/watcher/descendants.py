"""What the job's processes show from outside: a launcher for other hosts, and ranks that escaped watching."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

STARTUP = str(Path(__file__).with_name("startup"))
"""A Python is watched if this folder is on its path."""

_REMOTE_LAUNCHERS = {"srun", "ssh", "pdsh", "mpirun", "mpiexec", "mpiexec.hydra", "orterun", "prterun", "jsrun"}
_LIBRARY_THREADS = ("pt_gloo", "gloo_tcp", "pt_nccl")
_SECONDS_BETWEEN_LOOKS = 0.3
_SECONDS_BETWEEN_LOOKS_WHILE_WATCHING = 10.0
"""A look reads all of /proc, and the ranks need the cores."""


class _Suspect(NamedTuple):
    name: str
    vouchers: set[int]
    """It is accounted for if one of these processes reports to us."""


class Descendants:
    def __init__(self) -> None:
        self.has_remote_launcher = False
        self.reported: set[int] = set()
        """The ids of the processes that have reported as ranks."""
        self._suspects: dict[int, _Suspect] = {}
        self._looked_at = 0.0

    def look(self, is_watching: bool) -> None:
        """Looks at every process of the job on this host, if it is time to."""
        pause = _SECONDS_BETWEEN_LOOKS_WHILE_WATCHING if is_watching else _SECONDS_BETWEEN_LOOKS
        if time.monotonic() < self._looked_at + pause:
            return
        for process in psutil.Process().children(recursive=True):
            if process.pid not in self.reported:
                with suppress(psutil.Error, OSError):  # it may have ended, or belong to another user
                    self._look_at(process)
        self._looked_at = time.monotonic()

    def _look_at(self, process: psutil.Process) -> None:
        name = process.name()
        self.has_remote_launcher |= name in _REMOTE_LAUNCHERS
        threads = (path.read_text(errors="replace") for path in Path(f"/proc/{process.pid}/task").glob("*/comm"))
        if any(thread.startswith(_LIBRARY_THREADS) for thread in threads):
            self._suspects[process.pid] = _Suspect(name, _ids_of(process))
        elif process.pid not in self._suspects and _is_a_rank_without_startup(process):
            # A rank's own helpers, such as Inductor's workers, look just the same.
            family = {each for relative in (process, *process.parents()) for each in _ids_of(relative)}
            self._suspects[process.pid] = _Suspect(name, family)

    def unwatched(self) -> Iterator[str]:
        """Says that some processes communicated and never reported, if any did."""
        names = sorted({name for name, vouchers in self._suspects.values() if vouchers.isdisjoint(self.reported)})
        if names:
            yield (
                f"some processes of the job ({', '.join(names[:3])}) seem to have used torch.distributed unwatched. "
                "If the job sets PYTHONPATH, it must keep what was in it"
            )


def _is_a_rank_without_startup(process: psutil.Process) -> bool:
    """This shows from the import of torch on, and so even where a job is too short for its threads to be seen."""
    environment = process.environ()
    if "WORLD_SIZE" not in environment or "RANK" not in environment:
        return False
    if STARTUP in environment.get("PYTHONPATH", "").split(os.pathsep):
        return False
    return b"/libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()


def _ids_of(process: psutil.Process) -> set[int]:
    """In a container, a process knows itself by another id than the one that we see."""
    status = Path(f"/proc/{process.pid}/status").read_text(errors="replace")
    nested = next((line.split()[1:] for line in status.splitlines() if line.startswith("NSpid:")), [])
    return {process.pid, *map(int, nested)}
