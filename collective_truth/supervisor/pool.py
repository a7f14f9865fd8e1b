"""Cold processes, cheaply: interpreters started ahead of their turn, and parents to fork from."""

import os
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil

from collective_truth.machine.processes import kill_group, kill_tree, python_running
from collective_truth.records.messages import Exit, Taken, receive, send
from collective_truth.records.trial import Order

MAX_AHEAD = 6
_MAX_PARENTS = 8
_BYTES_EACH = 600 << 20
_REAP_SECONDS = 30


class Unkillable(Exception):
    """The next trial would not be cold with this process still holding the device."""


class Recipe(NamedTuple):
    cold: str
    env: dict[str, str]
    module: str = "collective_truth.worker"


class Interpreter:
    """A Python process that imports torch, then carries out one order, or forks for each of many."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        ours, theirs = socket.socketpair()
        self._startup_output = tempfile.TemporaryFile()  # noqa: SIM115  (closed in close)
        with theirs:
            self._process = subprocess.Popen(
                [*python_running(recipe.module), recipe.cold, str(theirs.fileno()), str(os.getpid())],
                env=recipe.env,
                stdin=subprocess.DEVNULL,
                stdout=self._startup_output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())
        self.pid: int | None = None
        """Of the process that has the order, once it has taken it."""
        self.exit_code: int | None = None
        self._reported = 0

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def begin(self, order: Order) -> None:
        self.pid = self.exit_code = None
        send(self.connection, order)

    def poll(self) -> None:
        """Learn `pid` and `exit_code`, without waiting."""
        while self.exit_code is None and self.connection.poll():
            message = receive(self.connection)
            if message is None:
                # Its descriptors close a moment before it can be reaped.
                with suppress(subprocess.TimeoutExpired):
                    self.exit_code = self._process.wait(0.05)
                return
            if isinstance(message, Taken):
                self.pid = message.pid
            elif isinstance(message, Exit):
                self.exit_code = message.code
        if self.exit_code is None and self.recipe.cold == "exec":
            self.exit_code = self._process.poll()

    def end(self) -> None:
        """Leave nothing of the current order running."""
        if self.exit_code is None:
            kill_tree(self.pid or self._process.pid)
            for _ in range(_REAP_SECONDS * 20):
                self.connection.poll(0.05)
                self.poll()
                if self.exit_code is not None:
                    break
            else:
                raise Unkillable(f"a trial's process is stuck in the kernel, {_REAP_SECONDS} s after kill -9")
        if self.pid:
            kill_group(self.pid)

    def startup_output(self) -> str:
        """What it printed before it had an order, and has not been reported yet."""
        text = os.pread(self._startup_output.fileno(), 1 << 20, self._reported)
        self._reported += len(text)
        return text.decode(errors="backslashreplace")

    def close(self) -> None:
        if self.alive:
            kill_group(self._process.pid)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_REAP_SECONDS)
        self.connection.close()
        self._startup_output.close()


class Pool:
    def __init__(self, local_ranks: int) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        by_memory = psutil.virtual_memory().available // (2 * _BYTES_EACH * local_ranks)
        self._ahead = min(MAX_AHEAD, max(1, cores // local_ranks - 2), by_memory)
        self._parents = max(1, min(_MAX_PARENTS, by_memory))
        self._idle: list[Interpreter] = []

    def take(self, recipe: Recipe, upcoming: Sequence[Recipe] = ()) -> Interpreter:
        """An interpreter for this turn; and start those that `upcoming` turns will need."""
        taken = self._find(recipe) or Interpreter(recipe)
        if recipe.cold == "exec":
            wanted = [self._find(next_up) or Interpreter(next_up) for next_up in upcoming[: self._ahead]]
            # A trial that continues after a crash takes its turn early; the spares are still wanted afterwards.
            self._keep([*self._idle, *wanted], max(len(wanted), self._ahead))
        return taken

    def give_back(self, interpreter: Interpreter) -> None:
        if interpreter.recipe.cold == "fork" and interpreter.alive:
            self._keep([*self._idle, interpreter], self._parents)
        else:
            interpreter.close()

    def _find(self, recipe: Recipe) -> Interpreter | None:
        for interpreter in self._idle:
            if interpreter.recipe == recipe and interpreter.alive:
                self._idle.remove(interpreter)
                return interpreter
        return None

    def _keep(self, interpreters: list[Interpreter], most: int) -> None:
        """The last `most`."""
        surplus = max(0, len(interpreters) - most)
        for interpreter in interpreters[:surplus]:
            interpreter.close()
        self._idle = interpreters[surplus:]

    def close(self) -> None:
        self._keep(self._idle, 0)
