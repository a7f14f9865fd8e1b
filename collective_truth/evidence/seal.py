"""Checksums over a finished run, in the format of `sha256sum`."""

from collections.abc import Iterable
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
    source, draft = Folder(folder), folder / f".{SEAL}"
    draft.write_text(seal_text((name, source.read(name)) for name in source.names if is_evidence(name)), "utf-8")
    draft.rename(folder / SEAL)


def seal_problems(source: Source) -> list[str]:
    """How the evidence differs from its seal, if it has one."""
    if SEAL not in source.names:
        return []
    lines = source.read(SEAL).decode(errors="replace").splitlines()
    sealed = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
    problems = [
        f"{name} has gone missing since the run was sealed" for name in sorted(sealed.keys() - set(source.names))
    ]
    for name in filter(is_evidence, source.names):
        if name not in sealed:
            problems.append(f"{name} was added after the run was sealed")
        elif sha256(source.read(name)).hexdigest() != sealed[name]:
            problems.append(f"{name} has changed since the run was sealed")
    return problems
