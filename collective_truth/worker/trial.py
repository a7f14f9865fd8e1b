"""One rank's part in one trial, from the cold start to the teardown."""

import math
import os
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import torch.distributed as dist

from collective_truth.backends import Backend
from collective_truth.oracle.kinds import KINDS
from collective_truth.plan.cases import parse_case
from collective_truth.plan.collectives import CALLED_BY
from collective_truth.worker.agreement import Agreement
from collective_truth.worker.arena import Arenas
from collective_truth.worker.boundary import boundary
from collective_truth.worker.checker import Checker, Refusals, Team
from collective_truth.worker.closing import round_trip_works, share_verdict
from collective_truth.worker.device import Device
from collective_truth.worker.events import Events
from collective_truth.worker.injector import Injector
from collective_truth.worker.order import EXIT_CLEAN, EXIT_WRONG, Order
from collective_truth.worker.overrides import OVERRIDES
from collective_truth.worker.stack import flaggems_state, loaded_libraries


def run_trial(order: Order, backend: Backend, events: Events, opened_early: bool, preloaded: list[str]) -> NoReturn:
    me, world = order.members.index(order.rank), len(order.members)
    events.emit("phase", name="init")
    device, store = _start(order, backend, me, world)
    injector = Injector.for_order(order, device, events)
    checker = Checker(
        arenas=Arenas(device),
        functions=boundary(OVERRIDES, injector),
        trial=order.key,
        everyone=Team(dist.group.WORLD, range(world), me),
        members=order.members,
        agreement=Agreement(store, me, patience=order.case_timeout / 2),
        refusals=Refusals(backend, OVERRIDES, _LogTail(order, backend).new_text),
        on_finding=lambda finding: events.emit("finding", **finding),
    )
    failures, checked = 0, set()
    for position, text in enumerate(order.cases):
        events.begin(position)
        outcome = checker.run(case := parse_case(text))
        events.done(*outcome)
        failures += outcome.word == "wrong"
        if outcome.nbytes:
            checked.add(case.call)

    events.emit("phase", name="round trip")
    if not round_trip_works(device, order.key):
        failures += 1
        events.emit("finding", kinds=["copy-broken"], summary=KINDS["copy-broken"])
    libraries = sorted({*preloaded, *loaded_libraries(backend.libraries)})
    events.emit("software", libraries=libraries, **_software(backend, checker, checked, opened_early))
    events.emit("phase", name="verdict")
    verdict = share_verdict(checker.functions.verdict_all_reduce, device, order.key, me, world, failures)
    events.emit("verdict", **verdict)
    events.emit("phase", name="teardown")
    # A rank's call can return while its library is still sending. If it left now, the others would hang.
    checker.agreement.vote(True, world, math.inf)
    dist.destroy_process_group()
    events.emit("finished")
    # Not a return: dropping the last reference to a group can deadlock in torch 2.4's Gloo.
    os._exit(EXIT_WRONG if failures or verdict["total"] or not verdict["nonces_agree"] else EXIT_CLEAN)


def _start(order: Order, backend: Backend, me: int, world: int) -> tuple[Device, dist.Store]:
    """Select the device and start the communicator, before any allocation or copy that could mask a lost one."""
    os.environ.update(RANK=str(me), WORLD_SIZE=str(world), LOCAL_RANK=str(order.local_rank))
    patience = timedelta(days=20)  # hangs are the watchdog's, which keeps their stacks and allows for a suspension
    scheme, _, address = order.store.partition(":")
    host, _, port = address.rpartition(":")
    store = dist.FileStore(address, -1) if scheme == "file" else dist.TCPStore(host, int(port), timeout=patience)
    store.set_timeout(patience)
    device = Device.select(str(order.device), order.local_rank, order.reverse_devices, order.sharers)
    device.start_group(backend.torch_backend, order.lazy, store=store, rank=me, world_size=world, timeout=patience)
    return device, store


def _software(backend: Backend, checker: Checker, checked: set[str], opened_early: bool) -> dict[str, Any]:
    """What really ran in this process."""
    device = checker.arenas.device.torch_device
    names = {name: f"{f.__module__}.{getattr(f, '__name__', 'object')}" for name, f in OVERRIDES.items()}
    called = {name for name in names if checked.intersection(CALLED_BY[name])}
    facts = {
        "device": str(device),
        "overrides": {name: names[name] for name in sorted(called)},
        "idle_overrides": {name: names[name] for name in sorted(names.keys() - called)},
        "flaggems": flaggems_state(),
        "opened_early": opened_early,
        "kernel": checker.arenas.kernel_used,
        "kernel_distrust": checker.arenas.kernel_distrust,
        **backend.ask_group(dist.group.WORLD, device),
    }
    return {name: fact for name, fact in facts.items() if fact}


class _LogTail:
    """Some libraries give the reason for a refusal only in their log."""

    def __init__(self, order: Order, backend: Backend) -> None:
        self._paths = [order.log(stream) for stream in backend.debug_file_variables]
        self._files: dict[Path, BinaryIO] = {}

    def new_text(self) -> str:
        """Asked before every call, so the files stay open."""
        for path in self._paths:
            if path not in self._files and path.exists():
                self._files[path] = path.open("rb", buffering=0)
        return b"\n".join([file.read() for file in self._files.values()]).decode(errors="replace")
