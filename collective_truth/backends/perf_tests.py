"""Reads the output of nccl-tests and rccl-tests as users save it: with launcher prefixes, and mixed with debug logs."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace

from collective_truth.backends.log_text import FRAME, printable, without_colour
from collective_truth.backends.perf_json import read_perf_json
from collective_truth.backends.perf_run import PerfRun, Row

# Lines are matched after each run of blanks has been reduced to one.
_START = re.compile(r"Collective test starting: (\w{1,80})|[nr]ccl-tests version ")
_SETTINGS = re.compile(r"nThread (\d{1,6}) nGpus (\d{1,6}) ")
_VALIDATION = re.compile(r" validation: (\d)")
_DEVICE = re.compile(r"Rank (\d{1,7}) (?:Group (\d{1,7}) )?Pid \d{1,10} on ([^\s.]{1,64})")
_COLUMNS = re.compile(r"(?:size count|bytes N) type ((?:\w{1,8} ){0,2}(?:cpu)?time algbw busbw .{0,300})")
_ROW = re.compile(r"(?<![\d.])(\d{1,20}) \d{1,20} (u?int\d{0,2}|b?float\w{0,8}|half|double|char|b?fp?\d\w{1,12})\b")
_FOOTER = re.compile(r"Out of bounds values : (?:0 OK|([1-9]\d{0,12}))")
_OWN_FAILURE = re.compile(r"Test (?:\w{1,8} )?(?:failure|timeout) .{0,200}")
_CRASH = re.compile(
    r"(?:FATAL ERROR|Segmentation fault|Bus error|core dumped|exited on signal|MPI_ABORT|srun: error|Memory access fault"
    r"|exited with non-zero status|CANCELLED AT).{0,200}"
)

_CELL = re.compile(r"-?(?:\d{1,20}(?:\.\d{1,20})?(?:e[+-]\d{1,3})?|nan|inf)|N/A")
_COUNT = re.compile(r"0|[1-9]\d{0,19}|[1-9](?:\.\d{1,6})?e\+(?:0[6-9]|1\d)")
_DELTA = re.compile(r"\de[+-]\d{2,3}|-?nan|inf")
# Old versions print the largest error instead of a count, and allow this much for each further rank.
_TOLERANCES = {"half": 1e-2, "bfloat16": 1e-2, "float": 1e-5, "double": 1e-12}
_LONGEST_ROW = 1000


@dataclass(frozen=True)
class _Columns:
    has_root: bool
    counts_wrong: bool
    placements: int
    """Out-of-place and in-place, or only one of them."""
    cells_per_placement: int


def read_perf_tests(text: str) -> list[PerfRun]:
    """Every run in `text`; none if it is not such output."""
    text = without_colour(text)
    reader = _TextReader()
    for line in text.splitlines():
        reader.read(" ".join(line.split()))
    reader.end_row()
    return reader.runs + read_perf_json(text)


class _TextReader:
    """A row is printed in pieces, so debug lines can land inside it. It stays open until it has all its cells."""

    def __init__(self) -> None:
        self.runs: list[PerfRun] = []
        self._hosts: set[str] = set()
        self._open_row = ""
        self._columns: _Columns | None = None
        self._groups: defaultdict[str | None, set[str]] = defaultdict(set)
        self._failed_if_footer_says_so: list[int] = []

    def read(self, line: str) -> None:
        before_log, *logged = FRAME.split(line)
        if logged:
            self._read_piece(self._without_host(before_log), may_continue_row=True)
            for piece in logged:
                self._read_piece(piece, may_continue_row=False)
        else:
            self._read_piece(line, may_continue_row=True)

    def _without_host(self, piece: str) -> str:
        """The host name that opens a debug line runs straight on from the last cell."""
        head, _, last = piece.rpartition(" ")
        for start in range(max(0, len(last) - 64), len(last)):
            if last[start:] in self._hosts:
                return f"{head} {last[:start]}"
        cell = _CELL.match(last)
        return f"{head} {cell[0] if cell else ''}"

    def _read_piece(self, piece: str, may_continue_row: bool) -> None:
        before_rows, *rows = _ROW.split(piece)
        if self._open_row and may_continue_row and "#" not in before_rows:
            # Whatever is not a cell is the launcher's prefix.
            cells = [word for word in before_rows.split() if _CELL.fullmatch(word)]
            self._open_row = " ".join((self._open_row, *cells))[:_LONGEST_ROW]
            self._end_row_if_whole()
        self._read_remarks(before_rows)
        for size, dtype, rest in zip(rows[::3], rows[1::3], rows[2::3], strict=True):
            self.end_row()
            self._open_row = f"{size} {dtype} {rest[:_LONGEST_ROW]}"
            self._end_row_if_whole()
            self._read_remarks(rest)

    def _read_remarks(self, piece: str) -> None:
        if start := _START.search(piece):
            run = self._begin_run()
            run.program = start[1] or run.program
        if settings := _SETTINGS.search(piece):
            run = self._begin_run()
            per_process = int(settings[1]) * int(settings[2])
            run.ranks = per_process if per_process > 1 else None
            run.validation = validation[1] != "0" if (validation := _VALIDATION.search(piece)) else None
        for rank, group, host in _DEVICE.findall(piece):
            run = self._unfinished_run()
            self._hosts.add(host)
            self._groups[group].add(rank)
            run.ranks = max(run.ranks or 0, len(self._groups[group]))
        if header := _COLUMNS.search(piece):
            self.end_row()
            self._unfinished_run()
            names = header[1].split()
            self._columns = _Columns(
                "root" in names, "#wrong" in names, names.count("busbw"), 8 if "i_min" in names else 4
            )
        for footer in _FOOTER.finditer(piece):
            self._finish_run(int(footer[1] or 0))
        if failure := _OWN_FAILURE.search(piece) or (_CRASH.search(piece) if self.runs else None):
            run = self.runs[-1] if self.runs else self._unfinished_run()
            run.abort = run.abort or printable(failure[0])

    def _begin_run(self) -> PerfRun:
        """Up to three opening lines belong to the same run."""
        self.end_row()
        if self.runs and self.runs[-1] == PerfRun(program=self.runs[-1].program):
            return self.runs[-1]
        return self._new_run()

    def _unfinished_run(self) -> PerfRun:
        return self.runs[-1] if self.runs and self.runs[-1].failed_checks is None else self._new_run()

    def _new_run(self) -> PerfRun:
        self._columns = None
        self._groups.clear()
        self._failed_if_footer_says_so.clear()
        self.runs.append(PerfRun())
        return self.runs[-1]

    def _finish_run(self, failed_checks: int) -> None:
        self.end_row()
        run = self._unfinished_run()
        run.failed_checks = failed_checks
        for index in self._failed_if_footer_says_so if failed_checks else ():
            run.rows[index] = replace(run.rows[index], wrong=True)

    def _end_row_if_whole(self) -> None:
        self._unfinished_run()
        columns, cells = _cells(self._open_row, self._columns)
        if len(cells) >= columns.placements * columns.cells_per_placement:
            self.end_row()

    def end_row(self) -> None:
        row, self._open_row = self._open_row, ""
        if not row:
            return
        run = self._unfinished_run()
        size, dtype = row.split()[:2]
        columns, cells = _cells(row, self._columns)
        checks = cells[3 :: columns.cells_per_placement][: columns.placements]
        shape = _COUNT if columns.counts_wrong else _DELTA
        values = [float(check) if shape.fullmatch(check) else None for check in checks]
        checked = [value for value in values if value is not None]
        if len(checked) + checks.count("N/A") < columns.placements:
            run.unreadable_rows += 1
        run.moved_data |= any(bus != "N/A" and float(bus) > 0 for bus in cells[2:3])
        if columns.counts_wrong:
            worst = int(max(checked, default=0))
            run.rows.append(Row(int(size), bool(checked), wrong=worst > 0, wrong_elements=worst))
            return
        beyond = [value is not None and _beyond_tolerance(value, dtype, run.ranks) for value in values]
        # Old all-to-all tests print an in-place error that they do not count, so that column needs the footer's word.
        if any(beyond):
            self._failed_if_footer_says_so.append(len(run.rows))
        run.rows.append(Row(int(size), bool(checked), wrong=run.ranks is not None and any(beyond[:1])))


def _cells(row: str, declared: _Columns | None) -> tuple[_Columns, list[str]]:
    """The cells from the first time column on, and the columns: guessed, if the header was not saved."""
    words = row.split()[2:]
    if words and not _CELL.fullmatch(words[0]):
        del words[0]  # the reduction's name
    cells = words[: next((index for index, word in enumerate(words) if not _CELL.fullmatch(word)), None)]
    columns = declared or _Columns(
        has_root=cells[:1] == ["-1"] or len(cells) % 4 == 1,
        counts_wrong=not any(_DELTA.fullmatch(cell) and not _COUNT.fullmatch(cell) for cell in cells),
        placements=2,
        cells_per_placement=8 if len(cells) >= 16 else 4,
    )
    return columns, cells[1:] if columns.has_root else cells


def _beyond_tolerance(delta: float, dtype: str, ranks: int | None) -> bool:
    # The error is printed to one digit, so it can appear half as large again as it was.
    return math.isnan(delta) or delta > 1.5 * _TOLERANCES.get(dtype, 0) * max(1, (ranks or 2) - 1)
