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
    hosts: list[str]
    """The watcher's own name first, then any other that may reach it."""
    port: int
    key: str

    def connect(self) -> socket.socket:
        local = ["127.0.0.1"] if self.hosts[0] == socket.gethostname() else []
        failure = OSError()
        for host in dict.fromkeys([*local, *reversed(self.hosts)]):
            try:
                return socket.create_connection((host, self.port), timeout=5)
            except OSError as error:
                failure = error
        raise failure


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
    """A connection begins with one of the first three, whose JSON has the key."""

    HELLO = 0
    """From a rank."""
    FOLLOW = 1
    """From a rank to its own watcher: the address of the one that it reports to."""
    FETCH = 2
    """From that watcher to the other, once its job has ended. It is answered in kind, with the records."""
    FACTS = 3
    STREAM = 4
    """Names a sequence of calls: a group's, or those from one rank to another."""
    ISSUED = 5
    """A Signature, before the call is made."""
    DONE = 6
    """A byte that says whether the job touched the output early; then the digests of what was sent and received."""
    UNSEEN = 7
    """The reason that there are none."""
    CONTROL = 8
    FAILED = 9
    PULSE = 10
    GOODBYE = 11
    """Whether the rank ends with an exception, and how many calls it could not report."""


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


BARRIER, POINT_TO_POINT = "barrier", "send_recv"

NOT_SAMPLED = "they were not sampled"
RAISED, CAPTURED = "they raised an error", "they were captured in a graph, whose replays cannot be seen"
NOT_MADE = (RAISED, CAPTURED)
"""Where this holds for only some ranks, their later calls no longer pair up by number."""

_HEAD = struct.Struct("<BQQI")


class Frame(NamedTuple):
    kind: int
    stream: int
    number: int
    payload: bytes


def frame(kind: Kind, payload: bytes = b"", stream: int = 0, number: int = 0) -> bytes:
    return _HEAD.pack(kind, stream, number, len(payload)) + payload


def as_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def take_frames(received: bytearray) -> Iterator[Frame]:
    """Removes the whole ones."""
    while len(received) >= _HEAD.size:
        kind, stream, number, length = _HEAD.unpack_from(received)
        if len(received) < (end := _HEAD.size + length):
            return
        payload = bytes(received[_HEAD.size : end])
        del received[:end]
        yield Frame(kind, stream, number, payload)
