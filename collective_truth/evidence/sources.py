"""Where evidence is read from: a run folder, or a bundle, which is never unpacked. And the seal over either."""

import io
import os
import weakref
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from hashlib import sha256
from pathlib import Path, PurePosixPath

from collective_truth.errors import UsageError
from collective_truth.evidence.folder import FIRST_OF_DOCTOR, HEADER

MAX_BUNDLE_BYTES = 1 << 30
"""Packed or unpacked."""
MAX_BUNDLE_FILES = 20_000
MAX_BUNDLE_LINES = 10_000_000
"""Reading costs time and memory for each line, however short."""
_CHUNK = 1 << 20
_MAX_LISTING_BYTES = 256 * MAX_BUNDLE_FILES


class Source(ABC):
    def __init__(self, path: Path, names: list[str]) -> None:
        self.path, self.names = path, sorted(names)
        if HEADER not in names:
            raise UsageError(f"{path} is not a run folder or bundle: it has no {HEADER}")

    @abstractmethod
    def chunks(self, name: str) -> Iterator[bytes]: ...

    def read(self, name: str) -> bytes:
        return b"".join(self.chunks(name))

    def lines(self, name: str) -> Iterator[bytes]:
        """Without their ends. The last is whatever follows the last line end."""
        unfinished: list[bytes] = []
        for chunk in self.chunks(name):
            *whole, rest = chunk.split(b"\n")
            if whole:
                whole[0], unfinished = b"".join([*unfinished, whole[0]]), []
                yield from whole
            unfinished.append(rest)
        yield b"".join(unfinished)


class Folder(Source):
    def __init__(self, path: Path) -> None:
        # Evidence lies at most one folder down. Links are not followed: a stranger's could point anywhere.
        found = [*path.glob("*"), *path.glob("*/*")] if (path / HEADER).exists() else []
        plain = [file for file in found if file.is_file() and not file.is_symlink()]
        super().__init__(path, [file.relative_to(path).as_posix() for file in plain if _inside(file, path)])

    def chunks(self, name: str) -> Iterator[bytes]:
        return _chunks_of(self.path / name)


def _chunks_of(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from iter(partial(file.read, _CHUNK), b"")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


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


class _Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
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
        self.names = names = [member.filename for member in members]
        if any(name.startswith("/") or ".." in name.replace("\\", "/").split("/") for name in names):
            raise UsageError(f"{path} is not a bundle: it names a file outside itself")
        if len(set(names)) < len(names):
            raise UsageError(f"{path} is not a bundle: it holds two files of one name")
        self._counted: set[str] = set()
        self._lines = 0

    def runs(self) -> list[Source]:
        # A folder zipped by hand has its own name in front of every member.
        prefixes = [name.removesuffix(HEADER) for name in self.names if os.path.basename(name) == HEADER]
        folders = [PurePosixPath(prefix) for prefix in prefixes]
        if FIRST_OF_DOCTOR in (folder.name for folder in folders) and len({f.parent for f in folders}) == 1:
            return _in_doctors_order(Bundle(self, self.path / PurePosixPath(each).name, each) for each in prefixes)
        if len(prefixes) > 1:  # reading one of them could pass over a corrupt one
            raise UsageError(f"{self.path} holds {len(prefixes)} run folders, and a bundle holds one. Unpack it first")
        return [Bundle(self, self.path, "".join(prefixes))]

    def chunks(self, name: str) -> Iterator[bytes]:
        is_new = name not in self._counted
        self._counted.add(name)
        try:
            # zipfile gives no more than a member declared, whatever it really holds.
            with self._archive.open(name) as file:
                for chunk in iter(partial(file.read, _CHUNK), b""):
                    self._lines += chunk.count(b"\n") if is_new else 0
                    if self._lines > MAX_BUNDLE_LINES:
                        raise _too_big(self.path)
                    yield chunk
        except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(f"{self.path}: cannot read {name}: {error}") from None


class Bundle(Source):
    def __init__(self, archive: _Archive, path: Path, prefix: str) -> None:
        self._archive, self._prefix = archive, prefix
        super().__init__(path, [name.removeprefix(prefix) for name in archive.names if name.startswith(prefix)])

    def chunks(self, name: str) -> Iterator[bytes]:
        return self._archive.chunks(self._prefix + name)


def is_source(path: Path) -> bool:
    """As against a file of text. A pipe can be read only once, and is never a bundle."""
    return path.is_dir() or any(each.is_file() and zipfile.is_zipfile(each) for each in (path, path.parent))


def open_sources(path: Path) -> list[Source]:
    """One run; or each of doctor's, which are named as folders are, even inside a bundle."""
    if path.is_file():  # opening a pipe would wait for ever
        return _Archive(path).runs()
    if (first := path / FIRST_OF_DOCTOR / HEADER).exists() and _inside(first, path) and not (path / HEADER).exists():
        return _in_doctors_order(Folder(file.parent) for file in path.glob(f"*/{HEADER}") if _inside(file, path))
    if path.is_dir():
        return [Folder(path)]
    if path.parent.is_file() and (named := [run for run in _Archive(path.parent).runs() if run.path == path]):
        return named
    raise UsageError(f"{path}: no such run folder or bundle")


def _in_doctors_order(runs: Iterable[Source]) -> list[Source]:
    """as-is, screen, confirm-0, ..., confirm-10."""
    return sorted(runs, key=lambda run: (run.path.name != FIRST_OF_DOCTOR, len(run.path.name), run.path.name))


def open_source(path: Path) -> Source:
    """Of a path that is known to be one run's."""
    return open_sources(path)[0]


SEAL = "SHA256SUMS"


def is_evidence(name: str) -> bool:
    """Users may keep other files, such as a report, in a run folder."""
    return name == HEADER or name.endswith(".jsonl") or (name.endswith(".log") and "/" in name)


def checksum(chunks: Iterable[bytes]) -> str:
    digest = sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def seal_text(checksums: Iterable[tuple[str, str]]) -> str:
    """In the format of `sha256sum`, from each file's name and checksum."""
    return "".join(f"{digest}  {name}\n" for name, digest in checksums)


def seal(folder: Path) -> None:
    """A run's evidence; or, in a folder that is not a run, every file."""
    names = filter(is_evidence, Folder(folder).names) if (folder / HEADER).exists() else _every_file(folder)
    draft = folder / f".{SEAL}"
    draft.write_text(seal_text((name, checksum(_chunks_of(folder / name))) for name in names), "utf-8")
    draft.rename(folder / SEAL)


def seal_problems(source: Source) -> list[str]:
    """How the evidence differs from its seal, if it has one."""
    return _differences(source.names, source.chunks, is_evidence) if SEAL in source.names else []


def strict_seal_problems(folder: Path, unsealed: Collection[str] = ()) -> list[str]:
    """The same for published logs: there must be a seal, and it must cover every file but those in `unsealed`."""
    if not (folder / SEAL).is_file():
        return [f"it is not sealed: there is no {SEAL}"]
    names = _every_file(folder)
    if odd := [name for name in names if (folder / name).is_symlink() or not (folder / name).is_file()]:
        return [f"{name} is not a plain file" for name in odd]
    return _differences(names, lambda name: _chunks_of(folder / name), lambda name: name not in unsealed)


def _every_file(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in files if path != folder / SEAL)


def _differences(names: list[str], read: Callable[[str], Iterator[bytes]], matters: Callable[[str], bool]) -> list[str]:
    lines = b"".join(read(SEAL)).decode(errors="replace").splitlines()
    sealed = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
    problems = [f"{name} has gone missing since the run was sealed" for name in sorted(sealed.keys() - set(names))]
    for name in filter(matters, names):
        if name not in sealed:
            problems.append(f"{name} was added after the run was sealed")
        elif checksum(read(name)) != sealed[name]:
            problems.append(f"{name} has changed since the run was sealed")
    return problems
