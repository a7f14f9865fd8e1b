"""Asks a throwaway process about the devices and the software, and fingerprints the node."""

import os
import shutil
from pathlib import Path

from collective_truth.backends import backend_for
from collective_truth.evidence.folder import whole_lines
from collective_truth.machine.host import host_fingerprint, library_hash
from collective_truth.machine.settings import LIBRARY_PREFIXES, inherited_environment, inherited_settings
from collective_truth.plan.privacy import Secrets
from collective_truth.records.messages import Refusal, Survey
from collective_truth.records.trial import LOADING, Event, Order, Probed
from collective_truth.supervisor.pool import Pool, Recipe
from collective_truth.supervisor.watchdog import Peers, Watchdog

_LEAST_PATIENCE = 120
"""A first import of torch from a network file system can be slow, and is not what --timeout is for."""


def survey(question: Survey, pool: Pool, scratch: Path, peers: Peers, fingerprint: bool) -> Probed | Refusal:
    """The devices, with the node's fingerprint if asked; or what is missing."""
    backend = backend_for(question.backend, question.device)
    order = Order(str(scratch / "probe"), backend.name, backend.device, question.imports, probe=True)
    order.routes, order.library, order.run_size = question.routes, question.library, question.world
    order.cases = list(question.cases)
    order.timeout = order.case_timeout = max(question.timeout, _LEAST_PATIENCE)
    cold = question.cold or ("fork" if backend.device == "cpu" else "exec")
    interpreter = pool.take(Recipe(cold, inherited_environment(backend) | question.env))
    events: list[Event] = []
    try:
        ending = Watchdog(interpreter, order, peers).watch(events.append)
        printed = interpreter.startup_output() + whole_lines(order.log("output"))
    finally:
        pool.give_back(interpreter)
        shutil.rmtree(order.folder, ignore_errors=True)
    if ending.outcome != "finished":
        what = f"load {question.library}" if ending.phase == LOADING and question.library else "start torch"
        reason = ending.message if ending.raised else f"cannot {what}: {ending.message}\n{printed[-2000:]}"
        return Refusal(Secrets.around((), LIBRARY_PREFIXES)(reason))
    found = next(event for event in events if isinstance(event, Probed))
    if fingerprint and not question.routes:
        libraries, settings = _libraries(found.libraries), inherited_settings(backend)
        found.fingerprint = {**host_fingerprint(), **found.fingerprint, **libraries, **settings}
    else:
        found.fingerprint = {}
    return found


def _libraries(paths: list[str]) -> dict[str, str]:
    if not paths:
        return {"library.path": "unknown: no loaded file has the library's name; it may be linked into torch"}
    fields: dict[str, str] = {}
    for path in paths:
        name = os.path.basename(path).partition(".")[0]
        fields |= {f"library.{name}.path": path, f"library.{name}.sha256": library_hash(path)}
    return fields
