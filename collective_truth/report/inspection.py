"""An inspected log, as text and as JSON."""

import json
from collections import defaultdict
from dataclasses import asdict

from collective_truth.analysis.inspection import Inspection
from collective_truth.backends.observed import Tuning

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
    return json.dumps({**observed, **judged, "runs": runs}, indent=2)


def as_text(inspection: Inspection) -> str:
    observed = inspection.observed
    library = " ".join(filter(None, (observed.library, observed.version, observed.build and f"({observed.build})")))
    sections = {
        "library": [library or "not in the log"],
        "runner": [", ".join(observed.runners)],
        "underneath": [observed.inner or ""],
        "channels": ["not in the log" if observed.channels is None else f"{observed.channels} built"],
        "transports": [", ".join(observed.transports) or "not in the log"],
        "used": _choices(observed.tuning),
        "ignored": [", ".join(observed.ignored)],
        "warnings": list(observed.warnings),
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
        channels = f" on {choice.channels} channel{'s' * (choice.channels > 1)}" if choice.channels else ""
        sizes[way + channels].append(choice.size)
    return [
        f"{way}: {min(seen)}{f' to {max(seen)}' if max(seen) > min(seen) else ''} bytes" for way, seen in sizes.items()
    ]


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _MAX_LINES:
        return lines
    return [*lines[:_MAX_LINES], f"and {len(lines) - _MAX_LINES} more; see --format json"]
