"""Where evidence is read from: a run folder, or a bundle, which is never unpacked."""

import os
import zipfile
import zlib
from abc import ABC, abstractmethod
from pathlib import Path

from collective_truth.errors import UsageError
from collective_truth.evidence.folder import HEADER

MAX_BUNDLE_BYTES = 1 << 30
"""Packed or unpacked."""
MAX_BUNDLE_FILES = 20_000


class Source(ABC):
    def __init__(self, path: Path, names: list[str]) -> None:
        self.path, self.names = path, sorted(names)
        if HEADER not in names:
            raise UsageError(f"{path} is not a run folder or bundle: it has no {HEADER}")

    @abstractmethod
    def read(self, name: str) -> bytes: ...


class Folder(Source):
    def __init__(self, path: Path) -> None:
        # Evidence lies at most one folder down. Links are not followed: a stranger's could point anywhere.
        found = [*path.glob("*"), *path.glob("*/*")] if (path / HEADER).exists() else []
        plain = [file for file in found if file.is_file() and not file.is_symlink()]
        super().__init__(path, [file.relative_to(path).as_posix() for file in plain if _inside(file, path)])

    def read(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read {self.path / name}: {error.strerror}") from None


def _inside(file: Path, folder: Path) -> bool:
    return file.parent == folder or not file.parent.is_symlink()


class Bundle(Source):
    def __init__(self, path: Path) -> None:
        too_big = UsageError(f"{path}: a bundle may hold at most {MAX_BUNDLE_BYTES} bytes in {MAX_BUNDLE_FILES} files")
        if path.stat().st_size > MAX_BUNDLE_BYTES:
            raise too_big
        try:
            self._archive = zipfile.ZipFile(path)
        except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
            raise UsageError(f"{path} is not a run folder or bundle: {error}") from None
        members = [member for member in self._archive.infolist() if not member.is_dir()]
        if len(members) > MAX_BUNDLE_FILES or sum(member.file_size for member in members) > MAX_BUNDLE_BYTES:
            raise too_big
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise UsageError(f"{path} is not a bundle: it uses a compression whose output cannot be bounded")
        # A folder zipped by hand has its own name in front of every member.
        headers = sorted((m.filename for m in members if os.path.basename(m.filename) == HEADER), key=len)
        self._prefix = headers[0].removesuffix(HEADER) if headers else ""
        names = [m.filename.removeprefix(self._prefix) for m in members if m.filename.startswith(self._prefix)]
        if len(set(names)) < len(names):
            raise UsageError(f"{path} is not a bundle: it holds two files of one name")
        super().__init__(path, names)

    def read(self, name: str) -> bytes:
        member = self._archive.getinfo(self._prefix + name)
        try:
            with self._archive.open(member) as file:
                return file.read(member.file_size + 1)  # no more than it declared, whatever it really holds
        except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(f"{self.path}: cannot read {name}: {error}") from None


def open_source(path: Path) -> Source:
    if not path.exists():
        raise UsageError(f"{path}: no such run folder or bundle")
    return Folder(path) if path.is_dir() else Bundle(path)
