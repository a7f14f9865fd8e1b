"""Turns what one rank's processes did into that rank's records and log."""

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import asdict, replace

from collective_truth.evidence.folder import RANKS, Appender, Detail, rank_file
from collective_truth.machine.host import library_hash
from collective_truth.plan.privacy import Portable, Secrets
from collective_truth.records.run import (
    Digest,
    End,
    Fired,
    Found,
    RankRecord,
    Repeats,
    Software,
    Start,
    Streamed,
    Tally,
)
from collective_truth.records.spans import Spans, from_spans, to_spans
from collective_truth.records.trial import Begin, Event, Order, Outcome, Phase
from collective_truth.supervisor.watchdog import Ending

_LONGEST_MESSAGE = 2000
_MOST_FIRINGS_IN_STRESS = 2000


class RankFiles:
    """With `copied`, it also keeps what it writes until `unsent` is called, for rank 0's folder."""

    def __init__(self, folder: Path, rank: int, portable: Portable, secrets: Secrets, copied: bool) -> None:
        paths = {suffix: rank_file(folder, RANKS, rank, suffix) for suffix in ("jsonl", "log")}
        self._records, self._log = (Appender(path, portable) for path in paths.values())
        self.without_secrets, self.detail, self._copied = secrets, Detail(), copied
        # An earlier session may have written more here than reached rank 0.
        self._unsent = {
            suffix: [path.read_text("utf-8", "replace")] if copied else [] for suffix, path in paths.items()
        }

    def record(self, record: RankRecord) -> None:
        self._keep("jsonl", self._records.record(record))

    def log(self, launch: str, stream: str, text: str) -> int:
        """Gives the number of lines."""
        text = self.without_secrets(text)
        self._keep("log", self._log.log(launch, stream, text))
        return text.count("\n")

    def _keep(self, suffix: str, text: str) -> None:
        if self._copied:
            self._unsent[suffix].append(text)

    def unsent(self) -> dict[str, str]:
        texts = {suffix: "".join(parts) for suffix, parts in self._unsent.items() if any(parts)}
        self._unsent = {suffix: [] for suffix in self._unsent}
        return texts

    def close(self) -> None:
        self._records.close()
        self._log.close()


class LaunchRecorder:
    """Findings and firings are written as they come. Other cases are summed up as spans, to keep records small."""

    def __init__(self, files: RankFiles, start: Start, order: Order, numbers: Sequence[int]) -> None:
        """`numbers` are the places of the order's cases, and then its known ones, in the plan."""
        self._files, self._start, self._order, self._numbers = files, start, order, numbers
        self._launch, self._role = start.launch, None if start.role == "trial" else start.role
        self._started = time.monotonic()
        self._position: int | None = None
        self._phase = "start"
        self._outcomes: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._repeats: dict[object, Repeats] = {}
        self._software = Software() if order.script else None
        self._bytes = self._firings = 0
        self.wrong = False
        self.streamed: Streamed | None = None
        files.record(start)

    @property
    def _case(self) -> str:
        return self._phase if self._position is None else self._order.cases[self._position]

    def on_event(self, event: Event) -> None:
        match event:
            case Begin(position):
                self._position = position
            case Outcome():
                self._done(event)
            case Phase(name):
                self._phase, self._position = name, None
            case Found():
                self._found(replace(event, launch=self._launch, role=self._role, case=event.case or self._case))
            case Streamed():
                menu = to_spans(sorted(self._numbers[position] for position in from_spans(event.menu)))
                self.streamed = replace(event, launch=self._launch, menu=menu)
            case Fired() if self.streamed is None or self._firings < _MOST_FIRINGS_IN_STRESS:
                self._firings += 1
                self._files.record(replace(event, launch=self._launch, case=self._case, number=self._firings))
            case Tally():
                self.wrong = self.wrong or not event.nonces_agree
                self._files.record(replace(event, launch=self._launch, role=self._role))
            case Software():  # a script's comes in pieces
                known = self._software or Software()
                news = {name: value for name, value in asdict(event).items() if value}
                self._software = replace(known, **news | {"mapped": known.mapped + event.mapped})

    def _found(self, found: Found) -> None:
        self.wrong = True
        if self._role or self._position is None or self._files.detail.keeps(self._start.arm, found):
            self._files.record(found)
            return
        blank = Repeats(self._launch, found.kinds, found.sources, [], [])
        repeats = self._repeats.setdefault((found.kinds, found.sources), blank)
        repeats.cases.append(self._numbers[self._position])
        repeats.wrong.append(found.wrong)

    def _done(self, outcome: Outcome) -> None:
        assert self._position is not None
        checked = outcome.word in ("pass", "wrong")
        reason = "" if checked else self._files.without_secrets(outcome.detail or "")
        self._outcomes[outcome.word, reason].append(self._numbers[self._position])
        self._bytes += outcome.nbytes
        if checked and outcome.detail:
            self._files.record(Digest(self._launch, self._case, outcome.detail))

    def skip(self, numbers: Sequence[int], reason: str) -> None:
        if numbers:
            self._outcomes["skipped", reason] += numbers

    def _spans(self, word: str) -> dict[str, Spans]:
        return {reason: to_spans(numbers) for (its, reason), numbers in self._outcomes.items() if its == word}

    @property
    def checked(self) -> Spans:
        return self._spans("pass").get("", []) + self._spans("wrong").get("", [])

    def finish(self, ending: Ending, logs: dict[str, str]) -> None:
        """The end record comes last, so that whoever sees it has everything else."""
        files, order = self._files, self._order
        for repeats in self._repeats.values():
            files.record(repeats)
        if self.streamed:
            files.record(self.streamed)
        if software := self._software:
            hashes = {path: library_hash(path) if order.local_rank == 0 else None for path in software.libraries}
            distrust = software.kernel_distrust and files.without_secrets(software.kernel_distrust)
            code = ending.exit_code if order.script else None
            files.record(replace(software, launch=self._launch, libraries=hashes, kernel_distrust=distrust, exit=code))
        end = End(
            launch=self._launch,
            role=self._role,
            outcome=ending.outcome,
            passed=self._spans("pass").get("", []),
            wrong=self._spans("wrong").get("", []),
            unsupported=self._spans("unsupported"),
            skipped=self._spans("skipped"),
            bytes=self._bytes,
            seconds=round(time.monotonic() - self._started, 3),
            logs={stream: files.log(self._launch, stream, text) for stream, text in logs.items() if text},
        )
        if ending.outcome != "finished":
            end.phase, end.stack, end.raised = ending.phase, ending.stack, ending.raised
            end.message = files.without_secrets(ending.message)[:_LONGEST_MESSAGE]
            end.case = None if ending.position is None else order.cases[ending.position]
        files.record(end)
