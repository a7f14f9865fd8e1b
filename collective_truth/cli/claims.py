"""The arguments of scripts/verify_doc_figures.py."""

import argparse
from collections.abc import Sequence
from os.path import relpath
from pathlib import Path

from collective_truth.claims.verify import verify
from collective_truth.cli.failures import exit_code_of
from collective_truth.report.document import printable
from collective_truth.report.words import count


def main(repository: Path, arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description="Check the marked numbers, tables and figures of Markdown pages against raw logs.",
        epilog="Exit codes: 0 all agree, 1 something does not, 2 bad usage.",
    )
    parser.add_argument("pages", nargs="*", type=Path, help="files, or folders of them (default: README.md and docs/)")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="the sealed runs and benchmarks (default: logs/)")
    parser.add_argument(
        "--figures",
        type=Path,
        metavar="DIR",
        help="every file here needs a marker (default: figures/, unless pages are named)",
    )
    parser.add_argument("--write", action="store_true", help="refresh the numbers, tables and figures, then check")
    asked, root = parser.parse_args(arguments), Path(relpath(repository))
    for folder in (asked.logs, asked.figures):
        if folder and not folder.is_dir() and not (asked.write and folder is asked.figures):
            parser.error(f"{folder} is not a folder")
    places = asked.pages or [root / "README.md", *sorted(root.glob("docs/**/*.md"))]
    pages = [page for place in places for page in (sorted(place.rglob("*.md")) if place.is_dir() else [place])]
    figures = asked.figures or (None if asked.pages else root / "figures")
    return exit_code_of(lambda: _report(pages, asked.logs or root / "logs", figures, asked.write))


def _report(pages: Sequence[Path], logs: Path, figures: Path | None, write: bool) -> int:
    found = verify(pages, logs, figures, write)
    for line in [*(f"wrote {path}" for path in found.written), *found.problems]:
        print(printable(line))
    checked = f"{count(found.claims, 'claim')} in {count(len(pages), 'page')}"
    print(f"FAILED: {count(len(found.problems), 'problem')}; {checked}" if found.problems else f"Verified {checked}")
    return 1 if found.problems else 0
