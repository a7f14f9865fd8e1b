"""One run's evidence, redacted, as one zip file."""

import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from collective_truth.errors import UsageError
from collective_truth.evidence.folder import HEADER, JOURNAL
from collective_truth.evidence.names import Names
from collective_truth.evidence.redaction import Redactor
from collective_truth.evidence.seal import SEAL, is_evidence, seal_problems, seal_text
from collective_truth.evidence.sources import Source, open_source

_BROKEN = re.compile(r"(.*) (has changed|has gone missing|was added) \w+ the run was sealed", re.DOTALL)
_MATCHES_NO_FILE = "0" * 64


def bundle_files(paths: Sequence[Path], hide: Iterable[str] = ()) -> tuple[dict[str, bytes], Names]:
    """The bundle's files, and the names replaced in them. `paths` are the folders of one run."""
    sources = sorted(map(open_source, paths), key=lambda source: JOURNAL not in source.names)
    originals = [(name, source.read(name)) for source in sources for name in source.names if _is_bundled(name)]
    merged: dict[str, bytes] = {}
    for name, content in originals:
        merged[name] = _joined(name, merged.get(name, content), content)
    redactor = Redactor(originals, hide)
    public = {_public_name(name, redactor.names): redactor.file(name, content) for name, content in merged.items()}
    if SEAL in sources[0].names:
        public[SEAL] = _resealed(public, sources, redactor.names).encode(errors="replace")
    return public, redactor.names


def write_bundle(files: Mapping[str, bytes], out: Path, check: Callable[[Path], None]) -> None:
    """Nothing is left at `out` unless `check` accepts it."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        file = out.open("xb")
    except OSError as error:
        reason = "it already exists, and is never overwritten" if out.exists() else error.strerror
        raise UsageError(f"cannot write {out}: {reason}") from None
    try:
        with file, zipfile.ZipFile(file, "w") as archive:
            for name, content in sorted(files.items()):
                member = zipfile.ZipInfo(name)  # with no time, so that one run always gives the same bytes
                member.external_attr = 0o100644 << 16
                archive.writestr(member, content, zipfile.ZIP_DEFLATED)
        check(out)
    except BaseException:
        out.unlink()
        raise


def _is_bundled(name: str) -> bool:
    """Records and logs only. A script's copy cannot be redacted and keep its checksum."""
    return is_evidence(name) and (name == HEADER or name.endswith((".jsonl", ".log")))


def _public_name(name: str, names: Names) -> str:
    """The harness's own file names say nothing of anyone; a file that a user added may."""
    return name if name in (HEADER, JOURNAL) or Path(name).stem.isdecimal() else names(name)


def _joined(name: str, held: bytes, more: bytes) -> bytes:
    """Two folders have a file of one name if they share a disk, or if a resumed rank moved to another node."""
    if name == HEADER or held.startswith(more):
        return held
    if more.startswith(held):
        return more
    if name.endswith(".jsonl"):
        lines = set(held.split(b"\n"))
        more = b"".join(line + b"\n" for line in more.split(b"\n") if line not in lines)
    return held.removesuffix(b"\n") + b"\n" + more


def _resealed(files: Mapping[str, bytes], sources: Sequence[Source], names: Names) -> str:
    """A new seal that is broken exactly where the old ones were."""
    lines = {name: seal_text([(name, content)]) for name, content in files.items()}
    for source in sources:
        for problem in filter(None, map(_BROKEN.fullmatch, seal_problems(source))):
            name = _public_name(problem[1], names)
            lines[name] = "" if problem[2] == "was added" else f"{_MATCHES_NO_FILE}  {name}\n"
    return "".join(line for _, line in sorted(lines.items()))
