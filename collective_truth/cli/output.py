"""Where a command's results go, and the exit code that they give."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from collective_truth.errors import UsageError, require_known

if TYPE_CHECKING:
    from collective_truth.analysis.result import Result
    from collective_truth.report.formats import Renderer

_ENDINGS = {".txt": "text", ".json": "json", ".md": "markdown", ".html": "html", ".xml": "junit"}


class Printer:
    def __init__(
        self,
        format: str,
        verbose: bool,
        files: Sequence[Path] | None,
        baseline: Path | None = None,
        hide: Sequence[str] | None = None,
    ) -> None:
        """All is checked now, before any slow work."""
        from collective_truth.analysis.baseline_file import load_baseline
        from collective_truth.report.formats import BRIEF

        require_known("format", format, _ENDINGS.values())
        self._format = BRIEF if format == "text" and not verbose else format
        self._files = {file: _format_of(file) for file in files or ()}
        self._hide = tuple(hide or ())
        # Text on a terminal is for the user alone, so it may go with a Markdown file.
        require_hideable(self._hide, {*self._files.values(), *([] if format == "text" else [format])})
        self.baseline = load_baseline(baseline) if baseline else None

    def __call__(self, results: Sequence["Result"], formats: Mapping[str, "Renderer"] | None = None) -> int:
        from collective_truth.analysis.news import against
        from collective_truth.analysis.result import exit_code
        from collective_truth.report.document import printable
        from collective_truth.report.formats import FORMATS

        results = [replace(against(result, self.baseline), hide=self._hide) for result in results]
        formats = formats or FORMATS
        code = exit_code(results)
        print(formats[self._format](results), flush=True)
        for file, format in self._files.items():
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(formats[format](results) + "\n", "utf-8", "backslashreplace")
            except OSError as error:  # a verdict of corrupt must outlive this
                print(printable(f"error: {file} could not be written: {error.strerror}"), file=sys.stderr)
                code = code or 3
        return code


def require_hideable(hide: Sequence[str], formats: set[str]) -> None:
    """Refuses `--hide` wherever some of the output would still show the words."""
    if hide and formats != {"markdown"}:
        raise UsageError(
            "--hide goes with Markdown alone: add --format markdown, or --write FILE.md, and no other format. "
            "To share another format, make a bundle with --hide, and give that bundle in place of the folder"
        )


def _format_of(file: Path) -> str:
    from collective_truth.evidence.folder import HEADER

    if file.suffix.lower() not in _ENDINGS:
        raise UsageError(f"cannot tell the format of {file}. End its name with one of {', '.join(_ENDINGS)}")
    if file.name == HEADER:
        raise UsageError(f"{HEADER} is the name of a run's own evidence. Choose another")
    nearest = next(place for place in (file, *file.absolute().parents) if place.exists())
    if nearest.is_dir() == (nearest == file) or not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot write {file}: {nearest} is in the way, or is read-only")
    return _ENDINGS[file.suffix.lower()]
