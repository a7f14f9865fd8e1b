"""The rows of nccl-tests and rccl-tests, and the runs that they make up."""

import math
import re
from dataclasses import dataclass, field
from itertools import groupby, takewhile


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
    choice: tuple[str, str, int] | None = None
    """The algorithm, the protocol and the channels used, where rccl-tests prints them."""


@dataclass
class PerfRun:
    """Filled in as the output is read. None where it does not say."""

    program: str | None = None
    validation: bool | None = None
    ranks: int | None = None
    """In the largest communicator: at least so many, since an excerpt may leave some out."""
    counts_all_ranks: bool = False
    moved_data: bool = False
    """Some row shows bus bandwidth."""
    rows: list[Row] = field(default_factory=list)
    unreadable_rows: int = 0
    failed_checks: int | None = None
    """The closing "Out of bounds values" count."""
    abort: str | None = None

    def has_ranks(self, at_least: int) -> None:
        self.ranks = max(self.ranks or 0, at_least)


CELL = re.compile(r"-?(?:\d{1,20}(?:\.\d{1,20})?(?:e[+-]\d{1,3})?|nan|inf)|N/A")
_GROUP = 4
_COUNT = re.compile(r"0|[1-9]\d{0,19}|[1-9](?:\.\d{1,6})?e\+[01]\d")
# Old versions print the largest error instead of a count, and allow this much of it for each further rank.
_ERROR = re.compile(r"\de[+-]\d{2,3}|-?nan|inf")
_TOLERANCES = {"half": 1e-2, "bfloat16": 1e-2, "float": 1e-5, "double": 1e-12}
_CHOICE = re.compile(r" ([A-Za-z][\w*]{1,31}) (LL128|LL|SIMPLE|Simple) (\d{1,4})\b")
_NEVER_A_COUNT = re.compile(r"\de(?:-\d{2,3}|\+0[0-5])")


@dataclass(frozen=True)
class Columns:
    has_root: bool
    counts_wrong: bool
    placements: int
    """Out-of-place and in-place, or only one of them."""
    per_iteration: bool
    """Each placement has a second group, of timings."""

    @classmethod
    def from_header(cls, names: list[str]) -> "Columns":
        # A header that was cut short must not make a row that was cut short look whole.
        placements = 1 if names.count("time") + names.count("cputime") == 1 and "#wrong" in names else 2
        return cls("root" in names, not {"error", "res"} & set(names), placements, "i_min" in names)

    @classmethod
    def guessed(cls, cells: list[str]) -> "Columns":
        """For an excerpt without its header."""
        return cls(
            has_root=cells[:1] == ["-1"] or len(cells) % _GROUP == 1,
            counts_wrong=not any(_NEVER_A_COUNT.fullmatch(cell) for cell in cells),
            placements=2,
            per_iteration=len(cells) >= 4 * _GROUP,
        )

    @property
    def stride(self) -> int:
        return 2 * _GROUP if self.per_iteration else _GROUP


class OpenRow:
    """A row whose cells may still be arriving."""

    def __init__(self, size: int, dtype: str, words: list[str], header: Columns | None) -> None:
        self._size, self._dtype, self._header = size, dtype, header
        has_redop = bool(words) and not CELL.fullmatch(words[0])
        self._cells = list(takewhile(CELL.fullmatch, words[1:] if has_redop else words))
        self._choice = _CHOICE.search(" ".join(words))

    def continue_with(self, words: list[str]) -> None:
        """Take whole groups only: the numbers in a launcher's prefix or in a crash message are no cells."""
        self._choice = self._choice or _CHOICE.search(" ".join(words))
        for is_cell, neighbours in groupby(words, lambda word: bool(CELL.fullmatch(word))):
            cells = list(neighbours)
            groups = cells[len(cells) % _GROUP :]
            if is_cell and groups and all("." in bandwidth for bandwidth in groups[1:3]):
                stray = len(self._measured()) % _GROUP
                self._cells = self._cells[: len(self._cells) - stray] + groups
                return

    def is_whole(self) -> bool:
        columns = self._columns()
        return len(self._measured()) >= columns.placements * columns.stride

    def is_readable(self) -> bool:
        shape = _COUNT if self._columns().counts_wrong else _ERROR
        return (
            sum(check == "N/A" or bool(shape.fullmatch(check)) for check in self._checks())
            == self._columns().placements
        )

    def moved_data(self) -> bool:
        return any(bus != "N/A" and float(bus) > 0 for bus in self._measured()[2:3])

    def shows_several_ranks(self) -> bool:
        """With one rank, the bus bandwidth is zero or the algorithm's own."""
        return self.moved_data() and self._measured()[1] != self._measured()[2]

    def close(self, ranks: int | None) -> Row:
        if self._columns().counts_wrong:
            counts = [int(float(check)) for check in self._checks() if _COUNT.fullmatch(check)]
            choice = (said[1].upper(), said[2].upper(), int(said[3])) if (said := self._choice) else None
            return Row(self._size, bool(counts), any(counts), max(counts, default=None), choice=choice)
        errors = [float(check) if _ERROR.fullmatch(check) else None for check in self._checks()]
        # An error is printed to one digit, so it can look half as large again as it was.
        allowed = 1.5 * _TOLERANCES.get(self._dtype, 0) * max(1, (ranks or 2) - 1)
        beyond = [error is not None and (math.isnan(error) or error > allowed) for error in errors]
        # Old all-to-all tests print an in-place error that they do not count.
        certain = ranks is not None and any(beyond[:1])
        return Row(self._size, any(error is not None for error in errors), wrong=certain, suspect=any(beyond))

    def _columns(self) -> Columns:
        return self._header or Columns.guessed(self._cells)

    def _measured(self) -> list[str]:
        return self._cells[1:] if self._columns().has_root else self._cells

    def _checks(self) -> list[str]:
        columns = self._columns()
        return self._measured()[_GROUP - 1 :: columns.stride][: columns.placements]
