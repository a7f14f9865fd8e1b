"""Vendor libraries that need nothing beyond their torch extension."""

from collective_truth.backends.base import Backend

HCCL = Backend(
    name="hccl",
    title="HCCL",
    torch_backend="hccl",
    device="npu",
    imports=("torch_npu",),
    prefixes=("HCCL_", "ASCEND_"),
    libraries=r"libhccl\.so",
    caveat="This backend's row has not yet been run on Ascend hardware by this project.",
)

ECCL = Backend(
    name="eccl",
    title="ECCL",
    torch_backend="eccl",
    device="gcu",
    imports=("torch_gcu",),
    prefixes=("ECCL_", "TOPS_", "ENFLAME_"),
    libraries=r"libeccl\.so",
    caveat="This backend's row has not yet been run on Enflame hardware by this project.",
)
