"""Asks a throwaway process about the devices and the software, and fingerprints the node."""

import os
import shutil
from pathlib import Path
from typing import Any

from collective_truth.backends import backend_for
from collective_truth.evidence.fingerprint import host_fingerprint, library_hash
from collective_truth.evidence.folder import whole_lines
from collective_truth.evidence.inherited import LIBRARY_PREFIXES, inherited_settings
from collective_truth.evidence.withheld import Secrets
from collective_truth.launch.environment import inherited_environment
from collective_truth.launch.processes import Pool, Recipe
from collective_truth.launch.watchdog import Peers, Watchdog
from collective_truth.worker.order import Order

_LEAST_PATIENCE = 120
"""A first import of torch from a network file system can be slow, and is not what --timeout is for."""


def survey(question: dict[str, Any], pool: Pool, scratch: Path, peers: Peers, fingerprint: bool) -> dict[str, Any]:
    """The device type and identities, with the fingerprint if asked; or a `refusal` that says what is missing."""
    backend = backend_for(question["backend"], question["device"])
    patience = max(question["timeout"], _LEAST_PATIENCE)
    order = Order(str(scratch / "probe"), backend.name, backend.device, question["imports"], {}, probe=True)
    order.timeout = order.case_timeout = patience
    recipe = Recipe(question["cold"] or ("fork" if backend.device == "cpu" else "exec"), inherited_environment(backend))
    interpreter = pool.take(recipe)
    answer: dict[str, Any] = {}
    try:
        ending = Watchdog(interpreter, order, peers).watch(lambda e: answer.update(e if e["type"] == "probed" else {}))
        printed = interpreter.startup_output() + whole_lines(order.log("output"))
    finally:
        pool.give_back(interpreter)
        shutil.rmtree(order.folder, ignore_errors=True)
    if ending.outcome != "finished":
        reason = ending.message if ending.raised else f"cannot start torch: {ending.message}\n{printed[-2000:]}"
        return {"refusal": Secrets.around((), LIBRARY_PREFIXES)(reason)}
    software, libraries = answer.pop("fingerprint"), answer.pop("libraries")
    if fingerprint:
        answer["fingerprint"] = {
            **host_fingerprint(),
            **software,
            **_libraries(libraries),
            **inherited_settings(backend),
        }
    return answer


def _libraries(paths: list[str]) -> dict[str, str]:
    if not paths:
        return {"library.path": "unknown: no loaded file has the library's name; it may be linked into torch"}
    fields: dict[str, str] = {}
    for path in paths:
        name = os.path.basename(path).partition(".")[0]
        fields |= {f"library.{name}.path": path, f"library.{name}.sha256": library_hash(path)}
    return fields
