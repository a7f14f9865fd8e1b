"""Which fault to plant, where and when: `FAULT@RANK[:condition=value,...]`."""

import re
from dataclasses import dataclass

from collective_truth.errors import UsageError, require_known
from collective_truth.plan.collectives import COLLECTIVE_NAMES
from collective_truth.worker.faults import FAULTS

_NUMERIC = ("above", "every", "calls", "from", "at")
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
        if name in _NUMERIC and not re.fullmatch("[1-9][0-9]*" if name == "every" else "[0-9]+", value):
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
