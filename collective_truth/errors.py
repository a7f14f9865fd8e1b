"""The errors that are no bug of ours."""

from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collective_truth.preflight import Check


class UsageError(Exception):
    """Bad usage or input. The command line prints it and exits with 2."""


class Interrupted(Exception):
    """The run cannot go on."""

    def __init__(self, reason: str, lost: list[int] | None = None) -> None:
        super().__init__(reason)
        self.lost = lost or []


class _NotClean(RuntimeError):
    def __init__(self, message: str, check: "Check") -> None:
        super().__init__(message)
        self.check = check


class CorruptionError(_NotClean):
    """Raised by `check` on every rank when any rank saw wrong data."""


class InconclusiveError(_NotClean):
    """Raised by `check` on every rank when it could not tell."""


def require_known(what: str, name: str, known: Collection[str]) -> str:
    """Return `name`, or refuse it with the nearest known name and the full list."""
    if name in known:
        return name
    import difflib

    near = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    raise UsageError(f"unknown {what} {name!r}.{hint} Known: {', '.join(known)}")
