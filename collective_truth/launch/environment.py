"""The variables of a trial. Lowest priority first: inherited, the harness's own, the arm's."""

import os
from collections.abc import Mapping
from pathlib import Path

from collective_truth.backends import Backend
from collective_truth.plan.model import Arm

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


def harness_variables(backend: Backend, rank: int, single_node: bool, shared_device: bool) -> dict[str, str]:
    host_ids = dict.fromkeys(backend.host_id_variables if shared_device else (), f"rank{rank}")
    return {**backend.always, **(backend.loopback if single_node else {}), **host_ids}


def arm_variables(backend: Backend, arm: Arm, harness: Mapping[str, str]) -> dict[str, str]:
    return {**harness, **(backend.debug_variables if arm.debug_log else {}), **arm.env}


def needed_at_start(variables: Mapping[str, str], cold: str) -> dict[str, str]:
    """Those that the interpreter itself must be started with. A fork may set the rest."""
    return {
        name: value for name, value in variables.items() if cold == "exec" or not name.startswith(_READ_AT_FIRST_USE)
    }
