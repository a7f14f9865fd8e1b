"""A rank's connection to the watcher. Nothing here ever waits on it for long, or lets its trouble reach the job."""

import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from collective_truth.watcher.wire import Kind, as_json, frame

if TYPE_CHECKING:
    from collective_truth.watcher.device import Promised

_MOST_BEHIND = 32 << 20
"""Bytes that the watcher has yet to take. Beyond this, calls go unreported."""
_PATIENCE = 5.0
"""At the start of the job, and at its end."""
_TICK, _PULSE = 0.1, 5.0


class Link:
    def __init__(self, connect: Callable[[], socket.socket | None]) -> None:
        """`connect` says hello, or gives None while it does not know to whom."""
        self.is_alive = True
        self._socket: socket.socket | None = None
        self._unsent, self._unreported = bytearray(), 0
        self._awaited: deque[tuple[Kind, int, int, list[bytes | Promised]]] = deque()
        self._lock, self._closing, self._ready = threading.RLock(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, args=[connect], name="collective-truth", daemon=True)
        self._thread.start()
        self._ready.wait(_PATIENCE)

    def send(self, kind: Kind, payload: bytes = b"", stream: int = 0, number: int = 0) -> None:
        with self._lock:
            if len(self._unsent) >= _MOST_BEHIND and kind in (Kind.ISSUED, Kind.DONE, Kind.UNSEEN):
                self._unreported += kind == Kind.ISSUED
            elif self.is_alive:
                self._unsent += frame(kind, payload, stream, number)

    def send_digests(self, kind: Kind, pieces: "Sequence[bytes | Promised]", stream: int = 0, number: int = 0) -> None:
        """As soon as all the pieces are there."""
        there = [piece for piece in pieces if isinstance(piece, bytes)]
        if len(there) == len(pieces):
            self.send(kind, b"".join(there), stream, number)
        elif self.is_alive:
            self._awaited.append((kind, stream, number, list(pieces)))

    def flush(self) -> None:
        """What the kernel has taken outlives this process."""
        with self._lock:
            try:
                if self._socket and self._unsent:
                    del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
            except BlockingIOError:
                pass
            except OSError as error:
                if error.errno is None:  # such as a TimeoutError from the job's own signal handler
                    raise
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.is_alive = False
        self._unsent.clear()
        self._awaited.clear()
        self._ready.set()
        complain(f"this rank cannot reach the watcher ({error})")

    def _collect(self) -> None:
        for _ in range(len(self._awaited)):
            kind, stream, number, pieces = self._awaited.popleft()
            with suppress(LookupError):
                for at, piece in enumerate(pieces):
                    if (rows := piece if isinstance(piece, bytes) else piece.arrived()) is None:
                        break
                    pieces[at] = rows
                self.send_digests(kind, pieces, stream, number)

    def _serve(self, connect: Callable[[], socket.socket | None]) -> None:
        try:
            pause = 0.01
            while (connection := connect()) is None:
                if self._closing.wait(pause := min(1.0, 1.2 * pause)):
                    return
            connection.setblocking(False)
            self._socket, pulsed = connection, time.monotonic()
            self._ready.set()
            while self.is_alive and not self._closing.wait(_TICK):
                if time.monotonic() > pulsed + _PULSE and not self._unsent:
                    self.send(Kind.PULSE)
                    pulsed = time.monotonic()
                self._collect()
                self.flush()
        except Exception as error:
            self._give_up(error)

    def close(self, raised: bool) -> None:
        self._closing.set()
        deadline = time.monotonic() + _PATIENCE
        self._thread.join(_PATIENCE)
        if self._socket is None:
            return
        while self._awaited and time.monotonic() < deadline:
            time.sleep(0.005)
            self._collect()
        self.send(Kind.GOODBYE, as_json([raised, self._unreported]))
        with self._lock, self._socket, suppress(OSError):
            self._socket.settimeout(_PATIENCE)
            self._socket.sendall(self._unsent, socket.MSG_NOSIGNAL)
        self.is_alive, self._socket = False, None

    def disown(self) -> None:
        """In a forked child, whose copy would keep the connection open after the rank had died."""
        self.is_alive = False
        if self._socket:
            self._socket.close()


def complain(what: str) -> None:
    with suppress(Exception):
        print(f"collective-truth: {what}. The job goes on, unwatched.", file=sys.stderr, flush=True)
