"""Plan files: finding one, and reading it as typed. Every scalar stays text, and every error names its place."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import TypeVar

import yaml

from collective_truth.errors import UsageError, require_known
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import C_ROUTE, DEFAULT_MEMORY, DEFAULT_ROUTE, MEMORY_KINDS, PROCESSES, Arm
from collective_truth.plan.multiply import library_path, needs_c_route
from collective_truth.plan.request import (
    DEFAULT_REPEATS,
    MAX_ARMS,
    MAX_NPROC,
    MAX_REPEATS,
    Request,
    check_arm_name,
    parse_seconds,
)
from collective_truth.plan.spelling import (
    SWITCH_WORDS,
    check_variable,
    collective_names,
    dtype_names,
    parse_count,
    require_straight_quotes,
)
from collective_truth.plan.suites import suite_name

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_ALIASES = 10_000

# In a list, 65,536 is two items. Commas with no space are let pass only where they cannot be grouping thousands.
_THOUSANDS = re.compile(r"(?<!\S)([1-9][0-9]{0,2}(,[0-9]{3})+|\S*[0-9],0[0-9]{2}(,\S*)?)(?!\S)")
_POWERS_OF_TWO = {str(2**power) for power in range(10)}
"""[64,128,256] is a list to anyone."""

_PASTED = {
    "\t": "YAML needs spaces, not tabs",
    "\xa0": "Replace the non-breaking spaces here or on the line above with plain ones",
    "\u201c": "Replace the curly quotes with straight ones",
    "```": "Remove the ``` lines",
    " *": "Put quotes around a value that starts with *",
}

T = TypeVar("T")
_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Node:
    def __init__(self, node: yaml.Node, file: str, merged: dict[int, dict[str, tuple["Node", "Node"]]]) -> None:
        self._node, self._file, self._merged = node, file, merged

    def error(self, cause: object) -> UsageError:
        mark = self._node.start_mark
        return UsageError(f"{self._file}:{mark.line + 1}:{mark.column + 1}: {cause}")

    def checked(self, check: Callable[[], T]) -> T:
        """Run `check`, adding this place to its complaint."""
        try:
            return check()
        except UsageError as complaint:
            raise self.error(complaint) from None

    @property
    def is_bare(self) -> bool:
        """A single value, with no quotes."""
        return isinstance(self._node, yaml.ScalarNode) and not self._node.style

    @property
    def is_empty(self) -> bool:
        return self.is_bare and self._node.value in ("", "~", "null")

    def text(self, what: str) -> str:
        if self.is_empty:
            raise self.error(f'{what} has no value. For empty text, write ""')
        if not isinstance(self._node, yaml.ScalarNode):
            raise self.error(f"{what} must be a single value. To pass brackets as text, quote them")
        return self.checked(lambda: require_straight_quotes(self._node.value))

    def parsed(self, what: str, parse: Callable[[str], T]) -> T:
        text = self.text(what)
        return self.checked(lambda: parse(text))

    def choice(self, what: str, known: Collection[str]) -> str:
        return self.parsed(what, lambda text: require_known(what, text, known))

    def flag(self, what: str) -> bool:
        text = self.text(what).lower()
        if (number := SWITCH_WORDS.get(text, text)) not in ("0", "1"):
            raise self.error(f"{what} must be true or false, not {text!r}")
        return number == "1"

    def number(self, what: str, least: int, most: int) -> int:
        text = self.text(what)
        if not re.fullmatch(r"[0-9]{1,20}", text) or not least <= int(text) <= most:
            raise self.error(f"{what} must be a whole number from {least} to {most}, not {text!r}")
        return int(text)

    def items(self, separators: str = ",") -> list["Node"]:
        """A list's items. Anything else is a list of itself, unless `separators` show that a list was meant."""
        if isinstance(self._node, yaml.SequenceNode):
            items = [Node(item, self._file, self._merged) for item in self._node.value]
            grouped = _THOUSANDS.search(self._as_spaced(items))
            if grouped and not _POWERS_OF_TWO.issuperset(grouped[0].split(",")):
                raise self.error(
                    f"the commas in {grouped[0]} could group thousands or separate items. "
                    "Write each number without commas, and put a space after each comma between items"
                )
            return items
        if self.is_bare and any(separator in self._node.value for separator in separators):
            raise self.error(
                f"{self._node.value!r} could be one value or several. Write a list as [a, b], or quote a single value"
            )
        return [self]

    @staticmethod
    def _as_spaced(items: list["Node"]) -> str:
        """The bare items, with a comma where just that was typed between two, and a space elsewhere."""
        words, end = [], None
        for node in (item._node for item in items if item.is_bare):
            words += ["," if node.start_mark.index - 1 == end else " ", node.value]
            end = node.end_mark.index
        return "".join(words)

    def mapping(self, what: str, known: Collection[str] | None = None) -> dict[str, "Node"]:
        entries = self._entries(what, 0)
        if known is not None:
            for key, _ in entries.values():
                key.choice("key", known)
        return {name: value for name, (_, value) in entries.items()}

    def _entries(self, what: str, depth: int) -> dict[str, tuple["Node", "Node"]]:
        if self.is_empty:
            return {}
        if not isinstance(self._node, yaml.MappingNode):
            raise self.error(f"{what} must be `name: value` pairs, with a space after each colon")
        if depth > MAX_DEPTH:
            raise self.error(f"merges (<<) are nested more than {MAX_DEPTH} deep")
        # Remembered, so that merges of merges cannot take exponential time.
        if id(self._node) not in self._merged:
            inherited: dict[str, tuple[Node, Node]] = {}
            own: dict[str, tuple[Node, Node]] = {}
            for pair in self._node.value:
                key, value = (Node(node, self._file, self._merged) for node in pair)
                name = key.text("a key")
                if name == "<<":
                    for base in value.items():
                        inherited = base._entries(what, depth + 1) | inherited
                elif name in own:
                    raise key.error(f"duplicate key {name!r}")
                else:
                    own[name] = (key, value)
            self._merged[id(self._node)] = inherited | own
        return self._merged[id(self._node)]


def read_yaml(path: Path, shown_as: str, what: str = "plan") -> Node:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{shown_as}: a {what} may be at most {MAX_BYTES} bytes")
        _check_limits(data, shown_as)
        root = yaml.compose(data, _Loader)
    except OSError as error:
        raise UsageError(f"cannot read {shown_as}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line, column = (error.problem_mark.line, error.problem_mark.column) if error.problem_mark else (0, 0)
        # A key that lacks its space is noticed only on the next line.
        place, near = f":{line + 1}:{column + 1}", b"".join(data.splitlines()[max(line - 1, 0) : line + 1])
        hint = "".join(f". {advice}" for mark, advice in _PASTED.items() if mark.encode() in near)
        raise UsageError(f"{shown_as}{place}: not valid YAML: {error.problem} {error.context or ''}{hint}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{shown_as}: not UTF-8 text: {' '.join(str(error).split())}") from None
    if root is None:
        raise UsageError(f"{shown_as}: the {what} is empty")
    return Node(root, shown_as, {})


def _check_limits(data: bytes, shown_as: str) -> None:
    depth = aliases = 0
    for event in yaml.parse(data, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MAX_DEPTH or aliases > MAX_ALIASES:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise UsageError(
                f"{shown_as}:{line}: a plan may nest at most {MAX_DEPTH} deep and use at most {MAX_ALIASES} aliases"
            )


MAX_VARIABLES = 256

_PLAN_KEYS = (
    *("name", "description", "backend", "device", "import", "nproc", "cold", "timeout", "seed", "repeats"),
    *("suite", "collectives", "dtypes", "counts", "cases", "env", "arms", "matrix"),
)
_ARM_KEYS = (
    *("name", "description", "env", "matrix", "repeats", "init", "debug_log", "device_order", "unsafe"),
    *("route", "library", "memory", "process"),
)


def bundled_plans() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    # A wheel carries the plans inside the package; a checkout has them beside it.
    folder = package / "arms" if (package / "arms").is_dir() else package.parent / "arms"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_plan(name: str) -> Path:
    """A file, or else a bundled plan: `gloo`, `gloo.yaml` or `arms/gloo.yaml`."""
    if Path(name).exists() and not Path(name).is_dir():
        return Path(name)
    bundled = bundled_plans()
    try:
        return bundled[require_known("bundled plan", name.removeprefix("arms/").removesuffix(".yaml"), bundled)]
    except UsageError as unknown:
        raise UsageError(f"no such file: {name}; and {unknown}") from None


def load_request(name: str | None, flags: Request) -> Request:
    """The plan called `name`, if any, with the flags laid over it."""
    request = flags
    if name is not None:
        planned, repeats = _read(find_plan(name), name)
        request = planned.overridden_by(flags)
        request = replace(request, arms=tuple(replace(arm, repeats=arm.repeats or repeats) for arm in request.arms))
    request.check()
    return request


def _read(path: Path, shown_as: str) -> tuple[Request, int]:
    root = read_yaml(path, shown_as)
    keys = root.mapping("a plan", _PLAN_KEYS)

    def each(key: str) -> list[Node]:
        if key in keys and not keys[key].items():
            raise keys[key].error(f"{key} is an empty list")
        return keys[key].items() if key in keys else []

    shared = _variables(keys.get("env"))
    listed = ((node, arm) for node in each("arms") for arm in _arms(node, shared))
    swept = ((node, arm) for node in each("matrix") for arm in _expand(Arm("", 0, shared), node))
    arms: dict[str, Arm] = {}
    for node, arm in chain(listed, swept):
        if arms.setdefault(arm.name, arm) is not arm:
            raise node.error(f"duplicate arm name {arm.name!r}")
        if len(arms) > MAX_ARMS:
            raise node.error(f"a plan may have at most {MAX_ARMS} arms")
    request = Request(
        name=keys["name"].text("name") if "name" in keys else path.stem,
        backends=tuple(node.text("backend") for node in each("backend")),
        device=keys["device"].text("device") if "device" in keys else None,
        imports=tuple(node.text("import") for node in each("import")),
        nproc=keys["nproc"].number("nproc", 1, MAX_NPROC) if "nproc" in keys else None,
        cold=keys["cold"].choice("cold", ("fork", "exec")) if "cold" in keys else None,
        timeout=keys["timeout"].parsed("timeout", parse_seconds) if "timeout" in keys else None,
        seed=keys["seed"].number("seed", 0, 2**64) if "seed" in keys else None,
        suite=suite_name([node.parsed("suite", suite_name) for node in each("suite")]),
        collectives=tuple(name for node in each("collectives") for name in node.parsed("collective", collective_names)),
        dtypes=tuple(name for node in each("dtypes") for name in node.parsed("dtype", dtype_names)),
        counts=tuple(node.parsed("count", parse_count) for node in each("counts")),
        cases=tuple(node.parsed("case", parse_case).id for node in each("cases")),
        arms=tuple(arms.values()) or (Arm("default", 0, shared),),
    )
    root.checked(request.check)
    return request, keys["repeats"].number("repeats", 1, MAX_REPEATS) if "repeats" in keys else DEFAULT_REPEATS


def _variables(node: Node | None) -> dict[str, str]:
    entries = node.mapping("env") if node else {}
    if node and len(entries) > MAX_VARIABLES:
        raise node.error(f"env may hold at most {MAX_VARIABLES} variables")
    for name, value in entries.items():
        if value.is_empty and ("=" in name or ":" in name):
            raise value.error(f"cannot read {name!r}. Write `NAME: value`, with a space after the colon")
        if value.is_empty:
            raise value.error(f'{name} has no value. Inside {{ }}, quote a value that has a comma: "1,0"')
    return {name: _value(name, value) for name, value in entries.items()}


def _value(variable: str, node: Node) -> str:
    return node.parsed(variable, partial(check_variable, variable, quoted=not node.is_bare))


def _arms(node: Node, shared: dict[str, str]) -> list[Arm]:
    keys = node.mapping("an arm", _ARM_KEYS)
    if "name" not in keys and "matrix" not in keys:
        raise node.error("an arm needs a name")
    arm = Arm(
        name=keys["name"].parsed("name", check_arm_name) if "name" in keys else "",
        repeats=keys["repeats"].number("repeats", 1, MAX_REPEATS) if "repeats" in keys else 0,
        env=shared | _variables(keys.get("env")),
        init=keys["init"].choice("init", ("eager", "lazy")) if "init" in keys else "eager",
        debug_log=keys["debug_log"].flag("debug_log") if "debug_log" in keys else True,
        device_order=(
            keys["device_order"].choice("device_order", ("normal", "reversed")) if "device_order" in keys else "normal"
        ),
        unsafe="unsafe" in keys and keys["unsafe"].flag("unsafe"),
        library=keys["library"].parsed("library", library_path) if "library" in keys else None,
        memory=keys["memory"].choice("memory", MEMORY_KINDS) if "memory" in keys else DEFAULT_MEMORY,
        process=keys["process"].choice("process", PROCESSES) if "process" in keys else None,
    )
    implied = C_ROUTE if needs_c_route(arm.library, arm.memory, arm.process) else None
    arm = replace(arm, route=keys["route"].text("route") if "route" in keys else implied or DEFAULT_ROUTE)
    if implied and arm.route != implied:
        raise keys["route"].error(
            f"a library, a kind of memory and one process for a node go with route {C_ROUTE} only"
        )
    return list(_expand(arm, keys["matrix"])) if "matrix" in keys else [arm]


def _expand(base: Arm, matrix: Node) -> Iterator[Arm]:
    """One arm for each combination. An axis written `A+B` gives both variables the same value."""
    axes = {axis: values.items(separators=",; ") for axis, values in matrix.mapping("matrix").items()}
    size = math.prod(len(values) for values in axes.values())
    if not axes or not 0 < size <= MAX_ARMS or len(axes) > MAX_VARIABLES:
        raise matrix.error(f"a matrix needs a value on every axis, and may give at most {MAX_ARMS} arms")
    for combination in product(*axes.values()):
        env, words = dict(base.env), [base.name] if base.name else []
        for axis, node in zip(axes, combination, strict=True):
            names = [name.strip() for name in axis.split("+")]
            env |= {name: _value(name, node) for name in names}
            # A named arm with one axis needs only the value to tell its arms apart.
            words.append(env[names[0]] if base.name and len(axes) == 1 else f"{names[0]}={env[names[0]]}")
        yield replace(base, name=matrix.checked(partial(check_arm_name, "-".join(words))), env=env)
