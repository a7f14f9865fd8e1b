"""Users' own collectives, registered by a module given to --import."""

from collections.abc import Callable
from functools import wraps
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
    OVERRIDES[canonical_name(name)] = delivering(function)


def delivering(function: Callable[..., Any]) -> Callable[..., Any]:
    """Some functions return their result, where torch's write it into their first argument."""

    @wraps(function, updated=())
    def call(output: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(output, *args, **kwargs)
        if result is not output and hasattr(result, "data_ptr") and hasattr(output, "data_ptr"):
            if (result.numel(), result.dtype) != (output.numel(), output.dtype):
                raise TypeError(
                    f"the function returned {result.numel()} elements of {result.dtype}, and its output "
                    f"has {output.numel()} of {output.dtype}. Return the result, or write it in place"
                )
            if result.data_ptr() != output.data_ptr():
                output.copy_(result.reshape(output.shape))
        return result

    return call
