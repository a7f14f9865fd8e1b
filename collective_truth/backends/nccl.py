"""NCCL, and RCCL, which a ROCm torch calls "nccl", on a device that it calls "cuda"."""

from dataclasses import replace

from collective_truth.backends.base import Backend
from collective_truth.backends.nccl_log import read_nccl_log
from collective_truth.backends.rccl_paths import OFF_SWITCHES
from collective_truth.plan.model import REGISTERED, SYMMETRIC

_REFUSAL_CODES = {
    # Where no variable narrowed the choice, the same words come with an internal error, and are a real failure.
    r"[Nn]o algorithm/protocol available for": "[Ii]nvalid ?[Uu]sage",
    r"no algorithm/protocol available\s*$": "[Ii]nternal ?[Ee]rror",  # before 2.24
    r"FP8 reduction support begins with": "[Ii]nvalid ?[Aa]rgument",
    r"invalid type 1[01]\b": "[Ii]nvalid ?[Aa]rgument",  # float8, before 2.24
}

NCCL = Backend(
    name="nccl",
    title="NCCL",
    torch_backend="nccl",
    device="cuda",
    torch_build="cuda",
    prefixes=("NCCL_", "TORCH_NCCL_", "CUDA_"),
    observable=r"NCCL_((MIN|MAX)_(NCHANNELS|CTAS)|(P2P|SHM|IB)_DISABLE|P2P_LEVEL|NVLS_ENABLE|NET|ALGO|PROTO|CTA_POLICY)",
    debug_variables={"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV,TUNING"},
    debug_file_variables={"nccl": "NCCL_DEBUG_FILE"},
    read_log=read_nccl_log,
    # torchrun's value, 1, aborts the communicator when a peer dies. The call then returns with its output
    # unwritten, which would read as corruption. 3 ends the process instead, in torch 2.16's new backend too.
    always={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"},
    loopback={"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"},
    host_id_variables=("NCCL_HOSTID",),
    # All the ranks' kernels must fit on the GPU at once, and none may queue behind another's.
    one_device={
        **{"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"},
        **{"NCCL_MAX_CTAS": "8", "CUDA_DEVICE_MAX_CONNECTIONS": "32"},
    },
    conf_files=("$NCCL_CONF_FILE", "~/.nccl.conf", "/etc/nccl.conf"),
    libraries=r"libnccl\.so",
    refusals=(
        r"Cannot use ReduceOp\.\w+ with (NCCL|boolean inputs)",
        r"Unconvertible NCCL type|Unsupported tensor data type for NCCL",
        r"data type is not supported for NCCL process group",
        r"Float8 dtypes are not currenl?tl?y supported|Unsupported Float8 type",
        r"PreMulSum Data type must be",
        r"[Tt]ensors? (for P2P )?must be (contiguous|non-overlapping and dense)",
        *_REFUSAL_CODES,
    ),
    refusal_codes=_REFUSAL_CODES,
    safe_switches=(
        {"NCCL_P2P_DISABLE": "1"},
        {"NCCL_PROTO": "Simple"},
        {"NCCL_ALGO": "Ring"},
        {"NCCL_CUMEM_ENABLE": "0"},
        {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"},
    ),
)

_ONLY_THE_RING = {name: value for switch in OFF_SWITCHES.values() for name, value in switch.items()}

RCCL = replace(
    NCCL,
    name="rccl",
    title="RCCL",
    torch_build="hip",
    prefixes=(*NCCL.prefixes, "RCCL_", "HSA_", "HIP_", "ROCR_", "GPU_", "AMD_"),
    observable=rf"{NCCL.observable}|RCCL_LL128_FORCE_ENABLE",
    # DDA, MSCCL and MSCCL++ show only under COLL.
    debug_variables={**NCCL.debug_variables, "NCCL_DEBUG_SUBSYS": "INIT,ENV,TUNING,COLL"},
    memory_switches={REGISTERED: {"NCCL_LOCAL_REGISTER": "1"}, SYMMETRIC: {"NCCL_CUMEM_ENABLE": "1"}},
    conf_files=("$NCCL_CONF_FILE", "~/.rccl.conf", "/etc/rccl.conf"),
    libraries=r"librccl\.so",
    safe_switches=(
        *OFF_SWITCHES.values(),
        *NCCL.safe_switches,
        {"HSA_ENABLE_SDMA": "0"},
        {"GPU_FORCE_BLIT_COPY_SIZE": "0"},
        # A call that is kept from one path may take another that is just as wrong.
        _ONLY_THE_RING,
    ),
)
