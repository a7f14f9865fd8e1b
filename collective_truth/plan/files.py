"""Plan files: finding one, and reading it into a request."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, product
from pathlib import Path

from collective_truth.errors import UsageError, require_known
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import Arm
from collective_truth.plan.request import (
    DEFAULT_REPEATS,
    MAX_ARMS,
    MAX_NPROC,
    MAX_REPEATS,
    Request,
    check_arm_name,
    parse_seconds,
)
from collective_truth.plan.spelling import check_variable, collective_names, dtype_names, parse_count
from collective_truth.plan.suites import suite_name
from collective_truth.plan.yaml_nodes import Node, read_yaml

MAX_VARIABLES = 256

_PLAN_KEYS = (
    *("name", "description", "backend", "device", "import", "nproc", "cold", "timeout", "seed", "repeats"),
    *("suite", "collectives", "dtypes", "counts", "cases", "env", "arms", "matrix"),
)
_ARM_KEYS = ("name", "description", "env", "matrix", "repeats", "init", "debug_log", "device_order", "unsafe")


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
