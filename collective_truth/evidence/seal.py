"""Checksums over a finished run or benchmark, in the format of `sha256sum`."""

from collections.abc import Callable, Collection, Iterable
from hashlib import sha256
from pathlib import Path

from collective_truth.evidence.folder import HEADER
from collective_truth.evidence.sources import Folder, Source

SEAL = "SHA256SUMS"


def is_evidence(name: str) -> bool:
    """Users may keep other files, such as a report, in a run folder."""
    return name == HEADER or name.endswith(".jsonl") or (name.endswith(".log") and "/" in name)


def seal_text(files: Iterable[tuple[str, bytes]]) -> str:
    return "".join(f"{sha256(content).hexdigest()}  {name}\n" for name, content in files)


def seal(folder: Path) -> None:
    """A run's evidence; or, in a folder that is not a run, every file."""
    names = filter(is_evidence, Folder(folder).names) if (folder / HEADER).exists() else _every_file(folder)
    draft = folder / f".{SEAL}"
    draft.write_text(seal_text((name, (folder / name).read_bytes()) for name in names), "utf-8")
    draft.rename(folder / SEAL)


def seal_problems(source: Source) -> list[str]:
    """How the evidence differs from its seal, if it has one."""
    return _differences(source.names, source.read, is_evidence) if SEAL in source.names else []


def strict_seal_problems(folder: Path, unsealed: Collection[str] = ()) -> list[str]:
    """The same for published logs: there must be a seal, and it must cover every file but those in `unsealed`."""
    if not (folder / SEAL).is_file():
        return [f"it is not sealed: there is no {SEAL}"]
    names = _every_file(folder)
    if odd := [name for name in names if (folder / name).is_symlink() or not (folder / name).is_file()]:
        return [f"{name} is not a plain file" for name in odd]
    return _differences(names, lambda name: (folder / name).read_bytes(), lambda name: name not in unsealed)


def _every_file(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in files if path != folder / SEAL)


def _differences(names: list[str], read: Callable[[str], bytes], matters: Callable[[str], bool]) -> list[str]:
    lines = read(SEAL).decode(errors="replace").splitlines()
    sealed = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
    problems = [f"{name} has gone missing since the run was sealed" for name in sorted(sealed.keys() - set(names))]
    for name in filter(matters, names):
        if name not in sealed:
            problems.append(f"{name} was added after the run was sealed")
        elif sha256(read(name)).hexdigest() != sealed[name]:
            problems.append(f"{name} has changed since the run was sealed")
    return problems
