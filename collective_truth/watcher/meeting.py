"""How the ranks of one default group find rank 0's watcher, through the job's own key-value store."""

import json
import os
import secrets
import socket
import sys
import time
from contextlib import suppress
from typing import Any

from collective_truth.watcher.wire import Address, Kind, as_json, frame

_PATIENCE = 20.0
"""Seconds for which a rank waits for the others, or for the watcher to open its port."""
_SECONDS_BETWEEN_LATE_INVITATIONS = 5.0
"""A rank may never come, and a store in a file grows with every write."""
_worlds_joined: set[str] = set()


class Meeting:
    """One rank's part. Only the constructor, `all_agree` and `close` run in the job's own thread.

    A launcher's store outlives the job's restarts, and a rank may die before it reaches the store, so nothing in there
    can count the restarts. Instead rank 0 draws a name for the world, and keeps writing it with a new number. The
    others take that name only once they have seen the number change, which shows that its writer is alive.
    """

    def __init__(self, store: Any, rank: int, size: int, own: Address | None, world: str | None = None) -> None:
        """`own` is this node's watcher. Ranks that share no store must be given the name of their `world`."""
        self._store, self._rank, self._size, self._own = store, rank, size, own
        self.seed: str = world or store.compare_set("collective-truth/seed", "", secrets.token_hex(8)).decode()
        self._world = world
        self._watcher = own if world else None
        self._last_invitation: bytes | None = None
        self._invitations = 0
        self._began_at = self._invited_at = time.monotonic()
        self._has_other_hosts = False
        self._gives_up_at: float | None = None
        self.is_inviting = rank == 0 and own is not None and world is None
        if self.is_inviting and own:
            is_master = own.is_on_this_host and "MASTER_ADDR" in os.environ
            self._watcher = own._replace(hosts=[*own.hosts, os.environ["MASTER_ADDR"]]) if is_master else own
            self._world = secrets.token_hex(8)

    def _key(self, name: str) -> str:
        return f"collective-truth/{self._world}/{name}"

    def invite(self) -> None:
        """On rank 0, is called again and again until every rank has connected."""
        if not (self.is_inviting and self._own):
            return
        now = time.monotonic()
        if now > self._began_at + _PATIENCE and now < self._invited_at + _SECONDS_BETWEEN_LATE_INVITATIONS:
            return
        self._invited_at = now
        try:
            self._invitations += 1
            invitation = as_json([self._world, self._watcher, self._invitations])
            self._store.set(f"collective-truth/{self._size}/invitation", invitation)
            if not self._has_other_hosts and self._store.check([self._key("elsewhere")]):
                self._has_other_hosts = True
                self._own.tell(Kind.LISTEN)
            self.is_inviting = self._store.add(self._key("connected"), 0) < self._size
        except (OSError, RuntimeError):  # the watcher or the store has gone
            self.is_inviting = False

    def _look_for_invitation(self) -> None:
        key = f"collective-truth/{self._size}/invitation"
        if not self._store.check([key]):
            return
        before, self._last_invitation = self._last_invitation, self._store.get(key)
        world, watcher, _ = json.loads(self._last_invitation)
        if before not in (None, self._last_invitation) and world not in _worlds_joined:
            _worlds_joined.add(world)
            self._world, self._watcher = world, Address(*watcher)

    def connect(self) -> socket.socket | None:
        """Says hello to rank 0's watcher. Gives None while it is too early for that."""
        self.invite()
        if self._watcher is None:
            self._look_for_invitation()
        watcher = self._watcher
        if watcher is None:
            return None
        if not watcher.is_on_this_host:
            self._store.set(self._key("elsewhere"), "")  # a closed port may take seconds to say so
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
            "world": self._world,
            "seed": self.seed,
            "rank": self._rank,
            "size": self._size,
            "host": socket.gethostname(),
            "pid": os.getpid(),
        }
        if self._own and self._own.key != watcher.key:
            with suppress(OSError):
                self._own.tell(Kind.FOLLOW, address=watcher, pid=os.getpid())
                hello["follower"] = self._own.name
        connection.sendall(frame(Kind.HELLO, as_json(hello)))
        with suppress(RuntimeError):  # the store goes when its host has ended
            self._store.add(self._key("connected"), 1)
        return connection

    def all_agree(self, subject: str) -> bool:
        """Whether every rank gets here with the same subject. The first rank to decide does so for all."""
        deadline = time.monotonic() + _PATIENCE
        while self._world is None and time.monotonic() < deadline:
            time.sleep(0.02)
        if self._world is None:
            return False  # and so will the others, who do not count us
        key = self._key(subject)
        arrived = self._store.add(key, 1)
        while arrived < self._size and time.monotonic() < deadline:
            time.sleep(0.02)
            arrived = self._store.add(key, 0)
        return self._store.compare_set(f"{key}/agreed", "", str(arrived >= self._size)) == b"True"

    def give_up(self, reason: str) -> None:
        report_unwatched(self._own or self._watcher, f"rank {self._rank} went unwatched: {reason}")

    def close(self) -> None:
        """Lets go of the store, whose port the job may want again."""
        self.is_inviting = False
        self._store = None


def report_unwatched(own: Address | None, what: str) -> None:
    """Tells the user, and this node's watcher, which might otherwise judge the job by its other restarts alone."""
    complain(what)
    if own:
        with suppress(OSError):
            own.tell(Kind.UNWATCHED, what=what[:300])


def complain(what: str) -> None:
    with suppress(Exception):
        print(f"collective-truth: {what}. The job goes on, unwatched.", file=sys.stderr, flush=True)
