"""Routes, libraries and kinds of memory multiply the arms."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import PurePath
from typing import Any

from collective_truth.errors import UsageError, require_known
from collective_truth.plan.model import C_ROUTE, DEFAULT_MEMORY, MEMORY_KINDS, PER_NODE, PROCESSES, Arm
from collective_truth.plan.spelling import names_in, texts


def library_path(text: str) -> str:
    """Absolute, so that the loader never looks for it elsewhere."""
    if not text.strip():
        raise UsageError("the library's name is empty")
    path = os.path.abspath(os.path.expanduser(text))
    if not os.path.isfile(path):
        raise UsageError(f"the library {text} is {'a folder, not a file' if os.path.isdir(path) else 'missing'}")
    return path


def ways_asked(routes: object, libraries: object, memories: object, process: str | None) -> dict[str, Any]:
    """As typed in flags or given from Python -> the fields of a Request."""
    return {
        "routes": tuple(dict.fromkeys(names_in(routes))),
        "libraries": tuple(dict.fromkeys(map(library_path, texts(libraries)))),
        "memories": tuple(dict.fromkeys(require_known("memory", kind, MEMORY_KINDS) for kind in names_in(memories))),
        "process": process and require_known("process", process.lower(), PROCESSES),
    }


def library_names(paths: Sequence[str]) -> dict[str, str]:
    """The least of each path's end that tells them apart."""
    parts = {path: PurePath(path).parts for path in paths}
    for depth in range(1, max(map(len, parts.values()), default=0)):
        names = {path: "/".join(own[-depth:]) for path, own in parts.items()}
        if len(set(names.values())) == len(names):
            return names
    return {path: path for path in paths}


def needs_c_route(library: str | None, memory: str, process: str | None) -> bool:
    return bool(library) or memory != DEFAULT_MEMORY or process == PER_NODE


def multiplied(
    arms: Sequence[Arm], routes: Sequence[str], libraries: Sequence[str], memories: Sequence[str], process: str | None
) -> list[Arm]:
    """Libraries, memory and processes are the c route's. They imply it, unless some arm takes it already."""
    implied = libraries or any(needs_c_route(None, memory, process) for memory in memories or [DEFAULT_MEMORY])
    if implied and (routes or all(arm.route != C_ROUTE for arm in arms)):
        routes = list(dict.fromkeys([*routes, C_ROUTE]))
    result, names = [], library_names(libraries)
    for arm in arms:
        only_c = needs_c_route(arm.library, arm.memory, arm.process)
        if only_c and routes and C_ROUTE not in routes:
            raise UsageError(f"arm {arm.name} has a library, memory or process that only route {C_ROUTE} can give it")
        for route in [C_ROUTE] if only_c else routes or [arm.route]:
            name = f"{arm.name}/{route}" if len(routes) > 1 else arm.name
            if route != C_ROUTE:
                result.append(replace(arm, name=name, route=route, process=None))
                continue
            files: Sequence[str | None] = libraries or (arm.library,)
            for library, memory in product(files, memories or [arm.memory]):
                words = [name, *([names[str(library)]] if libraries[1:] else []), *([memory] if memories[1:] else [])]
                own = replace(arm, name="/".join(words), route=route, init="eager")
                result.append(replace(own, library=library, memory=memory, process=process or arm.process))
    return result
