"""The faults, one row each; and which to plant, where and when: `FAULT@RANK[:condition=value,...]`."""

import re
from dataclasses import dataclass

from collective_truth.errors import UsageError, require_known
from collective_truth.plan.collectives import COLLECTIVE_NAMES


@dataclass(frozen=True)
class Fault:
    name: str
    description: str
    damage: str
    """A function in faults/damage.py."""
    shows_as: str
    """The kind of finding that it must give, or `hang` or `error`."""
    also: tuple[str, ...] = ()
    """Kinds that it must give as well."""
    stage: str = "after"
    """It acts `before` or `after` each data call, or after the `verdict`."""
    conditions: str = ""
    remembers: bool = False
    """It needs what the buffers held before the call."""
    seen_by_all: bool = False
    """The damage travels, so other ranks report it, in this rank's slot."""
    needs_sequence: bool = False
    """Only a stream of calls shows it."""


# fmt: off
_ROWS = (
    Fault("bitflip", "the lowest bit of the last element is flipped", "flip_last", "flipped-bits"),
    Fault("slot-collapse", "every rank's data lands in slot 0, as in ROCm issue 6565", "collapse_slots",
          "other-rank-data", also=("never-written",), remembers=True),
    Fault("dropped-tail", "the last element is not written", "drop_tail", "never-written", remembers=True),
    Fault("unwritten", "the last slot is not written", "leave_unwritten", "never-written", remembers=True),
    Fault("zeroed", "the last slot is zeroed", "zero", "zeroed"),
    Fault("stale", "a call returns the result of the last one, if it had the same shape", "serve_stale", "stale"),
    Fault("last-write-wins", "an async call overwrites those still in flight", "overwrite_in_flight",
          "overwritten-later"),
    Fault("swapped-slots", "the first and last slots change places", "swap_slots", "other-rank-data"),
    Fault("swapped-vectors", "two 16-byte vectors change places", "swap_vectors", "permuted"),
    Fault("shifted", "the last slot is moved by one element", "shift", "permuted"),
    Fault("missing-contribution", "this rank's share is missing from its sum", "drop_own_share",
          "contribution-missing", remembers=True),
    Fault("doubled-contribution", "this rank's share is in its sum twice", "double_own_share",
          "contribution-doubled", remembers=True),
    Fault("avg-as-sum", "AVG is not divided", "skip_division", "wrong-op"),
    Fault("nan", "the last element is NaN", "plant_nan", "nan"),
    Fault("overrun", "the element after the output is written", "write_past_end", "guard-overwritten"),
    Fault("changed-input", "the input's first element is written", "change_input", "input-changed"),
    Fault("first-call", "a bit flips in a trial's first call only", "flip_last", "flipped-bits", conditions="calls=1"),
    Fault("above-threshold", "a bit flips only in large calls", "flip_last", "flipped-bits", conditions="above=262140"),
    Fault("one-in-k", "a bit flips only in some trials", "flip_last", "flipped-bits", conditions="every=3"),
    Fault("every-nth-call", "a bit flips in one of a process's calls in many", "flip_last", "flipped-bits",
          conditions="nth=40", needs_sequence=True),
    Fault("small-after-large", "a bit flips in a small call just after a large one", "flip_last", "flipped-bits",
          conditions="after=280000", needs_sequence=True),
    Fault("stale-share", "deep in a run of one shape, a sum has this rank's last share", "reuse_own_share", "stale",
          conditions="run=16", remembers=True, needs_sequence=True),
    Fault("bad-sender", "a bit flips in all that this rank sends", "flip_outgoing", "flipped-bits", stage="before",
          remembers=True, seen_by_all=True),
    Fault("bad-receiver", "a bit flips in all that this rank receives", "flip_incoming", "flipped-bits"),
    Fault("bad-link", "a bit flips in what comes from one rank: the one before, or from=RANK", "flip_one_link",
          "flipped-bits"),
    Fault("lying-verdict", "the verdict's all-reduce returns zero", "zero", "verdict-mismatch", stage="verdict"),
    Fault("hang", "the call never returns", "hang", "hang", stage="before", conditions="calls=1"),
    Fault("crash", "the process is killed", "crash", "error", stage="before", conditions="calls=1"),
    Fault("silent-exit", "the process exits with 0", "exit_silently", "error", stage="before", conditions="calls=1"),
    Fault("lone-refusal", "this rank alone refuses the call", "refuse", "error", stage="before", conditions="calls=1"),
)
# fmt: on

FAULTS = {fault.name: fault for fault in _ROWS}

_NUMERIC = ("above", "every", "calls", "from", "at", "nth", "after", "run")
_CONDITIONS = (*_NUMERIC, "only", "when", "unless")


@dataclass(frozen=True)
class Injection:
    fault: str
    rank: int | None
    """None means every rank."""
    above: int | None = None
    """Only in calls of more than this many elements per slot."""
    every: int = 1
    """Only in one trial out of this many."""
    calls: int | None = None
    """Only in this many calls at the start of a trial."""
    nth: int = 1
    """Only in one of a process's calls out of this many."""
    after: int | None = None
    """Only in a call of at most this many elements per slot, just after one of more."""
    run: int = 1
    """Only from this many calls of one collective, type and size in a row."""
    source: int | None = None
    """Only in what came from this rank."""
    at: int | None = None
    """The element in which a bit flips, where that is not the last."""
    only: str | None = None
    """Only in this collective."""
    when: str | None = None
    """Only where the environment holds this NAME=VALUE."""
    unless: str | None = None
    """Only where it does not."""


def parse_injection(text: str, world: int | None = None) -> Injection:
    """Conditions, where any are given, replace the fault's own."""
    match = re.fullmatch(r"([^@]+)@(all|[0-9]{1,9})(?::(.+))?", text)
    if not match:
        raise UsageError(f"cannot read the injection {text!r}. Write FAULT@RANK, such as bitflip@1")
    fault = FAULTS[require_known("fault", match[1], FAULTS)]
    rank = None if match[2] == "all" else int(match[2])
    conditions: dict[str, object] = {}
    for name, _, value in (word.partition("=") for word in (match[3] or fault.conditions).split(",") if word):
        require_known("condition", name, _CONDITIONS)
        if name in _NUMERIC and not re.fullmatch("[1-9][0-9]*" if name in ("every", "nth") else "[0-9]+", value):
            raise UsageError(f"in {text!r}, {name} needs a whole number, not {value!r}")
        if name == "only":
            require_known("collective", value, COLLECTIVE_NAMES)
        if name in ("when", "unless") and "=" not in value:
            raise UsageError(f"in {text!r}, write {name}=NAME=VALUE")
        conditions["source" if name == "from" else name] = int(value) if name in _NUMERIC else value
    injection = Injection(fault.name, rank, **conditions)  # type: ignore[arg-type]
    if world is not None and max(rank or 0, injection.source or 0) >= world:
        raise UsageError(f"{text!r} names a rank that does not exist: ranks run from 0 to {world - 1}")
    return injection
