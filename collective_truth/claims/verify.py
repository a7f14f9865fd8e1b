"""Holds every marker of some pages against the logs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from urllib.parse import unquote

from collective_truth.claims.logs import NOT_EVIDENCE, Logs
from collective_truth.claims.markers import Marker, find_markers
from collective_truth.claims.values import allow, benchmark_value, pair_differences, run_value, table_of
from collective_truth.errors import UsageError, require_known
from collective_truth.report.document import printable
from collective_truth.report.figures import mismatch, render
from collective_truth.report.figures.plots import FIGURES, plot_of

_IMAGE = re.compile(r"!\[[^\]]*\]\(([^\s():]+\.png)\)")
_MARKUP = re.compile(r"[\\`*\[\]|&~$]|(?<![^\W_])_|_(?![^\W_])")


@dataclass
class Verification:
    claims: int = 0
    problems: list[str] = field(default_factory=list)
    figures: set[Path] = field(default_factory=set)
    """Those that a marker accounts for."""
    written: list[Path] = field(default_factory=list)


def verify(pages: Sequence[Path], logs_folder: Path, figures: Path | None = None, write: bool = False) -> Verification:
    """With `write`, first brings the pages and their figures up to date; never from logs that fail their seals."""
    logs = Logs(logs_folder)
    found = Verification(problems=logs.problems())
    if write and not found.problems:
        refreshed = Verification(written=found.written)
        for path in pages:
            _Page(path, logs, refreshed, write=True).check()
    for path in pages:
        _Page(path, logs, found, write=False).check()
    for path in sorted(figures.rglob("*")) if figures else ():
        if not path.is_dir() and path.name not in NOT_EVIDENCE and path.resolve() not in found.figures:
            found.problems.append(f"{path}: no marker accounts for this figure")
    if not found.claims:
        found.problems.append("found nothing to check: no page has a marker")
    return found


def _as_text(text: str) -> str:
    """Unlike an issue, a page in a repository links no mentions, so escapes are enough and units stay prose."""
    return _MARKUP.sub(r"\\\g<0>", printable(text)).replace("<", "&lt;")


def _cells(line: str) -> list[str]:
    """A table's line, however an editor has padded or aligned it."""
    return [re.sub(r"^:?-{2,}:?$", "-", cell.strip()) for cell in line.split("|")]


class _Page:
    def __init__(self, path: Path, logs: Logs, found: Verification, write: bool) -> None:
        self.path, self.logs, self.found, self.write = path, logs, found, write
        try:
            with path.open(encoding="utf-8") as file:
                self.text, self.newline = file.read(), "\r\n" if file.newlines == "\r\n" else "\n"
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {path}: {error}") from None
        self.corrections: list[tuple[Marker, str]] = []

    def check(self) -> None:
        markers, flaws = find_markers(self.text)
        for line, flaw in flaws:
            self._fail(line, flaw)
        blocks = {"table": self._table, "figure": self._figure, "pair": self._pair}
        for marker in markers:
            self.found.claims += 1
            try:
                blocks.get(marker.words[0], self._value)(marker)
            except UsageError as error:
                self._fail(marker.line, str(error))
        # In a malformed page, a marker could reach over prose that is not its own.
        if self.write and self.corrections and not flaws:
            text = self.text
            for marker, true in reversed(self.corrections):
                text = text[: marker.start] + true + text[marker.stop :]
            self.path.write_text(text, "utf-8", newline=self.newline)
            self.found.written.append(self.path)

    def _fail(self, line: int, problem: str) -> None:
        self.found.problems.append(f"{self.path}:{line}: {problem}")

    def _stated(self, marker: Marker) -> str:
        return self.text[marker.start : marker.stop]

    def _value(self, marker: Marker) -> None:
        if len(marker.words) != 2:
            raise UsageError("write a folder and a value, such as <!--= my-run pass -->")
        name, what = marker.words
        if self.logs.is_benchmark(name):
            true = _as_text(benchmark_value(self.logs.folder(name), what, marker.options))
        else:
            true = _as_text(run_value(self.logs.run(name), what, marker.options))
        if self._stated(marker) != true:
            self._fail(marker.line, f"{name} {what}: stated {self._stated(marker)!r}, true {true!r}")
            self.corrections.append((marker, true))

    def _table(self, marker: Marker) -> None:
        kind, names = _kind_and_folders(marker)
        table = table_of(kind, self.logs, names, marker.options)
        rows = [table.headings, ["---"] * len(table.headings), *table.rows]
        lines = [f"| {' | '.join(map(_as_text, row))} |" for row in rows]
        stated = [(n, line) for n, line in enumerate(self._stated(marker).split("\n"), marker.line) if line.strip()]
        if any(not line.lstrip().startswith("|") for _, line in stated):
            raise UsageError("only a table may stand between this marker and its <!--/-->")
        for numbered, true in zip_longest(stated, lines):
            number, line = numbered or (marker.line, "no more rows")
            if _cells(line) != _cells(true := true or "no more rows"):
                self._fail(number, f"table {kind}: stated {line!r}, true {true!r}")
                self.corrections.append((marker, "\n".join(["", "", *lines, "", ""])))
                return

    def _figure(self, marker: Marker) -> None:
        if not (image := _IMAGE.fullmatch(self._stated(marker).strip())):
            raise UsageError("a figure's marker must enclose one image, such as ![Trials](figures/arms.png)")
        path = self.path.parent / unquote(image[1])
        self.found.figures.add(path.resolve())
        kind, names = _kind_and_folders(marker)
        if require_known("figure", kind, FIGURES) == "verdicts" and len(names) == 2:
            self._compare(marker, names)
        else:
            allow(marker.options)
        plot = plot_of(kind, [self.logs.run(name) for name in names])
        if plot is None:
            raise UsageError(f"the figure {kind} cannot be drawn from {', '.join(names)}")
        if problem := mismatch(path, plot):
            self._fail(marker.line, f"{image[1]} {problem}")
            if self.write:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(render(plot))
                self.found.written.append(path)

    def _pair(self, marker: Marker) -> None:
        names = marker.words[1:]
        if len(names) != 2 or names[0] == names[1]:
            raise UsageError("a pair names two different runs")
        self._compare(marker, names)

    def _compare(self, marker: Marker, names: Sequence[str]) -> None:
        first, second = names
        for difference in pair_differences(self.logs.run(first), self.logs.run(second), marker.options):
            self._fail(marker.line, f"{first} and {second} are shown as a pair, but differ in {difference}")


def _kind_and_folders(marker: Marker) -> tuple[str, Sequence[str]]:
    if len(marker.words) < 3:
        raise UsageError(f"write a kind and a folder, such as <!--= {marker.words[0]} arms my-run -->")
    return marker.words[1], marker.words[2:]
