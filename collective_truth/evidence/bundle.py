"""One run's evidence as one zip file. Records are redacted field by field, so that what analysis reads stays."""

import getpass
import json
import os
import platform
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

from collective_truth.backends.log_text import FRAME
from collective_truth.evidence.folder import FIRST_OF_DOCTOR, HEADER, JOURNAL, LOG_HEADING, create
from collective_truth.evidence.names import HOME, Names
from collective_truth.evidence.sources import (
    SEAL,
    Source,
    checksum,
    is_evidence,
    open_source,
    open_sources,
    seal_problems,
    seal_text,
)
from collective_truth.machine.facts import is_unknown
from collective_truth.plan.privacy import WITHHELD, Secrets, is_recordable

# Fields that hold only the harness's own words, case ids, numbers and digests.
_VERBATIM = re.compile(
    r"type|run|version|started|time|launch|role|outcome|phase|cases?|collective|kinds|got|expected|digest|md5|sha256"
    r"|backend|device|cold|suite|init|device_order|library|flaggems|sees|favoured|route|call|dtype|op|kind|about|what"
    r"|known_wrong"
)
_KEYED_BY_TEXT = ("libraries", "unsupported", "skipped", "trials", "files")
_KEYED_BY_VARIABLE = ("env", "variables", "fingerprint")
_FINGERPRINT_TEXT = re.compile(r"host\.name|(env|conf)\..*|.*\.path")
_HOLDS = {
    "host": re.compile(r"host\.name|(.*[._])?(HOST|HOSTNAME|HOSTID|ADDR|NODENAME)"),
    "user": re.compile(r"(.*[._])?(USER|USERNAME|LOGNAME)"),
}
_HOST_IN_LOG = re.compile(rf"(?m)^([A-Za-z][\w.-]{{0,63}}){FRAME.pattern}|\b(ip(?:-\d{{1,3}}){{4}})\b")
_HEADING = re.compile("(" + LOG_HEADING.format(launch=r"\S+", stream=r"\S+") + ")")


class Redactor:
    def __init__(self, sources: Sequence[Source], hide: Iterable[str] = ()) -> None:
        """Learns the names from the run's files, and from the machine and account that it runs on."""
        hosts: list[str] = []
        fixed: set[str] = set()
        variables: set[tuple[str, str]] = set()
        in_logs: dict[str, None] = {}
        users = _own_accounts()
        for source in sources:
            for name in filter(_is_bundled, source.names):
                for piece in filter(_may_name_anyone, _pieces(source, name)):
                    record = None if name.endswith(".log") else _parsed(piece)
                    hosts += (node.partition("#")[0] for node in _node_names(record or {}))
                    fixed.update(_fixed_texts(record))
                    variables.update(_variables(record))
                    text = piece.decode(errors="replace")
                    in_logs |= dict.fromkeys(map("".join, _HOST_IN_LOG.findall(text)))
                    users += dict.fromkeys(HOME.findall(text))
        hosts = list(dict.fromkeys([*hosts, platform.node()]))
        # One that ends in a known name is that host, run into another rank's last word.
        short_hosts = tuple(host.partition(".")[0] for host in hosts if host)
        hosts += (host for host in in_logs if not host.endswith(short_hosts))
        names = [*(("host", host) for host in hosts), *(("user", user) for user in users)]
        self.names = Names(
            [(kind, name) for kind, name in (*names, *(("name", word) for word in hide)) if name],
            homes={"/root", os.path.expanduser("~").rstrip("/")} - {"~"},
            vocabulary={word for text in fixed for word in (text, *re.findall(r"\w+", text))},
            without_secrets=Secrets(variables).in_settings,  # the first release recorded them
        )

    def file(self, name: str, copies: Sequence[Source]) -> Iterator[bytes]:
        """Keeps the number of lines, and leaves a damaged record damaged.

        Several folders have a file of one name if they share a disk, or if a resumed rank moved to another node.
        """
        if name == HEADER:
            header = self._value(json.loads(copies[0].read(name)))
            yield _encoded(json.dumps(header, indent=1, ensure_ascii=False) + "\n")
        elif name.endswith(".log"):
            yield self._text(reduce(_joined, (source.read(name) for source in copies)))
        else:
            lines, separator = _distinct_lines(name, copies), b""
            while batch := list(islice(lines, 1000)):
                yield separator + b"\n".join([self._line(line) if _may_name_anyone(line) else line for line in batch])
                separator = b"\n"

    def _text(self, content: bytes) -> bytes:
        pieces = _HEADING.split(content.decode(errors="surrogateescape"))
        pieces[::2] = map(self.names, pieces[::2])
        return "".join(pieces).encode(errors="surrogateescape")

    def _line(self, line: bytes) -> bytes:
        record = _parsed(line)
        if record is None:
            return self._text(line)
        redacted = self._value(record)
        return line if redacted == record else _encoded(json.dumps(redacted, ensure_ascii=False, separators=(",", ":")))

    def _value(self, value: Any, field: str = "", parent: str = "") -> Any:
        if isinstance(value, dict):
            rename = self.names if field in _KEYED_BY_TEXT else str
            return {rename(key): self._value(item, key, field) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, field, parent) for item in value]
        if not isinstance(value, str) or _is_verbatim(value, field, parent):
            return value
        if _is_variable(field, parent) and not is_recordable(field.rpartition(".")[2], value):
            return WITHHELD
        if (parent, field) == ("nodes", "name"):
            host, mark, node = value.partition("#")
            return self.names.exactly("host", host) + mark + self.names(node)
        kind = next((kind for kind, holds in _HOLDS.items() if holds.fullmatch(field)), None)
        return self.names.exactly(kind, value) if kind else self.names(value)


def names_in(runs: Sequence[Path], hide: Iterable[str]) -> Names:
    """What replaces the names of those runs, and the words in `hide`, in any text that is meant for sharing."""
    return Redactor([open_source(path) for path in runs], hide).names


def _is_verbatim(value: str, field: str, parent: str) -> bool:
    if parent == "fingerprint" and not _FINGERPRINT_TEXT.fullmatch(field):
        return not is_unknown(value)  # the reason may quote an error
    if parent in _KEYED_BY_VARIABLE:
        return field.endswith("VERSION") and bool(re.fullmatch(r"[\d.]+", value))
    return bool(_VERBATIM.fullmatch(field)) and (parent, field) != ("arms", "library")  # which is a path


def _is_variable(field: str, parent: str) -> bool:
    return parent in ("env", "variables") or (parent == "fingerprint" and field.startswith(("env.", "conf.")))


def _variables(value: Any, field: str = "", parent: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _variables(item, key, field)
    elif isinstance(value, list):
        for item in value:
            yield from _variables(item, field, parent)
    elif isinstance(value, str) and _is_variable(field, parent):
        yield field.rpartition(".")[2], value


def _fixed_texts(value: Any, field: str = "", parent: str = "") -> Iterator[str]:
    """The harness's own vocabulary, as this run used it."""
    if isinstance(value, dict):
        for key, item in value.items():
            if field not in (*_KEYED_BY_TEXT, *_KEYED_BY_VARIABLE):
                yield key
            if key != "fingerprint":
                yield from _fixed_texts(item, key, field)
    elif isinstance(value, list):
        for item in value:
            yield from _fixed_texts(item, field, parent)
    elif isinstance(value, str) and _is_verbatim(value, field, parent):
        yield value
    elif isinstance(value, str) and field == "inject":
        yield value.partition("@")[0]


def _pieces(source: Source, name: str) -> Iterable[bytes]:
    return source.lines(name) if name.endswith(".jsonl") else [source.read(name)]


def _may_name_anyone(line: bytes) -> bool:
    """Findings and firings hold only our own words and numbers, and there may be a million."""
    return not (
        line.startswith((b'{"type":"finding",', b'{"type":"repeats",', b'{"type":"fired",')) and line.endswith(b"}")
    )


def _distinct_lines(name: str, copies: Sequence[Source]) -> Iterator[bytes]:
    if len(copies) == 1:
        yield from copies[0].lines(name)
        return
    seen: set[int] = set()
    for source in copies:
        yield from (line for line in source.lines(name) if line and hash(line) not in seen)
        seen.update(map(hash, source.lines(name)))
    yield b""


def _parsed(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    return None


def _node_names(record: dict[str, Any]) -> list[str]:
    """The record has not been checked against the schema."""
    with suppress(KeyError, TypeError):
        return [str(node["name"]) for node in record["nodes"]]
    return []


def _own_accounts() -> list[str]:
    accounts = [os.environ.get(variable, "") for variable in ("USER", "LOGNAME", "SUDO_USER")]
    with suppress(KeyError, OSError):  # a container's user may have no name
        accounts.insert(0, getpass.getuser())
    return accounts


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


_BROKEN = re.compile(r"(.*) (has changed|has gone missing|was added) \w+ the run was sealed", re.DOTALL)
_MATCHES_NO_FILE = "0" * 64
_DOCTORS = re.compile(rf"({FIRST_OF_DOCTOR}|screen|confirm-\d+)/")


def write_bundle(paths: Sequence[Path], out: Path, hide: Iterable[str], check: Callable[[], None]) -> tuple[int, Names]:
    """Packs the folders of one run, or doctor's. Gives the number of files, and the names replaced in them.

    Nothing is left at `out` unless `check` accepts it.
    """
    sources = sorted((each for path in paths for each in open_sources(path)), key=lambda s: JOURNAL not in s.names)
    redactor = Redactor(sources, hide)
    runs = {"": sources} if sources[0].path in paths else {f"{source.path.name}/": [source] for source in sources}
    file = create(out)
    try:
        with file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive:
            for folder, own in runs.items():
                _pack(archive, folder if _DOCTORS.fullmatch(folder) else redactor.names(folder), own, redactor)
        check()
    except BaseException:
        out.unlink()
        raise
    return len(archive.namelist()), redactor.names


def _pack(archive: zipfile.ZipFile, folder: str, sources: Sequence[Source], redactor: Redactor) -> None:
    checksums = {}
    for name in sorted({name for source in sources for name in source.names if _is_bundled(name)}):
        public, copies = _public_name(name, redactor.names), [s for s in sources if name in s.names]
        checksums[public] = checksum(_written(archive, folder + public, redactor.file(name, copies)))
    if SEAL in sources[0].names:
        seal = _resealed(checksums, sources, redactor.names).encode(errors="replace")
        checksum(_written(archive, folder + SEAL, [seal]))


def _written(archive: zipfile.ZipFile, name: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The member has no time, so that one run always gives the same bytes."""
    with archive.open(name, "w") as member:
        for chunk in chunks:
            member.write(chunk)
            yield chunk


def _is_bundled(name: str) -> bool:
    """Records and logs only. A script's copy cannot be redacted and keep its checksum."""
    return is_evidence(name) and (name == HEADER or name.endswith((".jsonl", ".log")))


def _public_name(name: str, names: Names) -> str:
    """The harness's own file names say nothing of anyone; a file that a user added may."""
    return name if name in (HEADER, JOURNAL) or Path(name).stem.isdecimal() else names(name)


def _joined(held: bytes, more: bytes) -> bytes:
    if held.startswith(more) or more.startswith(held):
        return max(held, more, key=len)
    return held.removesuffix(b"\n") + b"\n" + more


def _resealed(checksums: Mapping[str, str], sources: Sequence[Source], names: Names) -> str:
    """A new seal that is broken exactly where the old ones were."""
    sealed = dict(checksums)
    for source in sources:
        for problem in filter(None, map(_BROKEN.fullmatch, seal_problems(source))):
            sealed[name := _public_name(problem[1], names)] = _MATCHES_NO_FILE
            if problem[2] == "was added":
                del sealed[name]
    return seal_text(sorted(sealed.items()))
