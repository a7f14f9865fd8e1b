"""The library itself, through its C API, with nothing of torch's in between but memory and streams."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_void_p
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from collective_truth.backends import Backend, backend_for
from collective_truth.backends.base import Observed
from collective_truth.backends.c_api import (
    FLAGCX_API,
    NO_COLOUR,
    OPS,
    SCALAR_ON_DEVICE,
    SCALAR_ON_HOST,
    WINDOW_SYMMETRIC,
    Library,
    MissingSymbol,
)
from collective_truth.errors import UsageError
from collective_truth.machine.processes import preloads
from collective_truth.machine.software import loaded_libraries
from collective_truth.memory.device import Device
from collective_truth.memory.pool import WINDOWS, Pool, Windows
from collective_truth.oracle.elements import elements_of
from collective_truth.plan.cases import DEVICE_SCALAR, Case
from collective_truth.plan.collectives import Call
from collective_truth.plan.dtypes import PREMUL_SCALE
from collective_truth.plan.model import DEFAULT_MEMORY, NOT_IN_ROUTE, REGISTERED, SYMMETRIC
from collective_truth.routes import Issue, Opening, Route

NATIVE = {
    **{"all_reduce": "AllReduce", "reduce": "Reduce", "broadcast": "Broadcast"},
    **{"all_reduce.out": "AllReduce", "reduce.out": "Reduce", "broadcast.out": "Broadcast"},
    **{"all_gather.single": "AllGather", "reduce_scatter.single": "ReduceScatter"},
    **{"all_to_all.single": "AlltoAll", "gather.single": "Gather", "scatter.single": "Scatter"},
}
"""The forms that are one function of the library. The others are groups of calls."""
_REGISTER = {REGISTERED: "CommRegister", SYMMETRIC: "CommWindowRegister"}
_DEREGISTER = {REGISTERED: "CommDeregister", SYMMETRIC: "CommWindowDeregister"}
_WINDOWS_SHARE_MEMORY_FROM = (2, 28, 0)
"""NCCL 2.27 maps a window's whole allocation once, and unmaps it whenever any window in it is deregistered."""
_HIP_RUNTIME = r"^libamdhip64\b"


class Invocation(NamedTuple):
    function: str
    buffers: tuple[Any, ...]
    elements: int
    rank: int | None
    """The root or the peer, where the function takes one."""


def invocations(case: Case, call: Call) -> Iterator[Invocation]:
    """One rank's."""
    row, me, inputs, outputs = case.row, call.shape.me, call.inputs, call.outputs
    if case.call in NATIVE:
        yield Invocation(NATIVE[case.call], ((inputs or outputs)[0], (outputs or inputs)[0]), case.count, case.root)
        return
    sent, received = row.sends(call.shape), row.receives(call.shape)
    if row.joined:
        inputs, outputs = (
            [side[0][start:] for start in accumulate([0, *(piece.elements for piece in pieces[:-1])])]
            for side, pieces in ((inputs, sent), (outputs, received))
        )
    if row.reduces:
        for piece, share in zip(sent, inputs, strict=True):
            yield Invocation("Reduce", (share, outputs[0]), piece.elements, piece.destination)
    elif case.call == "all_gather.uneven":
        for piece, slot in zip(received, outputs, strict=True):
            yield Invocation(
                "Broadcast", (inputs[0] if piece.source == me else slot, slot), piece.elements, piece.source
            )
    else:
        everyone = range(call.shape.world) if case.collective == "all_gather" else [call.shape.root]
        for piece, slot in zip(sent, inputs, strict=True):
            peers = everyone if piece.destination < 0 else [piece.destination]
            yield from (Invocation("Send", (slot,), piece.elements, peer) for peer in peers)
        for piece, slot in zip(received, outputs, strict=True):
            yield Invocation("Recv", (slot,), piece.elements, piece.source)


def library_for(path: str | None, backend: Backend) -> Library:
    """The file that was named; else the one that torch, or the backend's plugin, has loaded."""
    runtime = "hip" if backend.device == "cuda" and torch.version.hip else str(backend.device)
    if path:
        return _on_torchs_runtime(path, runtime)
    for loaded in (*filter(None, preloads().values()), *loaded_libraries(backend.libraries)):
        with suppress(UsageError):
            if (library := Library(loaded, runtime)).backend == backend.name:
                return library
    raise UsageError(f"torch has loaded no library with a C API for {backend.title}. Name one with --library")


def _on_torchs_runtime(path: str, runtime: str) -> Library:
    """Load a library, and refuse it if it brings a HIP runtime other than the one that makes its memory and streams."""
    ours = loaded_libraries(_HIP_RUNTIME)
    library = Library(path, runtime)
    others = [file for file in loaded_libraries(_HIP_RUNTIME) if file not in ours]
    if ours and others:
        raise UsageError(
            f"{path} loads a second HIP runtime, {others[0]}, which cannot use the memory and streams of torch's, "
            f"{ours[0]}. Use a torch and a library that were built for the same major version of ROCm"
        )
    return library


Communicators = dict[int, c_void_p]
"""By the world's rank, of the held ranks that are in it."""


class CRoute(Route):
    def __init__(self, opening: Opening) -> None:
        super().__init__(opening)
        self._library = library = library_for(opening.library, opening.backend)
        self._devices = dict(zip(opening.ranks, opening.devices, strict=True))
        self._communicators: list[Communicators] = []
        self._blocks: list[dict[int, list[torch.Tensor]]] = []
        self._registrations: list[tuple[c_void_p, c_void_p]] = []
        self._premultiplied: dict[object, tuple[int, torch.Tensor]] = {}
        needed = ("MemAlloc", _REGISTER[opening.memory]) if opening.memory != DEFAULT_MEMORY else ()
        self._lacks = next((name for name in needed if not library.has(name)), None)
        if needed and not self._lacks:
            self.pool = Pool(self._windows)
        for device in opening.devices:
            device.use_own_streams()
        self._world = self._start(range(opening.world), "world")

    @classmethod
    def lacking(cls, backend: Backend, world: int) -> str | None:
        try:
            library_for(None, backend)
        except UsageError as error:
            return str(error)
        return None

    @classmethod
    def cannot_make(cls, case: Case) -> str | None:
        if case.layout:
            return "layouts"
        if case.dtype in ("bool", "complex64"):
            return "bool or complex types"
        return None if case.op in (None, "premul_sum", *OPS) else "bitwise ops"

    def obstacle(self, case: Case) -> str | None:
        if (
            self.opening.memory == SYMMETRIC
            and case.call not in NATIVE
            and (case.op or case.call == "all_gather.uneven")
        ):
            return f"{NOT_IN_ROUTE} {case.call} on symmetric memory, which needs the same places on every rank"
        if case.mode == "graph" and len({device.torch_device for device in self.opening.devices}) > 1:
            return f"{NOT_IN_ROUTE} graphs where one process has several devices"
        return super().obstacle(case)

    @contextmanager
    def _for_every_rank(self) -> Iterator[None]:
        """A rank's call may wait for the others', so one thread must make them all as a group."""
        if len(self._devices) == 1:
            yield
            return
        self._library.call("GroupStart")
        try:
            yield
        finally:
            self._library.call("GroupEnd")

    def _start(self, members: Sequence[int], name: str) -> Communicators:
        library, store, key = self._library, self.opening.store, f"unique id/{name}"
        made = {rank: c_void_p() for rank in self._devices if rank in members}
        if members[0] in made:
            library.call("GetUniqueId", byref(unique := library.api.unique_id()))
            store.set(key, bytes(unique))
        with self._for_every_rank():
            for rank, handle in made.items():
                unique = library.api.unique_id.from_buffer_copy(store.get(key))
                with self._devices[rank].selected():
                    library.call("CommInitRank", byref(handle), len(members), unique, members.index(rank))
        return self._keep(made)

    def _split(self, members: Sequence[int]) -> Communicators:
        made = {rank: c_void_p() for rank in self._devices}
        with self._for_every_rank():
            for rank, handle in made.items():
                colour = 0 if rank in members else NO_COLOUR
                self._library.call("CommSplit", self._world[rank], colour, rank, byref(handle), None)
        return self._keep({rank: handle for rank, handle in made.items() if rank in members})

    def _keep(self, communicators: Communicators) -> Communicators:
        self._communicators.append(communicators)
        for block in self._blocks:
            self._register(communicators, block)
        return communicators

    def communicator(self, members: Sequence[int] | None) -> Communicators | None:
        if members is None:
            return self._world
        if self._library.api is FLAGCX_API:  # which cannot split
            return self._start(members, str(len(self._communicators)))
        return self._split(members) if self._library.has("CommSplit") else None

    def _windows(self, nbytes: int) -> Windows:
        """Allocate and register each rank's windows, which last as long as the process.

        They are cut from one allocation where the library allows it, which tests windows that start at an offset.
        FlagCX does not say which NCCL it runs on, so it is taken for an old one.
        """
        library, block = self._library, {}
        can_share = library.api is not FLAGCX_API and library.version >= _WINDOWS_SHARE_MEMORY_FROM
        for rank, device in self._devices.items():
            if can_share or self.opening.memory != SYMMETRIC:
                block[rank] = list(self._allocate(device, WINDOWS * nbytes).split(nbytes))
            else:
                block[rank] = [self._allocate(device, nbytes) for _ in range(WINDOWS)]
        self._blocks.append(block)
        for communicators in self._communicators:
            self._register(communicators, block)
        return list(block.values())

    def _allocate(self, device: Device, nbytes: int) -> torch.Tensor:
        address = c_void_p()
        with device.selected():
            self._library.call("MemAlloc", byref(address), nbytes, *self._library.api.allocator)
        return device.at(address.value or 0, nbytes)

    def _register(self, communicators: Communicators, block: dict[int, list[torch.Tensor]]) -> None:
        library, kind = self._library, self.opening.memory
        options = (*([WINDOW_SYMMETRIC] if kind == SYMMETRIC else []), *library.api.allocator)
        for number in range(WINDOWS):
            handles = {rank: c_void_p() for rank in communicators}  # they are written when the group ends
            with self._for_every_rank():
                for rank, own in communicators.items():
                    window = block[rank][number]
                    library.call(_REGISTER[kind], own, window.data_ptr(), len(window), byref(handles[rank]), *options)
            self._registrations += [(own, handles[rank]) for rank, own in communicators.items()]

    def _op(self, case: Case, dtype: int, communicator: c_void_p, device: Device) -> int:
        if case.op != "premul_sum":
            return OPS[str(case.op)]
        if (key := (communicator.value, dtype, case.via)) not in self._premultiplied:
            elements = elements_of(case.dtype, self.fnuz and case.depends_on_encoding)
            factor = bytearray(elements.encode(np.array([float(PREMUL_SCALE)])))
            scalar, residence = torch.frombuffer(factor, dtype=torch.uint8), SCALAR_ON_HOST
            if case.via == DEVICE_SCALAR:
                scalar, residence = scalar.to(device.torch_device), SCALAR_ON_DEVICE
            self._library.call(
                "RedOpCreatePreMulSum", byref(op := c_int()), scalar.data_ptr(), dtype, residence, communicator
            )
            self._premultiplied[key] = op.value, scalar
        return self._premultiplied[key][0]

    def _steps(self, case: Case, call: Call) -> Iterator[tuple[Any, tuple[Any, ...]]]:
        library, rank = self._library, call.ranks[call.shape.me]
        if call.communicator is None:
            raise MissingSymbol(f"the library has no {library.api.prefix}CommSplit")
        if case.dtype not in library.api.types:
            raise MissingSymbol(f"the library has no {case.dtype}")
        own, device, dtype = call.communicator[rank], self._devices[rank], library.api.types.index(case.dtype)
        op, stream = (self._op(case, dtype, own, device),) if case.op else (), library.stream(device.stream_handle)
        for function, buffers, elements, peer in invocations(case, call):
            addresses, peers = (buffer.data_ptr() for buffer in buffers), () if peer is None else (peer,)
            yield library.function(function), (*addresses, elements, dtype, *op, *peers, own.value, stream)

    def _bind(self, group: Sequence[Issue]) -> Callable[[], None]:
        library = self._library
        steps = [step for case, calls in group for call in calls for step in self._steps(case, call)]
        if len(steps) == 1:
            # RCCL takes DDA and its direct reduce-scatter only for a call that is outside any group.
            ((only, its_arguments),) = steps

            def make_one() -> None:
                if code := only(*its_arguments):
                    raise library.error(code, only.__name__)

            return make_one
        start, end = library.function("GroupStart"), library.function("GroupEnd")
        scope = tuple(group[0][1][0].communicator.values())[: len(start.argtypes)]

        def make_group() -> None:
            if code := start(*scope):
                raise library.error(code, start.__name__)
            for function, arguments in steps:
                if code := function(*arguments):
                    error = library.error(code, function.__name__)
                    end(*scope)  # or every later call would join this group
                    raise error
            if code := end(*scope):
                raise library.error(code, end.__name__)

        return make_group

    def bind(self, case: Case, calls: Sequence[Call], blocking: bool) -> Callable[[], None]:
        """Every call only joins its stream, so none has anything to wait on."""
        self._require_memory()
        return self._bind([(case, calls)])

    def issue(self, case: Case, calls: Sequence[Call], blocking: bool) -> None:
        self.bind(case, calls, blocking)()

    def issue_together(self, group: Sequence[Issue]) -> None:
        self._require_memory()
        self._bind(group)()

    def tally(self, tensors: Sequence[Any], communicator: Any) -> None:
        self._bind([self.tally_call(tensors, communicator)])()

    def _require_memory(self) -> None:
        if self._lacks:
            raise MissingSymbol(f"the library has no {self._library.api.prefix}{self._lacks}")

    def require_healthy(self) -> None:
        """FlagCX's own transports cannot be asked."""
        library = self._library
        if library.api is not FLAGCX_API and library.has("CommGetAsyncError"):
            for handle in (handle for each in self._communicators for handle in each.values()):
                library.call("CommGetAsyncError", handle, byref(code := c_int()))
                if code.value:
                    raise library.error(code.value, "an earlier call")

    def refusal(self, case: Case, error: Exception) -> str | None:
        return str(error) if isinstance(error, MissingSymbol) else super().refusal(case, error)

    def observed(self) -> Observed:
        library = self._library
        return Observed(backend_for(library.backend).title, ".".join(map(str, library.version)))

    def files(self, loaded: Sequence[str]) -> Sequence[str]:
        """Not torch's own copy, unless FlagCX runs on it."""
        beneath = [path for path in loaded if not os.path.basename(path).startswith("libflagcx")]
        return [self._library.path, *(beneath if self._library.api is FLAGCX_API else [])]

    def close(self) -> None:
        """A buffer must be let go while its peers' communicators are still there."""
        for communicator, handle in self._registrations:
            if handle and self._library.has(function := _DEREGISTER[self.opening.memory]):
                self._library.call(function, communicator, handle, *self._library.api.allocator)
        for communicators in reversed(self._communicators) if self._library.has("CommDestroy") else ():
            for handle in communicators.values():
                self._library.call("CommDestroy", handle)
