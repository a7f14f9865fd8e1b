"""The variables of a trial. Lowest priority first: conf files and inherited ones, the harness's own, the arm's."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from collective_truth.backends import BACKENDS, Backend
from collective_truth.backends.nccl import RCCL
from collective_truth.machine.facts import fields, is_unknown, read
from collective_truth.plan.model import DEFAULT_MEMORY, PER_NODE, Arm
from collective_truth.plan.privacy import WITHHELD, recorded_value

_LOADER_AND_TORCH = re.compile(
    r"LD_(PRELOAD|LIBRARY_PATH)|TORCH_DISTRIBUTED_DEBUG"
    r"|PYTORCH_((CUDA_|HIP_|NPU_)?ALLOC_CONF|NO_(CUDA|HIP)_MEMORY_CACHING)|FI_PROVIDER|UCX_(TLS|NET_DEVICES)"
)
# Images, schedulers and clouds use these prefixes for their own variables, so under them only known names count.
_SHARED_PREFIXES = ("CUDA_", "GPU_", "AMD_", "ASCEND_", "ENFLAME_", "TOPS_")
_SETTING_UNDER_SHARED_PREFIX = re.compile(
    r"\w+_(VISIBLE_DEVICES|LAUNCH_BLOCKING)|CUDA_(DEVICE_\w+|MODULE_LOADING|MANAGED_\w+|FORCE_\w+|MPS_ACTIVE_\w+)"
    r"|GPU_(DEVICE_ORDINAL|(FORCE|MAX|ENABLE|PINNED|STAGING|BLIT|STREAMOPS)_\w+)"
    r"|AMD_(SERIALIZE_\w+|DIRECT_DISPATCH|LOG_LEVEL|OPT_FLUSH)"
)
# torchrun sets this where the user has not, and the harness then sets its own.
_OVERRIDDEN = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
# That these are set matters; their values name a machine.
_NAMES_A_MACHINE = re.compile(r"_(COMM_ID|HOSTID|HOST|ADDR|IP|URL)$")
_IDENTIFIER = re.compile(
    r"(?<=GPU-|MIG-)[0-9a-f][0-9a-f-]{7,}"  # a device's UUID
    r"|(?<![\w./-])\d{1,3}(\.\d{1,3}){3}(?![\w.])"  # IPv4, but no version number in a path
    r"|(?<![\w:/.-])[0-9a-f]{4}(:[0-9a-f]{1,4}){0,6}(::|(:[0-9a-f]{1,4}){7})[0-9a-f:]*",  # IPv6
    re.IGNORECASE,
)
_OF_THE_MACHINE = re.compile(r"(VISIBLE_DEVICES|DEVICE_ORDINAL|LD_LIBRARY_PATH|_VERSION|_IFNAME|_HCA)$")
LIBRARY_PREFIXES = tuple({prefix for row in BACKENDS.values() for prefix in row.prefixes})


def inherited_settings(backend: Backend) -> dict[str, str]:
    """Keyed `env.NAME` and `conf.<file>.NAME`. Never the whole environment: reports get pasted in public."""
    settings = _allowed("env", os.environ)
    for written in backend.conf_files:
        path = os.path.expanduser(os.path.expandvars(written))
        if not os.path.isfile(path) or not os.path.getsize(path):
            continue
        text = read(Path(path))
        if is_unknown(text):
            settings[f"conf.{written}"] = text
        settings.update(_allowed(f"conf.{written}", fields(text, "=")))
    return settings


def repeatable_settings(variables: Mapping[str, str]) -> dict[str, str]:
    """The library's settings, less those that only describe one machine."""
    return {
        name: value
        for name, value in variables.items()
        if _is_setting(name)
        and not (_OF_THE_MACHINE.search(name) or _NAMES_A_MACHINE.search(name))
        and (value == WITHHELD or WITHHELD not in value)
    }


def _allowed(origin: str, variables: Mapping[str, str]) -> dict[str, str]:
    settings = {name: recorded_value(name, value) for name, value in sorted(variables.items()) if _is_setting(name)}
    return {
        f"{origin}.{name}": WITHHELD if _NAMES_A_MACHINE.search(name) else _IDENTIFIER.sub(WITHHELD, value)
        for name, value in settings.items()
    }


def _is_setting(name: str) -> bool:
    if name.startswith(_SHARED_PREFIXES):
        return bool(_SETTING_UNDER_SHARED_PREFIX.fullmatch(name))
    return name != _OVERRIDDEN and (name.startswith(LIBRARY_PREFIXES) or bool(_LOADER_AND_TORCH.fullmatch(name)))


_READ_AT_FIRST_USE = ("NCCL_", "RCCL_", "FLAGCX_", "GLOO_")


def base_environment() -> dict[str, str]:
    """For every Python process that we start."""
    package_parent = str(Path(__file__).parent.parent.parent)
    env = {
        # Without this, `import torch` alone would load FlagCX or a vendor's extension, which may open the device.
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "OMP_NUM_THREADS": "1",
        **os.environ,
        "PYTHONUNBUFFERED": "1",
    }
    env.pop("KINETO_USE_DAEMON", None)  # it opens the device during the import too
    # An empty entry, as `PYTHONPATH=$PYTHONPATH:x` leaves, would mean the working folder.
    path = [*env.get("PYTHONPATH", "").split(os.pathsep), "" if "-packages" in package_parent else package_parent]
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, dict.fromkeys(path)))}


def inherited_environment(backend: Backend) -> dict[str, str]:
    """Without the debug settings, which each arm decides."""
    ours = {*backend.debug_variables, *backend.debug_file_variables.values()}
    return {name: value for name, value in base_environment().items() if name not in ours}


def harness_variables(
    backend: Backend, rank: int, single_node: bool, shared_device: bool, process: str | None = None
) -> dict[str, str]:
    sharing = backend.one_device if process == PER_NODE else dict.fromkeys(backend.host_id_variables, f"rank{rank}")
    return {**backend.always, **(backend.loopback if single_node else {}), **(sharing if shared_device else {})}


def arm_variables(backend: Backend, arm: Arm, harness: Mapping[str, str]) -> dict[str, str]:
    debug = dict(backend.debug_variables) if arm.debug_log else {}
    if arm.memory != DEFAULT_MEMORY:  # only these lines show that such memory was really used
        debug |= {name: f"{value},REG" for name, value in debug.items() if name == "NCCL_DEBUG_SUBSYS"}
    elif arm.is_for_stress:
        # These write a line for every call. RCCL keeps COLL, which shows its own paths; the trial ends that log early.
        per_call = ",TUNING" if backend.name == RCCL.name else ",(TUNING|COLL|P2P)"
        debug = {name: re.sub(per_call, "", value) for name, value in debug.items()}
    return {**harness, **debug, **arm.env}


def needed_at_start(variables: Mapping[str, str], cold: str) -> dict[str, str]:
    """Those that the interpreter itself must be started with. A fork may set the rest."""
    return {
        name: value for name, value in variables.items() if cold == "exec" or not name.startswith(_READ_AT_FIRST_USE)
    }
