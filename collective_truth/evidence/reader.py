"""Reads run folders and bundles as streams of records, and lists everything about them that is not whole."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec

from collective_truth.errors import UsageError
from collective_truth.evidence.folder import HEADER, JOURNAL, LOG_HEADING, RANKS, RECEIVED, Detail
from collective_truth.evidence.sources import SEAL, Source, open_sources, seal_problems
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import Plan
from collective_truth.records.common import MAX_WORLD
from collective_truth.records.run import (
    FORMAT,
    Began,
    Digest,
    End,
    Fired,
    Found,
    Header,
    JournalRecord,
    Opened,
    RankRecord,
    Repeats,
    Software,
    Start,
    Streamed,
    Tally,
)

_ALWAYS_IN_DETAIL = 20_000
"""Findings. Format 1 wrote every one in full, and beyond this they are read as if it had not."""

_RANK_FILE = re.compile(rf"(?:{RANKS}|{RECEIVED})/([0-9]{{4,6}})\.(jsonl|log)")
_HEADING = re.compile(LOG_HEADING.format(launch=r"(\S+)", stream=r"(\S+)"))
_ONCE = {Start: "start", Software: "software", Streamed: "streamed", Tally: "verdict", End: "end"}
_decode_record = msgspec.json.Decoder(RankRecord | JournalRecord).decode
_KNOWN_TYPES = {kind.__struct_config__.tag for kind in get_args(RankRecord | JournalRecord)}

Entry = TypeVar("Entry", bound=JournalRecord)


class _Envelope(msgspec.Struct):
    """What can be read of a later release's header or record."""

    format: int = 0
    type: str = ""


@dataclass(slots=True)
class RankLaunch:
    """What one rank recorded of one set of processes."""

    start: Start | None = None
    software: Software | None = None
    streamed: Streamed | None = None
    verdict: Tally | None = None
    end: End | None = None
    findings: list[Found] = field(default_factory=list)
    repeats: list[Repeats] = field(default_factory=list)
    fired: list[Fired] = field(default_factory=list)
    digests: list[Digest] = field(default_factory=list)
    logs: dict[str, str] = field(default_factory=dict)


@dataclass
class Evidence:
    path: Path
    header: Header
    sealed: bool = False
    journal: list[JournalRecord] = field(default_factory=list)
    launches: dict[str, dict[int, RankLaunch]] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    """What the harness itself set on rank 0."""
    problems: list[str] = field(default_factory=list)
    findings_read: int = 0

    @property
    def plan(self) -> Plan:
        return self.header.plan

    def entries(self, kind: type[Entry]) -> list[Entry]:
        return [record for record in self.journal if isinstance(record, kind)]

    def part(self, launch: str, rank: int) -> RankLaunch:
        ranks = self.launches.setdefault(launch, {})
        return ranks.get(rank) or ranks.setdefault(rank, RankLaunch())


def read_header(source: Source) -> Header:
    try:
        content = source.read(HEADER)
        if (format := msgspec.json.decode(content, type=_Envelope).format) > FORMAT:
            raise UsageError(f"it has format {format}, and this release reads up to {FORMAT}. Upgrade")
        header = msgspec.json.decode(content, type=Header)
        plan = header.plan
        has_work = plan.arms and (plan.cases or header.watch) and min(arm.repeats for arm in plan.arms) > 0
        if not (has_work and 0 < plan.nproc <= MAX_WORLD):
            raise UsageError("it plans nothing")
        for case in plan.cases:
            parse_case(case)
    except (msgspec.MsgspecError, ValueError, RecursionError, UsageError) as error:
        raise UsageError(f"cannot read {source.path / HEADER}: {error}") from None
    return header


def read_runs(paths: Sequence[Path]) -> list[Evidence]:
    """One entry for each distinct run. Folders of the same run, such as its nodes', are merged."""
    groups: dict[str, list[tuple[Source, Header]]] = defaultdict(list)
    for source in (source for path in paths for source in open_sources(path)):
        header = read_header(source)
        groups[header.run].append((source, header))
    return [_merge(group) for group in groups.values()]


def _merge(group: list[tuple[Source, Header]]) -> Evidence:
    group.sort(key=lambda entry: JOURNAL not in entry[0].names)
    first, header = group[0]
    evidence, plan = Evidence(first.path, header, sealed=SEAL in first.names), header.plan
    files: dict[tuple[int, str], list[tuple[Source, str]]] = defaultdict(list)
    for source, own in group:
        evidence.problems += seal_problems(source)
        if (own.plan.cases, own.plan.seed, own.plan.nproc) != (plan.cases, plan.seed, plan.nproc):
            evidence.problems.append(f"{source.path / HEADER} differs from {first.path / HEADER}")
        for name in source.names:
            if match := _RANK_FILE.fullmatch(name):
                files[int(match[1]), match[2]].append((source, name))
    journals = [(source, JOURNAL) for source, _ in group if JOURNAL in source.names]
    for record, name in _records(journals, evidence.problems):
        if isinstance(record, JournalRecord):
            evidence.journal.append(record)
        else:
            evidence.problems.append(_misplaced(name, record))
    for (rank, suffix), copies in sorted(files.items()):
        (_read_rank if suffix == "jsonl" else _read_logs)(evidence, rank, copies)
    return evidence


def _records(copies: list[tuple[Source, str]], problems: list[str]) -> Iterator[tuple[RankRecord | JournalRecord, str]]:
    """Each record once, with its file. Copies of a file may overlap; within one file nothing may repeat."""
    seen: set[int] = set()
    for source, name in copies:
        here: set[int] = set()
        torn: dict[int, bytes] = {}
        for number, line in enumerate(source.lines(name), 1):
            try:
                record = _decode_record(line)
            except (msgspec.MsgspecError, ValueError, RecursionError):
                if line.strip() and not _is_of_a_later_release(line):
                    torn[number] = line
                continue
            if torn:
                problems += _damaged(name, [at for at, stump in torn.items() if not _made_good(stump, line, record)])
                torn.clear()
            if (key := hash(line)) in here:
                problems.append(f"{name}:{number} is a duplicated record")
            elif key not in seen:
                yield record, name
            here.add(key)
        problems += _damaged(name, list(torn))
        seen = seen | here if seen else here


def _is_of_a_later_release(line: bytes) -> bool:
    try:
        kind = msgspec.json.decode(line, type=_Envelope).type
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return False
    return bool(kind) and kind not in _KNOWN_TYPES


def _damaged(name: str, numbers: list[int]) -> list[str]:
    return [f"{name}:{number} is truncated or damaged" for number in numbers[:1]]


def _misplaced(name: str, record: RankRecord | JournalRecord) -> str:
    return f"{name} holds a {record.__struct_config__.tag} record, which does not belong there"


def _made_good(stump: bytes, next_line: bytes, next_record: RankRecord | JournalRecord) -> bool:
    """A kill may cut a line short. Resuming copies it again, or redoes what it belonged to, but no finding."""
    resumed = isinstance(next_record, Opened | Began) and next_record.session > 0
    of_a_trial = re.search(rb'"(finding|repeats)"', stump) and not re.search(rb'"role":"(control|stage)"', stump)
    return next_line.startswith(stump) or (resumed and not of_a_trial)


def _read_rank(evidence: Evidence, rank: int, copies: list[tuple[Source, str]]) -> None:
    opened, detail = False, Detail()
    for record, name in _records(copies, evidence.problems):
        if isinstance(record, Found):
            part = evidence.part(record.launch, rank)
            evidence.findings_read += 1
            kept = detail.keeps(part.start.arm if part.start else "", record) or record.role
            part.findings.append(record if kept or evidence.findings_read <= _ALWAYS_IN_DETAIL else _brief(record))
        elif isinstance(record, Opened):
            opened = True
            if (record.run, record.rank) != (evidence.header.run, rank) or rank >= evidence.plan.nproc:
                # Read on: it may be this line alone that is damaged, and a wrong result below it must still count.
                evidence.problems.append(f"{name} belongs to another rank or run")
            if rank == 0:
                evidence.variables = record.variables
        elif isinstance(record, JournalRecord):
            evidence.problems.append(_misplaced(name, record))
        elif isinstance(record, Repeats):
            evidence.part(record.launch, rank).repeats.append(record)
        elif isinstance(record, Fired):
            evidence.part(record.launch, rank).fired.append(
                Fired(fault=_shared(record.fault), case=_shared(record.case))
            )
        elif isinstance(record, Digest):
            evidence.part(record.launch, rank).digests.append(record)
        elif getattr(part := evidence.part(record.launch, rank), kind := _ONCE[type(record)]) is None:
            setattr(part, kind, record)
        else:
            evidence.problems.append(f"{name} has two different {kind} records for launch {record.launch}")
    if not opened:
        evidence.problems.append(f"rank {rank}'s records do not say whose they are")


@lru_cache(maxsize=1 << 16)
def _shared(value: Any) -> Any:
    """One object for all that are equal, as a million records repeat a few thousand values."""
    return value


def _brief(found: Found) -> Found:
    kinds, sources, case = _shared(found.kinds), _shared(found.sources), _shared(found.case)
    return Found(kinds=kinds, summary="", wrong=_shared(found.wrong), sources=sources, case=case, place=found.place)


def _read_logs(evidence: Evidence, rank: int, copies: list[tuple[Source, str]]) -> None:
    for source, name in copies:
        _, *sections = _HEADING.split(source.read(name).decode(errors="replace"))
        for launch, stream, text in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
            logs = evidence.part(launch, rank).logs
            logs[stream] = max(text, logs.get(stream, ""), key=len)
