"""Users' own collectives, registered by a module given to --import."""

from collections.abc import Callable
from typing import Any

from collective_truth.errors import require_known
from collective_truth.plan.collectives import FUNCTIONS, function_name

OVERRIDES: dict[str, Callable[..., Any]] = {}


def canonical_name(name: str) -> str:
    return require_known("torch.distributed function", function_name(name), FUNCTIONS)


def override(name: str, function: Callable[..., Any]) -> None:
    """Test `function` in place of `torch.distributed.<name>`, whose arguments it must take.

    It may raise NotImplementedError, on every rank alike, for a call that it does not support.
    """
    OVERRIDES[canonical_name(name)] = function
