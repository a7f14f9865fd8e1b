"""The watcher: it takes the ranks' connections, gives each world a judge, and keeps the run folder up to date."""

import json
import secrets
import selectors
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from collective_truth.analysis.result import Result
from collective_truth.analysis.watch import disagreement_sentence, finding_sentence
from collective_truth.records.watch import Disagreement, JobEnded, Watch, Watched, WrongResult
from collective_truth.report.document import printable
from collective_truth.watcher.descendants import Descendants
from collective_truth.watcher.journal import Journal
from collective_truth.watcher.judge import Judge
from collective_truth.watcher.listener import Listener, keep_alive
from collective_truth.watcher.wire import Address, Frame, Kind, Settings, as_json, frame, take_frames

TICK = 0.05
"""Between turns. Waking for each frame would take time from the job."""
_SAVE_SECONDS = 2.0
_GRACE = 30.0
"""After this node's job has ended: for which others may be silent; or, if it failed, may go on at all."""
_LONGEST_HELLO, _AT_A_TIME = 1 << 16, 1 << 18
_TOLD_AT_ONCE = 5
_SECONDS_FOR_HELLO = 10.0


@dataclass
class _Peer:
    socket: socket.socket
    received: bytearray = field(default_factory=bytearray)
    judge: Judge | None = None
    rank: int = 0
    is_followed: bool = False
    """It is another watcher, which we have asked for its records."""
    connected_at: float = field(default_factory=time.monotonic)

    @property
    def is_stranger(self) -> bool:
        """Whether it has yet to show the key."""
        return not (self.judge or self.is_followed)


class Server:
    def __init__(self, out: Path, watch: Watch) -> None:
        self._selector = selectors.DefaultSelector()
        self.listener = Listener(self._selector)
        self._address = self.listener.address
        self.settings = Settings(self._address, watch.every, watch.twice)
        self._journal = Journal(out, watch)
        self._descendants = Descendants()
        self._judges: dict[str, Judge] = {}
        self._followed: dict[str, Address] = {}
        """By key: the watchers to which this node's ranks report."""
        self._followers: dict[str, socket.socket | None] = {}
        """The watchers whose ranks report to us, once they have asked for the records."""
        self._heard = self._saved = self._swept = time.monotonic()
        self._told, self._is_broken = 0, False

    @property
    def _peers(self) -> list[_Peer]:
        return [key.data for key in self._selector.get_map().values() if key.data]

    def turn(self) -> bool:
        """Takes some of what has come. True if there may be more. Whatever goes wrong here, the job goes on."""
        try:
            is_behind = False
            for key, _ in self._selector.select(0):
                is_behind |= self._read(key.data) if key.data else self._accept(cast(socket.socket, key.fileobj))
            if time.monotonic() > self._saved + _SAVE_SECONDS and self._heard > self._saved:
                self._save()
            if time.monotonic() > self._swept + 1:
                self._drop_idle_strangers()
            if not self._journal.has_ended:
                self._descendants.look(is_watching=any(peer.judge for peer in self._peers))
            if self._descendants.has_remote_launcher:
                self.listener.admit_other_hosts()
            return is_behind
        except Exception as error:
            self._journal.fail(f"the watcher failed: {type(error).__name__}: {error}")
            self._is_broken = True
            for key in list(self._selector.get_map().values()):
                self._selector.unregister(key.fileobj)
                key.fileobj.close()  # type: ignore[union-attr]
            return False

    def _save(self) -> None:
        self._journal.save(list(self._judges.values()))
        self._saved = time.monotonic()

    def _drop_idle_strangers(self) -> None:
        self._swept = time.monotonic()
        for peer in self._peers:
            if peer.is_stranger and self._swept > peer.connected_at + _SECONDS_FOR_HELLO:
                self._selector.unregister(peer.socket)
                peer.socket.close()

    def _accept(self, port: socket.socket) -> bool:
        with suppress(OSError):
            connection, _ = port.accept()
            keep_alive(connection)
            self._selector.register(connection, selectors.EVENT_READ, _Peer(connection))
            return True
        return False

    def _read(self, peer: _Peer) -> bool:
        try:
            data = peer.socket.recv(_AT_A_TIME)
        except OSError:
            data = b""
        peer.received += data
        is_open = bool(data)
        for each in take_frames(peer.received):
            if peer.judge:
                peer.judge.take(peer.rank, each)
            elif not (is_open := self._greet(peer, each)):
                break
        if peer.judge:
            self._heard = time.monotonic()
        if not is_open or (len(peer.received) > _LONGEST_HELLO and peer.is_stranger):
            self._selector.unregister(peer.socket)
            if peer.judge:
                peer.judge.disconnect(peer.rank)
            if peer.socket not in self._followers.values():
                peer.socket.close()
        return is_open and (len(data) == _AT_A_TIME or peer.judge is None or self._journal.has_ended)

    def _greet(self, peer: _Peer, first: Frame) -> bool:
        """Whether to go on listening to it."""
        if peer.is_followed:
            self._journal.adopt(first.payload)
            return False
        try:
            said = json.loads(first.payload)
            if not secrets.compare_digest(said["key"], self._address.key):
                return False
        except (ValueError, KeyError, TypeError, RecursionError):
            return False
        if "pid" in said:
            self._descendants.reported.add(said["pid"])
        if first.kind == Kind.FOLLOW:
            self._followed[said["address"][-1]] = Address(*said["address"])
        elif first.kind == Kind.LISTEN:
            self.listener.admit_other_hosts()
        elif first.kind == Kind.UNWATCHED:
            self._journal.fail(said["what"])
        elif first.kind == Kind.FETCH:
            self._followers[said["follower"]] = peer.socket
            self._journal.endings.append(JobEnded(said["code"]))
        elif first.kind == Kind.HELLO:
            judge = self._judges.get(said["world"]) or Judge(said["size"], said["seed"].encode(), self._tell)
            self._judges[said["world"]] = judge
            if judge.greet(said["rank"], said["host"]):
                peer.judge, peer.rank = judge, said["rank"]
                if "follower" in said:
                    self._followers.setdefault(said["follower"], None)
        return peer.judge is not None

    def _tell(self, world: Watched, news: WrongResult | Disagreement) -> None:
        self._told += 1
        if self._told <= _TOLD_AT_ONCE:
            self._save()  # whoever reads the alarm may kill the job, and us with it
            if isinstance(news, WrongResult):
                said = f"CORRUPT: {finding_sentence(world, news)}"
            else:
                said = disagreement_sentence(news)
            with suppress(OSError):
                print(printable(f"collective-truth: {said}"), file=sys.stderr, flush=True)

    def conclude(self, code: int | None, pause: Callable[[], bool]) -> Result:
        """This node's job has ended with `code`. `pause` waits for a TICK, and says whether to wait no more."""
        ended = self._heard = time.monotonic()
        self._journal.end(code)
        while self.turn():
            pass
        for address in self._followed.values():
            self._ask(address, code)
        while not self._is_broken:
            if self.turn():
                continue
            peers = self._peers
            is_expected = any(peer.judge for peer in peers) or None in self._followers.values()
            # The other watcher has limits of its own, and answers when they are reached.
            is_asking = any(peer.is_followed for peer in peers)
            since = ended if code else time.monotonic() if is_asking else self._heard
            if not (is_expected or is_asking) or time.monotonic() > since + _GRACE * (1 + is_asking) or pause():
                break
        for judge in self._judges.values():
            judge.finish()
        for reason in self._descendants.unwatched():
            self._journal.fail(reason)
        result = self._journal.close(list(self._judges.values()), len(self._followed))
        for follower in filter(None, self._followers.values()):
            with follower, suppress(OSError):
                follower.settimeout(5)
                follower.sendall(frame(Kind.FETCH, self._journal.copy()))
        return result

    def _ask(self, address: Address, code: int | None) -> None:
        question = {"key": address.key, "follower": self._address.name, "code": code}
        with suppress(OSError):
            connection = address.connect()
            keep_alive(connection)
            connection.sendall(frame(Kind.FETCH, as_json(question)))
            self._selector.register(connection, selectors.EVENT_READ, _Peer(connection, is_followed=True))
