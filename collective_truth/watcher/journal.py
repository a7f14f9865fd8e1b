"""A watched job's run folder. Its journal is replaced whole each time, so it does not grow as the job goes on."""

import os
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, count
from pathlib import Path

import msgspec
from msgspec.structs import replace

from collective_truth.analysis.result import Result
from collective_truth.analysis.verdict import judge
from collective_truth.analysis.watch import ARM
from collective_truth.backends import BACKENDS, backend_for
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import HEADER, JOURNAL, claim, new_header, require_unused
from collective_truth.evidence.reader import Evidence
from collective_truth.evidence.sources import SEAL, seal
from collective_truth.machine.host import host_fingerprint
from collective_truth.machine.settings import LIBRARY_PREFIXES, inherited_settings
from collective_truth.plan.model import Arm, Plan
from collective_truth.plan.privacy import Portable, Secrets
from collective_truth.records.run import Header, Stopped, to_line
from collective_truth.records.watch import JobEnded, Watch, Watched
from collective_truth.report.document import printable
from collective_truth.watcher.judge import Judge

Record = Watched | JobEnded | Stopped
_MOST_FAILURES = 8


def unused_folder(wanted: Path) -> Path:
    """Gives that folder, or else `NAME.2` and so on. A requeued job names the same one again, and must still start."""
    named = Path(os.path.abspath(wanted)) if wanted.name in ("", "..") else wanted
    for folder in chain([wanted], (Path(f"{named}.{number}") for number in count(2))):
        with suppress(UsageError):
            require_unused(folder)
            break
    return folder


class Journal:
    def __init__(self, folder: Path, watch: Watch) -> None:
        self._wanted, self._folder = folder, unused_folder(folder)
        self._watch, self._portable = watch, Portable()
        self._is_claimed = False
        self._secrets = Secrets.around((), LIBRARY_PREFIXES)
        self._header: Header | None = None
        self._records: list[Record] = []
        self._adopted: list[tuple[Header, list[Record]]] = []
        self._failures: list[Stopped] = []
        self._write_error: str | None = None
        self.endings: list[JobEnded] = []
        self.has_ended = False
        self._code: int | None = None

    @cached_property
    def _machine(self) -> dict[str, str]:
        return host_fingerprint()

    def fail(self, reason: str) -> None:
        failure = Stopped(self._secrets(reason), [])
        if len(self._failures) < _MOST_FAILURES and failure not in self._failures:
            self._failures.append(failure)

    def end(self, code: int | None) -> None:
        self.has_ended, self._code = True, code

    def adopt(self, copy: bytes) -> None:
        """Another watcher's, to which this node's ranks reported."""
        self._adopted.append(msgspec.json.decode(copy, type=tuple[Header, list[Record]]))

    def copy(self) -> bytes:
        return self._portable(msgspec.json.encode([self._header, self._records]).decode()).encode()

    def _worlds(self, judges: Sequence[Judge]) -> list[Watched]:
        worlds = [each.record() for each in judges]
        busiest = max(worlds, key=lambda world: (world.wrong > 0, world.calls), default=None)
        for node in (node for world in worlds for node in world.nodes if node.name == socket.gethostname()):
            backend = backend_for(node.fingerprint.get("backend", "unknown"))
            node.fingerprint = {**self._machine, **node.fingerprint, **inherited_settings(backend)}
        return [
            replace(
                world,
                traffic=own.traffic() if world is busiest else None,
                failures=[(rank, self._secrets(what)) for rank, what in world.failures],
            )
            for world, own in zip(worlds, judges, strict=True)
        ]

    def _new_header(self, worlds: Sequence[Watched]) -> Header:
        facts = next((node.fingerprint for w in worlds for node in w.nodes if "backend" in node.fingerprint), {})
        name, size = facts.get("backend", "unknown"), max((world.ranks for world in worlds), default=1)
        backend = next((known for known in BACKENDS if name.startswith(known)), name)
        plan = Plan("watch", backend, facts.get("device.type", "cpu"), size, "job", 0, (Arm(ARM, 1),), ())
        return replace(new_header(plan), watch=self._watch, origin=None)

    def save(self, judges: Sequence[Judge]) -> None:
        # Until a call has shown the library, the header cannot be written.
        if any(each.facts for each in judges):
            self._write(list(self._worlds(judges)))

    def _write(self, records: list[Record], is_last: bool = False) -> None:
        self._header = self._header or self._new_header([each for each in records if isinstance(each, Watched)])
        self._records = _distinct(records)
        draft_name = f".{JOURNAL}.{socket.gethostname()}.{id(self)}"
        try:
            self._claim(self._header)
            draft = self._folder / draft_name
            if not (self._folder / SEAL).exists():  # on a shared disk, another node's watcher may have finished it
                draft.write_text(self._portable("".join(map(to_line, self._records))), "utf-8", "replace")
                draft.rename(self._folder / JOURNAL)
                if is_last:
                    seal(self._folder)
            self._write_error = None
        except (OSError, UsageError) as error:
            self._write_error = str(error)
            with suppress(OSError):
                (self._folder / draft_name).unlink()

    def _claim(self, header: Header) -> None:
        try:
            claim(self._folder, header)
        except UsageError:
            if self._is_claimed or not (self._folder / HEADER).exists():
                raise
            # Another job has taken the folder since this one began.
            self._folder = unused_folder(self._wanted)
            claim(self._folder, header)
        if not self._is_claimed and self._folder != self._wanted:
            print(
                printable(f"collective-truth: {self._wanted} is taken, so the folder is {self._folder}"),
                file=sys.stderr,
            )
        self._is_claimed = True

    def close(self, judges: Sequence[Judge], followed: int) -> Result:
        """The verdict does not depend on the disk, but is never clean without its evidence."""
        if len(self._adopted) < followed:
            self.fail("this node's ranks reported to the watcher of rank 0, which did not answer. Its folder has all")
        if len(self._adopted) == 1 and not (judges or self._failures):
            self._header, records = self._adopted[0]
        else:
            adopted = (record for _, records in self._adopted for record in records)
            records = [*self._worlds(judges), *adopted, *self._failures, JobEnded(self._code), *self.endings]
        self._write(records, is_last=True)
        assert self._header
        problems = [f"the run folder could not be written: {self._write_error}"] if self._write_error else []
        if problems:
            print(printable(f"collective-truth: {problems[0]}"), file=sys.stderr)
        return judge(Evidence(self._folder, self._header, not problems, list(self._records), problems=problems))


def _distinct(records: Sequence[Record]) -> list[Record]:
    """A journal's lines may not be alike. Restarts are numbered so that all stay, and other repeats say nothing new."""
    restarts = count()
    numbered = (replace(each, restart=next(restarts)) if isinstance(each, Watched) else each for each in records)
    return list({to_line(record): record for record in numbered}.values())
