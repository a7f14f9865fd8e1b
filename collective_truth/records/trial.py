"""What a supervisor tells a cold process, and the events with which that process answers."""

import os
from pathlib import Path

import msgspec
from msgspec import Struct, field

from collective_truth.plan.model import DEFAULT_MEMORY, DEFAULT_ROUTE, Stress
from collective_truth.records.common import Tagged
from collective_truth.records.run import Fired, Found, Software, Streamed, Tally, to_line

STARTING = ("start", "import", "init")
"""The phases before there is a communicator."""
LOADING = "loading the library"
PROGRAM = "program "
"""With its number, the phase of a stress program."""


def program_in(phase: str) -> int | None:
    number = phase.removeprefix(PROGRAM)
    return int(number) if number.isdecimal() else None


class Order(Tagged, tag=True):
    folder: str
    """A scratch folder for this process alone."""
    backend: str
    device: str | None
    imports: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    """Variables that are read at first use, and so may be set now."""
    probe: bool = False
    """Only report the devices and the software."""
    script: str | None = None
    """Run this file, in place of any cases."""
    routes: tuple[str, ...] = ()
    """With `probe`: say which of these are lacking, or can make none of the `cases`."""
    route: str = DEFAULT_ROUTE
    library: str | None = None
    memory: str = DEFAULT_MEMORY
    holds_node: bool = False
    rank: int = 0
    members: list[int] = field(default_factory=list)
    """The ranks that share this communicator."""
    node_ranks: list[int] = field(default_factory=list)
    """All the run's ranks on this node."""
    run_size: int = 0
    local_rank: int = 0
    sharers: int = 1
    store: str = ""
    """`file:PATH` or `tcp:HOST:PORT`, new for every launch."""
    key: str = ""
    """All payloads derive from it."""
    trial: int = 0
    continuing: bool = False
    cases: list[str] = field(default_factory=list)
    stress: Stress | None = None
    known: list[str] = field(default_factory=list)
    """Further cases that its programs may draw from."""
    inject: tuple[str, ...] = ()
    lazy: bool = False
    reverse_devices: bool = False
    timeout: float = 0
    """For each step of the start."""
    case_timeout: float = 0
    short_timeout: float = 0
    hurried: frozenset[int] = frozenset()
    """Positions of the cases that are expected to hang, and get `short_timeout`."""

    @property
    def events(self) -> Path:
        return Path(self.folder, "events.jsonl")

    @property
    def stacks(self) -> Path:
        return Path(self.folder, "stacks.txt")

    def log(self, stream: str) -> Path:
        return Path(self.folder, f"{stream}.log")


class Phase(Tagged, tag=True):
    name: str


class Begin(Tagged, tag=True):
    position: int


class Outcome(Tagged, tag=True):
    """Of one case on one rank."""

    word: str
    """pass, wrong, unsupported or skipped."""
    nbytes: int = 0
    """Output bytes compared."""
    detail: str | None = None
    """Why it was not checked; or, for a full-range sum, the digest of the result."""


class Build(Struct, frozen=True):
    backend: str
    version: tuple[int, int, int]
    sha256: str

    @property
    def number(self) -> str:
        return ".".join(map(str, self.version))


class Probed(Tagged, tag=True):
    device: str
    indexes: list[int]
    """Of the devices that ranks take."""
    identities: list[str]
    """For each of those: the same for two ranks exactly when they see the same device, or empty."""
    fingerprint: dict[str, str]
    libraries: list[str]
    lacking: dict[str, str] = field(default_factory=dict)
    """Route -> why."""
    build: Build | None = None
    """What the c route would load."""


class Raised(Tagged, tag=True):
    message: str


class Complete(Tagged, tag=True):
    pass


Event = Phase | Begin | Outcome | Probed | Raised | Complete | Found | Fired | Streamed | Software | Tally
read_event = msgspec.json.Decoder(Event).decode


class Events:
    """Lines in a file, unbuffered, so that a crash loses none."""

    def __init__(self, path: Path | str) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def emit(self, event: Event) -> None:
        # A message or a path may hold undecodable bytes, which only the slower encoder lets through.
        plain = isinstance(event, Begin | Found) or (isinstance(event, Outcome) and event.detail is None)
        line = msgspec.json.encode(event) + b"\n" if plain else to_line(event).encode(errors="replace")
        if os.write(self._descriptor, line) != len(line):
            raise OSError("the scratch folder is full")
