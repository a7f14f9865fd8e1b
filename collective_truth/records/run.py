"""What a run folder holds. docs/evidence.md describes the format.

Readers pass over fields and records that they do not know. So one that could change a verdict must raise FORMAT.
"""

import hashlib
import json
from dataclasses import dataclass

import msgspec
from msgspec import Struct, field

from collective_truth.oracle.findings import Part
from collective_truth.plan.model import Plan
from collective_truth.records.common import Node, Tagged
from collective_truth.records.spans import Spans
from collective_truth.records.watch import JobEnded, Watch, Watched

FORMAT = 4


@dataclass(frozen=True)
class Pin:
    """A script's identity, and how to read what it prints."""

    name: str
    size: int
    md5: str
    sha256: str
    sees: str = "not stated"
    """Whose results can change what it prints."""
    pass_pattern: str = r"(?<!NOT )ALL CORRECT"
    fail_pattern: str = r"[1-9][0-9]* FAILING CASES"
    origin: str | None = None
    url: str | None = None

    @staticmethod
    def of(name: str, content: bytes) -> "Pin":
        md5 = hashlib.md5(content, usedforsecurity=False).hexdigest()
        return Pin(name, len(content), md5, hashlib.sha256(content).hexdigest())


class Origin(Struct):
    """What the settings referred to, where the run began."""

    folder: int
    """The working folder's inode, which names nobody."""
    files: dict[str, str | None]
    """Path -> its hash, if it is an input."""
    exported: list[str]
    """Withheld variables that were in the environment too."""


class Header(Struct, kw_only=True, omit_defaults=True):
    format: int
    run: str
    version: str
    started: str
    command: list[str] | None = None
    script: Pin | None = None
    watch: Watch | None = None
    origin: Origin | None = None
    plan: Plan


def to_line(record: Struct) -> str:
    return json.dumps(msgspec.to_builtins(record), ensure_ascii=False, separators=(",", ":")) + "\n"


# In each rank's file. A trial's process sends some of these as events, and its supervisor adds where they belong.


class Opened(Tagged, tag="opened"):
    run: str
    rank: int
    session: int
    variables: dict[str, str]


class Start(Tagged, tag="start"):
    launch: str
    role: str
    """trial, control or stage."""
    arm: str
    trial: int
    attempt: int
    members: Spans
    cases: list[str] | None = None
    """Where they are not the plan's."""


class InProgram(Struct, frozen=True):
    program: int
    call: int
    how: str
    before: tuple[str, ...]
    """The calls just before it, the nearest last."""


class Found(Tagged, tag="finding", kw_only=True, gc=False):
    """A Damage, and where it was found."""

    launch: str = ""
    role: str | None = None
    """Not a trial's. Should its start record be lost, a control's planted damage must not pass for real."""
    case: str = ""
    kinds: tuple[str, ...]
    summary: str
    round: int = 0
    wrong: int = 0
    sources: tuple[int, ...] = ()
    parts: tuple[Part, ...] = ()
    place: InProgram | None = None


class Streamed(Tagged, tag="stream", kw_only=True):
    """What one rank has checked in stress programs. It counts only those that every rank has been through."""

    launch: str = ""
    menu: Spans
    """The cases from which programs were drawn."""
    favoured: list[str]
    programs: int
    """The number of the next."""
    calls: int = 0
    refused: int = 0
    wrong: int = 0
    """Calls. Only the first few have a record of their own."""
    bytes: int = 0
    seconds: float = 0
    planted: int = 0
    caught: int = 0
    covered: dict[str, int] = field(default_factory=dict)
    """`axis:value` -> calls."""
    largest: int = 0
    """Elements in a slot."""
    deepest: int = 0


class Repeats(Tagged, tag="repeats"):
    """Further findings of one sort, without their detail."""

    launch: str
    kinds: tuple[str, ...]
    sources: tuple[int, ...]
    cases: list[int]
    wrong: list[int]
    """Elements, for each case."""


class Fired(Tagged, tag="fired", kw_only=True, gc=False):
    launch: str = ""
    case: str = ""
    number: int = 0
    fault: str


class Digest(Tagged, tag="digest"):
    launch: str
    case: str
    digest: str


class Software(Tagged, tag="software"):
    """What really ran in a process."""

    launch: str = ""
    device: str = ""
    libraries: dict[str, str | None] = field(default_factory=dict)
    """Path -> hash, which only one rank on a node takes."""
    overrides: dict[str, str] = field(default_factory=dict)
    idle_overrides: dict[str, str] = field(default_factory=dict)
    flaggems: str = ""
    opened_early: bool = False
    kernel: bool = False
    kernel_distrust: str | None = None
    stamps_distrust: str | None = None
    library: str | None = None
    version: str | None = None
    channels: int | None = None
    fnuz: bool = False
    """The library was found to read float8 in the FNUZ encoding, and was checked against that."""
    # Of an upstream script's process.
    mapped: tuple[str, ...] = ()
    started: bool = False
    exit: int | None = None


class Tally(Tagged, tag="verdict", kw_only=True):
    """The all-reduce of the failure count."""

    launch: str = ""
    role: str | None = None
    sent: int
    total: int
    nonces_agree: bool


class End(Tagged, tag="end", kw_only=True):
    launch: str
    role: str | None = None
    outcome: str
    """finished, hang, error, stopped (because another rank failed) or interrupted."""
    passed: Spans = field(name="pass")
    wrong: Spans = field(default_factory=list)
    unsupported: dict[str, Spans] = field(default_factory=dict)
    """Reason -> cases."""
    skipped: dict[str, Spans] = field(default_factory=dict)
    phase: str = ""
    case: str | None = None
    message: str = ""
    stack: str = ""
    raised: bool = False
    bytes: int
    seconds: float
    logs: dict[str, int]
    """Stream -> lines."""


RankRecord = Opened | Start | Found | Repeats | Streamed | Fired | Digest | Software | Tally | End


# In the journal.


class Began(Tagged, tag="session"):
    session: int
    time: str
    shared_device: bool
    nodes: list[Node]


class GaveUp(Tagged, tag="gave-up"):
    arm: str
    trial: int
    collective: str
    at: str = ""


class Cut(Tagged, tag="cut"):
    arm: str
    reason: str


class ClaimedWrong(Tagged, tag="claimed-wrong"):
    """A script's output matched its fail pattern. The log may no longer show that, with its secrets withheld."""

    arm: str
    trial: int


class Stopped(Tagged, tag="stopped"):
    reason: str
    lost: list[int]
    session: int = 0


class Finished(Tagged, tag="finished"):
    time: str
    seconds: float
    trials: dict[str, int]


JournalRecord = Began | GaveUp | Cut | ClaimedWrong | Stopped | Finished | Watched | JobEnded
