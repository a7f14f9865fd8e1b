"""A rank's connection to the watcher. Nothing here ever waits on it for long, or lets its trouble reach the job."""

import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from collective_truth.watcher.wire import Kind, as_json, frame

if TYPE_CHECKING:
    from collective_truth.watcher.device import Promised
    from collective_truth.watcher.meeting import Meeting

_MOST_BEHIND = 32 << 20
"""Bytes that the watcher has yet to take. Beyond this, calls go unreported."""
_PATIENCE = 5.0
"""At the start of the job, and at its end."""
_TICK, _PULSE = 0.1, 5.0
_INVITING_TICK = 0.02


class Link:
    def __init__(self, meeting: "Meeting") -> None:
        self.is_alive = True
        self._meeting = meeting
        self._socket: socket.socket | None = None
        self._unsent = bytearray()
        self._unreported: dict[int, int] = {}
        """For each sequence, the number of the last call that there was no room for."""
        self._awaited: deque[tuple[Kind, int, int, list[bytes | Promised]]] = deque()
        self._lock, self._closing, self._ready = threading.RLock(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="collective-truth", daemon=True)
        self._thread.start()
        self._ready.wait(_PATIENCE)

    def send(self, kind: Kind, payload: bytes = b"", subject: int = 0, number: int = 0) -> None:
        with self._lock:
            if len(self._unsent) >= _MOST_BEHIND and kind in (Kind.ISSUED, Kind.DONE, Kind.UNSEEN):
                self._unreported[subject] = max(number, self._unreported.get(subject, 0))
            elif self.is_alive:
                self._unsent += frame(kind, payload, subject, number)

    def send_digests(self, kind: Kind, pieces: "Sequence[bytes | Promised]", subject: int = 0, number: int = 0) -> None:
        """As soon as all the pieces are there."""
        there = [piece for piece in pieces if isinstance(piece, bytes)]
        if len(there) == len(pieces):
            self.send(kind, b"".join(there), subject, number)
        elif self.is_alive:
            self._awaited.append((kind, subject, number, list(pieces)))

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
        self._meeting.give_up(f"it cannot reach the watcher ({error})")

    def _collect(self) -> None:
        for _ in range(len(self._awaited)):
            kind, subject, number, pieces = self._awaited.popleft()
            with suppress(LookupError):
                for at, piece in enumerate(pieces):
                    if (rows := piece if isinstance(piece, bytes) else piece.arrived()) is None:
                        break
                    pieces[at] = rows
                self.send_digests(kind, pieces, subject, number)

    def _serve(self) -> None:
        try:
            pause = 0.01
            while (connection := self._meeting.connect()) is None:
                if self._closing.wait(pause := min(0.25, 1.2 * pause)):
                    return
            connection.setblocking(False)
            self._socket, pulsed = connection, time.monotonic()
            while self.is_alive:
                # Rank 0 holds its job up for the others, since the job may next keep the GIL while it waits for them.
                if not self._meeting.is_inviting:
                    self._ready.set()
                if self._closing.wait(_INVITING_TICK if self._meeting.is_inviting else _TICK):
                    return
                if time.monotonic() > pulsed + _PULSE and not self._unsent:
                    self.send(Kind.PULSE)
                    pulsed = time.monotonic()
                self._collect()
                self.flush()
                self._meeting.invite()
        except Exception as error:
            self._give_up(error)

    def close(self, raised: bool) -> None:
        self._closing.set()
        deadline = time.monotonic() + _PATIENCE
        self._thread.join(_PATIENCE)
        self._meeting.close()
        if self._socket is None:
            if self.is_alive:
                self._meeting.give_up("it never found rank 0's watcher")
            return
        while self._awaited and time.monotonic() < deadline:
            time.sleep(0.005)
            self._collect()
        self.send(Kind.GOODBYE, as_json([raised, list(self._unreported.items())]))
        with self._lock, self._socket, suppress(OSError):
            self._socket.settimeout(_PATIENCE)
            self._socket.sendall(self._unsent, socket.MSG_NOSIGNAL)
        self.is_alive, self._socket = False, None

    def disown(self) -> None:
        """In a forked child, whose copy would keep the connection open after the rank had died."""
        self.is_alive = False
        if self._socket:
            self._socket.close()
