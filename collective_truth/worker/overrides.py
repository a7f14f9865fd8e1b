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
    OVERRIDES[canonical_name(name)] = delivering(name, function)


def delivering(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Some functions return their result, where torch's write it into an argument."""
    position = 1 if name == "gather" else 0

    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if result is not None and name != "send" and (returned := _tensors(result)):
            _deliver(returned, _tensors(args[position]))
        return result

    return call


def _tensors(value: Any) -> list[Any]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if hasattr(each, "data_ptr")]


def _deliver(returned: list[Any], outputs: list[Any]) -> None:
    """One tensor may stand for a list of them, end to end."""
    sizes = [output.numel() for output in outputs]
    if len(returned) == 1 and len(sizes) > 1 and returned[0].numel() == sum(sizes):
        returned = returned[0].reshape(-1).split(sizes)
    got, due = ([(each.numel(), each.dtype) for each in side] for side in (returned, outputs))
    if outputs and got != due:
        raise TypeError(
            f"the function returned {got}, and its output is {due}. Return the result, or write it in place"
        )
    for output, result in zip(outputs, returned, strict=False):
        if result.data_ptr() != output.data_ptr():
            output.copy_(result.reshape(output.shape))
