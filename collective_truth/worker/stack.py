"""The software's part of the fingerprint, as one process sees it."""

import importlib.metadata
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from collective_truth.evidence.probe import is_unknown, size, unknown
from collective_truth.worker.device import device_count, usable_devices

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
