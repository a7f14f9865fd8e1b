"""Messages between our own processes: JSON, so that nothing received is ever unpickled."""

import json
import os
import socket
from multiprocessing.connection import Connection

import msgspec
from msgspec import Struct

from collective_truth.plan.model import Plan
from collective_truth.records.common import Tagged
from collective_truth.records.run import Header, Start
from collective_truth.records.spans import Spans
from collective_truth.records.trial import Order, Probed

EXIT_INCOMPLETE = 3
HEARTBEAT_SECONDS = 0.2
"""Supervisors count time towards a hang only while they hear from the conductor."""


class Place(Struct, frozen=True):
    """Where a rank is, as its launcher says."""

    rank: int
    world: int
    local_rank: int
    local_ranks: int
    node: int

    @staticmethod
    def under_torchrun() -> "Place":
        rank, world, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
        return Place(rank, world, local_rank, local_ranks, int(os.environ.get("GROUP_RANK", rank - local_rank)))


class _Message(Tagged, tag=True):
    pass


# From the conductor to a supervisor.


class Survey(_Message):
    """Answered by Probed, or Refusal."""

    backend: str
    device: str | None
    imports: tuple[str, ...]
    cold: str | None
    unset: tuple[str, ...]
    timeout: float
    routes: tuple[str, ...] = ()
    library: str | None = None
    cases: tuple[str, ...] = ()
    world: int = 0
    """These four are as in an Order."""
    env: dict[str, str] = {}  # noqa: RUF012  (msgspec copies it)


class Open(_Message):
    """Answered by Ready, or Refusal."""

    header: Header
    plan: Plan
    """With the values that the header withholds."""
    folder: str
    session: int | None
    """None if this rank's records already say that this session opened them."""
    node_ranks: list[int]
    shared_device: bool
    sharers: int
    copied: bool
    """Rank 0's folder is on another node, and needs Copies."""


class Run(_Message):
    """One launch. Answered by Ran."""

    start: Start
    numbers: Spans
    store: str
    inject: tuple[str, ...]
    upcoming: list[str]
    """The arms of the next launches, whose interpreters may be started ahead."""
    hurried: Spans
    given_up: Spans
    known: Spans | None
    """Cases that the trial's earlier launches checked, for its stress programs to draw from. None: no programs."""


class Close(_Message):
    """Answered by Ready."""


class Stop(_Message):
    """Another rank of this launch has failed."""


class Beat(_Message):
    pass


class Exit(_Message):
    """Also from an interpreter, of the process that it forked."""

    code: int


# From a supervisor to the conductor.


class Hello(_Message):
    token: str
    place: Place
    host: str
    version: str = ""
    seed: int | None = None
    request: str = ""
    """A hash of what this rank was asked."""


class Ready(_Message):
    pass


class Refusal(_Message):
    reason: str


class Ran(_Message):
    outcome: str
    phase: str
    position: int | None
    wrong: bool
    checked: Spans
    output: str = ""
    """Of a script."""


class Stalled(_Message):
    """Comes before a Ran, so that the other ranks' stacks are taken at the same time."""


class Going(_Message):
    """Comes now and then before a Ran, while a trial runs stress programs."""

    calls: int
    seconds: float


class Copies(_Message):
    """What has been written since the last, by the file's suffix. Comes before any answer."""

    files: dict[str, str]


class Leaving(_Message):
    reason: str


class Taken(_Message):
    """From the process that has taken an order."""

    pid: int


Message = (
    Survey | Open | Run | Close | Stop | Beat | Exit
    | Hello | Probed | Ready | Refusal | Ran | Stalled | Going | Copies | Leaving
    | Order | Taken
)  # fmt: skip


def send(connection: Connection, message: Message) -> bool:
    """False if the other end has gone."""
    try:
        connection.send_bytes(json.dumps(msgspec.to_builtins(message)).encode())  # keeps a path's undecodable bytes
    except OSError:
        return False
    return True


def receive(connection: Connection, limit: int | None = None) -> Message | None:
    """None if the other end has gone."""
    try:
        return msgspec.convert(json.loads(connection.recv_bytes(limit)), Message)  # type: ignore[arg-type]
    except (EOFError, OSError, ValueError, msgspec.MsgspecError):
        return None


def over_tcp(sock: socket.socket, patience: float) -> Connection:
    """A connection that the kernel breaks once the peer has been unreachable for `patience` seconds."""
    sock.setblocking(True)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 2, "TCP_USER_TIMEOUT": int(patience * 1000)}
    for name, value in options.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), min(value, 2**31 - 1))
    return Connection(sock.detach())
