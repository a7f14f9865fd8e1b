"""What a throwaway process can say about the devices and the software. A supervisor never asks them itself."""

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from collective_truth.backends import Backend
from collective_truth.errors import UsageError
from collective_truth.worker.stack import loaded_libraries, torch_fingerprint


def import_all(modules: Sequence[str]) -> None:
    """Each is a module's name, or the path of a Python file."""
    for module in modules:
        try:
            if module.endswith(".py"):
                sys.path.insert(0, str(Path(module).resolve().parent))
            importlib.import_module(Path(module).stem if module.endswith(".py") else module)
        except Exception as error:
            raise UsageError(f"cannot import {module}: {type(error).__name__}: {error}") from error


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
    module = getattr(torch, kind, None)
    return int(module.device_count()) if module is not None and hasattr(module, "device_count") else 0


def probe(backend: Backend) -> dict[str, Any]:
    kind = device_type(backend)
    module = getattr(torch, kind)

    def identity(index: int) -> str:
        """The same for two ranks exactly when they see the same physical device."""
        known = module.get_device_properties(index) if hasattr(module, "get_device_properties") else None
        address = [getattr(known, name, None) for name in ("uuid", "pci_domain_id", "pci_bus_id", "pci_device_id")]
        return "/".join(map(str, address)) if any(address) else ""

    return {
        "device": kind,
        "identities": [] if kind == "cpu" else [identity(index) for index in range(_count(kind))],
        "fingerprint": torch_fingerprint(kind),
        "libraries": loaded_libraries(backend.libraries),
    }
