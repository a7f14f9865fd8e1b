"""A result as pandas frames."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import pandas as pd

from collective_truth.analysis.result import OUTCOMES, Result
from collective_truth.analysis.summaries import case_outcomes
from collective_truth.errors import require_known
from collective_truth.plan.cases import parse_case

_FINDING = ["arm", "trial", "rank", "case", "collective", "kind", "kinds", "wrong", "summary"]


def _arms(result: Result) -> list[dict[str, Any]]:
    return [
        {
            "arm": arm.name,
            "trials": arm.ran,
            **{outcome: arm.counts[outcome] for outcome in (*OUTCOMES, "empty", "missing")},
            "bound": arm.bound,
            "channels": arm.observed.channels,
            "transports": "+".join(arm.observed.transports),
            "asked": arm.arm.asked,
        }
        for arm in result.arms
    ]


def _trials(result: Result) -> list[dict[str, Any]]:
    return [
        {"arm": t.arm, "trial": t.number, "outcome": t.outcome, "bytes": t.nbytes, "seconds": t.seconds}
        for t in result.trials
    ]


def _cases(result: Result) -> list[dict[str, Any]]:
    return [{"case": case, **asdict(parse_case(case)), "outcome": word} for case, word in case_outcomes(result).items()]


_TABLES: dict[str, Callable[[Result], pd.DataFrame]] = {
    "arms": lambda result: pd.DataFrame(_arms(result)),
    "trials": lambda result: pd.DataFrame(_trials(result), columns=["arm", "trial", "outcome", "bytes", "seconds"]),
    "findings": lambda result: pd.DataFrame(
        [[getattr(finding, name) for name in _FINDING] for finding in result.findings], columns=_FINDING
    ),
    "cases": lambda result: pd.DataFrame(_cases(result)),
}


def frame(result: Result, table: str) -> pd.DataFrame:
    return _TABLES[require_known("table", table, _TABLES)](result)
