"""Turns what one rank's processes did into that rank's records and log."""

import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from collective_truth.evidence.fingerprint import library_hash
from collective_truth.evidence.folder import RANKS, Appender, rank_file
from collective_truth.evidence.portable import Portable
from collective_truth.evidence.spans import to_spans
from collective_truth.evidence.withheld import Secrets
from collective_truth.launch.watchdog import Ending


class RankFiles:
    """With `copied`, it also keeps what it writes until `unsent` is called, for rank 0's folder."""

    def __init__(self, folder: Path, rank: int, portable: Portable, copied: bool) -> None:
        paths = {suffix: rank_file(folder, RANKS, rank, suffix) for suffix in ("jsonl", "log")}
        self._records, self._log = (Appender(path, portable) for path in paths.values())
        self._copied = copied
        # An earlier session may have written more here than reached rank 0.
        self._unsent = {
            suffix: [path.read_text("utf-8", "replace")] if copied else [] for suffix, path in paths.items()
        }

    def record(self, kind: str, **fields: Any) -> None:
        self._keep("jsonl", self._records.record(kind, **fields))

    def log(self, launch: str, stream: str, text: str) -> None:
        self._keep("log", self._log.log(launch, stream, text))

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

    def __init__(
        self,
        files: RankFiles,
        launch: str,
        numbers: Sequence[int],
        cases: Sequence[str],
        hashes: bool,
        secrets: Secrets,
        role: str = "trial",
    ) -> None:
        """`numbers` are the places of `cases` in the plan. Only one rank on a node `hashes` the libraries."""
        self._files, self._launch, self._numbers, self._cases, self._hashes = files, launch, numbers, cases, hashes
        # Should its start record be lost, a control's planted damage must not pass for a trial's.
        self._label = {"launch": launch} if role == "trial" else {"launch": launch, "role": role}
        self._secrets = secrets
        self._started = time.monotonic()
        self._position: int | None = None
        self._phase = "start"
        self._outcomes: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._bytes = self._firings = 0
        self.wrong = False

    def on_event(self, event: dict[str, Any]) -> None:
        kind = event.pop("type")
        case = self._phase if self._position is None else self._cases[self._position]
        if kind == "begin":
            self._position = event["at"]
        elif kind == "phase":
            self._phase, self._position = event["name"], None
        elif kind == "done":
            self._done(case, event["word"], event["bytes"], event.get("detail"))
        elif kind == "finding":
            self.wrong = True
            self._files.record(kind, **self._label, case=case, **event)
        elif kind == "fired":
            self._firings += 1
            self._files.record(kind, launch=self._launch, case=case, number=self._firings, **event)
        elif kind == "verdict":
            self.wrong = self.wrong or not event["nonces_agree"]
            self._files.record(kind, **self._label, **event)
        elif kind == "software":
            libraries = {path: library_hash(path) if self._hashes else None for path in event.pop("libraries", ())}
            self._files.record(kind, launch=self._launch, libraries=libraries, **event)

    def _done(self, case: str, word: str, nbytes: int, detail: str | None) -> None:
        assert self._position is not None
        checked = word in ("pass", "wrong")
        self._outcomes[word, "" if checked else self._secrets(detail or "")].append(self._numbers[self._position])
        self._bytes += nbytes
        if checked and detail:
            self._files.record("digest", launch=self._launch, case=case, digest=detail)

    def skip(self, numbers: Sequence[int], reason: str) -> None:
        if numbers:
            self._outcomes["skipped", reason] += numbers

    @property
    def checked(self) -> list[list[int]]:
        return to_spans(sorted(number for word in ("pass", "wrong") for number in self._outcomes.get((word, ""), ())))

    def finish(self, ending: Ending, logs: dict[str, str]) -> None:
        """The end record comes last, so that whoever sees it has everything else."""
        logs = {stream: self._secrets(text) for stream, text in logs.items()}
        for stream, text in logs.items():
            if text:
                self._files.log(self._launch, stream, text)
        record: dict[str, Any] = {**self._label, "outcome": ending.outcome, "pass": []}
        for (word, reason), numbers in self._outcomes.items():
            if word in ("pass", "wrong"):
                record[word] = to_spans(numbers)
            else:
                record.setdefault(word, {})[reason] = to_spans(numbers)
        if ending.outcome != "finished":
            record |= {
                "phase": ending.phase,
                "message": self._secrets(ending.message),
                "stack": ending.stack,
                "raised": ending.raised,
            }
            if ending.position is not None:
                record["case"] = self._cases[ending.position]
        lines = {stream: text.count("\n") for stream, text in logs.items() if text}
        seconds = round(time.monotonic() - self._started, 3)
        self._files.record("end", **record, bytes=self._bytes, seconds=seconds, logs=lines)
