"""A route's calls as a script's text. Each is got by making the route's own call on stand-ins that write it down."""

import ast
import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from collective_truth.backends.c_api import NCCL_API, OPS
from collective_truth.plan.cases import DEVICE_SCALAR, Case
from collective_truth.plan.collectives import Call
from collective_truth.plan.dtypes import PREMUL_SCALE
from collective_truth.plan.model import C_ROUTE, DEFAULT_ROUTE
from collective_truth.routes import route_for


class Text:
    """Stands for a module, a tensor or a group."""

    def __init__(self, text: str, calls: list["Text"] | None = None) -> None:
        self._text, self._calls = text, [] if calls is None else calls

    def __repr__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> "Text":
        return Text(f"{self._text}.{name}", self._calls)

    def __getitem__(self, part: slice) -> "Text":
        return Text(f"{self._text}[{part.start}:{'' if part.stop is None else part.stop}]")

    def __call__(self, *args: Any, **kwargs: Any) -> "Text":
        arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        self._calls.append(call := Text(f"{self._text}({', '.join(arguments)})", self._calls))
        return call

    def __iter__(self) -> Iterator["Text"]:
        self._text = f"for work in {self._text}: work.wait()"
        return iter(())


def can_spell(route: str) -> bool:
    return route in (DEFAULT_ROUTE, C_ROUTE) or hasattr(route_for(route), "recipe")


def spell(route: str, group: Sequence[tuple[Case, Call]], blocking: bool = True) -> list[str]:
    """One rank's lines for one call, or for a group of them. The communicator is the name of a group, or None."""
    if not group:
        return []
    if route == DEFAULT_ROUTE:
        return _classic(*group[0], blocking)
    name = group[0][1].communicator or ("everyone" if route == C_ROUTE else "dist.group.WORLD")
    if route == C_ROUTE:
        return [f"enqueue({', '.join([name, *(text for case, call in group for text in _invocations(case, call))])})"]
    named, maker = [(case, call._replace(communicator=Text(name))) for case, call in group], route_for(route)
    recipe: partial[Any] = maker.recipe_together(named) if named[1:] else maker.recipe(*named[0], blocking)  # type: ignore[attr-defined]
    arguments = (Text(each.__name__) if inspect.isfunction(each) else each for each in recipe.args)
    return [repr(Text(recipe.func.__name__)(*arguments, **recipe.keywords))]


def _classic(case: Case, call: Call, blocking: bool) -> list[str]:
    op = f"_make_nccl_premul_sum({PREMUL_SCALE}.0)" if case.op == "premul_sum" else f"ReduceOp.{str(case.op).upper()}"
    options: dict[str, object] = {} if blocking else {"async_op": True}
    options |= {"op": Text(f"dist.{op}")} if case.op else {}
    options |= {"group": Text(call.communicator)} if call.communicator else {}
    calls: list[Text] = []
    case.row.call(Text("dist", calls), call, **options)
    return [repr(call) for call in calls if not repr(call).startswith("dist.P2POp")]


def _invocations(case: Case, call: Call) -> Iterator[str]:
    from collective_truth.routes.c import invocations

    dtype, op = NCCL_API.types.index(case.dtype), [OPS[case.op]] if case.op in OPS else []
    if case.op == "premul_sum":
        scalar = f"torch.{case.dtype}, {dtype}, on_device={case.via == DEVICE_SCALAR}"
        op = [Text(f"premultiplied({call.communicator or 'everyone'}, {scalar})")]  # type: ignore[list-item]
    for function, buffers, elements, peer in invocations(case, call):
        yield repr((function, *buffers, elements, dtype, *op, *([] if peer is None else [peer])))


def prelude(route: str) -> str:
    """The public functions of a route's file, and what they import."""
    if route in (DEFAULT_ROUTE, C_ROUTE):
        return ""
    source = inspect.getsource(inspect.getmodule(route_for(route)))  # type: ignore[arg-type]
    lines, imports, functions = source.splitlines(), [], []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom) and "collective_truth" not in (text := ast.unparse(node)):
            imports.append(text)
        elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            functions.append("\n".join(lines[first - 1 : node.end_lineno]))
    return "\n\n\n".join(["\n".join(imports), *functions])
