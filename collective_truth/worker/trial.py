"""One process's part in one trial, from the cold start to the teardown."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import torch
import torch.distributed as dist
from msgspec.structs import asdict

from collective_truth.backends import Backend
from collective_truth.backends.nccl import RCCL
from collective_truth.faults.injector import Injector, with_faults
from collective_truth.machine.host import library_hash
from collective_truth.machine.software import flaggems_state, loaded_libraries
from collective_truth.memory.buffers import Memory
from collective_truth.memory.device import Device
from collective_truth.memory.transfer import host_view
from collective_truth.oracle.elements import elements_of
from collective_truth.oracle.findings import KINDS
from collective_truth.oracle.tiles import BLOCK, key_of
from collective_truth.plan.cases import parse_case
from collective_truth.plan.collectives import CALLED_BY
from collective_truth.plan.model import C_ROUTE, DEFAULT_MEMORY, DEFAULT_ROUTE
from collective_truth.records.run import Found, Software, Tally
from collective_truth.records.trial import LOADING, Begin, Build, Complete, Event, Events, Order, Phase, Probed
from collective_truth.routes import Opening, route_for
from collective_truth.routes.c import library_for
from collective_truth.routes.torch import PATIENCE
from collective_truth.worker.agreement import Agreement
from collective_truth.worker.checker import Checker, HeldRank
from collective_truth.worker.overrides import OVERRIDES
from collective_truth.worker.stream import Stream


def run_trial(order: Order, backend: Backend, events: Events, opened_early: bool, preloaded: list[str]) -> None:
    """Never returns: dropping the last reference to a group can deadlock in torch 2.4's Gloo."""
    me, world = order.members.index(order.rank), len(order.members)
    events.emit(Phase("init"))
    os.environ.update(RANK=str(me), WORLD_SIZE=str(world), LOCAL_RANK=str(order.local_rank))
    store, held, all_events, trial = _store(order.store), [me], [events], None
    processes = Agreement(dist.PrefixStore("processes", store), [me], math.inf)
    if order.holds_node or route_for(order.route).holds_node:
        # The node's first rank does everything, and writes the others' events. Their processes only wait.
        held = [at for at, rank in enumerate(order.members) if rank in order.node_ranks]
        all_events = list(map(Events, processes.gather("events", str(order.events), held)))
    if me == held[0]:
        trial = _Trial(order, backend, store, held, all_events)
        trial.check_cases()
        trial.stress()
        trial.conclude(opened_early, preloaded)
    # A rank's call can return while its library is still sending. If it left now, the others would hang.
    processes.vote(True, world)
    if trial:
        trial.checker.route.close()
    events.emit(Complete())
    os._exit(0)


def with_routes(found: Probed, order: Order, backend: Backend, events: Events) -> Probed:
    """Adds what a survey was asked about routes."""
    backend, cases = replace(backend, device=found.device), list(map(parse_case, order.cases))
    for name in order.routes:
        route = route_for(name)
        if lacking := None if order.library else route.lacking(backend, order.run_size):
            found.lacking[name] = lacking
        elif cases and not any(case.is_offered_by(name) and not route.cannot_make(case) for case in cases):
            found.lacking[name] = "it can make none of these cases"
        elif name == C_ROUTE:
            events.emit(Phase(LOADING))
            library = library_for(order.library, backend)
            found.build = Build(library.backend, library.version, library_hash(library.path))
    return found


def _store(address: str) -> dist.Store:
    scheme, _, place = address.partition(":")
    host, _, port = place.rpartition(":")
    store = dist.FileStore(place, -1) if scheme == "file" else dist.TCPStore(host, int(port), timeout=PATIENCE)
    store.set_timeout(PATIENCE)
    return store


class _Trial:
    def __init__(
        self, order: Order, backend: Backend, store: dist.Store, ranks: list[int], events: list[Events]
    ) -> None:
        """Select the device and start the communicator, before any allocation or copy that could mask a lost one."""
        self._order, self._backend, self._events = order, backend, events
        self._failures = [0] * len(ranks)
        self._checked: set[str] = set()
        self._unchecked = 0
        """A mask of the order's cases."""
        places = [order.local_rank + order.members[rank] - order.rank for rank in ranks]
        devices = [Device.select(str(order.device), at, order.reverse_devices, order.sharers) for at in places]
        self._logs = _LogTail([order.log(stream) for stream in backend.debug_file_variables])
        world, options = len(order.members), (order.lazy, OVERRIDES, self._logs.new_text, order.library, order.memory)
        route = route_for(order.route)(Opening(backend, store, world, ranks, devices, *options))
        each = list(zip(ranks, devices, events, strict=True))
        self.checker = Checker(
            route=with_faults(route, [Injector.for_order(order, order.members[r], d, e) for r, d, e in each]),
            held=[_held(*own) for own in each],
            world=range(world),
            members=order.members,
            trial=order.key,
            agreement=Agreement(store, ranks, patience=order.case_timeout / 2),
            route_name=order.route,
        )

    def _tell_all(self, event: Event) -> None:
        for events in self._events:
            events.emit(event)

    def check_cases(self) -> None:
        drawn = ("pass",) if self._order.stress and self._order.stress.only_passed else ("pass", "wrong")
        for position, text in enumerate(self._order.cases):
            self._tell_all(Begin(position))
            for at, outcome in enumerate(self.checker.run(case := parse_case(text))):
                self._events[at].emit(outcome)
                self._failures[at] += outcome.word == "wrong"
                self._unchecked |= (outcome.word not in drawn) << position
                if outcome.nbytes:
                    self._checked.add(case.call)

    def stress(self) -> None:
        order = self._order
        if not order.stress:
            return
        stream = Stream(self.checker, order.stress, [events.emit for events in self._events], self._end_per_call_logs)
        cases = order.cases + order.known
        checked = (1 << len(cases)) - 1 - self._unchecked
        favoured = {call for name in OVERRIDES for call in CALLED_BY[name] if order.route == DEFAULT_ROUTE}
        stream.run(cases, checked, favoured, any(self._failures))
        for at, record in enumerate(stream.records):
            self._failures[at] += record.wrong
            self._checked.update(key.removeprefix("call:") for key in record.covered if key.startswith("call:"))

    def _end_per_call_logs(self) -> None:
        """The lines that show which path a call took are too many to keep for more than one program."""
        order = self._order
        if order.memory != DEFAULT_MEMORY:
            self._logs.discard_the_rest([order.log(stream) for stream in self._backend.debug_file_variables])
        elif self._backend.name == RCCL.name or torch.version.hip:
            # RCCL writes such lines even under INIT, and on ROCm it also runs beneath FlagCX.
            self._logs.discard_the_rest([order.log(stream) for stream in RCCL.debug_file_variables])

    def conclude(self, opened_early: bool, preloaded: list[str]) -> None:
        self._tell_all(Phase("round trip"))
        for at, held in enumerate(self.checker.held):
            if not _round_trip_works(held.memory.device, self._order.key):
                self._failures[at] += 1
                self._events[at].emit(Found(kinds=("copy-broken",), summary=KINDS["copy-broken"]))
            self._events[at].emit(self._software(held.memory, opened_early, preloaded))
        self._tell_all(Phase("verdict"))
        self._share_verdict()
        self._tell_all(Phase("teardown"))

    def _software(self, memory: Memory, opened_early: bool, preloaded: list[str]) -> Software:
        names = {name: f"{f.__module__}.{getattr(f, '__name__', 'object')}" for name, f in sorted(OVERRIDES.items())}
        by_torch = self._checked if self._order.route == DEFAULT_ROUTE else set()
        called = {name: function for name, function in names.items() if by_torch.intersection(CALLED_BY[name])}
        route, loaded = self.checker.route, sorted({*preloaded, *loaded_libraries(self._backend.libraries)})
        observed = route.observed()
        return Software(
            device=str(memory.device.torch_device),
            libraries=dict.fromkeys(route.files(loaded)),
            overrides=called,
            idle_overrides={name: function for name, function in names.items() if name not in called},
            flaggems=flaggems_state(),
            opened_early=opened_early,
            kernel=memory.kernel_used,
            kernel_distrust=memory.kernel_distrust,
            stamps_distrust=memory.stamps_distrust,
            library=observed.library,
            version=observed.version,
            channels=observed.channels,
            fnuz=route.fnuz,
        )

    def _share_verdict(self) -> None:
        """All-reduce the failure count. This call is a suspect too, so each rank adds a nonce that all can predict."""
        checker, most = self.checker, (2**31 - 1) // len(self.checker.world)
        nonces = [1 + key_of(f"{checker.trial}/verdict/{rank}") % most for rank in checker.world]
        sent = [min(failures, most) for failures in self._failures]
        tensors = [
            torch.tensor([own, nonces[held.rank]], dtype=torch.int32, device="cpu").to(held.memory.device.torch_device)
            for own, held in zip(sent, checker.held, strict=True)
        ]
        checker.route.tally(tensors, checker.group(None).communicator)
        for own, held, tensor, events in zip(sent, checker.held, tensors, self._events, strict=True):
            held.memory.device.synchronize()
            total, nonce = tensor.cpu().tolist()
            events.emit(Tally(sent=own, total=total, nonces_agree=nonce == sum(nonces)))


def _held(rank: int, device: Device, events: Events) -> HeldRank:
    return HeldRank(rank, Memory(device), lambda damage: events.emit(Found(**asdict(damage))))


def _round_trip_works(device: Device, trial: str) -> bool:
    """Tiny and larger copies take different paths to a device."""
    for nbytes in (8, 4096, BLOCK):
        content = elements_of("uint8").payload(f"{trial}/round trip/{nbytes}", nbytes)
        sent = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        returned = torch.frombuffer(bytearray(nbytes), dtype=torch.uint8)
        returned.copy_(device.allocate(nbytes).copy_(sent))
        if host_view(returned) != content:
            return False
    return True


class _LogTail:
    """Some libraries give the reason for a refusal only in their log."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._files: dict[Path, BinaryIO] = {}

    def discard_the_rest(self, logs: Sequence[Path]) -> None:
        """A library reads its debug settings only once, so its open file is pointed elsewhere."""
        paths = set(map(os.path.realpath, logs))
        ours = {file.fileno() for file in self._files.values()}
        with open(os.devnull, "wb") as nowhere:
            for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - ours:
                if os.path.realpath(f"/proc/self/fd/{descriptor}") in paths:
                    os.dup2(nowhere.fileno(), descriptor)

    def new_text(self) -> str:
        """Asked before every call, so the files stay open."""
        for path in self._paths:
            if path not in self._files and path.exists():
                self._files[path] = path.open("rb", buffering=0)
        return b"\n".join([file.read() for file in self._files.values()]).decode(errors="replace")
