"""The run folder's layout, and writing to it. docs/evidence.md describes the format."""

import fcntl
import json
import os
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import BinaryIO

import msgspec

from collective_truth.errors import UsageError
from collective_truth.evidence.origin import origin_of
from collective_truth.machine.settings import repeatable_settings
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import Plan
from collective_truth.plan.privacy import Portable, Secrets, without_secrets
from collective_truth.records.run import FORMAT, Found, Header, JournalRecord, Pin, RankRecord, to_line
from collective_truth.version import __version__

HEADER = "plan.json"
JOURNAL = "run.jsonl"
RANKS = "ranks"
RECEIVED = "received"
"""Rank 0's copies of what other nodes wrote."""
COPY = "script.py"
"""What an upstream script is called, here and in the store."""
FIRST_OF_DOCTOR = "as-is"
"""Doctor's folder holds several run folders, and always this one."""
LOG_HEADING = "#### collective-truth launch={launch} stream={stream}\n"
_LOG_END = 8 << 20


def now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def default_folder(name: str) -> Path:
    stem = "".join(c if c.isalnum() or c in "-_" else "-" for c in name)[:60]
    return Path("runs", f"{stem}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")


def new_header(plan: Plan, command: Sequence[str] | None = None, script: Pin | None = None) -> Header:
    secrets_in_it = Secrets.around(plan.arms, ())
    return Header(
        format=FORMAT,
        run=secrets.token_hex(8),
        version=__version__,
        started=now(),
        command=list(map(secrets_in_it.in_settings, command)) if command else None,
        script=script,
        origin=origin_of(plan, repeatable_settings(os.environ)),
        plan=replace(plan, arms=without_secrets(plan.arms)),
    )


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or not all(map(_left_by_claim, folder.iterdir()))):
        hint = " To finish that run, add --resume" if (folder / HEADER).exists() else ""
        raise UsageError(f"{folder} already exists and is not empty; it is never overwritten.{hint}")


def create(path: Path) -> BinaryIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("xb")
    except OSError as error:
        reason = "it already exists, and is never overwritten" if path.exists() else error.strerror
        raise UsageError(f"cannot write {path}: {reason}") from None


def _left_by_claim(path: Path) -> bool:
    """By one that is under way, or was killed before the header was in place."""
    return path.name.startswith(f".{HEADER}.") or (path.name == RANKS and path.is_dir() and not any(path.iterdir()))


def join(folder: Path, header: Header) -> None:
    """Claim a node's folder, unless it holds anything but this run."""
    try:
        require_unused(folder)
    except UsageError:
        if not (folder / HEADER).exists():
            raise
    claim(folder, header)


def claim(folder: Path, header: Header) -> None:
    """Make `folder` this run's, or refuse if it is another's. Any number of ranks may race here."""
    path, text = folder / HEADER, json.dumps(msgspec.to_builtins(header), indent=1, ensure_ascii=False)
    try:
        if not path.exists():
            (folder / RANKS).mkdir(parents=True, exist_ok=True)
            # The link is all or nothing, and fails if another run got there first.
            draft = folder / f".{HEADER}.{secrets.token_hex(8)}"
            try:
                draft.write_text(Portable()(text) + "\n", "utf-8", "replace")
                os.link(draft, path)
            except FileExistsError:
                pass
            except PermissionError:  # a file system without links
                draft.rename(path)
            finally:
                draft.unlink(missing_ok=True)
        owner = json.loads(path.read_bytes())["run"]
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"cannot write the run folder {folder}: {error}") from None
    if owner != header.run:
        raise UsageError(f"{folder} already holds another run, which is never overwritten")


def rank_file(folder: Path, area: str, rank: int, suffix: str) -> Path:
    return folder / area / f"{rank:04d}.{suffix}"


class Detail:
    """Which of one rank's findings keep their detail, so that bad news takes bounded room. All are counted.

    Of each sort: the first few, the first in each arm, and any that is smaller than those before it there.
    """

    _OF_A_SORT, _IN_AN_ARM = 32, 2

    def __init__(self) -> None:
        self._kept: Counter[object] = Counter()
        self._smallest: dict[object, tuple[int, int]] = {}

    def keeps(self, arm: str, finding: Found) -> bool:
        try:
            case = parse_case(finding.case)
        except UsageError:  # outside the cases, of which a trial has one or two
            return True
        sort = (case.call, case.layout, case.mode, case.values, finding.kinds)
        size, in_arm = (case.count, finding.case.count("/")), (arm, sort)
        smallest = self._smallest.get(in_arm, size)
        if self._kept[sort] >= self._OF_A_SORT and self._kept[in_arm] >= self._IN_AN_ARM and size >= smallest:
            return False
        self._kept.update((sort, in_arm))
        self._smallest[in_arm] = min(size, smallest)
        return True


class Appender:
    """The one writer of a file. Nothing is buffered, so whatever was written survives a kill."""

    def __init__(self, path: Path, portable: Portable | None = None, wait: bool = True) -> None:
        path.parent.mkdir(exist_ok=True)
        self._file, self._portable = path.open("a+b", buffering=0), portable
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            self.close()
            raise UsageError(f"{path.parent} is being written by a run that is still going") from None
        except OSError:
            pass  # some cluster file systems are mounted without locks
        size = self._file.seek(0, os.SEEK_END)
        if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
            self._file.write(b"\n")  # the last writer was cut off in mid-line

    def write(self, text: str) -> str:
        """Returns what was written."""
        text = self._portable(text) if self._portable else text
        left = memoryview(text.encode(errors="replace"))
        while left:
            left = left[self._file.write(left) :]
        return text

    def record(self, record: RankRecord | JournalRecord) -> str:
        return self.write(to_line(record))

    def log(self, launch: str, stream: str, text: str) -> str:
        """`text` is whole lines. One that reads like our heading gets another space, so that it no longer does."""
        defused = text.replace("#### collective-truth ", "####  collective-truth ")
        return self.write(LOG_HEADING.format(launch=launch, stream=stream) + defused)

    def close(self) -> None:
        self._file.close()


def whole_lines(path: Path) -> str:
    """A log as a process left it, or nothing if it left none. Of one that grew for hours, both ends."""
    if not path.exists():
        return ""
    with path.open("rb") as file:
        content = file.read(_LOG_END)
        if (middle := path.stat().st_size - 2 * _LOG_END) > 0:
            file.seek(middle, os.SEEK_CUR)
            file.readline()
            content = content[: content.rfind(b"\n") + 1] + b"[about %d bytes are left out]\n" % middle
        text = (content + file.read()).decode(errors="backslashreplace")
    return text + "\n" if text and not text.endswith("\n") else text
