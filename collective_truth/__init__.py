"""Tells you whether a collective library silently corrupts data. docs/python.md describes this interface."""

import importlib

from collective_truth.version import __version__

TYPE_CHECKING = False  # under `python -m`, even `typing` would still be looked for in the working folder
if TYPE_CHECKING:
    from collective_truth.analysis.result import Finding
    from collective_truth.api import Check, CorruptionError, InconclusiveError, Result, load, run, stress
    from collective_truth.errors import UsageError
    from collective_truth.preflight import check
    from collective_truth.watcher.inside import watch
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
    "stress",
    "watch",
]

# Imported on first use: reading a run must not import torch, and --help must import almost nothing.
_HOMES = {"UsageError": "errors", "check": "preflight", "override": "worker.overrides", "watch": "watcher.inside"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)
