"""Reads the output of nccl-tests and rccl-tests as users save it: with launcher prefixes, and mixed with debug logs."""

import re
from collections import defaultdict
from dataclasses import replace

from collective_truth.backends.log_text import FRAME, plain_text, printable
from collective_truth.inspect.perf_files import read_perf_csv, read_perf_json
from collective_truth.inspect.perf_rows import CELL, Columns, OpenRow, PerfRun

# Lines are matched after each run of blanks has been reduced to one.
_START = re.compile(r"Collective test starting: (\w{1,80})|ccl-tests version ")
_SETTINGS = re.compile(r"nThreads?:? (\d{1,6}) nGpus:? (\d{1,6}) (?:nRanks: (\d{1,6}) )?")
"""For a time, rccl-tests could put several ranks on each GPU."""
_COMMUNICATOR = re.compile(r" rank \d{1,7} n[rR]anks (\d{1,7}) ")
_VALIDATION = re.compile(r" validation: (\d)")
_DEVICE = re.compile(r"Rank (\d{1,7}) (?:Group (\d{1,7}) )?Pid \d{1,10} on ([^\s.]{1,64})")
_HEADER = re.compile(r" type ((?:\w{1,8} ){0,2}(?:cpu)?time algbw busbw .{0,300})")
_ROW = re.compile(r"(?<![\d.])(\d{1,20}) \d{1,20} (u?int\d{0,2}|b?float\w{0,8}|half|double|char|b?fp?\d\w{1,12})\b")
_FOOTER = re.compile(r"Out of bounds values : (?:0 OK|([1-9]\d{0,12}))")
_OWN_FAILURE = re.compile(r"Test (?:\w{1,8} )?(?:failure|timeout) .{0,200}")
_CRASH = re.compile(
    r"(?:\[FATAL ERROR|Segmentation fault|Bus error|core dumped|Memory access fault"
    r"|exited on signal|exited with non-zero status|MPI_ABORT|srun: error|CANCELLED AT).{0,200}"
)
# mpirun tags each piece that it forwards, even in mid-line.
_MPIRUN_TAG = re.compile(r"\[\d{1,10},\d{1,10}\]<std(?:out|err)>:")
_LONGEST_HOST = 64


def read_perf_tests(text: str) -> list[PerfRun]:
    """Every run in `text`; none if it is not such output."""
    text = _MPIRUN_TAG.sub(" ", plain_text(text))
    reader = _TextReader()
    # The library's timestamp can follow a cell without a blank.
    for line in text.replace("[", " [").splitlines():
        reader.read(" ".join(line.split()))
    reader.end_row()
    return reader.runs + read_perf_json(text) + read_perf_csv(text)


class _TextReader:
    def __init__(self) -> None:
        self.runs: list[PerfRun] = []
        self._hosts: set[str] = set()
        self._row: OpenRow | None = None
        self._header: Columns | None = None
        self._ranks_by_group: defaultdict[str, set[int]] = defaultdict(set)

    def read(self, line: str) -> None:
        first, *after_frames = FRAME.split(line)
        self._read_piece(self._without_host(first) if after_frames else first, may_continue_row=True)
        for piece in after_frames:
            self._read_piece(piece, may_continue_row=False)

    def end_row(self) -> None:
        self._end_devices()
        row, self._row = self._row, None
        if row:
            run = self._unfinished_run()
            run.rows.append(row.close(run.ranks))
            run.unreadable_rows += not row.is_readable()
            run.moved_data |= row.moved_data()
            if run.ranks == 1 and row.shows_several_ranks():
                run.has_ranks(2)

    def _end_devices(self) -> None:
        """Ranks are numbered across all groups, so a number counts those before it only where there is one group."""
        if groups := self._ranks_by_group:
            self.runs[-1].has_ranks(max(groups["0"]) + 1 if set(groups) == {"0"} else max(map(len, groups.values())))
            groups.clear()

    def _without_host(self, piece: str) -> str:
        """The host name that opens a debug line runs straight on from the last cell, and may start with a digit."""
        head, _, last = piece.rpartition(" ")
        for start in range(max(0, len(last) - _LONGEST_HOST), len(last)):
            if last[start:] in self._hosts:
                return f"{head} {last[:start]}"
        kept = CELL.match(last) or re.match("OK", last)
        return f"{head} {kept[0] if kept else ''}"

    def _read_piece(self, piece: str, may_continue_row: bool) -> None:
        before_rows, *rows = _ROW.split(piece)
        if self._row and may_continue_row and not self._row.is_whole():
            self._row.continue_with(before_rows.split())
        self._read_remarks(before_rows)
        for size, dtype, rest in zip(rows[::3], rows[1::3], rows[2::3], strict=True):
            self.end_row()
            self._unfinished_run()
            self._row = OpenRow(int(size), dtype, rest[:1000].split(), self._header)
            self._read_remarks(rest)

    def _read_remarks(self, piece: str) -> None:
        if start := _START.search(piece):
            run = self._starting_run()
            run.program = start[1] or run.program
        if settings := _SETTINGS.search(piece):
            run = self._starting_run()
            in_each_process = int(settings[1]) * int(settings[2]) * int(settings[3] or 1)
            run.ranks = in_each_process if in_each_process > 1 else None
            run.validation = validation[1] != "0" if (validation := _VALIDATION.search(piece)) else None
        for rank, group, host in _DEVICE.findall(piece):
            self._unfinished_run()
            self._hosts.add(host)
            self._ranks_by_group[group or "0"].add(int(rank))
        if (communicator := _COMMUNICATOR.search(piece)) and self.runs and self.runs[-1].failed_checks is None:
            self.runs[-1].has_ranks(int(communicator[1]))
        if header := _HEADER.search(piece):
            self.end_row()
            self._unfinished_run()
            self._header = Columns.from_header(header[1].split())
        for footer in _FOOTER.finditer(piece):
            self._finish_run(int(footer[1] or 0))
        if failure := _OWN_FAILURE.search(piece) or (_CRASH.search(piece) if self.runs else None):
            run = self.runs[-1] if self.runs else self._new_run()
            run.abort = run.abort or printable(failure[0])

    def _starting_run(self) -> PerfRun:
        """A run opens with up to three lines, and each may be the first."""
        self.end_row()
        just_opened = bool(self.runs) and self.runs[-1] == PerfRun(program=self.runs[-1].program)
        return self.runs[-1] if just_opened else self._new_run()

    def _unfinished_run(self) -> PerfRun:
        return self.runs[-1] if self.runs and self.runs[-1].failed_checks is None else self._new_run()

    def _new_run(self) -> PerfRun:
        self._header = None
        self.runs.append(PerfRun())
        return self.runs[-1]

    def _finish_run(self, failed_checks: int) -> None:
        self.end_row()
        run = self._unfinished_run()
        run.failed_checks = failed_checks
        if failed_checks:
            run.rows = [replace(row, wrong=True) if row.suspect else row for row in run.rows]
