"""What somebody else's log proves: a library's debug log, the output of nccl-tests or rccl-tests, or both at once."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Literal

from collective_truth.analysis.words import some
from collective_truth.backends.base import Observed, Tuning
from collective_truth.backends.flagcx import read_flagcx_log
from collective_truth.backends.log_text import plain_text
from collective_truth.backends.rccl_paths import DDA
from collective_truth.errors import UsageError
from collective_truth.inspect.excerpt import has_debug_lines, read_excerpt
from collective_truth.inspect.mismatches import Mismatch, find_mismatches
from collective_truth.inspect.perf_rows import PerfRun
from collective_truth.inspect.perf_tests import read_perf_tests
from collective_truth.inspect.traffic import NEVER_UNPICKLED

Verdict = Literal["clean", "corrupt", "inconclusive"]


@dataclass(frozen=True)
class Inspection:
    observed: Observed
    runs: tuple[PerfRun, ...]
    verdict: Verdict | None
    """None for a debug log alone, which says nothing about the data."""
    reasons: tuple[str, ...]
    wrong_sizes: tuple[int, ...]
    """In bytes."""
    mismatches: tuple[Mismatch, ...] = ()


def inspect_text(text: str) -> Inspection | None:
    """None if `text` is no kind of log that is known here."""
    text = plain_text(text)
    observed, runs = read_excerpt(text), tuple(read_perf_tests(text))
    mismatches = find_mismatches(text)
    if not runs:
        if not has_debug_lines(text):
            _refuse_a_dump(text)
        if not has_debug_lines(text) and not (observed.version or observed.transports or observed.ignored):
            return None
        return Inspection(observed, runs, None, _about_debug_log(text, observed), (), mismatches)

    wrong = _numbered(runs, [_corruption(run) for run in runs])
    doubts = _numbered(runs, [None if _corruption(run) else _doubt(run) for run in runs])
    verdict: Verdict = "corrupt" if wrong else "inconclusive" if doubts else "clean"
    checked = sum(row.checked and row.size > 0 for run in runs for row in run.rows)
    return Inspection(
        observed=replace(observed, tuning=tuple(sorted({*observed.tuning, *_tuning(runs)}))),
        runs=runs,
        verdict=verdict,
        reasons=wrong + doubts or (f"no wrong elements in {_plural(checked, 'checked row')}",),
        wrong_sizes=tuple(sorted({row.size for run in runs for row in run.rows if row.wrong})),
        mismatches=mismatches,
    )


def _refuse_a_dump(text: str) -> None:
    """A flight recorder's dump lists a job's calls, and says nothing about the data or the library's set-up."""
    if "profiling_name" not in text and "pg_config" not in text:
        return
    advice = "To make the job's calls again with every result checked: collective-truth stress --like FILE"
    if text.lstrip("\ufeff \r\n\t").startswith("{"):
        raise UsageError(f"this is a flight recorder's dump, which holds no results to judge. {advice}")
    if text.startswith("\ufffd"):  # a pickle's first byte is not UTF-8
        raise UsageError(f"this is a flight recorder's dump as a pickle, {NEVER_UNPICKLED}. {advice}")


def _tuning(runs: Sequence[PerfRun]) -> Iterator[Tuning]:
    for run in runs:
        collective = (run.program or "").removesuffix("_perf").title().replace("_", "")
        yield from (Tuning(collective, row.size, *row.choice) for row in run.rows if row.choice)


def _corruption(run: PerfRun) -> str | None:
    if wrong := [row for row in run.rows if row.wrong]:
        worst = max(row.wrong_elements or 0 for row in wrong)
        extent = f", up to {worst:g} in one call" if worst else ""
        return f"wrong elements in {len(wrong)} of {_plural(len(run.rows), 'row')}{extent}"
    if run.failed_checks:
        return f"the summary counts {_plural(run.failed_checks, 'failed check')}, in rows that the log does not show"
    return None


def _doubt(run: PerfRun) -> str | None:
    """Why the run's "OK" is no evidence. These programs print it even when they checked nothing."""
    if run.abort:
        return f"aborted: {run.abort}"
    if run.validation is False:
        return "validation was off, so nothing was checked; run again with -c 1"
    if not run.rows:
        return "there are no data rows"
    if run.unreadable_rows:
        return f"{_plural(run.unreadable_rows, 'row')} cut short or garbled"
    if not any(row.checked and row.size > 0 for row in run.rows):
        return "no row that holds data was validated; run again with -c 1 and larger sizes"
    if run.failed_checks is None:
        return "nothing shows that the run reached its end"
    if run.ranks == 1 and run.counts_all_ranks:
        return "there was only one rank, so nothing was communicated"
    if run.ranks == 1:
        return "only one rank is listed, and nothing shows that there were more"
    if not run.ranks and not run.moved_data:
        return "nothing shows that there was more than one rank"
    return None


def _numbered(runs: Sequence[PerfRun], reasons: Sequence[str | None]) -> tuple[str, ...]:
    return tuple(
        f"run {number} of {len(runs)}: {reason}" if len(runs) > 1 else reason
        for number, reason in enumerate(reasons, start=1)
        if reason
    )


def _about_debug_log(text: str, observed: Observed) -> tuple[str, ...]:
    reasons = ["a debug log shows how the library was set up, not whether the data was right"]
    if observed.library is None:
        reasons.append("NCCL and RCCL write such lines alike, and none of these tells which it was")
    if observed.library == "FlagCX" and read_flagcx_log(text).library is None:
        reasons.append("the log does not show that FlagCX initialised")
    if observed.dda_set_up and all(choice.algorithm != DDA for choice in observed.tuning):
        reasons.append("RCCL set up DDA, whose calls show only with COLL in NCCL_DEBUG_SUBSYS, and not before 2.30.7")
    if "Abort COMPLETE" in text and "Init COMPLETE" not in text:
        reasons.append("a communicator was aborted, and none is seen to complete its initialisation")
    return tuple(reasons)


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


_MAX_LINES = 20


def as_json(inspection: Inspection) -> str:
    observed = {key: None if value == () else value for key, value in asdict(inspection.observed).items()}
    runs = [
        {
            "program": run.program,
            "ranks": run.ranks,
            "validation": run.validation,
            "rows": len(run.rows),
            "failed_checks": run.failed_checks,
            "abort": run.abort,
        }
        for run in inspection.runs
    ]
    judged = {"verdict": inspection.verdict, "reasons": inspection.reasons, "wrong_sizes": inspection.wrong_sizes}
    mismatches = [asdict(mismatch) for mismatch in inspection.mismatches]
    return json.dumps({**observed, **judged, "mismatches": mismatches, "runs": runs}, indent=2)


def as_text(inspection: Inspection) -> str:
    observed = inspection.observed
    name = observed.library or ("NCCL or RCCL" if observed.version or not inspection.runs else None)
    library = " ".join(filter(None, (name, observed.version, observed.build and f"({observed.build})")))
    sections = {
        "library": [library or "not in the log"],
        "runner": [", ".join(observed.runners)],
        "underneath": [observed.inner or ""],
        "channels": ["not in the log" if observed.channels is None else f"{observed.channels} built"],
        "transports": [", ".join(observed.transports) or "not in the log"],
        "used": _choices(observed.tuning),
        "ignored": [", ".join(observed.ignored)],
        "warnings": list(observed.warnings),
        "mismatch": [line for mismatch in inspection.mismatches for line in _mismatch_lines(mismatch)],
        "verdict": [inspection.verdict or "none", *inspection.reasons],
        "wrong sizes": [f"{', '.join(map(str, inspection.wrong_sizes))} bytes" if inspection.wrong_sizes else ""],
    }
    return "\n".join(
        f"{label if index == 0 else '':<13}{line}"
        for label, lines in sections.items()
        for index, line in enumerate(_shortened(lines))
        if line
    )


def _choices(tuning: tuple[Tuning, ...]) -> list[str]:
    """One line for each way that messages were sent, with the range of their sizes."""
    sizes: defaultdict[str, list[int]] = defaultdict(list)
    for choice in tuning:
        way = " ".join(filter(None, (choice.collective, choice.algorithm, choice.protocol)))
        channels = f" on {choice.channels} channel{'s' if choice.channels > 1 else ''}" if choice.channels else ""
        sizes[way + channels].append(choice.size)
    return [f"{way}: {_size_range(seen)}" for way, seen in sizes.items()]


def _size_range(sizes: list[int]) -> str:
    known = [size for size in sizes if size]
    if not known:
        return "sizes not in the log"
    return f"{min(known)} to {max(known)} bytes" if max(known) > min(known) else f"{known[0]} bytes"


def _mismatch_lines(mismatch: Mismatch) -> Iterator[str]:
    yield f"at opCount {mismatch.op_count} of a communicator of {mismatch.ranks} ranks, the calls differ:"
    for call, callers in mismatch.calls.items():
        yield f"  {some(callers)}: {call}"


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _MAX_LINES:
        return lines
    return [*lines[:_MAX_LINES], f"and {len(lines) - _MAX_LINES} more; see --format json"]
