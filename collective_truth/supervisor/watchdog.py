"""Watches one cold process from outside, and ends it if it stops making progress."""

import mmap
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import BinaryIO

from collective_truth.machine.processes import Stopwatch, describe_exit
from collective_truth.plan.cases import COMPILED, parse_case
from collective_truth.records.trial import STARTING, Begin, Complete, Event, Order, Phase, Raised, read_event
from collective_truth.supervisor.pool import Interpreter

_POLL_SECONDS = 0.1
_COMPILING_SECONDS = 300
"""Every rank builds its own code, with a cold cache."""
_KEPT_BYTES = 1 << 20
_GRACE_SECONDS = 0.5
"""Time for every rank to write its stack, or its own error, before any is killed and the others notice."""


def _release_read_part(file: BinaryIO) -> None:
    """Hours of stress would otherwise fill the scratch folder, which may be memory."""
    if file.tell() > _KEPT_BYTES:
        with suppress(OSError), mmap.mmap(file.fileno(), file.tell() // mmap.PAGESIZE * mmap.PAGESIZE) as read:
            read.madvise(mmap.MADV_REMOVE)


class Peers:
    """The rest of the run, as the watchdog needs it. As it stands, there is none."""

    @property
    def connections(self) -> list[Connection]:
        return []

    def orders(self) -> str | None:
        """`stopped` if another rank has failed; `interrupted` if the run is ending."""
        return None

    def stalled(self) -> None:
        return

    def are_running(self) -> bool:
        """False while whoever starts the other ranks is suspended, so that waiting for them is no hang."""
        return True


@dataclass
class Ending:
    outcome: str = "error"
    """finished, hang, error, stopped (because another rank failed) or interrupted."""
    phase: str = "start"
    position: int | None = None
    """Of the case under way, in the order's list."""
    message: str = ""
    stack: str = ""
    raised: bool = False
    exit_code: int = 0


class Watchdog:
    def __init__(self, interpreter: Interpreter, order: Order, peers: Peers) -> None:
        self._interpreter, self._order, self._peers = interpreter, order, peers
        self.ending = Ending()
        self._finished = False

    def watch(self, on_event: Callable[[Event], None]) -> Ending:
        """Returns once the process has gone. `on_event` may read `ending` for where the process then was."""
        Path(self._order.folder).mkdir()
        with self._order.events.open("a+b") as events:
            events.seek(0)
            partial = b""

            def catch_up() -> bool:
                nonlocal partial
                *lines, partial = (partial + events.read()).split(b"\n")
                for line in lines:
                    self._follow(event := read_event(line))
                    on_event(event)
                _release_read_part(events)
                return bool(lines)

            self._interpreter.begin(self._order)
            try:
                intervention = self._wait(catch_up)
            finally:
                self._interpreter.end()
            catch_up()
        return self._conclude(intervention)

    def _follow(self, event: Event) -> None:
        ending = self.ending
        match event:
            case Begin(position):
                ending.phase, ending.position = "case", position
            case Phase(name):
                ending.phase, ending.position = name, None
            case Raised(message):
                ending.message, ending.raised = message, True
            case Complete():
                self._finished = True

    @property
    def _limit(self) -> float:
        order, position = self._order, self.ending.position
        if self.ending.phase in STARTING or (order.lazy and position == 0):  # a lazy start is part of the first call
            return order.timeout
        if position is not None and parse_case(order.cases[position]).via == COMPILED:
            return max(order.case_timeout, _COMPILING_SECONDS)
        return order.short_timeout if position in order.hurried else order.case_timeout

    def _wait(self, catch_up: Callable[[], bool]) -> str | None:
        """Why we stepped in; None if the process ended by itself."""
        interpreter, idle = self._interpreter, Stopwatch()
        while True:
            wait([interpreter.connection, *self._peers.connections], _POLL_SECONDS)
            interpreter.poll()
            if interpreter.exit_code is not None:
                return None
            if catch_up():
                idle = Stopwatch()
            reason = self._peers.orders()
            if reason is None and idle.read(self._peers.are_running()) > self._limit:
                reason = "hang"
                self._peers.stalled()
            if reason in ("hang", "stopped"):
                return reason if self._take_stack() or reason == "hang" else None
            if reason:
                return reason

    def _take_stack(self) -> bool:
        """False if the process ended by itself meanwhile."""
        interpreter = self._interpreter
        # All ranks are frozen before any is killed: a call whose peer dies may return with its output unwritten.
        for number, seconds in ((signal.SIGUSR1, _GRACE_SECONDS), (signal.SIGSTOP, _GRACE_SECONDS / 2)):
            if interpreter.exit_code is None and interpreter.pid and self._order.stacks.exists():
                with suppress(ProcessLookupError):
                    os.kill(interpreter.pid, number)
            deadline = time.monotonic() + seconds
            while interpreter.exit_code is None and (left := deadline - time.monotonic()) > 0:
                interpreter.connection.poll(left)
                interpreter.poll()
        return interpreter.exit_code is None

    def _conclude(self, intervention: str | None) -> Ending:
        ending, code = self.ending, self._interpreter.exit_code or 0
        ending.exit_code = code
        if code == -signal.SIGTERM:
            time.sleep(_GRACE_SECONDS)  # if a scheduler sent it, ours is on its way
        if self._order.stacks.exists():
            ending.stack = self._order.stacks.read_text(errors="replace")[:20_000]
        # A script never says that it has finished; its exit code does.
        if (self._finished or self._order.script) and intervention is None and code == 0:
            ending.outcome = "finished"
        elif self._peers.orders() == "interrupted":
            # A scheduler signals every process at once, so whatever happened to this one proves nothing.
            ending.outcome = "interrupted"
        elif intervention == "hang":
            ending.outcome, ending.message = "hang", f"no progress for {self._limit:g} s"
        elif intervention and not ending.raised:
            ending.outcome = intervention
        elif self._order.script and not ending.raised:
            ending.message = f"the script {describe_exit(code)}"
        elif not ending.raised:
            ending.message = f"the process {describe_exit(code)} before it had finished"
        return ending
