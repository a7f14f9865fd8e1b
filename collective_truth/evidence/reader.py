"""Reads run folders and bundles into records, and lists everything about them that is not whole."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from collective_truth.errors import UsageError
from collective_truth.evidence import schema
from collective_truth.evidence.folder import FORMAT, HEADER, JOURNAL, LOG_HEADING, RANKS, RECEIVED, Record
from collective_truth.evidence.seal import SEAL, seal_problems
from collective_truth.evidence.sources import Source, open_source
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import Plan

MAX_WORLD = 1 << 17

_RANK_FILE = re.compile(rf"(?:{RANKS}|{RECEIVED})/([0-9]{{4,6}})\.(jsonl|log)")
_HEADING = re.compile(LOG_HEADING.format(launch=r"(\S+)", stream=r"(\S+)"))
_ONCE = ("start", "software", "verdict", "end")


@dataclass(slots=True)
class RankLaunch:
    """What one rank recorded of one set of processes."""

    start: Record | None = None
    software: Record | None = None
    verdict: Record | None = None
    end: Record | None = None
    finding: list[Record] = field(default_factory=list)
    fired: list[Record] = field(default_factory=list)
    digest: list[Record] = field(default_factory=list)
    logs: dict[str, str] = field(default_factory=dict)


@dataclass
class Evidence:
    path: Path
    header: Record
    plan: Plan
    sealed: bool = False
    journal: list[Record] = field(default_factory=list)
    launches: dict[str, dict[int, RankLaunch]] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    """What the harness itself set on rank 0."""
    problems: list[str] = field(default_factory=list)

    def entries(self, kind: str) -> list[Record]:
        return [record for record in self.journal if record["type"] == kind]

    def part(self, launch: str, rank: int) -> RankLaunch:
        ranks = self.launches.setdefault(launch, {})
        return ranks.get(rank) or ranks.setdefault(rank, RankLaunch())


def read_header(source: Source) -> tuple[Record, Plan]:
    place = source.path / HEADER
    try:
        header = json.loads(source.read(HEADER))
        if isinstance(header, dict) and isinstance(header.get("format"), int) and header["format"] > FORMAT:
            raise UsageError(f"it has format {header['format']}, and this release reads up to {FORMAT}. Upgrade")
        if not schema.fits(header, schema.HEADER):
            raise ValueError("a field is missing or of the wrong type")
        plan = Plan.from_json(header["plan"])
        if not (plan.arms and plan.cases and 0 < plan.nproc <= MAX_WORLD and min(a.repeats for a in plan.arms) > 0):
            raise ValueError("it plans nothing")
        for case in plan.cases:
            parse_case(case)
    except (ValueError, TypeError, RecursionError, UsageError) as error:
        raise UsageError(f"cannot read {place}: {error}") from None
    return header, plan


def read_runs(paths: Sequence[Path]) -> list[Evidence]:
    """One entry for each distinct run. Folders of the same run, such as its nodes', are merged."""
    groups: dict[str, list[tuple[Source, Record, Plan]]] = defaultdict(list)
    for source in map(open_source, paths):
        header, plan = read_header(source)
        groups[header["run"]].append((source, header, plan))
    return [_merge(group) for group in groups.values()]


def _merge(group: list[tuple[Source, Record, Plan]]) -> Evidence:
    group.sort(key=lambda entry: JOURNAL not in entry[0].names)
    first, header, plan = group[0]
    evidence = Evidence(first.path, header, plan, sealed=SEAL in first.names)
    files: dict[tuple[int, str], list[tuple[Source, str]]] = defaultdict(list)
    for source, _, own_plan in group:
        evidence.problems += seal_problems(source)
        if (own_plan.cases, own_plan.seed, own_plan.nproc) != (plan.cases, plan.seed, plan.nproc):
            evidence.problems.append(f"{source.path / HEADER} differs from {first.path / HEADER}")
        for name in source.names:
            if match := _RANK_FILE.fullmatch(name):
                files[int(match[1]), match[2]].append((source, name))
    journals = [(source, JOURNAL) for source, *_ in group if JOURNAL in source.names]
    evidence.journal = [record for record, _ in _records(journals, evidence.problems)]
    for (rank, suffix), copies in sorted(files.items()):
        (_read_rank if suffix == "jsonl" else _read_logs)(evidence, rank, copies)
    return evidence


def _records(copies: list[tuple[Source, str]], problems: list[str]) -> Iterator[tuple[Record, str]]:
    """Each record once, with its file. Copies of a file may overlap; within one file nothing may repeat."""
    seen: set[bytes] = set()
    for source, name in copies:
        here: set[bytes] = set()
        torn: dict[int, bytes] = {}
        for number, line in enumerate(source.read(name).split(b"\n"), 1):
            if not line.strip():
                continue
            if (record := _parse(line)) is None:
                torn[number] = line
                continue
            if torn:
                problems += _damaged(name, [at for at, stump in torn.items() if not _made_good(stump, line, record)])
                torn.clear()
            if line in here:
                problems.append(f"{name}:{number} is a duplicated record")
            elif line not in seen:
                yield record, name
            here.add(line)
        problems += _damaged(name, list(torn))
        seen |= here


def _damaged(name: str, numbers: list[int]) -> list[str]:
    return [f"{name}:{number} is truncated or damaged" for number in numbers[:1]]


def _made_good(stump: bytes, next_line: bytes, next_record: Record) -> bool:
    """A kill may cut a line short. Resuming copies it again, or redoes what it belonged to, but no finding."""
    resumed = next_record["type"] in ("opened", "session") and next_record["session"] > 0
    of_a_trial = b'"finding"' in stump and not re.search(rb'"role":"(control|stage)"', stump)
    return next_line.startswith(stump) or (resumed and not of_a_trial)


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
        return record if schema.fits(record, schema.RECORDS[record["type"]]) else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _read_rank(evidence: Evidence, rank: int, copies: list[tuple[Source, str]]) -> None:
    opened = False
    for record, name in _records(copies, evidence.problems):
        kind = record["type"]
        if kind == "opened":
            opened = True
            if (record["run"], record["rank"]) != (evidence.header["run"], rank) or rank >= evidence.plan.nproc:
                # Read on: it may be this line alone that is damaged, and a wrong result below it must still count.
                evidence.problems.append(f"{name} belongs to another rank or run")
            if rank == 0:
                evidence.variables = record["variables"]
        elif kind not in RankLaunch.__slots__:
            evidence.problems.append(f"{name} holds a {kind} record, which does not belong there")
        elif kind not in _ONCE:
            getattr(evidence.part(record["launch"], rank), kind).append(record)
        elif getattr(part := evidence.part(record["launch"], rank), kind) is None:
            setattr(part, kind, record)
        else:
            evidence.problems.append(f"{name} has two different {kind} records for launch {record['launch']}")
    if not opened:
        evidence.problems.append(f"rank {rank}'s records do not say whose they are")


def _read_logs(evidence: Evidence, rank: int, copies: list[tuple[Source, str]]) -> None:
    for source, name in copies:
        _, *sections = _HEADING.split(source.read(name).decode(errors="replace"))
        for launch, stream, text in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
            logs = evidence.part(launch, rank).logs
            logs[stream] = max(text, logs.get(stream, ""), key=len)
