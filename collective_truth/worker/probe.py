"""What a throwaway process can say about the devices and the software. A supervisor never asks them itself."""

import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from collective_truth.backends import Backend
from collective_truth.errors import UsageError
from collective_truth.worker.device import device_count, usable_devices
from collective_truth.worker.stack import loaded_libraries, torch_fingerprint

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


def _identity(module: Any, index: int) -> str:
    known = module.get_device_properties(index) if hasattr(module, "get_device_properties") else None
    uuid = str(getattr(known, "uuid", ""))
    address = [getattr(known, name, None) for name in ("pci_domain_id", "pci_bus_id", "pci_device_id")]
    return "/".join(map(str, (uuid, *address))) if any(address) or not _NO_UUID.fullmatch(uuid) else ""


def _identities(kind: str, indexes: list[int]) -> list[str]:
    """Each is the same for two ranks exactly when they see the same device, or is empty."""
    found = [_identity(getattr(torch, kind), index) for index in indexes]
    # The partitions of one GPU can look alike, and are separate devices.
    return [f"{at}:{name}" if name and found.count(name) > 1 else name for at, name in zip(indexes, found, strict=True)]


def probe(backend: Backend) -> dict[str, Any]:
    kind = device_type(backend)
    indexes = [] if kind == "cpu" else usable_devices(kind)
    return {
        "device": kind,
        "indexes": indexes,
        "identities": _identities(kind, indexes),
        "fingerprint": torch_fingerprint(kind),
        "libraries": loaded_libraries(backend.libraries),
    }
