"""What the folder of a watched job holds. It keeps no digest, since a small tensor's would give away its values."""

# msgspec gives each record its own copy of an empty default.
# ruff: noqa: RUF012

from typing import Annotated, Literal

from msgspec import Meta, Struct

from collective_truth.plan.traffic import Traffic
from collective_truth.records.common import MAX_WORLD, Node, Tagged
from collective_truth.records.spans import Spans

SHARE_NEEDED = 0.9
"""A clean job has this much of each group's sampled calls, and of their data, checked in full."""
NONFINITE_INPUTS = "their inputs held NaN or infinity, or were large enough to overflow"


class Watch(Struct):
    """What was asked of `watch`."""

    program: str
    every: int
    twice: int | None


class WatchedCall(Struct, frozen=True):
    group: str
    """Empty for the default one."""
    ranks: tuple[tuple[int, int], ...]
    """As spans: the group's, or a message's sender and receiver."""
    number: int
    call: str
    dtype: str
    count: int
    op: str | None
    root: int | None
    site: str


WrongKind = Literal["not-as-sent", "ranks-differ", "wrong-sum", "nan", "unrepeatable", "input-changed"]


class WrongResult(Struct):
    call: WatchedCall
    kind: WrongKind
    ranks: Spans
    sources: list[int]
    blocks: list[int]
    """The first few."""
    in_blocks: int
    excuse: str = ""
    """Where the job itself may have caused it, why: the name of a watcher's `Excuse`, in lower case."""


class Disagreement(Struct):
    about: str
    sides: Annotated[list[tuple[Spans, WatchedCall]], Meta(min_length=1)]


class Nonfinite(Struct):
    """A NaN or an infinity that this call did not make out of nothing."""

    call: WatchedCall
    what: str
    """NaN or infinity, which went in; or overflow."""
    ranks: Spans


class Coverage(Struct, omit_defaults=True):
    """How much was checked of one group's collectives, or of its messages from one rank to another."""

    group: str
    ranks: Spans
    """The members that reported, or a message's sender and receiver."""
    are_messages: bool = False
    calls: int = 0
    """Those that were sampled and made."""
    checked: int = 0
    """Those that were checked in full."""
    bytes: int = 0
    bytes_checked: int = 0
    never_checked: list[str] = []
    """The kinds of call of which some were sampled, and none was checked in full."""

    @property
    def share(self) -> float:
        """The lesser of the shares of calls and of data that were checked in full."""
        return min(self.checked / max(1, self.calls), self.bytes_checked / self.bytes if self.bytes else 1)

    @property
    def is_enough(self) -> bool:
        """Whether it allows a verdict of clean."""
        return self.share >= SHARE_NEEDED and not self.never_checked


class Watched(Tagged, tag="watched"):
    """All that is kept of one default group of the job. Each list holds only the first few."""

    ranks: Annotated[int, Meta(le=MAX_WORLD)]
    restart: int = 0
    """How many default groups came before it."""
    nodes: list[Node] = []
    libraries: list[str] = []
    calls: int = 0
    """Each once, and not once for each rank."""
    checked: int = 0
    """Those that were checked in full, or found wrong. In format 3 this includes those of `partly`."""
    not_sampled: int = 0
    captured: int = 0
    made_twice: int = 0
    wrong: int = 0
    nonfinite_calls: int = 0
    elements: int = 0
    elements_unchecked: int = 0
    covered: dict[str, int] = {}
    unchecked: dict[str, int] = {}
    partly: dict[str, int] = {}
    """Reason -> calls."""
    groups: list[Coverage] = []
    """The worst covered come first."""
    never_sampled: list[str] = []
    """The kinds of call that --every left out altogether."""
    unchecked_ranks: Spans = []
    """Those that took part in no call that was checked in full."""
    bypasses: dict[str, Spans] = {}
    """For each sign of calls that cannot be seen, the ranks that gave it."""
    bounds: dict[str, float] = {}
    findings: list[WrongResult] = []
    touched: list[WrongResult] = []
    """Those that the job itself may have caused."""
    disagreements: list[Disagreement] = []
    nonfinite: list[Nonfinite] = []
    failures: list[tuple[int, str]] = []
    """Of watching, by rank."""
    caught: list[int] = []
    missed: list[int] = []
    unproven: list[int] = []
    """Ranks, by what became of their controls. One is owed for each dtype and device that a rank's calls used."""
    controls_owed: list[str] = []
    """The dtypes and devices for which the `unproven` ranks have none."""
    left: Spans = []
    """The ranks that said goodbye."""
    raised: list[int] = []
    traffic: Traffic | None = None


class JobEnded(Tagged, tag="job-ended"):
    code: int | None = None
    """Negative for a signal; None where the job was watched from inside."""
