"""RCCL, on AMD GPUs. A ROCm torch calls it "nccl", and calls the device "cuda"."""

from dataclasses import replace

from collective_truth.backends.nccl import NCCL

RCCL = replace(
    NCCL,
    name="rccl",
    title="RCCL",
    torch_build="hip",
    prefixes=(*NCCL.prefixes, "RCCL_", "HSA_", "HIP_", "ROCR_", "GPU_", "AMD_"),
    observable=rf"{NCCL.observable}|RCCL_(DIRECT_\w+|(DDA|MSCCL|MSCCLPP|LL128_FORCE)_ENABLE)",
    conf_files=("$NCCL_CONF_FILE", "~/.rccl.conf", "/etc/rccl.conf"),
    libraries=r"librccl\.so",
    safe_switches=(*NCCL.safe_switches, {"HSA_ENABLE_SDMA": "0"}, {"GPU_FORCE_BLIT_COPY_SIZE": "0"}),
)
