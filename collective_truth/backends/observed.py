"""What a library's own log says happened."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Tuning:
    """How one message size was really sent."""

    collective: str
    """As the library names it, such as AllReduce; empty where the log does not say."""
    size: int
    """In bytes."""
    algorithm: str
    protocol: str
    channels: int
    """Channels used; 0 where the log does not say."""


@dataclass(frozen=True)
class Observed:
    """None or empty wherever the log does not say."""

    library: str | None = None
    version: str | None = None
    build: str | None = None
    """The git hash. One RCCL version number spans releases that behave differently."""
    channels: int | None = None
    """Channels built, which may be more than were used."""
    transports: tuple[str, ...] = ()
    """Sorted: P2P, SHM or NET/<name>."""
    tuning: tuple[Tuning, ...] = ()
    runners: tuple[str, ...] = ()
    """FlagCX's runners: homo, host, hybrid or uni."""
    inner: str | None = None
    """The vendor library under FlagCX, with its version."""
    ignored: tuple[str, ...] = ()
    """Variables that the library said it ignored or could not parse."""
    warnings: tuple[str, ...] = ()
