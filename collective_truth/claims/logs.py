"""The folder of published logs: runs and benchmarks by name, and whether they are as they were sealed."""

import json
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from collective_truth.analysis.result import Result
from collective_truth.analysis.verdict import load
from collective_truth.claims.benchmarks import TIMINGS
from collective_truth.errors import require_known
from collective_truth.evidence.folder import COPY, HEADER
from collective_truth.evidence.sources import SEAL, strict_seal_problems

NOT_EVIDENCE = ("README.md", ".gitattributes", ".gitignore", ".gitkeep")
"""These may lie between the sealed folders, and among the figures."""


class Logs:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._entries = list(_entries(root)) if root.is_dir() else []
        self._runs: dict[str, Result] = {}

    def problems(self) -> list[str]:
        return [
            f"{entry}: {problem}"
            for entry in self._entries
            for problem in (
                strict_seal_problems(entry, _script_copy(entry)) if entry.is_dir() else ["no seal covers this file"]
            )
        ]

    def folder(self, name: str) -> Path:
        """A sealed folder, or one that holds the folders of a run's nodes."""
        folders = [entry.relative_to(self.root) for entry in self._entries if entry.is_dir()]
        names = sorted({path.as_posix() for folder in folders for path in (folder, *folder.parents)} - {"."})
        return self.root / require_known(f"folder under {self.root}", name, names)

    def is_benchmark(self, name: str) -> bool:
        folder = self.folder(name)
        return (folder / TIMINGS).exists() and not (folder / HEADER).exists()

    def run(self, name: str) -> Result:
        if name not in self._runs:
            folder = self.folder(name)
            self._runs[name] = load(*(e for e in self._entries if e.is_dir() and e.is_relative_to(folder)))
        return self._runs[name]


def _entries(folder: Path) -> Iterator[Path]:
    """Every folder that should be sealed, and every file outside those."""
    for path in sorted(folder.iterdir()):
        if path.is_dir() and _only_groups(path):
            yield from _entries(path)
        elif path.name not in NOT_EVIDENCE:
            yield path


def _only_groups(folder: Path) -> bool:
    evidence = any((folder / name).exists() for name in (SEAL, HEADER, TIMINGS))
    return not evidence and not folder.is_symlink() and any(path.is_dir() for path in folder.iterdir())


def _script_copy(folder: Path) -> list[str]:
    """Somebody else's script is kept out of git, and so out of the seal. The header's hash vouches for it."""
    allowed = []
    with suppress(OSError, ValueError, KeyError, TypeError):
        expected = json.loads((folder / HEADER).read_bytes())["script"]["sha256"]
        if (ignore := folder / ".gitignore").is_file() and ignore.read_text("utf-8").strip("/\n") == COPY:
            allowed.append(ignore.name)
        if sha256((folder / COPY).read_bytes()).hexdigest() == expected:
            allowed.append(COPY)
    return allowed
