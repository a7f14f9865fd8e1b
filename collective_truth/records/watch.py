"""What the folder of a watched job holds. It keeps no digest, since a small tensor's would give away its values."""

# msgspec gives each record its own copy of an empty default.
# ruff: noqa: RUF012

from typing import Annotated, Literal

from msgspec import Meta, Struct

from collective_truth.plan.traffic import Traffic
from collective_truth.records.common import MAX_WORLD, Node, Tagged
from collective_truth.records.spans import Spans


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


WrongKind = Literal["not-as-sent", "ranks-differ", "wrong-sum", "nan", "unrepeatable"]


class WrongResult(Struct):
    call: WatchedCall
    kind: WrongKind
    ranks: Spans
    sources: list[int]
    blocks: list[int]
    """The first few."""
    in_blocks: int


class Disagreement(Struct):
    about: str
    sides: Annotated[list[tuple[Spans, WatchedCall]], Meta(min_length=1)]


class Nonfinite(Struct):
    """That is the job's own."""

    call: WatchedCall
    what: str
    """NaN or infinity, which went in; or overflow."""
    ranks: Spans


class Watched(Tagged, tag="watched"):
    """All that is kept of one default group of the job. Each list holds only the first few."""

    ranks: Annotated[int, Meta(le=MAX_WORLD)]
    nodes: list[Node] = []
    libraries: list[str] = []
    calls: int = 0
    """Each once, and not once for each rank."""
    checked: int = 0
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
    """Ranks, by what became of their controls."""
    left: Spans = []
    """The ranks that said goodbye."""
    raised: list[int] = []
    traffic: Traffic | None = None


class JobEnded(Tagged, tag="job-ended"):
    code: int | None = None
    """Negative for a signal; None where the job was watched from inside."""
