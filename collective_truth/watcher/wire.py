"""What a job's ranks send to the watcher, on a socket of their own."""

import json
import socket
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

SETTINGS = "COLLECTIVE_TRUTH_WATCH"
"""The variable in which the command hands its Settings to the job."""


class Address(NamedTuple):
    """Where a watcher is, and the key without which it takes nothing."""

    hosts: list[str]
    """The watcher's own name first, then any other that may reach it."""
    local_port: int
    """The port on its loopback interface."""
    remote_port: int
    """The port for other hosts. It is closed until the job turns out to have ranks there."""
    key: str

    @property
    def is_on_this_host(self) -> bool:
        return self.hosts[0] == socket.gethostname()

    @property
    def name(self) -> str:
        return f"{self.hosts[0]}:{self.local_port}"

    def connect(self) -> socket.socket:
        """Connects by the first way that works."""
        ways = [("127.0.0.1", self.local_port)] if self.is_on_this_host else []
        ways += [(host, self.remote_port) for host in dict.fromkeys(reversed(self.hosts))]
        failure = OSError()
        for way in ways:
            try:
                return socket.create_connection(way, timeout=5)
            except OSError as error:
                failure = error
        raise failure

    def tell(self, kind: "Kind", **message: object) -> None:
        """Sends one message that needs no answer, on a connection of its own."""
        with self.connect() as connection:
            connection.sendall(frame(kind, as_json({"key": self.key, **message})))


class Settings(NamedTuple):
    address: Address | None
    """Of this process's own watcher. All the ranks of a job report to rank 0's."""
    every: int
    twice: int | None

    @staticmethod
    def parse(text: str | bytes) -> "Settings":
        address, every, twice = json.loads(text)
        return Settings(address and Address(*address), every, twice)


class Kind(IntEnum):
    """The kinds of frame. A connection begins with one of the first five, whose JSON has the key."""

    HELLO = 0
    """A rank says who it is."""
    FOLLOW = 1
    """A rank gives its own node's watcher the address of the one that it reports to."""
    FETCH = 2
    """That watcher asks the other for the records, once its job has ended. It is answered in kind."""
    LISTEN = 3
    """Rank 0 asks its watcher to take connections from other hosts."""
    UNWATCHED = 4
    """A rank tells its own node's watcher why it cannot be watched."""
    FACTS = 5
    """A rank names its library and device."""
    GROUP = 6
    """A rank gives its Membership of a group."""
    SEQUENCE = 7
    """A rank begins a sequence of numbered calls: a group's collectives, or its messages from one member to another."""
    ISSUED = 8
    """A rank gives a call's Signature, before it makes the call."""
    DONE = 9
    """A rank gives a call's Ending, and then its digests."""
    UNSEEN = 10
    """A rank says why it has no digests of a call."""
    BYPASSED = 11
    """A rank names a way in which it communicates that we cannot see."""
    FAILED = 12
    """A rank says what went wrong with watching."""
    PULSE = 13
    """A rank shows that it is alive."""
    GOODBYE = 14
    """A rank says whether it ends with an exception, and the last call of each sequence that it could not report."""


class Membership(NamedTuple):
    """One rank's place in a group. The watcher learns from these which ranks a group has."""

    title: str
    """What the report calls the group. It is empty for the default one."""
    size: int
    place: int
    is_control: bool


class Signature(NamedTuple):
    """One rank's view of a call."""

    call: str
    """A row of the collectives table, or BARRIER."""
    dtype: str
    op: str | None
    root: int | None
    sent: tuple[int, ...]
    received: tuple[int, ...]
    """The elements in each slot."""
    site: str
    device: str = "cpu"
    element_size: int = 1
    layouts: str = ""
    """How its tensors lie in memory. It is empty if all are contiguous."""


class Excuse(IntEnum):
    """Why the job itself, and not the library, may have made a call's digests differ."""

    NONE = 0
    KNEW_THE_END = 1
    """The job could know that the call had ended at a moment when we could not digest it."""
    WROTE_A_VIEW = 2
    """This and the one before excuse only the rank's own tensors. The rest excuse the whole call."""
    WROTE = 3
    SHARED_MEMORY = 4
    UNLIKE_LAYOUTS = 5


class Ending(NamedTuple):
    """What precedes a call's digests, in a byte each. The digests are those of the inputs, the outputs, and these."""

    excuse: int
    has_repeat: bool
    """The outputs of the same call, made a second time."""
    has_inputs_after: bool
    """The inputs once more, after the call."""


BARRIER, POINT_TO_POINT = "barrier", "send_recv"
INTACT, DAMAGED = "intact", "damaged"
"""The sites of a control's calls, which tell the watcher what it should find."""

NOT_SAMPLED = "they were not sampled"
RAISED = "they raised an error"
CAPTURED = "they were captured in a graph, whose replays cannot be seen"
UNUSUAL = "their arguments had a form that watch does not know"
MAY_UNPAIR = (RAISED, CAPTURED, UNUSUAL)
"""Where one of these holds for only some ranks, their later calls no longer pair up by number."""

_HEAD = struct.Struct("<BQQI")


class Frame(NamedTuple):
    kind: int
    subject: int
    """The group or sequence that it is about."""
    number: int
    payload: bytes


def frame(kind: Kind, payload: bytes = b"", subject: int = 0, number: int = 0) -> bytes:
    return _HEAD.pack(kind, subject, number, len(payload)) + payload


def as_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def take_frames(received: bytearray) -> Iterator[Frame]:
    """Removes the whole ones."""
    while len(received) >= _HEAD.size:
        kind, subject, number, length = _HEAD.unpack_from(received)
        if len(received) < (end := _HEAD.size + length):
            return
        payload = bytes(received[_HEAD.size : end])
        del received[:end]
        yield Frame(kind, subject, number, payload)
