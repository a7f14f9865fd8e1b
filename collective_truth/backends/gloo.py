"""Gloo, on the CPU. It writes no debug log; its device count stands in for a channel count."""

from typing import Any

from collective_truth.backends.base import Backend, Observed


def _count_devices(group: Any, device: Any) -> Observed:
    return Observed(library="Gloo", channels=len(group._get_backend(device).options._devices))


GLOO = Backend(
    name="gloo",
    title="Gloo",
    torch_backend="gloo",
    device="cpu",
    prefixes=("GLOO_", "TORCH_GLOO_"),
    observable="GLOO_SOCKET_IFNAME",
    ask_group=_count_devices,
    loopback={"GLOO_SOCKET_IFNAME": "lo"},
    libraries=r"libtorch_cpu\.so",
    refusals=(
        r"Invalid scalar type",
        r"Cannot use ReduceOp\.\w+ with (Gloo|non-integral dtype)",
        r"result type Float can't be cast to the desired output type",
        r"ProcessGroupGloo::allgather: invalid tensor size",
        r"ProcessGroupGloo does not support",
        r"[Tt]ensors? (must|has to) be contiguous",
    ),
    safe_switches=({"TORCH_GLOO_LAZY_INIT": "1"},),
)
