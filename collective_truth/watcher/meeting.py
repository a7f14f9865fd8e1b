"""How the ranks of one default group find rank 0's watcher, through the job's own key-value store."""

import os
import secrets
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from collective_truth.watcher.wire import Address, Kind, Settings, as_json, frame

_PATIENCE = 20.0
"""Seconds for which a rank waits for the others, or for the watcher to open its port."""


class Meeting:
    """One rank's part. Only the constructor and `all_agree` run in the job's own thread."""

    def __init__(self, store: Any, rank: int, size: int, own: Address | None, world: bytes | None = None) -> None:
        """`own` is this node's watcher. Ranks that share no store must be given the name of their `world`."""
        self._store, self._rank, self._size, self._own = store, rank, size, own
        # A launcher's store outlives the job's restarts, and its default groups.
        restart = store.add(f"collective-truth/{size}/rank-{rank}", 1)
        self._prefix = f"collective-truth/{size}/{restart}"
        self.world: bytes = world or store.compare_set(self._key("world"), "", secrets.token_hex(8))
        self._gives_up_at: float | None = None
        self._expects_other_hosts = rank == 0 and world is None
        if own and (rank == 0 or world):
            hosts = list(own.hosts)
            if own.is_on_this_host and "MASTER_ADDR" in os.environ:
                hosts.append(os.environ["MASTER_ADDR"])
            store.set(self._key("watcher"), as_json(Settings(own._replace(hosts=hosts), 1, None)))

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}"

    def connect(self) -> socket.socket | None:
        """Says hello to rank 0's watcher. Gives None while it is too early for that."""
        if not self._store.check([self._key("watcher")]):
            return None
        watcher = Settings.parse(self._store.get(self._key("watcher"))).address
        assert watcher
        if not watcher.is_on_this_host:
            self._store.set(self._key("elsewhere"), "")
        try:
            connection = watcher.connect()
        except OSError:
            # Containers may share a host's name, and still not its loopback interface.
            self._store.set(self._key("elsewhere"), "")
            self._gives_up_at = self._gives_up_at or time.monotonic() + _PATIENCE
            if time.monotonic() > self._gives_up_at:
                raise
            return None
        hello = {
            "key": watcher.key,
            "world": self.world.decode(),
            "rank": self._rank,
            "size": self._size,
            "host": socket.gethostname(),
        }
        if self._own and self._own.key != watcher.key:
            with suppress(OSError):
                self._own.tell(Kind.FOLLOW, address=watcher)
                hello["follower"] = self._own.name
        connection.sendall(frame(Kind.HELLO, as_json(hello)))
        with suppress(RuntimeError):  # the store goes when its host has ended
            self._store.add(self._key("connected"), 1)
        return connection

    def admit_other_hosts(self) -> None:
        """Has rank 0's watcher listen on all interfaces, as soon as some rank says that it needs that."""
        if not (self._expects_other_hosts and self._own):
            return
        self._expects_other_hosts = False
        with suppress(OSError, RuntimeError):
            if self._store.check([self._key("elsewhere")]):
                self._own.tell(Kind.LISTEN)
            else:
                self._expects_other_hosts = self._store.add(self._key("connected"), 0) < self._size

    def all_agree(self, subject: str) -> bool:
        """Whether every rank gets here with the same subject. The first rank to decide does so for all."""
        key = self._key(subject)
        deadline = time.monotonic() + _PATIENCE
        arrived = self._store.add(key, 1)
        while arrived < self._size and time.monotonic() < deadline:
            time.sleep(0.02)
            arrived = self._store.add(key, 0)
        return self._store.compare_set(f"{key}/agreed", "", str(arrived >= self._size)) == b"True"

    def give_up(self, reason: str) -> None:
        report_unwatched(self._own, f"rank {self._rank} went unwatched: {reason}")


def report_unwatched(own: Address | None, what: str) -> None:
    """Tells the user, and this node's watcher, which might otherwise judge the job by its other restarts alone."""
    complain(what)
    if own:
        with suppress(OSError):
            own.tell(Kind.UNWATCHED, what=what[:300])


def complain(what: str) -> None:
    with suppress(Exception):
        print(f"collective-truth: {what}. The job goes on, unwatched.", file=sys.stderr, flush=True)
