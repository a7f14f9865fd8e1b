"""Tells you whether a collective library silently corrupts data. docs/python.md describes this interface."""

import importlib
from typing import TYPE_CHECKING, Any

from collective_truth.errors import CorruptionError, InconclusiveError, UsageError
from collective_truth.version import __version__

if TYPE_CHECKING:
    from collective_truth.analysis.result import Finding, Result
    from collective_truth.analysis.verdict import load
    from collective_truth.api import run
    from collective_truth.preflight import Check, check
    from collective_truth.worker.overrides import override

__all__ = [
    "Check",
    "CorruptionError",
    "Finding",
    "InconclusiveError",
    "Result",
    "UsageError",
    "__version__",
    "check",
    "load",
    "override",
    "run",
]

# Imported on first use: reading a run must not import torch, and --help must import almost nothing.
_HOMES = {
    "Check": "preflight",
    "check": "preflight",
    "Finding": "analysis.result",
    "Result": "analysis.result",
    "load": "analysis.verdict",
    "override": "worker.overrides",
    "run": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
