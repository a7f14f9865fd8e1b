"""The conductor's side of the supervisors: who is where, and asking them things."""

import resource
import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from operator import attrgetter
from typing import cast

from collective_truth.errors import Interrupted, UsageError
from collective_truth.machine.processes import Stopwatch
from collective_truth.records.messages import (
    EXIT_INCOMPLETE,
    HEARTBEAT_SECONDS,
    Beat,
    Copies,
    Exit,
    Going,
    Hello,
    Leaving,
    Message,
    Stalled,
    over_tcp,
    receive,
    send,
)

JOIN_SECONDS = 600
_HELLO_BYTES = 1 << 16


@dataclass
class Member:
    connection: Connection
    hello: Hello
    node_name: str = ""

    @property
    def node(self) -> int:
        return self.hello.place.node


class Hub:
    """Where supervisors report. Only those that know its token are let in."""

    def __init__(self, interface: str) -> None:
        both = interface == "" and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        self._listener = socket.create_server((interface, 0), family=family, backlog=4096, dualstack_ipv6=both)
        self.port: int = self._listener.getsockname()[1]
        self.token = secrets.token_hex(16)

    def gather(self, world: int, patience: float, still_coming: Callable[[], bool] = lambda: True) -> list[Member]:
        _allow_open_files(4 * world + 256)
        members: list[Member] = []
        strangers: list[Connection] = []
        deadline = time.monotonic() + JOIN_SECONDS
        with self._listener:
            while len(members) < world and time.monotonic() < deadline and still_coming():
                for ready in wait([self._listener, *strangers], 0.1):
                    if ready is self._listener:
                        strangers.append(over_tcp(self._listener.accept()[0], patience))
                        continue
                    strangers.remove(connection := cast(Connection, ready))
                    hello = receive(connection, _HELLO_BYTES)
                    if isinstance(hello, Hello) and secrets.compare_digest(ascii(hello.token), ascii(self.token)):
                        members.append(Member(connection, hello))
                        if hello.place.world != world:
                            deadline = min(deadline, time.monotonic() + 2)  # the count will never come out right
        return sorted(members, key=lambda member: member.hello.place.rank)


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


@dataclass
class Cluster:
    members: list[Member]
    """By rank."""
    new_store: Callable[[], AbstractContextManager[str]]
    """The address of an empty key-value store, for one launch."""

    def __post_init__(self) -> None:
        hosts = {member.node: member.hello.host for member in self.members}
        uses = Counter(hosts.values())
        for member in self.members:
            host = hosts[member.node]
            member.node_name = host if uses[host] == 1 else f"{host}#{member.node}"

    def require_agreement(self) -> None:
        hellos = [member.hello for member in self.members]
        if not hellos:
            raise Interrupted("no rank reported")
        first, ranks = hellos[0], [hello.place.rank for hello in hellos]
        world = first.place.world
        for key, what in (("version", "version"), ("place.world", "world size"), ("seed", "seed"), ("request", "plan")):
            value = attrgetter(key)
            if odd := next((hello for hello in hellos if value(hello) != value(first)), None):
                values = "" if key == "request" else f": {value(first)} and {value(odd)}"
                raise UsageError(f"ranks {first.place.rank} and {odd.place.rank} disagree on the {what}{values}")
        if len(set(ranks)) < len(ranks):
            raise UsageError(f"two processes both say they are rank {Counter(ranks).most_common(1)[0][0]}")
        if absent := sorted(set(range(world)) - set(ranks)):
            raise Interrupted(f"{len(absent)} of {world} ranks never reported, from rank {absent[0]}", absent)

    def ask(self, messages: Mapping[int, Message], patience: float | None = None) -> Iterator[tuple[int, Message]]:
        """Each rank's answer as it comes, and any Going, Stalled or Copies before it.

        Once one rank has answered, the others have `patience` seconds.
        """
        waiting = {self.members[rank].connection: rank for rank in messages}
        for connection, rank in waiting.items():
            send(connection, messages[rank])
        since_first_answer, last_beat = None, time.monotonic()
        while waiting:
            ready = wait(list(waiting), HEARTBEAT_SECONDS)
            if time.monotonic() - last_beat >= HEARTBEAT_SECONDS:
                last_beat = time.monotonic()
                self.tell(list(waiting.values()), Beat())
            if since_first_answer and patience and since_first_answer.read() > patience and not ready:
                raise self._lost(sorted(waiting.values()), "no answer")
            for connection in cast(list[Connection], ready):
                rank, answer = waiting[connection], receive(connection)
                if answer is None:
                    lost = {rank}
                    time.sleep(0.2)  # a lost node's other ranks go within a moment of the first
                    for other in cast(list[Connection], wait(list(waiting), 0)):
                        if (answer := receive(other)) is None:
                            lost.add(waiting[other])
                        else:
                            yield waiting[other], answer
                    raise self._lost(sorted(lost), "the connection broke")
                yield rank, answer
                if isinstance(answer, Going):
                    continue
                if isinstance(answer, Leaving):
                    raise Interrupted(answer.reason)
                if not isinstance(answer, Stalled | Copies):
                    del waiting[connection]
                since_first_answer = since_first_answer or Stopwatch()

    def _lost(self, ranks: list[int], how: str) -> Interrupted:
        here, nodes = self.members[0].node_name, dict.fromkeys(self.members[rank].node_name for rank in ranks)
        links = ", ".join(f"{here} <-> {node}" for node in nodes if node != here)
        suspect = f". Suspect that node, or the link {links}" if links else ""
        return Interrupted(f"lost rank {', '.join(map(str, ranks))} on {', '.join(nodes)}: {how}{suspect}", ranks)

    def tell(self, ranks: list[int], message: Message) -> None:
        for rank in ranks:
            send(self.members[rank].connection, message)

    def dismiss(self, code: int) -> None:
        for member in self.members:
            send(member.connection, Exit(code))

    def hang_up(self) -> list[tuple[int, Message]]:
        """End the run in mid-trial, and wait for what the ranks still have to write."""
        self.dismiss(EXIT_INCOMPLETE)
        return self.await_departure(10)

    def await_departure(self, seconds: float) -> list[tuple[int, Message]]:
        """A supervisor hangs up only after it has written its last record. Returns what each still said."""
        deadline, last_words = time.monotonic() + seconds, []
        present = {member.connection: rank for rank, member in enumerate(self.members) if not member.connection.closed}
        while present and (ready := wait(list(present), max(0.0, deadline - time.monotonic()))):
            for connection in cast(list[Connection], ready):
                if (message := receive(connection)) is None:
                    del present[connection]
                else:
                    last_words.append((present[connection], message))
        for member in self.members:
            member.connection.close()
        return last_words
