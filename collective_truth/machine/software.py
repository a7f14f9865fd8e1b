"""The software and the devices, as a process that has imported torch sees them. A supervisor never asks itself."""

import importlib.metadata
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from collective_truth.backends import Backend
from collective_truth.errors import UsageError
from collective_truth.machine.facts import is_unknown, size, unknown
from collective_truth.records.trial import Probed

# Vendors ship the module `triton` under their own names.
_TRITON_DISTRIBUTIONS = ("triton", "pytorch-triton-rocm", "triton-rocm", "pytorch-triton", "triton-ascend", "flagtree")


def torch_fingerprint(device_type: str) -> dict[str, str]:
    """This starts the device's runtime: call it in a throwaway process, or after a trial's first collective."""
    return {
        "python.version": platform.python_version(),
        "torch.version": str(torch.__version__),
        "torch.cuda": getattr(torch.version, "cuda", None) or "none",
        "torch.hip": getattr(torch.version, "hip", None) or "none",
        "triton.version": _installed_version("triton", _TRITON_DISTRIBUTIONS),
        "flagcx.version": _installed_version("flagcx", ("flagcx",)),
        "flaggems": flaggems_state(),
        "device.type": device_type,
        **({} if device_type == "cpu" else _devices(device_type)),
    }


def flaggems_state() -> str:
    """When enabled, FlagGems replaces torch's device operators for the whole process."""
    version = _installed_version("flag_gems", ("flag-gems",))
    if getattr(sys.modules.get("flag_gems"), "current_work_registrar", None) is not None:
        return "enabled" if is_unknown(version) else f"enabled ({version})"
    if version == "not installed":
        return version
    return "not enabled" if is_unknown(version) else f"not enabled ({version})"


def loaded_libraries(pattern: str) -> list[str]:
    """Paths of the files mapped into this process whose name matches `pattern`; empty where there is no /proc."""
    try:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            paths = set(re.findall("/.*", maps.read()))
    except OSError:
        return []
    # A library replaced since it was loaded keeps its " (deleted)", so that the new file is not hashed in its place.
    return sorted(path for path in paths if re.search(pattern, os.path.basename(path)))


def _installed_version(module: str, distributions: tuple[str, ...]) -> str:
    """Without importing: Triton is slow to import, and FlagCX patches torch."""
    if module not in sys.modules and importlib.util.find_spec(module) is None:
        return "not installed"
    for distribution in distributions:
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return unknown(f"{module} has no package metadata")


def _devices(device_type: str) -> dict[str, str]:
    count = _attempt(partial(device_count, device_type))
    fingerprint = {"device.count": count}
    if is_unknown(count):
        return fingerprint
    runtime, usable = getattr(torch, device_type), usable_devices(device_type)
    for index in range(int(count)):
        for field, query in _DEVICE_QUERIES.items():
            fingerprint[f"device.{index}.{field}"] = _attempt(partial(query, runtime, index))
        if index not in usable:
            fingerprint[f"device.{index}.left_out"] = "it is an integrated GPU, beside discrete ones"
    return fingerprint


def _architecture(runtime: Any, index: int) -> str:
    properties = runtime.get_device_properties(index)
    # CUDA builds have gcnArchName too, and fill it with the product name.
    if getattr(torch.version, "hip", None):
        return str(properties.gcnArchName)
    return f"compute capability {properties.major}.{properties.minor}"


def _peers(runtime: Any, index: int) -> str:
    others = (peer for peer in range(runtime.device_count()) if peer != index)
    return ",".join(str(peer) for peer in others if runtime.can_device_access_peer(index, peer)) or "none"


_DEVICE_QUERIES: dict[str, Callable[[Any, int], str]] = {
    "name": lambda runtime, index: runtime.get_device_name(index),
    "architecture": _architecture,
    "memory": lambda runtime, index: size(runtime.get_device_properties(index).total_memory),
    "peer_access": _peers,
}


def _attempt(query: Callable[[], object]) -> str:
    try:
        return str(query()) or unknown("the runtime gave an empty answer")
    except Exception as error:  # a vendor's extension may lack any of these calls, and may raise anything
        first_line = str(error).partition("\n")[0]
        return unknown(f"{type(error).__name__}: {first_line[:120]}")


# How torch spells no UUID at all, and the "GPU-XX" of AMD cards that have none.
_NO_UUID = re.compile(r"(5858)?[0-]*|(GPU-)?XX")


def import_all(backend: Backend, modules: Sequence[str]) -> None:
    """The backend's own, then the user's: each a module's name, or the path of a Python file."""
    for module in (*backend.imports, *modules):
        try:
            if module in backend.imports:
                importlib.import_module(module)
            else:
                _import_users(module)
        except Exception as error:
            raise UsageError(f"cannot import {module}: {type(error).__name__}: {error}") from error


def _import_users(module: str) -> None:
    """Its folder comes first on the path only meanwhile, so that it shadows nothing that we import later."""
    file = Path(module).resolve() if module.endswith(".py") else None
    sys.path.insert(0, folder := str(file.parent if file else Path.cwd()))
    if file is None:
        importlib.import_module(module)
    elif getattr(sys.modules.get(file.stem), "__file__", None) != str(file):
        spec = importlib.util.spec_from_file_location(file.stem, file)
        assert spec and spec.loader
        loaded = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(file.stem, loaded)  # a module of that name, such as `queue`, keeps its place
        spec.loader.exec_module(loaded)
    sys.path.remove(folder)
    sys.path.append(folder)


def holds_gpu_driver() -> bool:
    """Before its turn a process must not, or its start is less than cold."""
    descriptors = Path("/proc/self/fd")
    targets = (os.path.realpath(link) for link in (descriptors.iterdir() if descriptors.exists() else ()))
    return any(target.startswith(("/dev/kfd", "/dev/nvidia")) for target in targets)


def device_type(backend: Backend) -> str:
    """The backend's device type, once it is certain that this very backend can start."""
    if backend.torch_build and not getattr(torch.version, backend.torch_build, None):
        build = {"hip": "ROCm", "cuda": "CUDA"}[backend.torch_build]
        raise UsageError(f"{backend.title} needs a {build} build of torch, and this is torch {torch.__version__}")
    # "cpu:gloo,cuda:flagcx" names a backend for each device type; the last is taken as the one under test.
    pairs = dict(part.rpartition(":")[::2] for part in backend.torch_backend.lower().split(","))
    for name in pairs.values():
        if not dist.is_available() or name in ("undefined", "fake") or not dist.is_backend_available(name):
            raise UsageError(f"torch {torch.__version__} has no backend {name!r}. If a module adds it, use --import")
    named, name = list(pairs.items())[-1]
    capable = dist.Backend.backend_capability.get(name, ())
    kind = backend.device or named or next((kind for kind in reversed(capable) if _count(kind)), "cpu")
    if not _count(kind):
        raise UsageError(f"{backend.title} needs a {kind} device, and torch sees none")
    if (not named and capable and kind not in capable) or (named and kind not in pairs):
        raise UsageError(f"{backend.title} runs on {' or '.join(pairs if named else capable)}, not on {kind}")
    return str(kind)


def _count(kind: str) -> int:
    return device_count(kind) if hasattr(getattr(torch, kind, None), "device_count") else 0


def identity_of(module: Any, index: int) -> str:
    known = module.get_device_properties(index) if hasattr(module, "get_device_properties") else None
    uuid = str(getattr(known, "uuid", ""))
    address = [getattr(known, name, None) for name in ("pci_domain_id", "pci_bus_id", "pci_device_id")]
    return "/".join(map(str, (uuid, *address))) if any(address) or not _NO_UUID.fullmatch(uuid) else ""


def _identities(kind: str, indexes: list[int]) -> list[str]:
    """Each is the same for two ranks exactly when they see the same device, or is empty."""
    found = [identity_of(getattr(torch, kind), index) for index in indexes]
    # The partitions of one GPU can look alike, and are separate devices.
    return [f"{at}:{name}" if name and found.count(name) > 1 else name for at, name in zip(indexes, found, strict=True)]


def probe(backend: Backend, preloaded: list[str]) -> Probed:
    kind = device_type(backend)
    indexes = [] if kind == "cpu" else usable_devices(kind)
    libraries = sorted({*preloaded, *loaded_libraries(backend.libraries)})
    return Probed(kind, indexes, _identities(kind, indexes), torch_fingerprint(kind), libraries)


def _is_rocm(kind: str) -> bool:
    return kind == "cuda" and bool(torch.version.hip)


def device_count(kind: str) -> int:
    module = getattr(torch, kind)
    if _is_rocm(kind) and module.is_available():
        module.init()  # until then torch asks amdsmi, which can say 0 where HIP works (pytorch 186516)
    return int(module.device_count())


def usable_devices(kind: str) -> list[int]:
    """The indexes that ranks take: on ROCm, not a processor's integrated GPU if there are cards beside it."""
    visible = list(range(device_count(kind)))
    if not _is_rocm(kind):
        return visible
    return [index for index in visible if not torch.cuda.get_device_properties(index).is_integrated] or visible
