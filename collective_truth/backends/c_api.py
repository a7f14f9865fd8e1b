"""NCCL's C API, which is RCCL's too, and FlagCX's: their constants and signatures, and a library loaded by its path."""

import ctypes
import mmap
import os
from collections.abc import Mapping
from ctypes import POINTER, byref, c_char, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from collective_truth.backends.loader import load_library
from collective_truth.errors import UsageError

OPS = {"sum": 0, "product": 1, "max": 2, "min": 3, "avg": 4}
SCALAR_ON_DEVICE, SCALAR_ON_HOST = 0, 1
NO_COLOUR = -1
WINDOW_SYMMETRIC = 1

_TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16")
_RESULTS = ("SystemError", "InternalError", "InvalidArgument", "InvalidUsage", "RemoteError", "InProgress")

_P, _OUT = c_void_p, POINTER(c_void_p)
_DATA, _ENQUEUE = (c_size_t, c_int), (_P, _P)
"""The count and the type; the communicator and the stream."""
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "GetVersion": (POINTER(c_int),),
    "GetUniqueId": (_P,),
    "GetLastError": (_P,),
    "CommGetAsyncError": (_P, POINTER(c_int)),
    "CommDestroy": (_P,),
    "AllReduce": (_P, _P, *_DATA, c_int, *_ENQUEUE),
    "Reduce": (_P, _P, *_DATA, c_int, c_int, *_ENQUEUE),
    "ReduceScatter": (_P, _P, *_DATA, c_int, *_ENQUEUE),
    "Broadcast": (_P, _P, *_DATA, c_int, *_ENQUEUE),
    "AllGather": (_P, _P, *_DATA, *_ENQUEUE),
    "AlltoAll": (_P, _P, *_DATA, *_ENQUEUE),
    "Gather": (_P, _P, *_DATA, c_int, *_ENQUEUE),
    "Scatter": (_P, _P, *_DATA, c_int, *_ENQUEUE),
    "Send": (_P, *_DATA, c_int, *_ENQUEUE),
    "Recv": (_P, *_DATA, c_int, *_ENQUEUE),
}
_MEMORY: dict[str, tuple[Any, ...]] = {
    "MemAlloc": (_OUT, c_size_t),
    "CommRegister": (_P, _P, c_size_t, _OUT),
    "CommDeregister": (_P, _P),
    "CommWindowRegister": (_P, _P, c_size_t, _OUT, c_int),
    "CommWindowDeregister": (_P, _P),
}
_ESSENTIAL = ("GetVersion", "GetUniqueId", "CommInitRank", "GroupStart", "GroupEnd", "AllReduce")
_OLDER_SPELLING = {"ncclAlltoAll": "ncclAllToAll"}
"""RCCL had the call first."""


class _NcclId(ctypes.Structure):
    _fields_ = (("internal", c_char * 128),)


class _FlagcxId(ctypes.Structure):
    _fields_ = (("internal", c_char * 256),)


class _DeviceHandle(ctypes.Structure):
    """FlagCX's table of device functions, as far as the one that wraps a stream."""

    _fields_ = (("earlier", _P * 12), ("streamCopy", ctypes.CFUNCTYPE(c_int, _OUT, _P)))


@dataclass(frozen=True)
class Api:
    prefix: str
    unique_id: type[ctypes.Structure]
    types: tuple[str, ...]
    results: tuple[str, ...]
    """Both in the order of their enums."""
    signatures: Mapping[str, tuple[Any, ...]]
    essential: tuple[str, ...]
    allocator: tuple[int, ...] = ()
    """The last argument of the functions on memory."""


NCCL_API = Api(
    prefix="nccl",
    unique_id=_NcclId,
    types=(*_TYPES, "float8_e4m3fn", "float8_e5m2"),
    results=("Success", "UnhandledCudaError", *_RESULTS),
    signatures={
        **_SIGNATURES,
        **_MEMORY,
        **{"GroupStart": (), "GroupEnd": (), "CommInitRank": (_OUT, c_int, _NcclId, c_int)},
        "CommSplit": (_P, c_int, c_int, _OUT, _P),
        "RedOpCreatePreMulSum": (POINTER(c_int), _P, c_int, c_int, _P),
    },
    essential=_ESSENTIAL,
)
FLAGCX_API = Api(
    prefix="flagcx",
    unique_id=_FlagcxId,
    types=_TYPES,
    results=("Success", "UnhandledDeviceError", *_RESULTS, "UnhandledCCLError", "NotSupported"),
    signatures={
        **_SIGNATURES,
        **{name: (*arguments, c_int) for name, arguments in _MEMORY.items()},
        **{"GroupStart": (_P,), "GroupEnd": (_P,), "CommInitRank": (_OUT, c_int, POINTER(_FlagcxId), c_int)},
        "DeviceHandleInit": (POINTER(POINTER(_DeviceHandle)),),
    },
    essential=(*_ESSENTIAL, "DeviceHandleInit"),  # releases without it pass the unique id another way
    allocator=(0,),
)

_DEVICE_CODE = {b".nv_fatbin\0": "cuda", b".hip_fatbin\0": "hip"}
_VENDORS = {"cuda": "NVIDIA", "hip": "AMD"}


class MissingSymbol(Exception):
    pass


class LibraryError(RuntimeError):
    pass


class _Place(ctypes.Structure):
    _fields_ = (("file", c_char_p), ("rest", _P * 3))


def _built_for(path: str) -> str | None:
    """From the names of its sections, which come last. Loading another vendor's library may fail, or seem to work."""
    with open(path, "rb") as file:
        if file.read(4) != b"\x7fELF":
            raise UsageError(f"{path} is not a shared library")
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            return next((build for name, build in _DEVICE_CODE.items() if image.rfind(b"\0" + name) > 0), None)


class Library:
    """Loading one runs its code, and may crash."""

    def __init__(self, path: str, runtime: str) -> None:
        """`runtime` is the ranks' kind of device: cuda, hip, cpu, or another vendor's."""
        self.path, build = os.path.realpath(path), _built_for(path)
        if build and build != runtime:
            here = f"{_VENDORS[runtime]} GPUs" if runtime in _VENDORS else runtime
            raise UsageError(f"{path} is built for {_VENDORS[build]} GPUs, and this run is on {here}")
        try:
            self._handle = load_library(path)
        except OSError as error:
            raise UsageError(f"cannot load {path}: {str(error).removeprefix(f'{os.path.abspath(path)}: ')}") from None
        self.api = self._own_api()
        self._functions: dict[str, Any] = {}
        if lacking := [self.api.prefix + name for name in self.api.essential if not self.has(name)]:
            raise UsageError(f"{path} has no {lacking[0]}, without which it cannot be tested")
        self.backend = "flagcx" if self.api is FLAGCX_API else "rccl" if runtime == "hip" else "nccl"
        self.call("GetVersion", byref(code := c_int()))
        major, rest = divmod(code.value, 10_000 if code.value >= 10_000 else 1000)
        self.version = (major, *divmod(rest, 100))

    def _own_api(self) -> Api:
        """A symbol is also found in whatever the file links to, and that is not the file that was named."""
        homes: dict[str, Api] = {}
        for api in (FLAGCX_API, NCCL_API):
            if function := getattr(self._handle, f"{api.prefix}AllReduce", None):
                ctypes.CDLL("libdl.so.2").dladdr(ctypes.cast(function, _P), byref(place := _Place()))
                homes.setdefault(os.path.realpath(os.fsdecode(place.file)), api)
        if not homes:
            raise UsageError(f"{self.path} is not NCCL, RCCL or FlagCX: it has no ncclAllReduce or flagcxAllReduce")
        if self.path not in homes:
            raise UsageError(f"{self.path} only links to a collective library. Name that one: {next(iter(homes))}")
        return homes[self.path]

    def _symbol(self, name: str) -> Any:
        own = self.api.prefix + name
        found = getattr(self._handle, own, None) or getattr(self._handle, _OLDER_SPELLING.get(own, own), None)
        return found if name in self.api.signatures else None

    def has(self, name: str) -> bool:
        return self._symbol(name) is not None

    def function(self, name: str) -> Any:
        if name not in self._functions:
            if not self.has(name):
                raise MissingSymbol(f"the library has no {self.api.prefix}{name}")
            self._functions[name] = function = self._symbol(name)
            function.argtypes, function.restype = (
                self.api.signatures[name],
                c_char_p if name == "GetLastError" else c_int,
            )
        return self._functions[name]

    def call(self, name: str, *arguments: Any) -> None:
        if code := self.function(name)(*arguments):
            raise self.error(code, self.api.prefix + name)

    def error(self, code: int, function: str) -> LibraryError:
        """In the form of torch's messages, which the backends' rows can read."""
        results = self.api.results
        result = results[code] if 0 <= code < len(results) else f"Result{code}"
        last = self.function("GetLastError")(None) if self.has("GetLastError") else None
        said = f"\nLast error:\n{last.decode(errors='replace')}" if last else ""
        return LibraryError(f"{self.api.prefix}{result}: from {function}{said}")

    @cache  # noqa: B019  (a library is never unloaded)
    def stream(self, handle: int | None) -> int | None:
        """As its functions take it."""
        if self.api is not FLAGCX_API:
            return handle
        self.call("DeviceHandleInit", byref(table := POINTER(_DeviceHandle)()))
        if code := table.contents.streamCopy(byref(wrapped := c_void_p()), handle):
            raise self.error(code, "streamCopy")
        return wrapped.value
