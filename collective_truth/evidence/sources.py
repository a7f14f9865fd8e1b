"""Where evidence is read from: a run folder, or a bundle, which is never unpacked."""

import io
import os
import weakref
import zipfile
import zlib
from abc import ABC, abstractmethod
from pathlib import Path

from collective_truth.errors import UsageError
from collective_truth.evidence.folder import HEADER

MAX_BUNDLE_BYTES = 1 << 30
"""Packed or unpacked."""
MAX_BUNDLE_FILES = 20_000
MAX_BUNDLE_LINES = 10_000_000
"""Reading costs time and memory for each line, however short."""
_MAX_LISTING_BYTES = 256 * MAX_BUNDLE_FILES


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


class _ArchiveFile(io.FileIO):
    """zipfile reads the whole list of members at once, and parses it before they can be counted."""

    largest_read: int | None = _MAX_LISTING_BYTES

    def read(self, size: int | None = -1) -> bytes:
        if self.largest_read and (size or 0) > self.largest_read:
            raise _too_big(self.name)
        return super().read(size)


def _too_big(path: object) -> UsageError:
    limits = f"{MAX_BUNDLE_BYTES >> 20:,} MiB, {MAX_BUNDLE_FILES:,} files and {MAX_BUNDLE_LINES:,} lines"
    return UsageError(f"{path} is too large: a bundle may hold at most {limits}")


class Bundle(Source):
    def __init__(self, path: Path) -> None:
        if path.stat().st_size > MAX_BUNDLE_BYTES:
            raise _too_big(path)
        try:
            file = _ArchiveFile(path)
            weakref.finalize(self, file.close)
            self._archive = zipfile.ZipFile(file)
        except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
            raise UsageError(f"{path} is not a run folder or bundle: {error}") from None
        file.largest_read = None
        members = [member for member in self._archive.infolist() if not member.filename.endswith("/")]
        if len(members) > MAX_BUNDLE_FILES or sum(member.file_size for member in members) > MAX_BUNDLE_BYTES:
            raise _too_big(path)
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise UsageError(f"{path} is not a bundle: it uses a compression whose output cannot be bounded")
        names = [member.filename for member in members]
        if any(name.startswith("/") or ".." in name.replace("\\", "/").split("/") for name in names):
            raise UsageError(f"{path} is not a bundle: it names a file outside itself")
        if len(set(names)) < len(names):
            raise UsageError(f"{path} is not a bundle: it holds two files of one name")
        # A folder zipped by hand has its own name in front of every member.
        headers = [name for name in names if os.path.basename(name) == HEADER]
        if len(headers) > 1:  # reading one of them could pass over a corrupt one
            raise UsageError(f"{path} holds {len(headers)} run folders, and a bundle holds one. Unpack it first")
        self._prefix = headers[0].removesuffix(HEADER) if headers else ""
        self._counted: set[str] = set()
        self._lines = 0
        super().__init__(path, [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)])

    def read(self, name: str) -> bytes:
        member = self._archive.getinfo(self._prefix + name)
        try:
            with self._archive.open(member) as file:
                content = file.read(member.file_size + 1)  # no more than it declared, whatever it really holds
        except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(f"{self.path}: cannot read {name}: {error}") from None
        if name not in self._counted:
            self._counted.add(name)
            self._lines += content.count(b"\n")
        if self._lines > MAX_BUNDLE_LINES:
            raise _too_big(self.path)
        return content


def open_source(path: Path) -> Source:
    if not (path.is_dir() or path.is_file()):  # opening a pipe would wait for ever
        raise UsageError(f"{path}: no such run folder or bundle")
    return Folder(path) if path.is_dir() else Bundle(path)
