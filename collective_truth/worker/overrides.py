"""Users' own collectives, registered by a module given to --import."""

from collections.abc import Callable
from typing import Any

from collective_truth.errors import require_known

OVERRIDES: dict[str, Callable[..., Any]] = {}


def canonical_name(name: str) -> str:
    from collective_truth.worker.signatures import FUNCTIONS, NEWER_NAMES

    older = {newer: older for older, newer in NEWER_NAMES.items()}
    return require_known("torch.distributed function", older.get(name, name), FUNCTIONS)


def override(name: str, function: Callable[..., Any]) -> None:
    """Test `function` in place of `torch.distributed.<name>`, whose arguments it must take.

    It may raise NotImplementedError, on every rank alike, for a call that it does not support.
    """
    OVERRIDES[canonical_name(name)] = function
