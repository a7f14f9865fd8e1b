"""The errors that are no bug of ours."""

from collections.abc import Collection


class UsageError(Exception):
    """Bad usage or input. The command line prints it and exits with 2."""


class Interrupted(Exception):
    """The run cannot go on."""

    def __init__(self, reason: str, lost: list[int] | None = None) -> None:
        super().__init__(reason)
        self.lost = lost or []


def require_known(what: str, name: str, known: Collection[str]) -> str:
    """Return `name`, or refuse it with the nearest known name and the full list."""
    if name in known:
        return name
    import difflib

    near = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    raise UsageError(f"unknown {what} {name!r}.{hint} Known: {', '.join(known)}")
