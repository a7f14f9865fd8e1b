"""What one run of an nccl-tests or rccl-tests program reported, whichever format it was saved in."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    size: int
    """In bytes."""
    checked: bool
    wrong: bool = False
    wrong_elements: int | None = None
    """The larger of the out-of-place and in-place counts. Old versions give none."""
    suspect: bool = False
    """An old version printed a large error, which counts only if the run's summary agrees."""


@dataclass
class PerfRun:
    """Filled in as the output is read. None where it does not say."""

    program: str | None = None
    validation: bool | None = None
    ranks: int | None = None
    """In the largest communicator."""
    moved_data: bool = False
    """Some row shows bus bandwidth."""
    rows: list[Row] = field(default_factory=list)
    unreadable_rows: int = 0
    failed_checks: int | None = None
    """The closing "Out of bounds values" count."""
    abort: str | None = None
